"""`step`, `result_of`, `progress`, and the rules that all boundaries share."""

import dataclasses
import gc
import weakref
from datetime import date, timedelta
from decimal import Decimal

import pytest
from celery import group
from celery.exceptions import SoftTimeLimitExceeded

from celery_ckpt import InvalidBoundary, UnstorableValue
from celery_ckpt.model.names import idempotency_key
from celery_ckpt.payload.digest import digest
from celery_ckpt.worker.current import current_execution
from tests.support.canvas_tasks import Invoice
from tests.support.kinds import on_each_store
from tests.support.waiting import until


@on_each_store
def test_a_step_runs_again_only_if_unfinished_changed_expired_or_rewound(lab):
    calls, argument = [], [1]

    def note(name, *_):
        calls.append(name)
        return (name, "x" * 600_000 * (name == "large"))

    @lab.task
    def work(self):
        kept = self.ckpt.step("kept", note, ("kept",), ttl=timedelta(hours=1))
        assert self.ckpt.step("large", note, ("large",)) == ["large", "x" * 600_000]
        self.ckpt.step("changed", note, ("changed", argument[0]))
        self.ckpt.step("expired", note, ("expired",), ttl=0)
        argument[0] = 2
        self.ckpt.step("unfinished", note, ("unfinished",))
        return repr(kept)

    lab.crash_at("after_work", "unfinished")
    assert lab.start(work.s()).get() == "['kept', '']"
    assert calls == ["kept", "large", *["changed", "expired", "unfinished"] * 2]
    lab.run.rewind("work")
    assert calls[8:] == ["kept", "large", "changed", "expired", "unfinished"]


def test_new_work_resets_the_crash_count_and_repeated_work_does_not(lab):
    @lab.task
    def work(self):
        self.ckpt.step("token", str, ttl=0)
        for name in "abcd":
            self.ckpt.step(name, str)

    for name in "abcd":
        lab.crash_at("after_record", name)
    lab.crash_at("after_record", "token")
    lab.crash_at("after_record", "token")
    assert (lab.start(work.s()).state, lab.link().attempts, lab.link().crashes) == ("FAILURE", 6, 3)


def test_a_cancel_stops_a_link_at_its_next_boundary_even_if_the_body_catches_everything(lab):
    calls = []

    @lab.task
    def work(self):
        self.ckpt.step("first", lambda: lab.run.cancel().changed)
        for name in ("second", "third"):
            try:
                self.ckpt.step(name, calls.append, (name,))
            except BaseException:
                calls.append("caught")

    assert (lab.start(work.s()).state, calls) == ("REVOKED", ["caught", "caught"])
    lab.run.resume()
    assert (lab.run.state, calls[2:], lab.link().retries, lab.link().crashes) == ("SUCCESS", ["second", "third"], 0, 0)


def test_a_soft_time_limit_that_strikes_in_a_write_comes_after_it(lab, monkeypatch):
    record, strikes = lab.engine.store.save_boundary, [SoftTimeLimitExceeded()]

    def struck(*args):
        if strikes:
            raise strikes.pop()
        return record(*args)

    monkeypatch.setattr(lab.engine.store, "save_boundary", struck)
    calls = []

    @lab.task
    def work(self):
        self.ckpt.step("a", calls.append, (1,))

    assert isinstance(lab.start(work.s()).result, SoftTimeLimitExceeded)
    lab.run.resume()
    assert (lab.run.state, calls) == ("SUCCESS", [1])


async def later():
    pass


MISUSES = {
    "used twice": lambda ckpt: [ckpt.step("a", str), ckpt.sleep("a", 0)],
    "inside another": lambda ckpt: ckpt.step("a", lambda: ckpt.step("b", str)),
    "1 to 200": lambda ckpt: ckpt.step("x" * 201, str),
    "name is text": lambda ckpt: ckpt.step(7, str),
    "without calling": lambda ckpt: ckpt.step("a", "result"),
    "not when awaited": lambda ckpt: ckpt.effect("a", later),
    "must be a tuple": lambda ckpt: ckpt.step("a", str, "abc"),
    "must be data": lambda ckpt: ckpt.step("a", str, (object(),)),
    "`ttl` is seconds": lambda ckpt: ckpt.step("a", str, ttl=-1),
    "`settle` is seconds": lambda ckpt: ckpt.effect("a", str, settle=float("nan")),
    "`lookup`": lambda ckpt: ckpt.effect("a", str, lookup=True),
    "`not_applied`": lambda ckpt: ckpt.effect("a", str, not_applied=ValueError()),
    "`every`": lambda ckpt: ckpt.iterate("a", [], key=str, every=0),
    "Sort them": lambda ckpt: ckpt.iterate("a", {1}, key=str),
    "finite numbers": lambda ckpt: ckpt.progress("half"),
    "No link named 'work'": lambda ckpt: ckpt.result_of("work"),
    "has ckpt_atomic": lambda ckpt: ckpt.connection,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_fails_the_link_and_says_why(lab, message):
    @lab.task
    def work(self):
        MISUSES[message](self.ckpt)

    with pytest.raises(InvalidBoundary, match=message):
        lab.start(work.s()).get()


def test_a_boundary_in_a_hook_or_of_another_kind_or_with_an_unstorable_value(lab):
    def hook(self, *_):
        self.ckpt.step("a", str)

    @lab.task(before_start=hook)
    def hooked(self):
        pass

    assert "from a hook" in str(lab.start(hooked.s(), run_id="hook").result)

    @lab.task
    def work(self):
        self.ckpt.step("a", str)
        self.ckpt.step("b", set)

    assert isinstance(lab.start(work.s()).result, UnstorableValue)

    @lab.task
    def work(self):
        self.ckpt.effect("a", pytest.fail)

    lab.run.resume()
    assert "was recorded as 'step'" in lab.run.status().reason


@on_each_store
def test_result_of_gives_only_what_a_link_waited_for(lab):
    @lab.task
    def give(self, value):
        return value

    @lab.task
    def fan(self):
        return self.replace(group(give.si(1), ask.si(["first", "fan", "fan/give"])))

    @lab.task
    def ask(self, names):
        found = []
        for name in names:
            try:
                found.append(self.ckpt.result_of(name))
            except InvalidBoundary:
                found.append("no")
        return found

    members = group(give.si("sibling").set(ckpt_name="sibling"), ask.si(["sibling"]))
    last = ask.si(["first", "sibling", "ask", "fan", "fan/give"])
    run = lab.start(give.si("one").set(ckpt_name="first"), members, fan.si(), last)
    assert run.get() == ["one", "sibling", ["no"], [1, ["one", "no", "no"]], 1]


@on_each_store
def test_progress_shows_the_latest_figure_while_the_link_runs(lab):
    @lab.task
    def work(self):
        for done in range(1000):
            self.ckpt.progress(done, 2000)
        until(lambda: lab.link().progress == (999, 2000))
        self.ckpt.progress(0.5)

    assert (lab.start(work.s()).get(), lab.link().progress) == (None, (0.5, None))


def test_called_as_a_function_everything_calls_through(lab):
    @lab.task
    def work(self):
        self.ckpt.progress(1)
        self.ckpt.sleep("nap", 0)
        items = list(self.ckpt.iterate("loop", lambda last: [last], key=str))
        return self.ckpt.step("a", max, (1, 2)), len(self.ckpt.effect("a", str)), items

    assert work() == (2, 36, [None])
    with pytest.raises(InvalidBoundary, match="needs a run"):
        work.ckpt.wait_for("approval")


def test_the_items_of_a_map_have_boundaries_of_their_own(lab):
    paid = []

    @lab.task
    def pay(self, invoice):
        self.ckpt.effect("pay", lambda key: paid.append(invoice))
        return invoice

    lab.crash_at("after_record", "1/pay")
    assert (lab.start(pay.map("abc")).get(), paid) == (list("abc"), list("abc"))


@dataclasses.dataclass
class Point:
    amount: Decimal


def test_digests_and_keys_are_a_stored_format():
    stored = "abace71f6260d0cfbb590d6b2b08d82e90cd958a3e73510ea30eef779abaeee7"
    assert digest({"b": (1, Decimal("1.10")), 3: date(2026, 1, 2)}) == stored
    assert digest({"3": date(2026, 1, 2), "b": [1, Decimal("1.1")]}) == stored
    assert digest(Point(Decimal(1))) == digest(Invoice(amount=1)) == digest({"amount": Decimal(1)})
    assert len({digest(value) for value in (1, "1", True, 1.0, Decimal(1), b"1", [1], None)}) == 8
    assert (
        idempotency_key("default", "recon:2026-12-24", "pay", "invoice:7", 1) == "35985b05-03e9-57a0-b10d-267850c5e8ee"
    )


def test_a_link_that_has_used_its_context_is_freed_without_the_garbage_collector(lab):
    executions = []

    @lab.task
    def work(task):
        executions.append(weakref.ref(current_execution.get()))
        return task.ckpt.step("one", int)

    gc.disable()
    try:
        assert lab.start(work.si(), work.si()).get() == 0
        assert [execution() for execution in executions] == [None, None]
    finally:
        gc.enable()
