"""Real workers, real signals, and effects counted at a bank and in the books."""

import os
import random
import signal
from collections import Counter

import pytest
from celery import group

from celery_ckpt import RunParked, chain
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import until


@pytest.mark.parametrize(
    ("store", "database", "how"),
    [("postgres", "mariadb", "keys"), ("redis", "postgres", "lookup"), ("sqlite", "sqlite", "lookup")],
)
def test_hundreds_of_journals_and_payments_happen_once_under_kills(
    make_site, make_books, make_bank, store, database, how
):
    site, books, bank = (
        make_site(store, ckpt_max_crashes=20),
        make_books(database),
        make_bank(honours_keys=how == "keys"),
    )
    entries, dice = [f"{number:03}" for number in range(300)], random.Random(store)
    for entry, point in zip(
        dice.sample(entries, 8), ["after_intent", "in_transaction", "after_work", "after_record"] * 2, strict=True
    ):
        site.out.set(f"kill child {point} {'ab'[int(entry) // 150]} post:{entry}")
    for entry, point in zip(dice.sample(entries, 6), ["after_intent", "after_work", "after_record"] * 2, strict=True):
        site.out.set(f"kill child {point} {'ab'[int(entry) // 150]} pay:{entry}")
    worker = site.worker(concurrency=3)
    halves = {"a": entries[:150], "b": entries[150:]}
    run = chain(
        group(
            site.tasks.book_and_pay.s(books.url, bank.url, how, half).set(ckpt_name=name)
            for name, half in halves.items()
        )
    ).delay()
    # And whole workers, at whatever they are doing.
    for count in (80, 200):
        until(lambda count=count: len(bank.payments) >= count, timeout=120)
        worker.kill()
        worker = site.worker(concurrency=3)

    assert run.get(timeout=120) == [150, 150]
    assert books.entries() == entries
    assert bank.paid() == Counter(entries)
    assert len(site.out.effects("killed")) >= 10


@pytest.mark.parametrize(("point", "happened"), [("after_work", True), ("after_intent", False)])
def test_with_no_lookup_a_kill_during_the_payment_parks_and_shows_the_key(site, make_bank, point, happened):
    bank = make_bank()
    site.worker()
    site.out.set(f"kill child {point} pay pay:one")
    run = chain(site.tasks.pay.s(bank.url, "neither")).delay()
    error, key = stopped(run), link_of(run, "pay").doubt.key
    assert isinstance(error, RunParked)
    assert key in str(error)
    assert bool(bank.receipt(key)) == happened
    run.resolve("pay", "pay:one", happened=happened, **({"value": bank.receipt(key)} if happened else {}))
    assert [result(run)] == bank.payments == [{"key": key, "invoice": "one"}]


def test_a_payment_that_times_out_and_lands_late_is_not_made_again(site, make_bank):
    bank = make_bank()
    bank.open.clear()
    site.worker()
    run = chain(site.tasks.pay.s(bank.url, "lookup", timeout=0.2, settle=4)).delay()
    until(lambda: run.state == "WAITING")
    bank.open.set()
    assert [result(run)] == bank.payments
    assert bank.lookups == [None, bank.payments[0]]


@pytest.mark.parametrize(
    ("database", "point", "task"),
    [
        ("postgres", "in_transaction", "book"),
        ("mysql", "in_transaction", "book"),
        ("sqlite", "after_intent", "book"),
        ("mariadb", "in_transaction", "careful_book"),
        ("postgres", "after_intent", "careful_book"),
    ],
)
def test_a_frozen_attempt_that_thaws_adds_no_rows(make_site, make_books, database, point, task):
    site, books = make_site("redis"), make_books(database)
    site.two_workers()
    site.out.set(f"freeze {point} {task} post")
    run = chain(getattr(site.tasks, task).s(books.url)).delay()
    [frozen] = until(lambda: site.out.effects("frozen"))
    if task == "careful_book":
        assert isinstance(stopped(run), RunParked)
        run.skip(task, value="by hand")
    outcome = (result(run), books.entries())
    assert outcome == (("by hand", []) if task == "careful_book" else ("posted one", ["one"]))
    os.killpg(os.getpgid(frozen["pid"]), signal.SIGCONT)
    until(lambda: any("lost its lease" in worker.logs() for worker in site.workers))
    assert (result(run), books.entries()) == outcome


@pytest.mark.parametrize(
    ("database", "idle"), [("postgres", "before a statement"), ("mariadb", "before the commit"), ("postgres", "always")]
)
def test_a_block_that_the_server_ends_for_idling_counts_as_a_crash(make_site, make_books, database, idle):
    site, books = make_site(ckpt_max_crashes=2), make_books(database)
    site.worker()
    # The step before the block wipes out this crash, so the block's first is not the second in a row.
    site.out.set("kill child after_claim book_slowly")
    run = chain(site.tasks.book_slowly.s(books.url, idle)).delay()
    if idle == "always":
        assert ("idle for ckpt_lease" in str(stopped(run)), books.entries()) == (True, [])
    else:
        assert (result(run), books.entries(), link_of(run, "book_slowly").retries) == ("posted one", ["one"], 0)
    assert len(site.out.effects("block")) == 2


def test_a_loop_resumes_at_its_cursor_and_progress_resets_the_crash_count(site):
    deaths = [150, 250, 350, 650]
    for item in deaths:
        site.out.set(f"die at {item}")
    site.worker()
    run = chain(site.tasks.add_up.s(1000, die_at=deaths)).delay()
    assert isinstance(stopped(run), ValueError)
    site.out.set("fixed")
    run.resume()
    assert result(run) == sum(range(1000))
    repeated = [
        item for item, count in Counter(effect["item"] for effect in site.out.effects("item")).items() if count > 1
    ]
    assert repeated == [item for death in deaths for item in range(death - 50, death)]


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_a_warm_shutdown_hands_a_loop_over_at_no_cost(site, pool):
    first = site.worker(pool=pool)
    run = chain(site.tasks.add_up.s(5000, every=3, pause=0.05)).delay()
    until(site.out.effects)
    first.kill("SIGTERM")
    assert first.container.wait() == 0
    assert "handed over" in [entry.action for entry in run.history()]
    site.worker()
    until(lambda: site.out.effects()[-1]["worker"] != first.name())
    run.cancel()
    stopped(run)
    items, link = [effect["item"] for effect in site.out.effects()], link_of(run, "add_up")
    assert (items, len(items) % 3, link.crashes, link.retries) == (list(range(len(items))), 0, 0, 0)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_waiting_run_holds_no_slot_and_outlives_the_broker_and_the_workers(make_site, store):
    site = make_site(store)
    worker = site.worker()
    waits = [{}, {"timeout": 2 * LEASE}, {"nap": 2 * LEASE}]
    runs = [chain(site.tasks.approve.s(**wait), site.tasks.show.s()).delay() for wait in waits]
    assert result(site.chain("a").delay()) == ["a"]
    assert runs[0].state == "WAITING"
    worker.kill()
    runs[0].signal("approval", "yes", subject="invoice 7")
    site.broker.wipe()
    site.worker()
    assert [result(run) for run in runs] == ["'yes'", "'WaitTimeout'", "'rested'"]
    for run in runs:
        link = link_of(run, "approve")
        assert (link.attempts, link.retries, link.crashes) == (2, 0, 0)
    history = runs[2].history()
    assert (history[-1].when - history[1].when).total_seconds() >= 2 * LEASE


def test_failures_and_retries_leave_no_garbage_in_a_worker(site):
    site.worker()
    before = result(site.tasks.count_tracebacks.delay())
    for _ in range(5):
        stopped(site.chain("a", a={"fail_until": "fixed", "error": "in a handler"}).delay())
        result(chain(site.tasks.retrying.s(0, 2)).delay())
    assert result(site.tasks.count_tracebacks.delay()) <= before + 1


def test_waits_and_dropped_messages_leave_no_garbage_in_a_worker(site):
    worker = site.worker()
    before = result(site.tasks.count_tracebacks.delay())
    for _ in range(5):
        run = chain(site.tasks.approve.s()).delay()
        until(lambda run=run: run.state == "WAITING")
        site.app.send_task("tests.count", (0,), headers={"ckpt": "damaged"})
    # The pool keeps the last outcome.
    assert result(site.tasks.count_tracebacks.delay()) <= before + 1
    assert worker.logs().count("is dropped") == 5
