"""One failure fires its errbacks once."""

import pytest
from celery import chain as stock_chain
from celery import chord, group

from celery_ckpt import chain
from tests.support.kinds import on_each_store


@pytest.fixture
def tasks(lab):
    class Tasks:
        refunds, broken = [], {"a", "b"}

        @lab.task
        def work(self, name, *signals):
            for signal in signals:
                self.ckpt.wait_for(signal)
            if name in Tasks.broken:
                raise ValueError(name)

        @lab.task(bind=False)
        def refund(request, error, traceback, what="all"):
            Tasks.refunds.append((what, str(error)))

    return Tasks


SHAPES = {
    "around a group": lambda members, errback, t: [chain(group(members)).on_error(errback)],
    "of a chord's body": lambda members, errback, t: [chord(members, t.work.si("body").on_error(errback))],
    "of the link after": lambda members, errback, t: [group(members), t.work.si("after").on_error(errback)],
}


@on_each_store
@pytest.mark.parametrize("shape", SHAPES)
def test_a_sibling_that_wakes_again_and_again_repeats_no_errback(lab, tasks, shape):
    members = [tasks.work.si("a"), tasks.work.si("slow", "1", "2", "3")]
    run = lab.start(*SHAPES[shape](members, tasks.refund.s(), tasks))
    for signal in "12":
        run.signal(signal)
    run.cancel()
    run.signal("3")
    assert tasks.refunds == [("all", "a")]
    run.resume()
    assert tasks.refunds == [("all", "a")] * 2
    tasks.broken.clear()
    run.resume()
    assert (run.state, len(tasks.refunds)) == ("SUCCESS", 2)


def test_in_a_replacement(lab, tasks):
    @lab.task
    def fan(self):
        return self.replace(group(tasks.work.si("a"), tasks.work.si("slow", "1", "2")))

    run = lab.start(fan.s().on_error(tasks.refund.s()))
    run.signal("1"), run.signal("2")
    assert (run.state, tasks.refunds) == ("FAILURE", [("all", "a")])
    run.rewind("fan")
    assert len(tasks.refunds) == 2


@on_each_store
def test_a_later_failure_fires_only_the_errbacks_that_have_not_fired(lab, tasks):
    def watched(what, *members):
        return chain(group(members)).on_error(tasks.refund.s(what=what))

    work = tasks.work.si
    inner = group(watched("first", work("a"), work("fine")), watched("second", work("b", "1"), work("slow", "2")))
    run = lab.start(chain(inner).on_error(tasks.refund.s()))
    assert sorted(tasks.refunds) == [("all", "a"), ("first", "a")]
    run.signal("1"), run.signal("2")
    run.skip("work", value=None)
    assert sorted(tasks.refunds) == [("all", "a"), ("first", "a"), ("second", "b")]


@on_each_store
def test_a_stock_canvas_around_the_run_hears_of_a_failure_once(lab, tasks, monkeypatch):
    heard = []
    monkeypatch.setattr(type(lab.app.backend), "mark_as_failure", lambda _, id, *a, **k: heard.append(id))
    ours = chain(group(tasks.work.si("a"), tasks.work.si("slow", "1", "2")), run_id="run")
    ours.apply_async(task_id="outer", chain=[stock_chain(tasks.work.si("next"))])
    lab.run.signal("1"), lab.run.signal("2")
    assert heard.count("outer") == 1
    lab.run.resume()
    assert heard.count("outer") == 2


def test_a_new_failure_fires_beside_one_that_a_bulk_resume_has_left(lab, tasks):
    lost = lab.task(lambda self: object(), name="lost")
    lab.start(chain(group(tasks.work.si("a"), lost.s())).on_error(tasks.refund.s()))
    lab.cli("resume", "--state", "FAILURE", "--yes")
    assert (lab.link("lost").attempts, tasks.refunds) == (1, [("all", "a")] * 2)
