"""Plain tasks, tasks known by name, and each link's own options."""

import celery
import pytest
from celery.exceptions import TaskRevokedError

from celery_ckpt import InvalidChain, chain
from celery_ckpt.engine.outbox import ticket_for
from tests.support.canvas_tasks import Account, Invoice
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import holds, until


def test_a_plain_task_reports_its_result_or_its_failure(site, n):
    site.worker()
    run = chain(n("a"), n("p", "stock_node", fail_until="fixed"), n("b"), allow_plain=True).delay()
    assert repr(stopped(run)) == "ValueError('p failed')"
    site.out.set("fixed")
    run.resume()
    assert result(run) == {"b": [{"p": ["a"]}]}
    assert site.out.names() == ["a", "p", "p", "b"]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_plain_task_is_never_resent_unasked(site, n, by_name):
    site.worker(concurrency=2)
    if by_name:
        site.app.tasks.unregister("tests.stock_node")
    plain = celery.signature("tests.stock_node", kwargs={"name": "p", "gate": "go"}, app=site.app)
    run = chain(plain, allow_plain=True).delay()
    until(site.out.effects)
    holds(lambda: site.out.names() == ["p"], 3 * LEASE)
    assert "rerun" in run.status().reason
    site.workers[0].kill()
    site.out.set("go")
    site.worker()
    run.rerun("stock_node")
    assert result(run) == "p"


def test_a_task_known_only_by_name_is_checkpointed_where_its_worker_does_that(site):
    for name in ("tests.work", "tests.plain"):
        site.app.tasks.unregister(name)
    run = chain(celery.signature("tests.work", ([], "a"), app=site.app)).delay()
    site.broker.wipe()
    site.out.set("kill child after_claim work")
    site.worker()
    assert result(run) == ["a"]
    with pytest.raises(InvalidChain, match=r"tests\.plain is not checkpointed"):
        chain(celery.signature("tests.plain", (1,), app=site.app)).delay()


def test_a_links_options_outlast_a_resend_and_a_resume(site, n):
    options = {"queue": "slow", "priority": 3, "time_limit": 50, "soft_time_limit": 40, "expires": 600}
    steps = chain(n("a"), site.tasks.describe.s().set(headers={"tenant": "acme"}, **options)).stamp(batch="b7")
    site.worker()
    run = steps.delay()
    until(lambda: site.broker.ask("EXISTS", "slow\x06\x163"))
    site.broker.wipe()
    site.worker("-Q", "slow")
    stopped(run)
    site.out.set("fixed")
    run.resume()
    seen = {"queue": "slow", "priority": 3, "limits": [50, 40], "header": "acme", "stamps": {"batch": "b7"}}
    assert result(run) == seen | {"expires": True}
    assert [effect["seen"] for effect in site.out.effects("describe")] == [result(run)] * 2


def test_priority_is_inherited_if_the_app_says_so(make_site):
    site = make_site(task_inherit_parent_priority=True)
    site.out.set("fixed")
    site.worker()
    assert result(chain(site.tasks.count.s(0).set(priority=6), site.tasks.describe.s()).delay())["priority"] == 6


def test_a_link_that_expires_stops_the_run_until_it_is_resumed(site, n):
    run = chain(n("a").set(expires=0.5)).delay()
    sent = site.store.read(run.id).now
    until(lambda: site.store.read(run.id).now > sent + 0.5)
    site.worker()
    assert isinstance(stopped(run), TaskRevokedError)
    holds(lambda: not site.out.effects(), LEASE)
    run.resume()
    assert result(run) == "a"


def test_pydantic_models_pass_from_link_to_link(site):
    site.worker()
    given = Invoice(amount="1.10")
    first = given if hasattr(site.tasks.double, "_dump_pydantic_arguments") else given.model_dump()
    assert result(chain(site.tasks.double.s(first), site.tasks.double.s()).delay()) == {"amount": "4.40"}


def test_a_type_registered_with_kombu_comes_back_from_the_store(site, n):
    site.worker()
    run = chain(n("a").clone((Account("7"),)), site.tasks.show.s()).delay()
    assert result(run) == "{'a': [Account(number='7')]}"
    run.rewind("show")
    assert result(run) == "{'a': [Account(number='7')]}"
    assert site.out.names() == ["a", "show", "show"]


def test_a_run_keeps_its_identity_when_a_library_drops_our_header(site, n):
    site.out.set("rewrite headers")
    site.out.set("kill child after_body b")
    site.worker()
    run = chain(n("a"), n("b", gate="go")).delay()
    until(lambda: site.out.effects("b"))
    holds(lambda: link_of(run, "b").crashes == 0, 1.5 * LEASE)
    site.out.set("go")
    assert result(run) == {"b": ["a"]}
    assert len(site.store.runs(None, 10)) == 1


def test_a_copy_that_expires_does_not_stop_a_link_that_started_in_time(site):
    worker = site.worker(concurrency=2)
    run = site.chain("ab", a={"gate": "go"}).delay()
    until(site.out.effects)
    [link] = site.store.read(run.id, ["a"]).links
    ticket = ticket_for(site.engine, run.id, link, 1.0).encode()
    site.app.send_task("tests.work", task_id=link.task_id, headers={"ckpt": ticket}, expires=0.001, countdown=0.1)
    until(lambda: "Discarding revoked task" in worker.logs())
    holds(lambda: not site.store.read(run.id).run.cancelled, LEASE)
    site.out.set("go")
    assert result(run) == ["a", "b"]
