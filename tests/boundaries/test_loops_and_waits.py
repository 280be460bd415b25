"""`iterate`, `wait_for` and signals."""

from decimal import Decimal

import pytest
from celery import group

from celery_ckpt import InvalidAction, UnstorableValue, WaitTimeout
from celery_ckpt.store.redis.view import RedisRunView
from tests.support.kinds import on_each_store
from tests.support.waiting import until


def looping(lab, items, seen, fail_at):
    @lab.task
    def work(self):
        loop = self.ckpt.iterate("items", items, key=lambda item: item, every=2, state=Decimal(0))
        for item in loop:
            if item in fail_at:
                fail_at.remove(item)
                raise ValueError(item)
            seen.append(item)
            loop.state += item
        if "end" in fail_at:
            fail_at.remove("end")
            raise ValueError
        return loop.state

    return lab.start(work.s())


@on_each_store
def test_a_loop_parks_if_its_done_part_has_changed_and_takes_what_is_added_after(lab):
    items, seen = [1, 2, 3, 4, 5], []
    run = looping(lab, items, seen, [4, "end"])
    assert lab.link().progress == (2, 5)
    items.insert(0, 9)
    run.resume()
    assert (run.state, seen) == ("PARKED", [1, 2, 3])
    items.append(items.pop(0))
    run.resume()
    run.resume()
    assert (run.get(), seen) == (24, [1, 2, 3, 3, 4, 5, 9])
    run.rewind("work")
    assert (run.get(), seen[7:]) == (24, items)


def test_a_loop_over_a_function_gets_its_last_key(lab):
    asked, seen = [], []
    run = looping(lab, lambda last: asked.append(last) or range((last or 0) + 1, 6), seen, [4, "end"])
    run.resume()
    run.resume()
    assert (run.get(), asked, seen) == (15, [None, 2], [1, 2, 3, 3, 4, 5])


def test_a_loop_stops_at_its_next_save_on_cancel_and_loops_nest(lab):
    seen = []

    @lab.task
    def work(self):
        for row in self.ckpt.iterate("rows", "ab", key=str):
            for cell in self.ckpt.iterate(f"cells:{row}", "123", key=str, every=2):
                seen.append(row + cell)
                if len(seen) == 4:
                    lab.run.cancel()

    assert (lab.start(work.s()).state, seen[-1]) == ("REVOKED", "b2")
    lab.run.resume()
    assert seen == ["a1", "a2", "a3", "b1", "b2", "b3"]


def test_a_state_that_would_come_back_changed_is_refused(lab):
    @lab.task
    def work(self):
        loop = self.ckpt.iterate("items", [1], key=int, state={})
        for item in loop:
            loop.state[item] = "an int as key"

    assert isinstance(lab.start(work.s()).result, UnstorableValue)


@pytest.fixture
def approve(lab):
    @lab.task
    def approve(self, subject="invoice", timeout=None):
        return self.ckpt.wait_for("approval", subject=subject, timeout=timeout)

    return approve


@on_each_store
def test_signals_that_are_early_repeated_or_about_something_else(lab, approve):
    subject = {"invoice": 7, "amount": Decimal("1.10")}
    run = lab.start(approve.si(subject), approve.si("second"))
    assert (run.state, run.ready(), lab.link().awaits.subject) == ("WAITING", False, subject)
    assert "waits for the signal 'approval'" in run.status().reason
    assert run.signal("approval", "early", subject="second").runs == ()
    run.signal("approval", "for no subject")
    run.signal("other", subject=subject)
    assert (run.state, lab.link().attempts) == ("WAITING", 1)
    assert run.signal("approval", "yes", subject=subject).runs == ("approve", "approve#2")
    assert (run.get(), lab.link("approve#2").attempts) == ("early", 1)
    assert not run.signal("approval", "yes", subject=subject).changed
    with pytest.raises(InvalidAction, match="first one stands"):
        run.signal("approval", "no", subject=subject)
    with pytest.raises(InvalidAction, match="has ended"):
        run.signal("new")
    run.rewind("approve#2")
    assert run.state == "WAITING"
    run.signal("approval", "anew", subject="second")
    assert run.get() == "anew"


@on_each_store
def test_a_late_signal_does_not_undo_a_timeout(lab, approve):
    run = lab.start(approve.si(timeout=0.2))
    until(lambda: lab.link().due_at.timestamp() < lab.engine.store.backend.now())
    run.signal("approval", "late", subject="invoice")
    assert isinstance(run.result, WaitTimeout)
    run.resume()
    assert isinstance(run.result, WaitTimeout)


@on_each_store
def test_a_signal_between_the_look_and_the_wait_is_not_missed(lab, approve, monkeypatch):
    finish = lab.engine.store.complete

    def signal_first(run_id, link, token, outcome, grace, **more):
        if outcome.state == "WAITING":
            lab.run.signal("approval", "yes", subject="invoice")
        return finish(run_id, link, token, outcome, grace, **more)

    monkeypatch.setattr(lab.engine.store, "complete", signal_first)
    assert lab.start(approve.si()).result == "yes"


def test_a_signal_wakes_every_link_that_waits_for_it_and_does_not_lift_a_cancel(lab, approve):
    run = lab.start(group(approve.si(), approve.si()))
    run.cancel()
    run.signal("approval", 1, subject="invoice")
    assert run.state == "REVOKED"
    run.resume()
    assert run.get() == [1, 1]


def test_an_approval_does_not_carry_over_to_another_subject(lab):
    amounts = [11, 11, 10, 10]

    @lab.task
    def pay(self):
        amount = amounts.pop()
        self.ckpt.wait_for("approval", subject=amount)
        assert amount == 11

    run = lab.start(pay.s())
    run.signal("approval", subject=10)
    run.resume()
    assert (run.state, lab.link().awaits.subject) == ("WAITING", 11)


@on_each_store
def test_a_name_that_was_used_before_the_cursor_is_still_used_twice(lab):
    paid = []

    @lab.task
    def work(self):
        for item in self.ckpt.iterate("items", "ab", key=str):
            self.ckpt.wait_for("approval")
            paid.append(item)

    lab.start(work.s()).signal("approval")
    lab.run.resume()
    assert (paid, "used twice" in str(lab.run.result)) == (["a"], True)


def test_a_tuple_for_a_key_comes_back_as_one(lab):
    @lab.task
    def work(self):
        rows = [(1, "a"), (1, "b")]
        return list(self.ckpt.iterate("rows", lambda last: [row for row in rows if row > (last or ())], key=tuple))

    lab.crash_at("after_record", "rows")
    assert lab.start(work.s()).get() == [[1, "b"]]


def test_a_rewind_drops_an_approval_that_an_earlier_subject_used(lab):
    amounts = [10, 11, 10, 10]

    @lab.task
    def pay(self):
        self.ckpt.wait_for("approval", subject=amounts.pop())
        raise ValueError

    run = lab.start(pay.s())
    run.signal("approval", subject=10)
    run.resume()
    run.rewind("pay")
    assert (run.state, lab.link().awaits.subject) == ("WAITING", 10)


@pytest.mark.parametrize("lab", ["redis"], indirect=True)
@pytest.mark.parametrize("value", [True, ["not", "a subject"]])
def test_a_status_that_is_read_while_the_signal_comes_does_not_take_its_value_for_the_wait(lab, monkeypatch, value):
    run = lab.start(lab.task(lambda self: self.ckpt.wait_for("go"), name="gate").s())
    boundaries = RedisRunView.boundaries

    def signal_first(view, keys):
        monkeypatch.undo()
        run.signal("go", value)
        return boundaries(view, keys)

    monkeypatch.setattr(RedisRunView, "boundaries", signal_first)
    [link] = run.status().links
    assert (link.state, link.awaits, run.get()) == ("WAITING", None, value)
