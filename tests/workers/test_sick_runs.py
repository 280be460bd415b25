"""Trouble with one run, with the result backend or with the store's rights stays where it is."""

from collections import Counter
from contextlib import contextmanager

import pytest
import sqlalchemy as sa
from celery import group

from celery_ckpt import StoreUnavailable, chain
from tests.support.lab import cli
from tests.support.servers.redis import Redis
from tests.support.site import LEASE, link_of, result
from tests.support.trouble import damage, locked
from tests.support.waiting import TIMEOUT, holds, until


def nap(site):
    return chain(site.tasks.approve.s(nap=0.1)).delay()


def crash_together(site, names):
    """Runs of one link each, whose worker has died in them."""
    worker = site.worker(concurrency=len(names))
    runs = [site.chain([name], **{name: {"gate": "go"}}).apply_async(run_id=name) for name in names]
    until(lambda: len(site.out.effects()) == len(names))
    worker.kill()
    site.out.set("go")
    return runs


@contextmanager
def damaged(store, run_id):
    repair = damage(store, run_id)
    yield
    repair()


@pytest.mark.parametrize(
    ("store", "trouble"), [("postgres", locked), ("mariadb", locked), ("postgres", damaged), ("redis", damaged)]
)
def test_other_runs_are_recovered_and_woken_beside_it_and_it_goes_on_afterwards(make_site, store, trouble):
    site = make_site(store)
    sick, sound = crash_together(site, ["sick", "sound"])
    with trouble(site.store, "sick"):
        worker = site.worker()
        assert (result(sound), result(nap(site))) == (["sound"], "rested")
        worker.assert_log_exists("run 'sick', and will try again")
        holds(lambda: worker.logs().count("run 'sick', and will try again") == 1, LEASE)
    assert result(sick) == ["sick"]
    assert Counter(site.out.names()) == {"sick": 2, "sound": 2, "approve": len(site.out.effects("approve"))}


@pytest.mark.parametrize("store", ["postgres", "mariadb"])
def test_the_messages_of_a_locked_run_do_not_fill_the_pool(make_site, store):
    site = make_site(store)
    sick = chain(group(site.tasks.count.si(number) for number in range(40))).apply_async(run_id="sick")
    with locked(site.store, "sick"):
        worker = site.worker()
        assert result(site.chain("a").delay()) == ["a"]
        assert worker.logs().count("Cannot claim the links of run 'sick'") == 1
    assert result(sick) == list(range(1, 41))


def test_a_frozen_result_backend_holds_up_no_recovery_and_no_timer_and_hears_of_all_later(make_site, own):
    backend = own(Redis())
    site = make_site(result_backend=backend.url())
    [crashed] = crash_together(site, ["crashed"])
    with site.frozen(backend.process.pid):
        # It leaves a notice for the result backend, which the next worker's notifier takes and is stuck on.
        site.store.confirm_notices("crashed", [], told_state=-1)
        site.worker(concurrency=3, task_ignore_result=True)
        until(lambda: site.store.run_record("crashed").notices[0].due_at > site.store.backend.now())
        assert result(crashed) == ["crashed"]
    until(site.app.AsyncResult("crashed").successful)


def role_of(site):
    return f"app_{sa.make_url(site.conf['ckpt_store_url']).database}"


def as_admin(site, *statements):
    site.store.identity()
    with site.store.backend.database.transaction("write") as admin:
        for statement in statements:
            admin.exec_driver_sql(statement.format(role=role_of(site)))


def limited_role(site):
    """The settings of a worker whose role has only the rights that the manual lists."""
    as_admin(
        site,
        "CREATE ROLE {role} LOGIN",
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}",
        "GRANT USAGE ON ALL SEQUENCES IN SCHEMA public TO {role}",
    )
    return {"ckpt_store_url": str(sa.make_url(site.conf["ckpt_store_url"]).set(username=role_of(site)))}


@contextmanager
def revoked_right(site, server, right="INSERT"):
    as_admin(site, f"REVOKE {right} ON ckpt_values FROM {{role}}")
    yield "permission denied for table ckpt_values"
    as_admin(site, f"GRANT {right} ON ckpt_values TO {{role}}")


@contextmanager
def full_server(site, server):
    server.ask("CONFIG", "SET", "maxmemory", 1)
    yield "maxmemory"
    server.ask("CONFIG", "SET", "maxmemory", 0)


@pytest.mark.parametrize("refusal", [revoked_right, full_server])
def test_a_refused_commit_frees_its_child_says_why_and_pays_once_after_the_repair(make_site, make_bank, own, refusal):
    bank, server, conf = make_bank(), None, {}
    if refusal is full_server:
        server = own(Redis())
        site = make_site(None, **server.new_store())
    else:
        site = make_site("postgres")
        conf = limited_role(site)
    worker = site.worker(**conf)
    site.out.set("freeze after_body pay_one")
    run = chain(site.tasks.pay_one.s(bank.url, "one")).delay()
    until(lambda: site.out.effects("frozen"))
    with refusal(site, server) as cause:
        worker.kill("SIGCONT")
        assert site.tasks.plain.delay(1).get(timeout=TIMEOUT) == 2
        [line, *_] = (line for line in worker.logs().splitlines() if "its outcome cannot be stored" in line)
        assert cause in line
    until(lambda: run.successful() or (run.state == "FAILURE" and not run.resume()))
    assert (bank.paid(), link_of(run, "pay_one").attempts > 1) == ({"one": 1}, True)


def test_a_claim_whose_inputs_are_refused_is_no_crash(make_site):
    site = make_site("postgres")
    worker = site.worker(**limited_role(site))
    with revoked_right(site, None, "SELECT"):
        run = site.chain("a", task="careful").delay()
        worker.assert_log_exists("is dropped, and will be sent again")
    assert (result(run), site.out.names(), link_of(run, "a").crashes) == (["a"], ["a"], 0)


def test_a_full_redis_refuses_new_runs_at_once_and_can_be_pruned(make_site, own):
    server = own(Redis())
    site = make_site(None, **server.new_store())
    site.worker()
    done, waiting = site.chain("a").delay(), chain(site.tasks.approve.s()).delay()
    until(lambda: waiting.state == "WAITING" and site.store.run_record(done.id).shelf)
    with full_server(site, server):
        with pytest.raises(StoreUnavailable, match="maxmemory"):
            site.chain("b").delay()
        assert waiting.cancel().changed
        for state, run in (("SUCCESS", done), ("REVOKED", waiting)):
            until(lambda run=run: site.store.run_record(run.id).is_prunable)
            pruned = cli(site.app, "prune", "--state", state, "--older-than", "0s", "--yes", "--json")["pruned"]
            assert pruned == [run.id]
    assert result(site.chain("c").delay()) == ["c"]
