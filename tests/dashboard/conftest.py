import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from celery_ckpt.dashboard import create_app
from tests.night.conftest import shop  # noqa: F401
from tests.ops.conftest import runs  # noqa: F401
from tests.support.servers.base import program
from tests.support.waiting import TIMEOUT

expect.set_options(timeout=TIMEOUT * 1000)


# Not for the session: while Playwright is open, no other test could start an event loop.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium", "chromium"), args=["--no-proxy-server"])


@pytest.fixture
def new_page(browser):
    """Opens a browser of one person's own. A script's error or a dialog fails the test."""
    contexts, complaints = [], []

    def open_page(url, user):
        contexts.append(browser.new_context(base_url=url, http_credentials={"username": user, "password": "secret"}))
        page = contexts[-1].new_page()
        page.on("dialog", complaints.append)
        page.on("pageerror", complaints.append)
        page.on("console", lambda message: "Failed to load" in message.text or complaints.append(message.text))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert complaints == []


@pytest.fixture
def visit(lab, new_page):
    """Serves the lab's dashboard from this process, and opens a path as Ann or as Bob."""
    site = create_app(lab.app, credentials={"ann": "secret", "bob": "secret"}, actions=True)
    server = make_server("127.0.0.1", 0, site, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    pages = []

    def open_path(path, user="ann"):
        pages.append(new_page(f"http://127.0.0.1:{server.port}", user))
        pages[-1].goto(path)
        return pages[-1]

    yield open_path
    for page in pages:
        page.close()
    server.shutdown()
    server.server_close()


def click(scope, name, role="link"):
    scope.get_by_role(role, name=name, exact=True).click()


def confirm(scope, name):
    """Follow an action's button to its preview, and press the button there."""
    click(scope, name)
    click(getattr(scope, "page", scope), name, "button")


def double_click(page, name):
    """Send a button's form twice at once, and then by a click, whose answer is the one that a browser shows."""
    button = page.get_by_role("button", name=name)
    button.evaluate("""({form}) => Promise.all([1, 2].map(() =>
        fetch(form.getAttribute("action"), {method: "POST", body: new URLSearchParams(new FormData(form))})))""")
    button.click()
