"""An app as a user would write it. Each line that is marked `# wrong` must be an error, and no other."""

from datetime import timedelta
from typing import Any

from celery import Celery
from typing_extensions import assert_type

from celery_ckpt import CheckpointTask, LinkContext, Run, chain, chord, count_runs, find_runs, group

app = Celery("bank")


class Careful(CheckpointTask):
    ckpt_on_crash = "park"
    ckpt_ttl = timedelta(minutes=5)
    ckpt_call_apply_async = True


def transfer(key: str, amount: int) -> str:
    return f"{key} {amount}"


def pay_once(ckpt: LinkContext, amount: int) -> str:
    return ckpt.effect("transfer", transfer, (amount,), settle=timedelta(seconds=5))


@app.task(base=CheckpointTask, bind=True, ckpt_max_crashes=2)
def pay(self: CheckpointTask, amounts: list[int]) -> str:
    assert_type(self.ckpt.key, str)
    assert_type(self.ckpt.step("total", lambda: len(amounts)), int)
    for amount in self.ckpt.iterate("amounts", amounts, key=str):
        assert_type(amount, int)
    self.ckpt.setp("total")  # wrong
    self.ckpt.sleep("nap", "long")  # wrong
    self.update_state(state="PROGRESS", meta={"done": 1})
    if not amounts:
        raise self.retry(countdown=1)
    return pay_once(self.ckpt, 1)


@app.task(base=Careful)
def report(results: list[str]) -> int:
    return len(results)


def send(task: CheckpointTask) -> Any:
    run = chain(task.s([1]), task.s().set(ckpt_name="again")).apply_async(run_id="night", fuse=True)
    assert_type(run, Run)
    assert_type(chain(task.s()).set(run_id="night").on_error(task.s()).delay(), Run)
    piped: Run = (chain(task.s()) | task.s()).apply_async(run_id="night")
    (task.s() | task.si()).apply_async(run_id=piped.id)
    task.s().set(run_id="one").delay()
    assert_type(group(task.s([n]) for n in range(3)).apply_async(run_id="many").completed_count(), int)
    assert_type(chord([task.s()], task.s()).apply_async(run_id="all"), Run)
    assert_type(chord(group(task.s(), task.s()))(task.s(), run_id="all"), Run)
    assert_type(run.status().links[0].attempts, int)
    task.apply_async(([1],), run_id="one")
    pay.apply_async(([1],), run_id="one")  # decorated
    chain(pay.s([1]), report.s()).delay()  # decorated
    assert_type(next(find_runs(app, tags={"customer": "7"}, state="FAILURE")).progress().done, int)
    assert_type(count_runs(app, task=task)["FAILURE"], int)
    assert_type(run.signal("approval", True, link="pay").delivered_to, tuple[str, ...])
    find_runs(app, tags={"customer": 7})  # wrong
    run.resume(why="it is fixed")  # wrong
    return run.get(timeout=5) if run.status == "SUCCESS" else run.parent
