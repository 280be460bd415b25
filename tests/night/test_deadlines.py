from datetime import datetime, timedelta, timezone

import pytest
from celery.exceptions import TaskRevokedError

from celery_ckpt import InvalidChain, chain, group, signals
from celery_ckpt.model.records import Notice
from celery_ckpt.testing.sandbox import Sandbox
from tests.support.kinds import on_each_store

HOUR = timedelta(hours=1)


@pytest.fixture
def sandbox(lab, shop):
    made = Sandbox(lab.app)
    yield made
    made.close()


@pytest.fixture
def overdue():
    heard = []

    def hear(run_id, **_):
        heard.append(run_id)

    signals.run_overdue.connect(hear)
    yield heard
    signals.run_overdue.disconnect(hear)


def test_a_late_run_is_overdue_once_and_goes_on(lab, shop, sandbox, overdue):
    late = sandbox.run(shop.awaited("A", deadline=HOUR), run_id="late").run
    timely = sandbox.run(shop.payout("B", deadline=HOUR, retention=0), run_id="timely").run
    assert (late.status().overdue, lab.cli("ls", "--stuck", "--json")) == (False, [])
    for _ in range(2):
        sandbox.advance(HOUR)
    assert (late.status().overdue, timely.status().overdue, overdue) == (True, False, ["late"])
    assert [run["id"] for run in lab.cli("ls", "--stuck", "--json")] == ["late"]
    assert 'celery_ckpt_overdue_runs{ckpt_namespace="default",namespace="default",state="WAITING"} 1.0' in lab.cli(
        "metrics"
    )
    assert ", overdue" in lab.cli("show", "late")
    shop.answer("A", run_id="late")
    assert (late.get(), late.status().overdue, lab.cli("ls", "--stuck", "--json")) == ("A", True, [])
    assert "timely" in lab.cli("prune", "--dry-run")


def test_a_deadline_cancels_with_its_children_and_only_a_resume_lifts_that(lab, shop, sandbox):
    members = group(shop.awaited("A").on_error(shop.errback.s("member")), shop.awaited("B", run_id="child"))
    canvas = chain(shop.post.s("X"), members, shop.report.s())
    options = {"deadline": 60, "on_deadline": "cancel", "undo_on_failure": True}
    run = sandbox.run(canvas.set(**options).on_error(shop.errback.s("run")), run_id="run").run
    sandbox.advance(HOUR)
    assert (run.state, shop.run("child").state, shop.errors) == ("REVOKED", "REVOKED", [("run", "RunOverdue")])
    with pytest.raises(TaskRevokedError, match="at its deadline"):
        run.get()
    shop.answer("A")
    run.rewind("fetch")
    canvas.apply_async(run_id="run")
    assert (run.state, shop.calls("pay", "reverse")) == ("REVOKED", [])
    run.resume()
    shop.answer("B", run_id="child")
    sandbox.advance(HOUR)
    assert (run.get(), len(shop.errors)) == (["A", "B"], 1)


@on_each_store
def test_no_link_starts_after_a_deadline_that_cancels_and_an_undo_lifts_it(lab, shop):
    run = lab.start(shop.payout("A"), deadline=datetime.now(timezone.utc) - HOUR, on_deadline="cancel")
    assert (run.state, run.status().overdue, shop.log) == ("REVOKED", True, [])
    run.undo()
    assert (run.state, run.status().overdue, run.status().deadline) == ("UNDONE", False, None)
    run.redo()
    assert run.get() == "A"


def test_a_run_that_ends_late_before_anyone_has_looked_is_still_overdue(lab, shop, overdue):
    run = lab.start(shop.payout("A"), deadline=0)
    assert (run.get(), run.status().overdue, overdue) == ("A", True, ["run"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deadline": datetime.fromisoformat("2030-01-01")}, "naive"),
        ({"deadline": datetime.max.replace(tzinfo=timezone.utc)}, "out of range"),
        ({"deadline": "06:00"}, "aware datetime"),
        ({"deadline": 1_900_000_000}, "10 years"),
        ({"deadline": -HOUR}, "aware datetime"),
        ({"deadline": float("nan")}, "aware datetime"),
        ({"on_deadline": "cancel"}, "needs 'deadline'"),
        ({"deadline": 5, "on_deadline": "stop"}, "'warn' or 'cancel'"),
        ({"dead_line": 5}, "Did you mean 'deadline'"),
        ({"exclusive": 7}, "is text"),
        ({"if_busy": "raise"}, "needs 'exclusive'"),
        ({"undo_on_failure": "yes"}, "True or False"),
    ],
)
def test_a_bad_run_option_is_refused_and_nothing_is_stored(lab, shop, options, message):
    with pytest.raises(InvalidChain, match=message):
        lab.start(shop.payout("A"), **options)
    assert lab.cli("ls", "--json") == []


def test_an_errback_for_a_deadline_that_is_sent_again_has_the_same_id(lab, shop, sandbox):
    ids = []

    @lab.app.task(name="note", shared=False, bind=True)
    def note(task, _task_id):
        ids.append(task.request.id)

    run = sandbox.run(shop.awaited("A", deadline=60, on_deadline="cancel").on_error(note.s()), run_id="run").run
    sandbox.advance(HOUR)
    notice = Notice("overdue", run.status().revision, "", 0.0)
    run.resume()
    shop.answer("A")
    for step in lab.engine.publisher.notice_steps("run", notice, in_pool=True):
        step()
    assert (len(ids), len(set(ids))) == (2, 1)
