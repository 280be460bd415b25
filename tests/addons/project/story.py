"""Makes the tenants, then sends in each way for each of them, as views would. A worker is running."""

from functools import partial

import celery
import django
import sentry_sdk
from celery import group
from django.core.management import call_command
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory
from opentelemetry import baggage, trace
from opentelemetry.context import attach, detach

from celery_ckpt import Run, UnknownRun, chain
from tests.addons.project import context
from tests.addons.project.app import app, out, setup, start_opentelemetry
from tests.addons.ways import STEPS, TENANTS, request_name
from tests.support.waiting import until

django.setup()

from django_structlog.middlewares import RequestMiddleware  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402

from tests.addons.project.customers.models import Tenant  # noqa: E402
from tests.addons.project.ledger import tasks  # noqa: E402


def canvas_for(way, request):
    def work(step):
        return tasks.work.si(request, step)

    def between(middle):
        return chain(work("first"), middle, work("last"), fuse=way.startswith("fused"))

    def with_callbacks(signature):
        return signature.set(link=[work("callback"), tasks.plain.si(request, "plain callback")])

    def with_errbacks(signature):
        return signature.set(link_error=[tasks.called_errback.s(request=request), work("sent errback")])

    items = [(request, "item 0"), (request, "item 1")]
    return {
        "chain": lambda: chain(work("first"), work("last")),
        "group": lambda: chain(group(work("left"), work("right")), work("last")),
        "retry": lambda: between(tasks.retry_once.si(request)),
        "kill": lambda: between(tasks.die_once.si(request)),
        "sleep": lambda: between(tasks.sleep.si(request)),
        "resume": lambda: between(tasks.fail_once.si(request)),
        "replace": lambda: between(tasks.fan_out.si(request)),
        "starmap": lambda: between(tasks.work.starmap(items)),
        "chunks": lambda: between(tasks.work.chunks(items, 1)),
        "callbacks": lambda: chain(work("first"), with_callbacks(work("last"))),
        "errbacks": lambda: between(with_errbacks(tasks.fail_once.si(request))),
        "crash limit": lambda: between(with_errbacks(tasks.always_die.si(request))),
        "children": lambda: between(tasks.send_child.si(request)),
        "atomic": lambda: between(tasks.in_a_block.si(request)),
        "fused": lambda: between(work("second")),
        "fused resume": lambda: between(tasks.fail_once.si(request)),
        "fused children": lambda: between(tasks.send_child.si(request)),
        "lone": lambda: work("only"),
        "lone retry": lambda: tasks.retry_once.si(request),
        "lone kill": lambda: tasks.die_once.si(request),
        "lone sleep": lambda: tasks.sleep.si(request),
        "lone resume": lambda: with_callbacks(tasks.fail_once.si(request)),
        "lone replace": lambda: tasks.fan_out.si(request),
        "lone errbacks": lambda: with_errbacks(tasks.fail_once.si(request)),
        "lone crash limit": lambda: with_errbacks(tasks.always_die.si(request)),
        "lone children": lambda: tasks.send_child.si(request),
        "stock chain": lambda: celery.chain(work("first"), tasks.sleep.si(request), work("last")),
    }[way]()


def in_a_request(tenant, name, action):
    """Calls it with a tenant, and with a request id, traces and baggage that no other request has."""

    def view(_):
        out.record("request", request=name, **context.current())
        results.append(action())
        return HttpResponse()

    results = []
    sentry_sdk.new_trace()
    token = attach(baggage.set_baggage("request", name))
    with (
        schema_context(tenant),
        sentry_sdk.start_span(name=name),
        trace.get_tracer(__name__).start_as_current_span(name),
    ):
        RequestMiddleware(view)(RequestFactory().get("/"))
    detach(token)
    return results[0]


def has_failed(run):
    try:
        return run.status().state == "FAILURE"
    except UnknownRun:  # a lone task that no worker has taken yet
        return False


def make_tenants():
    call_command("migrate_schemas", shared=True, run_syncdb=True, verbosity=0)
    for tenant in TENANTS:
        Tenant.objects.create(schema_name=tenant)
        with connection.cursor() as cursor:
            cursor.execute(f"CREATE SCHEMA {tenant}")
    call_command("migrate_schemas", tenant=True, run_syncdb=True, verbosity=0)
    connection.set_schema_to_public()


if not setup.traces_main_process:
    start_opentelemetry()
make_tenants()

to_resume = []
for way in STEPS:
    for tenant, other in (TENANTS, TENANTS[::-1]):
        request = request_name(tenant, way)
        if way == "atomic":
            out.set(f"kill after_work {request}")
        sent = in_a_request(tenant, request, canvas_for(way, request).apply_async)
        out.record("sent", request=request, id=sent.id)
        if way.endswith("resume"):
            to_resume.append((other, Run(sent.id, app)))

for other, run in to_resume:
    until(partial(has_failed, run))
    in_a_request(other, f"resume-{run.id}", run.resume)
