"""`celery ckpt serve`, in Chromium, beside real workers."""

from collections import Counter

import pytest
from playwright.sync_api import expect
from pytest_celery import CeleryTestWorker

from celery_ckpt import chain
from tests.dashboard.conftest import click, confirm
from tests.ops.conftest import NASTY
from tests.support.forked import ForkedCelery
from tests.support.kinds import SERVER_STORES
from tests.support.servers.base import free_port
from tests.support.servers.nginx import Nginx
from tests.support.site import ROOT, result, stopped
from tests.support.waiting import until


def serve(site, *options):
    """Start the dashboard, and return its process and its address."""
    port = free_port()
    command = site.celery("ckpt", "serve", "--port", port, "--actions", "--user", "ann", *options)
    environment = site.environment() | {"CKPT_DASHBOARD_PASSWORD": "secret"}
    server = ForkedCelery("serve", command, site.folder / f"serve-{port}.log", cwd=ROOT, env=environment).start()
    site.workers.append(CeleryTestWorker(server, site.app))
    until(lambda: "The dashboard is at" in server.logs())
    return server, f"http://127.0.0.1:{port}"


@pytest.mark.parametrize("store", SERVER_STORES)
def test_a_bad_night_behind_a_proxy_under_a_prefix(make_site, own, new_page, store):
    site = make_site(store)
    site.worker()
    run = chain(site.chain("ab", b={"fail_until": "fixed"}), site.tasks.approve.s()).apply_async(run_id=NASTY)
    others = [site.chain("xy", y={"fail_until": "fixed"}).delay() for _ in range(3)]
    _, address = serve(site, "--url-prefix", "/ops/ckpt/")
    proxy = own(Nginx("/ops/ckpt", address + ("/" if store == "redis" else "")))
    page = new_page(f"http://127.0.0.1:{proxy.port}", "ann")
    failed = []
    page.on("response", lambda response: response.status < 400 or response.status == 401 or failed.append(response.url))
    for one in (run, *others):
        stopped(one)

    page.goto("/ops/ckpt/")
    expect(page.locator(".cause")).to_contain_text(["3 runs", "1 run"])
    site.out.set("fixed")
    click(page.locator(".cause").first, "Resume these…", "button")
    click(page, "Resume 3 runs", "button")
    expect(page.locator("#outcome")).to_have_text("3 resumed, 0 refused, 0 unchanged")
    assert ([result(one) for one in others], run.state) == ([["x", "y"]] * 3, "FAILURE")

    click(page, "Failures")
    page.locator(".cause a.name").click()
    expect(page.locator("#input")).to_contain_text("[['a'], 'b']")
    page.locator("main > p a").click()
    expect(page.locator("h1")).to_contain_text("<script>alert(1)</script>")
    confirm(page, "Resume")
    expect(page.locator("h1 .badge")).to_have_text("WAITING")
    expect(page.locator("#graph")).to_contain_text("reused")

    click(page, "Approvals")
    expect(page.locator("pre")).to_have_text("'invoice 7'")
    confirm(page, "Approve")
    expect(page.locator("h1 .badge")).to_have_text("SUCCESS")
    run.rewind("approve")
    expect(page.locator("h1 .badge")).to_have_text("WAITING")  # with no reload
    assert (Counter(site.out.names())["x"], len(site.out.effects("a")), failed) == (3, 1, [])


def test_a_run_whose_links_are_committing_is_cancelled_every_time(site, new_page):
    site.worker()
    run = chain(site.tasks.work.si([], "m", seconds=0.1) for _ in range(999)).apply_async(run_id="busy")
    page = new_page(serve(site)[1], "ann")

    def moves_on():
        done = run.progress().done
        until(lambda: run.progress().done > done)

    for _ in range(5):
        page.goto("/run?id=busy")
        moves_on()
        click(page, "Cancel")
        moves_on()
        click(page, "Cancel the run", "button")
        expect(page.locator("#done")).to_have_text("Done: Cancel the run.")
        until(lambda: run.state == "REVOKED")
        run.resume()


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_a_bulk_resume_outlives_its_page_its_dashboard_and_a_worker(make_site, new_page, store):
    site = make_site(store)
    worker = site.worker()
    # Each fails again, so a run that was resumed twice would show a third attempt.
    runs = [site.chain("a", a={"fail_until": "never"}).delay() for _ in range(8)]
    server, address = serve(site)
    for run in runs:
        stopped(run)
    worker.kill()
    page = new_page(address, "ann")
    page.goto("/?state=FAILURE")
    click(page, "Resume all that match…", "button")
    page.get_by_label("Runs a second").fill("0.001")
    click(page, "Resume 8 runs", "button")
    expect(page.locator("#progress")).to_have_text("1 of 8")
    click(page, "Stop", "button")
    site.out.set("kill after each order")
    page.get_by_label("Runs a second").fill("100")
    # Not by a click: closing a page hangs if its server dies while it is on its way to the next.
    page.locator("#start").evaluate("""form => fetch(form.getAttribute("action"), {
        method: "POST", body: new URLSearchParams(new FormData(form)), redirect: "manual"}).catch(() => null)""")
    until(lambda: server.status == "exited")
    page.close()

    dying = site.launch("-Q", "elsewhere")
    until(lambda: dying.container.status == "exited")
    assert [effect["run"] for effect in site.out.effects("killed after an order")] == [runs[1].id, runs[2].id]
    site.out.take("kill after each order")
    site.worker()
    page = new_page(serve(site)[1], "ann")
    page.goto("/bulk")
    click(page, "Resume 8 runs")
    expect(page.locator("#outcome")).to_have_text("8 resumed, 0 refused, 0 unchanged")
    for run in runs:
        stopped(run)
    assert [[one.who for one in run.history() if one.action == "resume"] for run in runs] == [["ann (dashboard)"]] * 8
    assert sorted(Counter(effect["key"] for effect in site.out.effects("a")).values()) == [2] * 8
