"""Task classes that override `apply_async`, with the real celery-once and celery-singleton."""

from functools import partial
from unittest import mock

import celery
import pytest
from celery_once import AlreadyQueued

from celery_ckpt import CheckpointTask, LinkFailed, NotSupported, Run, UnknownRun, chain, group
from celery_ckpt.adapter import later_links
from celery_ckpt.engine import outbox
from tests.support.kinds import on_each_store
from tests.support.servers import redis
from tests.support.site import link_of, result, stopped
from tests.support.tenant_tasks import as_tenant
from tests.support.waiting import until


class Office:
    """A task whose base class notes each call, doubles `amount`, signs, and drops or refuses some payees."""

    def __init__(self, lab, order=1, **options):
        self.calls, self.bodies, self.dropped, self.refused, self.failing = [], [], set(), set(), set()
        office = self

        class Base(celery.Task):
            def apply_async(self, args=None, kwargs=None, **options):
                office.calls.append(args[-1])
                if args[-1] in office.refused:
                    raise PermissionError(args[-1])
                if args[-1] in office.dropped:
                    return "dropped"
                kwargs = {"amount": 2 * (kwargs or {}).get("amount", 1)}
                more = {"headers": {**(options.get("headers") or {}), "signed": "yes"}, "link_error": told.s()}
                return super().apply_async(args, kwargs, **options | more)

        def pay(task, *args, amount=1):
            self.bodies.append((*args, amount, (task.request.headers or {}).get("signed")))
            if args[-1] in self.failing:
                self.failing.remove(args[-1])
                raise task.retry(countdown=0) if args[-1] == "R" else ValueError()
            return args[-1]

        self.told = []
        told = lab.task(lambda request, error, traceback: self.told.append(type(error)), name="told", bind=False)
        base = type("Mixed", (Base, CheckpointTask)[::order], {})
        self.pay = lab.task(pay, base=base, **{"ckpt_call_apply_async": True} | options)


@pytest.fixture
def office(lab):
    return Office(lab)


@on_each_store
@pytest.mark.parametrize("order", [1, -1])
def test_it_is_called_once_for_each_link_and_what_it_passes_on_outlasts_a_crash_a_retry_and_a_resume(lab, order):
    office = Office(lab, order)
    office.failing = {"R", "F"}
    lab.crash_at("after_claim")
    steps = [office.pay.s("A", amount=5), office.pay.s("R"), office.pay.s("F")]
    run = lab.start(*steps)
    assert (run.state, office.told) == ("FAILURE", [ValueError])
    assert lab.start(*steps).get() == "F"
    assert office.calls == ["A", "R", "F"]
    assert office.bodies == [("A", 10, "yes"), *[("A", "R", 2, "yes")] * 2, *[("R", "F", 2, "yes")] * 2]
    run.rewind("pay")
    assert (office.calls[3:], office.bodies[5]) == (["A", "R", "F"], ("A", 10, "yes"))


@pytest.mark.parametrize("order", [1, -1])
def test_a_lone_task_and_one_with_an_id_call_it_once_and_a_taken_id_never(lab, order):
    office = Office(lab, order)
    office.pay.delay("A")
    for _ in range(2):
        assert isinstance(office.pay.apply_async(("B",), run_id="run"), Run)
    assert (office.calls, office.bodies) == (["A", "B"], [("A", 2, "yes"), ("B", 2, "yes")])


def test_the_sender_gets_what_a_first_link_returns_or_raises_and_nothing_is_stored(lab, office):
    office.dropped, office.refused = {"D"}, {"X"}
    for canvas in (chain, group):
        assert canvas(office.pay.s("D"), office.pay.s("D")).apply_async(run_id="run") == "dropped"
        with pytest.raises(PermissionError):
            canvas(office.pay.s("X"), office.pay.s("D")).apply_async(run_id="run")
    with pytest.raises(UnknownRun):
        lab.run.state  # noqa: B018


@on_each_store
@pytest.mark.parametrize("canvas", [chain, group])
@pytest.mark.parametrize(("how", "error"), [("dropped", LinkFailed), ("refused", PermissionError)])
def test_another_link_that_is_not_sent_fails_and_a_resume_asks_again(lab, office, canvas, how, error):
    heard = []
    errback = lab.task(lambda request, error, traceback: heard.append(type(error)), name="errback", bind=False)
    getattr(office, how).add("B")
    run = canvas(office.pay.s("A"), office.pay.s("B").on_error(errback.s())).delay()
    assert (type(run.result), heard, office.calls) == (error, [error], ["A", "B"])
    getattr(office, how).clear()
    run.resume()
    assert (run.state, office.calls, len(office.bodies)) == ("SUCCESS", ["A", "B", "B"], 2)


@on_each_store
def test_a_replan_drops_what_was_passed_on_only_where_it_changes_the_link(lab, office):
    with mock.patch.object(lab.engine.publisher, "run_eagerly"):
        run = chain(office.pay.s("OLD")).delay()
        assert not run.replan(chain(office.pay.s("OLD"))).changed
        office.calls.append("replan")
        with mock.patch.object(office.pay, "ckpt_call_apply_async", False):
            run.replan(chain(office.pay.s("NEW")))
    assert (run.get(), office.calls) == ("NEW", ["OLD", "replan"])


@pytest.mark.parametrize("canvas", [chain, group])
def test_a_send_that_is_put_off_until_a_commit_stores_the_run_then(lab, canvas):
    hooks, paid = [], []

    class OnCommit(CheckpointTask):
        def apply_async(self, *args, **options):
            send = partial(super().apply_async, *args, **options)
            return hooks.append(send) if in_transaction else send()

    pay = lab.task(lambda task, payee: paid.append(payee), name="pay", base=OnCommit, ckpt_call_apply_async=True)
    in_transaction = True
    for _ in range(2):
        assert canvas(pay.si("A"), pay.si("B")).apply_async(run_id="run") is None
    assert (lab.run.status, paid) == ("PENDING", [])
    in_transaction = False
    for hook in hooks:
        hook()
    assert (lab.run.state, paid) == ("SUCCESS", ["A", "B"])


@on_each_store
def test_a_copy_of_the_order_to_call_it_does_nothing_while_the_call_is_under_way(lab):
    calls = []

    class Slow(CheckpointTask):
        def apply_async(self, *args, **options):
            calls.append(1)
            later_links.call_override(lab.app, lab.engine, tickets[-1])
            return super().apply_async(*args, **options)

    def ticket_for(*args, make=outbox.ticket_for):
        tickets.append(make(*args))
        return tickets[-1]

    tickets, slow = [], lab.task(lambda task: 1, name="slow", base=Slow, ckpt_call_apply_async=True)
    with mock.patch.object(outbox, "ticket_for", ticket_for):
        assert (lab.start(lab.task(lambda task: 0, name="first").s(), slow.si()).get(), calls) == (1, [1])


@pytest.mark.parametrize(("option", "warnings"), [(None, 1), (False, 0)])
def test_without_the_option_it_is_not_called_and_warns_once(lab, caplog, option, warnings):
    office = Office(lab, name=f"pay{option}", ckpt_call_apply_async=option)
    for _ in range(2):
        chain(office.pay.s("A"), office.pay.s("B")).delay()
    assert (office.calls, caplog.text.count("ckpt_call_apply_async")) == ([], warnings)


def test_a_task_that_takes_its_own_messages_is_refused_by_name_and_one_that_wraps_celerys_is_not(lab):
    def wrapping(self, task, app, consumer):
        from celery.worker.strategy import default

        return default(task, app, consumer)

    batched = lab.task(lambda task: 1, name="batched", Strategy=lambda self, task, app, consumer: print)
    with pytest.raises(NotSupported, match="batched has a Strategy"):
        chain(batched.s()).delay()
    assert chain(lab.task(lambda task: 1, name="wrapped", Strategy=wrapping).s()).delay().get() == 1


def test_whoever_queues_the_link_it_is_called_in_a_pool_as_the_runs_tenant_and_picks_the_queue(make_site):
    site = make_site(test_tenants="signal")
    site.worker("-Q", "celery,signed")
    first, signed = site.tasks.count.si(0), site.tasks.signed.si()
    ways = {"next": signed, "fused": signed.clone(fuse=True), "by a sweeper": signed.clone(countdown=0.2)}
    for way, link in (*ways.items(), ("killed", signed)):
        if way == "killed":
            site.out.set("kill in apply_async")
        with as_tenant("acme"):
            run = chain(first, link).apply_async(run_id=way, headers={"tenant": "acme"}, fuse=way == "fused")
        assert result(run).items() >= {"signed": "acme", "queue": "signed"}.items(), way
    with as_tenant("globex"):
        run.rewind("signed")
    assert result(run)["signed"] == "acme"
    assert (len(site.out.effects("apply_async")), len(site.out.effects("message"))) == (6, 5)


@pytest.mark.parametrize("add_on", ["once", "singleton"])
def test_a_real_lock_drops_a_duplicate_outlasts_a_kill_and_is_freed(make_site, own, add_on):
    locks = own(redis.Redis())
    site = make_site(test_locks=locks.conf()["broker_url"])
    mail, count = getattr(site.tasks, add_on), site.tasks.count
    run = chain(mail.s("ann", gate="go"), count.si(1)).apply_async(run_id="first")
    duplicate = chain(mail.s("ann", gate="go"), count.si(1))
    if add_on == "once":
        with pytest.raises(AlreadyQueued):
            duplicate.apply_async(run_id="second")
    else:
        assert duplicate.apply_async(run_id="second").id == link_of(run, add_on).task_id
    assert [one.id for one in site.store.runs(None, 9)] == ["first"]
    site.out.set(f"kill child after_claim {add_on}")
    site.worker(concurrency=2)
    later = chain(count.s(0), mail.si("ann", gate="go")).delay()
    assert isinstance(stopped(later), AlreadyQueued if add_on == "once" else LinkFailed)
    site.out.set("go")
    assert result(run) == 2
    with locks.client() as client:
        until(lambda: not client.keys())
        assert duplicate.apply_async(run_id="first") == run
        assert not client.keys()
    later.resume()
    assert result(later) == "ann"
    assert sorted(site.out.names()) == ["killed", "mail", "mail"]
