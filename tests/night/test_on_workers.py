"""Limits, turns, undo and deadlines over several workers and under SIGKILL, counted at the destination."""

from itertools import accumulate

import pytest

from celery_ckpt import Failed, RunUndone, chain, chord, group
from tests.support.site import link_of, result, stopped
from tests.support.waiting import holds, until

STORES = ["postgres", "mariadb", "redis", "sqlite"]


def inside(site):
    """The items that have come in and not gone out."""
    found = []
    for effect in site.out.effects():
        if effect["name"] == "in":
            found.append(effect["item"])
        elif effect["name"] == "out":
            found.remove(effect["item"])
    return found


def most_inside(site):
    return max(accumulate({"in": 1, "out": -1}.get(name, 0) for name in site.out.names()))


def nothing_is_held(site):
    backend = site.store.backend
    return not any(backend.read_semaphore(key)[0].holders for key, _ in backend.next_semaphores(100))


def kill_worker_of(site, run, link):
    """As the destination sees it, whatever that worker was in ends with it."""
    worker = site.worker_of(run, link)
    held = [one.name for one in run.status().links if (one.state, one.worker) == ("STARTED", worker.name())]
    for name in held:
        site.out.record("out", item=name)
    worker.kill()


@pytest.mark.parametrize("store", STORES)
def test_a_limit_is_never_exceeded_is_fully_used_and_leaks_no_slot(make_site, store):
    site, names = make_site(store, test_limits=True), "abcdefgh"
    site.two_workers(concurrency=3)
    site.out.set("die in d")
    site.out.set("kill child after_claim e")
    site.out.set("kill child after_commit f")
    run = group(site.tasks.two_at_once.s(name, hold=True).set(ckpt_name=name) for name in names).delay()
    until(lambda: len(inside(site)) == 2 and sum(one.state == "WAITING" for one in run.status().links) >= 6)
    assert {one.blocked_by for one in run.status().links} == {None, "the limit 'tests.two_at_once' (concurrency=2)"}
    kill_worker_of(site, run, inside(site)[0])
    for left in range(len(names), 0, -1):
        name = until(lambda left=left: len(found := inside(site)) == min(2, left) and found)[0]
        site.out.set(f"go {name}")
        until(lambda name=name: link_of(run, name).state == "SUCCESS")
    assert (result(run), most_inside(site), len(site.out.effects("killed"))) == (list(names), 2, 2)
    assert sum(link.attempts - link.crashes for link in run.status().links) == len(names)
    until(lambda: nothing_is_held(site))


def test_lone_tasks_obey_and_neither_a_busy_key_nor_waiters_without_a_worker_hold_up_others(make_site):
    site = make_site("redis", test_limits=True)
    task, elsewhere = site.tasks.one_by_letter, site.launch("-Q", "elsewhere")
    site.worker(concurrency=2)
    first = task.delay("a first", hold=True)
    until(lambda: inside(site))
    orphans = group(task.s(f"a orphan {n}").set(queue="elsewhere") for n in range(20)).delay()
    until(lambda: {link.state for link in orphans.status().links} == {"WAITING"})
    site.ready(elsewhere).kill()
    last = task.delay("a last")
    until(lambda: site.run(last.id).status == "WAITING")
    assert task.delay("b other").get(timeout=60) == "b other"
    site.out.set("go a first")
    assert (first.get(timeout=60), last.get(timeout=60), len(site.out.effects("in"))) == ("a first", "a last", 3)


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_rate_is_kept_over_workers_kills_and_throttles_with_no_help_from_the_sweeper(make_site, store):
    site = make_site(store, test_limits=True, ckpt_lease=3600, ckpt_sweep_interval=1)
    site.two_workers(concurrency=2)
    site.out.set("die in 7")
    run = group(site.tasks.ten_a_second.s(str(n), throttles=2 * (n < 3)) for n in range(30)).delay()
    result(run)
    starts = [effect["at"] for effect in site.out.effects("in")]
    # Between a start's time and its record lies a pause of any length, so a window may hold one from just before it.
    assert (len(starts), max(sum(0 <= other - at < 1 for other in starts) for at in starts) <= 11) == (37, True)
    # At one wake for each sweep, every link would have been blocked many times.
    assert sum(entry.action == "blocked" for entry in run.history()) < 3 * 30


def test_a_cancel_ends_a_wait_in_throttle(make_site):
    site = make_site(test_limits=True)
    site.worker()
    run = chain(site.tasks.one_an_hour.s("a", throttles=1)).delay()
    until(lambda: site.out.effects("in"))
    run.cancel()
    until(lambda: run.state == "REVOKED")
    assert len(site.out.effects("in")) == 1


@pytest.mark.parametrize("store", STORES)
def test_exclusive_runs_go_one_at_a_time_in_order_through_kills(make_site, store):
    site, names = make_site(store), "abcde"
    for flag in ("die in b1", "kill child after_commit c2", "kill worker after_claim d2"):
        site.out.set(flag)
    runs = [
        chain(site.tasks.occupy.si(name + n).set(ckpt_name=name + n) for n in "12").apply_async(exclusive="merchant")
        for name in names
    ]
    assert [run.state for run in runs] == ["STARTED", *["WAITING"] * 4]
    site.two_workers(concurrency=2)
    for run in runs:
        result(run)
    order = "".join(effect["item"][0] for effect in site.out.effects("in"))
    assert (order, most_inside(site), len(site.out.effects("killed"))) == ("aabbbccddee", 1, 2)
    until(lambda: nothing_is_held(site))


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_night_of_children_keeps_its_places_reverses_its_failures_and_pays_once(make_site, make_bank, store):
    site, bank, names = make_site(store), make_bank(), "abcdef"
    tasks = site.tasks

    def merchant(name):
        post = tasks.transfer.si(bank.url, f"post {name}").set(ckpt_undo=tasks.reverse.s(bank.url))
        pay = (
            tasks.work.si([], "pay", fail_until="never") if name == "c" else tasks.transfer.si(bank.url, f"pay {name}")
        )
        return chain(tasks.occupy.s(name, hold=True), post, pay, run_id=name, exclusive=name, undo_on_failure=True)

    for flag in ("after_claim b", "after_work d #child run", "after_commit e", "after_body f"):
        site.out.set(f"kill child {flag}")
    site.two_workers(concurrency=2)
    run = chord(group(map(merchant, names)).set(ckpt_concurrency=2, ckpt_tolerate=1), tasks.show.s()).delay()
    until(lambda: sorted(inside(site)) == ["a", "b"])
    holds(lambda: len(inside(site)) == 2, 0.5)
    for name in names:
        site.out.set(f"go {name}")
    result(run)
    assert (link_of(run, "c").tolerated, site.run("c").state, most_inside(site)) == (True, "UNDONE", 2)
    expected = [f"{what} {name}" for name in names for what in ("post", "back post" if name == "c" else "pay")]
    assert (bank.paid(), len(site.out.effects("killed"))) == (dict.fromkeys(expected, 1), 4)
    assert type(run.parent.results[2].get()) is Failed


@pytest.mark.parametrize("store", STORES)
def test_an_undo_reverses_each_link_once_and_in_order_through_kills_in_the_undo(make_site, make_bank, store):
    site, bank = make_site(store), make_bank()
    undo = site.tasks.reverse.s(bank.url)
    posts = [site.tasks.transfer.si(bank.url, name).set(ckpt_name=name, ckpt_undo=undo) for name in "abc"]
    flags = ["child after_intent _undo_c transfer", "worker after_work _undo_b transfer", "child after_commit _undo_a"]
    for flag in (*flags, "child after_commit work"):
        site.out.set(f"kill {flag}")
    site.two_workers()
    run = chain(*posts, site.tasks.work.si([], "pay", fail_until="never")).apply_async(undo_on_failure=True)
    assert type(stopped(run)) is RunUndone
    order = [effect["invoice"] for effect in site.out.effects("transfer")]
    assert (order, set(bank.paid().values())) == (["a", "b", "c", "back c", "back b", "back a"], {1})
    until(lambda: len(site.out.effects("killed")) == 4)


def test_a_sweeper_acts_on_a_deadline_and_the_result_backend_and_errbacks_hear(site):
    site.worker()
    run = chain(site.tasks.approve.s()).on_error(site.tasks.errback.s()).apply_async(deadline=1, on_deadline="cancel")
    until(lambda: site.app.AsyncResult(run.id).state == "REVOKED")
    [heard] = until(lambda: site.out.effects("errback"))
    assert (run.status().overdue, "by its deadline" in heard["error"]) == (True, True)
