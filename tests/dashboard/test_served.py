"""`celery ckpt serve`, in Chromium, beside a real worker."""

import pytest
from playwright.sync_api import expect, sync_playwright
from pytest_celery import CeleryTestWorker

from celery_ckpt import chain
from tests.ops.conftest import NASTY
from tests.support.process import LocalProcess
from tests.support.servers.base import free_port, program
from tests.support.site import ROOT, stopped
from tests.support.waiting import TIMEOUT, until

expect.set_options(timeout=TIMEOUT * 1000)


@pytest.fixture
def page(site):
    chromium, port = program("chromium", "chromium"), free_port()
    command = site.celery("ckpt", "serve", "--port", port, "--actions", "--user", "ann")
    environment = site.environment() | {"CKPT_DASHBOARD_PASSWORD": "secret"}
    server = LocalProcess("serve", command, site.folder / "serve.log", cwd=ROOT, env=environment).start()
    site.workers.append(CeleryTestWorker(server, site.app))
    until(lambda: "The dashboard is at" in server.logs())
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])
        page = browser.new_page(
            base_url=f"http://127.0.0.1:{port}", http_credentials={"username": "ann", "password": "secret"}
        )
        complaints = []
        page.on("dialog", complaints.append)
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        yield page
        browser.close()
    assert [complaint for complaint in complaints if "409" not in str(complaint)] == []


def test_an_operator_finds_resumes_watches_and_approves(site, page):
    site.worker()
    run = chain(site.chain("ab", b={"fail_until": "fixed"}), site.tasks.approve.s()).apply_async(run_id=NASTY)
    stopped(run)
    page.goto("/")
    page.locator(".card a").click()
    expect(page.locator("h1")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator("main")).to_contain_text("declined with 51")
    for scheme, width in (("light", 1280), ("dark", 1280), ("dark", 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        expect(page.locator("body")).to_have_css(
            "background-color", "rgb(255, 255, 255)" if scheme == "light" else "rgb(18, 21, 26)"
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.get_by_role("link", name="Resume").click()
    expect(page.locator("#reuses")).to_have_text("a")
    run.resume()
    stopped(run)
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1")).to_have_text("Refused")

    site.out.set("fixed")
    page.locator("main a").click()
    page.get_by_role("link", name="Resume").click()
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("h1 .badge")).to_have_text("WAITING")
    expect(page.locator("#graph")).to_contain_text("reused")

    page.get_by_role("link", name="Approvals").click()
    expect(page.locator("pre")).to_have_text("'invoice 7'")
    page.get_by_role("link", name="Approve", exact=True).click()
    page.get_by_role("button", name="Approve").click()
    expect(page.locator("h1 .badge")).to_have_text("SUCCESS")
    run.rewind("approve")
    expect(page.locator("h1 .badge")).to_have_text("WAITING")  # with no reload
