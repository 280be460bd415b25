"""While an effect is in doubt, no later attempt of its link starts another write."""

from contextlib import suppress

import pytest
from celery import group
from celery.exceptions import Ignore

from celery_ckpt import InvalidAction
from celery_ckpt.appdb.alchemy import AlchemyDatabase
from celery_ckpt.engine import faults
from tests.support.kinds import on_each_store
from tests.support.lab import Crash
from tests.support.money_tasks import post

WAYS = [
    "effect",
    "block",
    "block in a loop",
    "called effect",
    "called block",
    "called atomic task",
    "replace",
    "stop",
    "end",
]


@pytest.fixture
def fallback(lab, payroll, make_books):
    """Returns a function that makes a second write, in the given way, and one that lists all writes."""
    books = make_books("sqlite")

    @lab.task(ckpt_atomic=books.engine)
    def whole(self):
        post(self.ckpt.connection, "voucher")

    @lab.task
    def write(self, way):
        return act(self, way)

    def act(task, way):
        if way == "effect":
            task.ckpt.effect("voucher", payroll.transfer, ("V",))
        elif way.startswith("block"):
            for _ in task.ckpt.iterate("vouchers", [1], key=int) if "loop" in way else [1]:
                task.ckpt.atomic("voucher", post, ("voucher",), using=books.engine)
        elif way.startswith("called"):
            whole() if "task" in way else write(way.split()[1])
        elif way == "replace":
            task.replace(payroll.pay.si("V"))
        elif way == "stop":
            raise Ignore

    return act, lambda: [*payroll.paid, *books.entries()]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("next_attempt", ["retry", "crash", "resume", "rewind"])
def test_whatever_branch_a_later_attempt_takes_it_parks(lab, payroll, fallback, next_attempt, way):
    act, writes = fallback

    def times_out(key):
        payroll.transfer(key, "T")
        if next_attempt != "crash":
            raise TimeoutError

    @lab.task(autoretry_for=(TimeoutError,) if next_attempt == "retry" else ())
    def settle(self):
        return act(self, way) if payroll.calls else self.ckpt.effect("transfer", times_out)

    if next_attempt == "crash":
        lab.crash_at("after_work", "transfer")
    run = lab.start(settle.s())
    if next_attempt in ("resume", "rewind"):
        run.resume() if next_attempt == "resume" else run.rewind("settle")
    assert (run.state, lab.link().doubt.effect, writes()) == ("PARKED", "transfer", ["T"])


@on_each_store
def test_the_fallback_runs_once_the_doubt_is_settled_and_a_sibling_is_not_held_up(lab, payroll, fallback):
    act, writes = fallback

    @lab.task(autoretry_for=(ZeroDivisionError,))
    def settle(self):
        return (
            act(self, "block")
            if self.request.retries or lab.link().attempts > 1
            else self.ckpt.effect("t", lambda key: 1 / 0)
        )

    run = lab.start(group(settle.s(), payroll.pay.s("B")))
    assert (run.state, writes()) == ("PARKED", ["B"])
    run.resolve("settle", "t", happened=False, attempt=2)
    assert (run.state, writes()) == ("SUCCESS", ["B", "voucher"])


@pytest.mark.parametrize(("way", "retries"), [("effect", False), ("end", False), ("effect", True)])
@pytest.mark.parametrize(("commits", "answer"), [(True, None), (False, None), (True, "posted journal"), (False, ...)])
def test_a_block_whose_database_cannot_say_whether_it_committed_stops_a_fallback(
    lab, fallback, make_books, monkeypatch, request, way, retries, commits, answer
):
    (act, writes), books = fallback, make_books("postgres")

    def cut_off(point, *_):
        if point == "in_transaction" and lab.link().attempts == 1:
            monkeypatch.setattr(AlchemyDatabase, "find", lambda *_: 1 / 0)
            end = books.engine.dialect.do_commit if commits else books.engine.dialect.do_rollback
            monkeypatch.setattr(books.engine.dialect, "do_commit", lambda connection: [end(connection), 1 / 0])

    @lab.task(autoretry_for=(ZeroDivisionError,))
    def settle(self):
        with suppress(() if retries else ZeroDivisionError):
            if not self.request.retries:
                return self.ckpt.atomic("post", post, ("journal",), using=books.engine)
        return act(self, way)

    faults.hooks.append(cut_off)
    request.addfinalizer(lambda: faults.hooks.remove(cut_off))
    run = lab.start(settle.s())
    assert (run.state, writes()) == ("PARKED", [])
    monkeypatch.undo()
    for wrong in (
        lambda: run.resolve("settle", "post", happened=not commits, value=... if commits else 1),
        lambda: run.rewind("settle", forget=[("settle", "post")]),
    ):
        with pytest.raises(InvalidAction):
            wrong()
    run.resume() if answer is None else run.resolve("settle", "post", happened=commits, value=answer)
    assert (run.get(), books.entries(), writes()) == ("posted journal", ["journal"], [])
    assert lab.engine.store.run_record("run").doubts == 0


@pytest.fixture
def branching(lab, payroll):
    """A transfer that raises `errors` in turn, and retries into a voucher. Each call that is not declined pays."""

    class Branching:
        errors, by_arguments, countdown = (), False, None

    def transfer(key):
        error, Branching.errors = Branching.errors[:1], Branching.errors[1:]
        if error != (PermissionError,):
            payroll.transfer(key, "T")
        for one in error:
            raise one

    @lab.task
    def settle(self, by_voucher=False):
        if by_voucher or (self.request.retries and not Branching.by_arguments):
            return self.ckpt.effect("voucher", payroll.transfer, ("V",))
        try:
            return self.ckpt.effect("transfer", transfer, not_applied=PermissionError)
        except OSError:
            raise self.retry(kwargs={"by_voucher": True} if Branching.by_arguments else None) from None

    Branching.task = settle
    return Branching


@on_each_store
def test_an_answer_to_a_doubt_whose_retry_is_queued_takes_the_body_back_to_the_effect(lab, payroll, branching):
    branching.errors = (TimeoutError,)
    lab.crash_at("after_commit")
    lab.abandon(branching.task.s(), run_id="run")
    assert (lab.link().state, lab.link().retries, lab.link().doubt.effect) == ("QUEUED", 1, "transfer")
    lab.run.resolve("settle", "transfer", happened=True, value="T", attempt=1)
    assert (lab.run.get(), payroll.paid) == ("T", "T")


@on_each_store
def test_arguments_from_a_retry_do_not_lead_past_an_effect_that_was_resolved_as_done(lab, payroll, branching):
    branching.errors, branching.by_arguments = (TimeoutError,), True
    run = lab.start(branching.task.s())
    run.resolve("settle", "transfer", happened=True, value="T", attempt=2)
    run.resume()
    assert (run.state, lab.link().parked_by, payroll.paid) == ("PARKED", "changed", "T")
    assert "rewind('settle')" in lab.link().error
    run.rewind("settle")
    assert (run.get(), payroll.paid) == ("T", "T")


def test_a_body_with_new_arguments_that_comes_back_to_the_resolved_effect_goes_on(lab, payroll):
    @lab.task
    def pages(self, page, tries=0):
        try:
            self.ckpt.effect(f"page {page}", lambda key: payroll.transfer(key, page) and page == "A" and 1 / 0)
        except ZeroDivisionError:
            raise self.retry(kwargs={"tries": tries + 1}) from None
        if page == "A":
            raise self.retry(args=("B",))

    run = lab.start(pages.s("A"))
    run.resolve("pages", "page A", happened=True, value=None, attempt=2)
    assert (run.state, payroll.paid) == ("SUCCESS", "AB")


@on_each_store
@pytest.mark.parametrize("by_arguments", [False, True])
def test_a_declined_effect_is_not_called_again_after_a_retry_has_paid_its_fallback(
    lab, payroll, branching, by_arguments
):
    branching.errors, branching.by_arguments = (PermissionError,), by_arguments
    run = lab.start(branching.task.s())
    assert run.get() == "V"
    run.rewind("settle")
    assert (run.state, lab.link().parked_by, payroll.paid) == ("PARKED", "changed", "V")
    run.rewind("settle", forget=[("settle", "transfer")])
    assert (run.state, payroll.paid) == ("SUCCESS", "TV")


def test_a_forgotten_effect_waits_for_a_later_one_that_is_in_doubt(lab, payroll):
    @lab.task
    def settle(self):
        self.ckpt.effect("wage", payroll.transfer, ("W",))
        return self.ckpt.effect("tip", lambda key: payroll.transfer(key, "T") and 1 / 0, lookup=lambda key: "T")

    run = lab.start(settle.s())
    run.rewind("settle", forget=[("settle", "wage")])
    assert (run.state, lab.link().doubt.effect, payroll.paid) == ("PARKED", "tip", "TW")
    run.resolve("settle", "tip", happened=True, value="T", attempt=2)
    assert (run.get(), payroll.paid) == ("T", "TWW")


def test_a_declined_effect_is_called_again_after_a_write_that_the_same_attempt_has_made(lab, payroll):
    @lab.task(autoretry_for=(PermissionError,))
    def settle(self):
        def transfer(key):
            if self.request.retries < 2:
                raise PermissionError
            payroll.transfer(key, "T")

        self.ckpt.effect(f"notice {self.request.retries}", payroll.transfer, ("N",))
        self.ckpt.effect("transfer", transfer, not_applied=PermissionError)

    assert (lab.start(settle.s()).state, payroll.paid) == ("SUCCESS", "NNNT")


@pytest.mark.parametrize("before", ["queued", "parked", "resumed"])
def test_a_fallback_that_was_resolved_as_done_keeps_the_first_branch_from_paying(lab, payroll, before):
    def times_out(key):
        payroll.transfer(key, "V")
        raise TimeoutError

    @lab.task(autoretry_for=(OSError,))
    def settle(self):
        if self.request.retries:
            return self.ckpt.effect("voucher", times_out)
        if not payroll.calls:
            raise ConnectionError
        return self.ckpt.effect("transfer", payroll.transfer, ("T",))

    if before == "queued":
        lab.crash_at("after_commit")
        lab.crash_at("after_commit")
        lab.abandon(settle.s(), run_id="run")
        with suppress(Crash):
            lab.engine.publisher.run_eagerly("run")
    else:
        lab.start(settle.s())
    assert (lab.link().state, lab.link().doubt.effect) == ("QUEUED" if before == "queued" else "PARKED", "voucher")
    if before == "resumed":
        lab.run.resume()
    lab.run.resolve("settle", "voucher", happened=True, value="V")
    lab.run.rewind("settle")
    assert (lab.link().parked_by, payroll.paid) == ("changed", "V")
    assert (lab.run.rerun("settle").changed, lab.run.get(), payroll.paid) == (True, "T", "TV")
