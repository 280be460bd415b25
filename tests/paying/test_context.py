"""Every link runs as the tenant that sent its run, whoever sends the link."""

import threading
from collections import defaultdict

import pytest
from celery import chain as stock_chain
from celery import group, signals

from celery_ckpt import InvalidChain, UnknownRun, chain
from tests.support.site import result, stopped
from tests.support.tenant_tasks import add_tenants, as_tenant
from tests.support.waiting import until

KEY = "k" * 32


@pytest.fixture
def tenants(request, make_site):
    def make(how, *arguments, **conf):
        site = make_site(*arguments, test_tenants=how, **conf)
        request.addfinalizer(add_tenants(site.app, how))
        site.visit = lambda name, how=None, task="visit": getattr(site.tasks, task).si(name=name, how=how)
        return site

    return make


def visits(site, field="tenant"):
    found = defaultdict(list)
    for effect in site.out.effects("visit"):
        found[effect["link"]].append(effect.get(field))
    return dict(found)


@pytest.mark.parametrize(
    ("how", "store", "broker"),
    [
        ("signal", "sqlite", "redis"),
        ("send_task", "postgres", "redis"),
        ("signal", "redis", "classic"),
        ("send_task", "mariadb", "redis"),
    ],
)
def test_every_way_of_sending_a_link(tenants, how, store, broker):
    site = tenants(how, store, broker)
    site.worker(concurrency=2)
    visit, errback = site.visit, site.tasks.visit_errback
    expected = {}
    for sender in ("acme", None):
        name = f"{sender} {{}}".format
        links = [visit(name(way), way) for way in ("retry", "crash", "sleep", "replace", "child")]
        links += [visit(name("later")).set(countdown=0.1), visit(name("plain"), task="plain_visit").set(countdown=0.1)]
        links += [visit(name("fail"), "fail").on_error(errback.s(name=name("errback")))]
        links += [visit(name("skipped"), "fail").set(ckpt_name="skipped", link=visit(name("callback")))]
        with as_tenant(sender):
            run = chain(links, allow_plain=True).delay()
        with as_tenant("globex"):
            stopped(run), run.resume(), stopped(run), run.skip("skipped", value=1)
        twice = ("retry", "crash", "sleep", "replace retry", "replace sleep", "fail")
        once = ("replace", "child", "child's child", "later", "plain", "errback", "skipped", "callback")
        expected |= {name(link): [sender] * (2 if link in twice else 1) for link in (*twice, *once)}
    until(lambda: visits(site).keys() == expected.keys())
    assert visits(site) == expected
    assert visits(site, "of_request")["acme errback"] == ["acme"]
    assert not any("ckpt" in name for seen in visits(site, "headers").values() for one in seen for name in one or ())


@pytest.mark.parametrize("how", ["signal", "send_task"])
def test_lone_tasks_and_what_follows_them(tenants, how):
    site = tenants(how)
    site.worker(concurrency=2)
    visit = site.visit
    with as_tenant("acme"):
        for way in ("retry", "crash", "replace", "child"):
            visit(way, way).delay()
        stock_chain(visit("fail", "fail").set(task_id="failed"), visit("after resume")).delay()
        stock_chain(visit("skip", "fail").set(task_id="skipped"), visit("after skip", task="plain_visit")).delay()
    until(lambda: {"fail", "skip"} <= visits(site).keys())
    with as_tenant("globex"):
        stopped(site.run("failed")), stopped(site.run("skipped"))
        site.run("failed").resume(), site.run("skipped").skip("visit", value=1)
    until(lambda: sum(map(len, visits(site).values())) == 16)
    assert {tenant for seen in visits(site).values() for tenant in seen} == {"acme"}


def test_errbacks_that_a_sweeper_has_called_and_runs_that_are_callbacks(tenants):
    site = tenants("signal")
    site.worker()
    visit, errback = site.visit, site.tasks.visit_errback
    with as_tenant("acme"):
        dies = visit("die", "die", "fragile_visit").on_error(errback.s(name="inline")).on_error(visit("sent"))
        stopped(
            run := chain(
                group(dies.set(ckpt_name="die", link=chain(visit("first"), visit("retry", "retry"))), visit("other"))
            )
            .on_error(errback.s(name="shared"))
            .delay()
        )
    until(lambda: {"inline", "sent", "shared"} <= visits(site).keys())
    with as_tenant("globex"):
        run.skip("die", value=None)
    until(lambda: len(visits(site).get("retry", ())) == 2)
    assert {tenant for seen in visits(site).values() for tenant in seen} == {"acme"}


@pytest.mark.parametrize("fuse", [False, True])
def test_a_links_own_header_wins_and_the_first_links_stands_for_the_sender(tenants, fuse):
    site = tenants("send_task")
    site.worker()
    visit = site.visit
    with as_tenant("acme"):
        links = visit("a"), visit("b").set(headers={"tenant": "own"}), visit("c", "retry")
        result(chain(links, fuse=fuse).apply_async(headers={"only first": 1}))
        # As a scheduler does, which is in another tenant's context.
        result(chain(visit("d"), visit("e", "retry"), fuse=fuse).apply_async(headers={"tenant": "given"}))
    assert visits(site) == {"a": ["acme"], "b": ["own"], "c": ["acme"] * 2, "d": ["given"], "e": ["given"] * 2}
    assert [name for name, seen in visits(site, "headers").items() if "only first" in seen[0]] == ["a"]


def test_it_is_encrypted_and_reaches_a_link_that_a_process_with_no_key_sends(tenants):
    site = tenants("signal", ckpt_encryption_keys=KEY, ckpt_per_message_headers="sent_at")
    site.worker()
    with as_tenant("acme"):
        stopped(run := chain(site.visit("a", "fail"), site.visit("b")).delay())
    assert b"acme" not in site.store.run_record(run.id).context
    site.app.conf.ckpt_encryption_keys = None
    with as_tenant("globex"):
        run.resume()
    until(run.successful)
    assert visits(site) == {"a": ["acme"] * 2, "b": ["acme"]}
    assert len({at for seen in visits(site, "sent_at").values() for at in seen}) == 3


def test_the_apps_handlers_hear_once_of_the_first_message_and_can_refuse_a_run(site, request):
    heard = []

    def before(headers, **_):
        heard.append("before")
        headers.update({"lock": threading.Lock()} if len(heard) > 2 else {})

    def after(**_):
        heard.append("after")

    for event, handler in ((signals.before_task_publish, before), (signals.after_task_publish, after)):
        event.connect(handler)
        request.addfinalizer(lambda event=event, handler=handler: event.disconnect(handler))
    site.chain("ab").delay()
    assert (heard, site.broker.waiting()) == (["before", "after"], 1)
    with pytest.raises(InvalidChain, match=r"lock.*ckpt_per_message_headers"):
        site.chain("ab").apply_async(run_id="refused")
    with pytest.raises(UnknownRun):
        site.run("refused").status()
    assert site.broker.waiting() == 1


@pytest.mark.parametrize("deduplicates", [False, True])
def test_a_body_that_runs_again_after_a_crash_or_a_requeue_is_told(tenants, deduplicates):
    site = tenants("signal", worker_deduplicate_successful_tasks=deduplicates, task_acks_late=deduplicates, fuse=True)
    site.worker()
    ways = ("crash", None, "requeue", "retry", "crash, then retry", "sleep")
    site.app.backend.mark_as_done("reused", None)
    first, *rest = (site.visit(str(way), way) for way in ways)
    result(chain(first.set(task_id="reused"), *rest, fuse=True).delay())
    site.visit("lone", "crash").delay()
    until(lambda: len(visits(site).get("lone", ())) == 2)
    assert visits(site, "redelivered") == {
        **{way: [False, True] for way in ("crash", "requeue", "lone")},
        **{way: [False, False] for way in ("retry", "sleep")},
        "None": [False],
        "crash, then retry": [False, True, False],
    }


@pytest.mark.parametrize("how", ["signal", "send_task"])
def test_a_tenant_that_is_given_to_a_group_or_to_one_link_reaches_what_they_send(tenants, how):
    site = tenants(how)
    site.worker()
    visit, given = site.visit, {"tenant": "given"}
    with as_tenant("public"):
        result(chain(group(visit("a"), visit("b")), visit("c", "retry")).apply_async(headers=given))
        replaces = visit("d", "replace").set(headers=given, link=visit("callback"))
        fails = visit("e", "fail").set(headers=given).on_error(visit("errback"))
        stopped(chain(visit("first"), replaces, visit("between"), fails).delay())
    until(lambda: {"callback", "errback"} <= visits(site).keys())
    others = {name: seen for name, seen in visits(site).items() if set(seen) != {"given"}}
    assert others == {"first": ["public"], "between": ["public"]}
