"""Each task takes the name of the request that it serves, and writes a row for each step that it reaches."""

from celery import group
from tenant_schemas_celery.task import TenantTask

from tests.addons.project import context
from tests.addons.project.app import TenantCheckpointTask, app, die, out, setup
from tests.addons.project.ledger.models import Entry

checkpointed = app.task(bind=True) if setup.task_cls else app.task(bind=True, base=TenantCheckpointTask)


def write(request, step):
    Entry.objects.create(request=request, step=step)
    out.record("step", request=request, step=step, **context.current())


def is_first_time(request):
    first = not out.is_set(request)
    out.set(request)
    return first


@checkpointed
def work(self, request, step):
    write(request, step)


@app.task(base=TenantTask)
def plain(request, step):
    write(request, step)


@checkpointed
def retry_once(self, request):
    write(request, "retried" if self.request.retries else "first try")
    if not self.request.retries:
        raise self.retry(countdown=0.3)


@checkpointed
def die_once(self, request):
    if is_first_time(request):
        write(request, "killed")
        die()
    write(request, "recovered")


@checkpointed
def fail_once(self, request):
    if is_first_time(request):
        write(request, "failed")
        raise ConnectionError("the bank is closed")
    write(request, "resumed")


@checkpointed
def sleep(self, request):
    self.ckpt.step("before", write, (request, "asleep"))
    self.ckpt.sleep("nap", 0.5)
    write(request, "awake")


@checkpointed
def fan_out(self, request):
    write(request, "replaced")
    return self.replace(group(work.si(request, "left"), work.si(request, "right")))


@checkpointed
def send_child(self, request):
    write(request, "parent")
    child = work.apply_async((request, "child"), headers=self.request.headers)
    out.record("child", id=child.id, headers=self.request.headers)
    plain.apply_async((request, "plain child"), headers=self.request.headers)


@checkpointed
def in_a_block(self, request):
    def post(connection):
        write(request, "block")

    self.ckpt.atomic(request, post, using="default")
    write(request, "after the block")


@app.task(base=TenantCheckpointTask, ckpt_max_crashes=1)
def always_die(request):
    write(request, "killed")
    die()


# Celery calls an errback with these parameters as a function, and sends others as messages.
@app.task
def called_errback(failed, error, traceback, *, request):
    write(request, "called errback")
