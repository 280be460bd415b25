"""Late workers, stores that go back, and workers of another release, with payments counted at the bank."""

import shutil
import signal

import pytest
from celery import group

from celery_ckpt import RunParked, RunStopped, chain
from celery_ckpt.store.sql import tables
from tests.support.servers.redis import DurableRedis
from tests.support.servers.sql import Postgres
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import holds, until


def has_given_up(worker):
    return until(lambda: "lost its lease" in worker.logs())


# No test here freezes a worker on SQLite: its heartbeat might hold the one write lock, and stop everyone.
@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis"])
def test_a_worker_that_thaws_after_its_intent_does_not_call(make_site, make_bank, store):
    site, bank = make_site(store), make_bank()
    late = site.worker()
    site.out.set("freeze after_intent pay pay:one")
    run = chain(site.tasks.pay.s(bank.url, "lookup", settle=0)).delay()
    until(lambda: site.out.effects("frozen"))
    site.worker()
    result(run)
    late.kill(signal=signal.SIGCONT.name)
    has_given_up(late)
    assert bank.paid() == {"one": 1}


def test_one_that_is_late_and_still_holds_the_link_calls_once_and_settle_counts_from_then(make_site, make_bank):
    site, bank = make_site("redis", ckpt_lease=60), make_bank()
    worker = site.worker()
    bank.open.clear()
    site.out.set("freeze after_intent pay pay:one")
    run = chain(site.tasks.pay.s(bank.url, "lookup", settle=5)).delay()
    until(lambda: site.out.effects("frozen"))

    def intent():
        return site.store.boundaries(run.id, [("pay", "pay:one")])["pay", "pay:one"]

    first = intent()
    assert first.until > first.at + 5
    until(lambda: site.store.backend.now() > first.until - 5)
    worker.kill(signal=signal.SIGCONT.name)
    assert until(lambda: intent().at > first.at and intent()).until > first.until
    bank.open.set()
    result(run)
    assert (bank.paid(), link_of(run, "pay").attempts) == ({"one": 1}, 1)


@pytest.mark.parametrize("place", ["after_claim a", "task_prerun"])
def test_a_worker_that_thaws_after_its_claim_does_not_start_the_body(make_site, place):
    site = make_site("redis")
    late = site.worker()
    site.out.set(f"freeze {place}")
    run = site.chain("a", task="careful").delay()
    until(lambda: site.out.effects("frozen"))
    site.worker()
    assert isinstance(stopped(run), RunParked)
    run.rerun("a", attempt=1)
    result(run)
    late.kill(signal=signal.SIGCONT.name)
    has_given_up(late)
    assert len(site.out.effects("a")) == 1


@pytest.mark.parametrize("kind", [Postgres, DurableRedis])
def test_a_worker_that_outlives_a_restore_marks_the_store_before_anything_is_paid_again(
    make_site, own, make_bank, kind
):
    server, banks = own(kind()), {how: make_bank() for how in ("lookup", "neither")}
    site, backup = make_site(None, **server.new_store()), server.folder.with_suffix(".backup")
    runs = {how: chain(site.tasks.pay.s(bank.url, how)).delay() for how, bank in banks.items()}
    server.stop()
    shutil.copytree(server.folder, backup)
    server.start()
    worker = site.worker()
    for run in runs.values():
        result(run)
    server.stop()
    for path in [path for path in server.folder.iterdir() if path.is_dir()]:
        owner = path.stat()
        shutil.rmtree(path)
        (backup / path.name).rename(path)
        for restored in (path, *path.rglob("*")):
            shutil.chown(restored, owner.st_uid, owner.st_gid)
    shutil.rmtree(backup)
    server.start()

    result(runs["lookup"])
    assert isinstance(stopped(runs["neither"]), RunParked)
    assert [bank.paid() for bank in banks.values()] == [{"one": 1}] * 2
    assert "The store has gone back" in worker.logs()


def test_a_worker_hears_from_its_pool_of_a_write_that_was_lost_after_its_last_pulse(make_site):
    site = make_site("redis", ckpt_lease=60)
    worker = site.worker()
    run = site.chain("a", a={"gate": "go"}).apply_async(run_id="lost")
    until(site.out.effects)
    with site.frozen(worker.container.pid):
        site.out.set("go")
        result(run)
        until(lambda: "succeeded in" in worker.logs())
        site.store.erase(run.id)
    until(lambda: site.store.backend.restore_mark().is_set)


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_worker_of_format_1_is_reported(make_site, store):
    site = make_site(store, ckpt_sweep_interval=0.05)
    worker, backend = site.two_workers()[0], site.store.backend

    def beats_as_format_1_did():
        if store == "redis":
            with backend.server.client() as client:
                client.hset(backend.keys.meta, "pulse", repr(backend.now()))
        else:
            with backend.database.transaction("write") as connection:
                connection.execute(tables.pulses.delete().filter_by(slot=7))
                connection.execute(tables.pulses.insert(), {"slot": 7, "at": backend.database.now(connection)})
        return "of format 1, is alive" in worker.logs()

    holds(lambda: "ERROR" not in worker.logs(), LEASE / 2)
    until(beats_as_format_1_did)


def test_a_rewind_over_a_longer_list_under_kills(make_site, make_bank, tmp_path):
    site, bank, file = make_site("postgres"), make_bank(), tmp_path / "invoices"
    site.worker(concurrency=2)
    file.write_text("B C D")
    run = chain(site.tasks.pay_listed.s(bank.url, str(file))).delay()
    result(run)
    file.write_text("A D C B")
    for place in ("after_raise pay_listed", "after_commit pay_listed", "after_work pay_listed_pay_one#4 pay:A"):
        site.out.set(f"kill child {place}")
    run.rewind("pay_listed")
    assert [payment["invoice"] for payment in result(run)] == list("ADCB")
    assert (bank.paid(), len(site.out.effects("killed"))) == (dict.fromkeys("ABCD", 1), 3)


def test_one_failure_is_refunded_once_while_a_sibling_sleeps_crashes_and_retries(site):
    site.worker(concurrency=2)
    visit = site.tasks.visit.si
    sibling = chain(visit(name=way, how=way) for way in ("sleep", "crash", "retry")) | visit(name="last", how="sleep")
    run = chain(group(visit(name="fail", how="fail"), sibling)).on_error(site.tasks.errback.s()).delay()
    until(lambda: sum(link.state == "SUCCESS" for link in run.status().links) == 4)
    until(lambda: site.out.effects("errback") and not site.store.run_record(run.id).notices)
    assert len(site.out.effects("errback")) == 1


def test_a_plain_link_that_raises_ignore_or_reject_ends_its_run(site):
    site.worker()
    plain = site.tasks.plain_visit.si
    ignored, rejected = (
        chain(plain(name=how, how=how), plain(name="next"), allow_plain=True).delay() for how in ("ignore", "reject")
    )
    assert isinstance(stopped(ignored), RunStopped)
    stopped(rejected)
    assert (ignored.state, rejected.state, len(site.out.effects())) == ("IGNORED", "FAILURE", 2)
    # A stock task's `replace` raises Ignore too.
    replaces = site.tasks.stock_become.s(canvas=site.tasks.stock_node.s(name="new"))
    assert result(chain(replaces, allow_plain=True).delay()) == "new"


def test_one_whose_worker_cannot_say_so_is_listed_as_stuck(make_site):
    site = make_site(ckpt_lease=0.1, ckpt_resend_after=0.01)
    run = chain(site.tasks.plain_visit.si(name="a"), allow_plain=True).delay()
    site.broker.wipe()
    until(lambda: run.id in site.command("ckpt", "ls", "--stuck").output)
    assert "If it was lost, rerun it" in run.status().reason
    run.rerun("plain_visit", attempt=0)
    assert "moved on" in site.command("ckpt", "rerun", run.id, "plain_visit", "--attempt", "0", "--yes").errors


def test_a_lone_task_that_ignores_its_result_charges_once(site):
    site.worker()
    site.tasks.produce.apply_async(("set",), task_id="lone", ignore_result=True)
    until(site.out.effects)
    assert (result(site.run("lone")), site.out.names()) == (None, ["produce"])
