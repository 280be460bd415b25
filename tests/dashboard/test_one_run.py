"""What an operator does to one run, in Chromium."""

import re
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from celery_ckpt import chord, group
from celery_ckpt.model.writes import RunWrite
from tests.dashboard.conftest import click, confirm, double_click
from tests.support.waiting import until

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ"


def orders(run):
    return [(one.action, one.who) for one in run.history() if one.who.endswith("(dashboard)")]


@pytest.fixture
def ask(lab):
    types = {None: None, "bool": bool, "dict": dict}

    @lab.task
    def ask(task, subject=None, expects=None, timeout=None):
        return task.ckpt.wait_for("approval", subject=subject, expects=types[expects], timeout=timeout)

    return ask


@pytest.mark.parametrize(
    ("name", "label", "button", "action"),
    [
        ("failed", "Resume", "Resume", "resume"),
        ("failed", "Cancel", "Cancel the run", "cancel"),
        ("waiting", "Approve", "Approve", "signal"),
    ],
)
def test_a_double_click_acts_once_and_is_reported_as_done(runs, visit, name, label, button, action):
    page = visit(f"/run?id={name}")
    click(page, label)
    double_click(page, button)
    expect(page.locator("#done")).to_have_text(f"Done: {button}.")
    assert orders(getattr(runs, name)) == [(action, "ann (dashboard)")]


def test_two_people_answer_two_links_that_await_one_name(lab, ask, visit):
    run = lab.start(group(ask.si().set(ckpt_name=name) for name in ("first", "second")))
    ann, bob = visit("/inbox"), visit("/inbox", "bob")
    click(ann.locator(".card", has_text="first"), "Approve")
    click(bob.locator(".card", has_text="second"), "Reject")
    expect(ann.locator("#runs")).to_have_text("first")
    click(ann, "Approve", "button")
    expect(ann.locator("#links .badge")).to_have_text(["SUCCESS", "WAITING"])
    click(bob, "Reject", "button")
    expect(bob.locator("#done")).to_be_visible()
    assert run.get() == [True, False]


def test_a_link_that_awaits_data_gets_a_field(lab, ask, visit):
    run = lab.start(group(ask.si(kind, kind).set(ckpt_name=f"for {kind}") for kind in ("dict", "bool", None)))
    page = visit("/run?id=run")
    expect(page.locator("#links .button")).to_have_text(
        ["Send a value", "Approve", "Reject", "Approve", "Reject", "Send a value"]
    )
    click(page.locator("#links tr", has_text="for dict"), "Send a value")
    page.get_by_label("The value").fill("true")
    click(page, "Send a value", "button")
    expect(page.locator("main")).to_contain_text("The link expects a dict, and this is a bool.")
    page.go_back()
    page.get_by_label("The value").fill('{"iban": "DE02"}')
    click(page, "Send a value", "button")
    expect(page.locator("#done")).to_be_visible()
    assert run.result_of("for dict") == {"iban": "DE02"}


@pytest.mark.parametrize("has_woken", [False, True])
def test_an_approval_of_a_wait_that_has_expired_is_refused(lab, ask, visit, has_woken):
    run = lab.start(ask.si(timeout=3600))
    page, store = visit("/inbox"), lab.engine.store
    click(page, "Approve")
    snapshot = store.read("run")
    [link], [wait] = snapshot.links, snapshot.boundaries.values()
    due = replace(link, due_at=1.0, outbox=link.outbox.due_at(1.0))
    store.backend.change_run(
        RunWrite(run_id="run", moves=((link, due),), boundaries={wait.key: replace(wait, until=1.0)})
    )
    assert not has_woken or store.wake("run", "ask")
    click(page, "Approve", "button")
    expect(page.locator("main")).to_contain_text(re.compile("Refused.*Its wait has expired", re.DOTALL))
    assert orders(run) == []


def test_an_approval_of_a_subject_that_cannot_be_read_is_refused(lab, ask, visit):
    lab.app.conf.update(accept_content=["json", "pickle"], task_serializer="pickle")
    run = lab.start(ask.si({"invoice": 7}).set(serializer="pickle"))
    page = visit("/inbox")
    click(page, "Approve")
    expect(page.locator("main")).to_contain_text(re.compile("Refused.*its subject cannot be read here", re.DOTALL))
    assert orders(run) == []


@pytest.mark.parametrize(
    ("name", "mine", "theirs", "action"),
    [("failed", "Resume", "Resume", "resume"), ("waiting", "Reject", "Approve", "signal")],
)
def test_a_refusal_says_who_has_acted_what_they_did_and_when(runs, visit, name, mine, theirs, action):
    ann, bob = visit(f"/run?id={name}"), visit(f"/run?id={name}", "bob")
    click(ann, mine)
    click(bob, theirs)
    bob.get_by_label("Reason").fill("asked the bank")
    click(bob, theirs, "button")
    expect(bob.locator("#done")).to_be_visible()
    click(ann, mine, "button")
    expect(ann.locator("h1")).to_have_text("Refused")
    expect(ann.locator("tr", has_text="bob (dashboard)")).to_have_text(
        re.compile(f"{TIME}\\s+{action}.*asked the bank", re.DOTALL)
    )
    assert orders(getattr(runs, name)) == [(action, "bob (dashboard)")]


@pytest.mark.parametrize("action", ["Resume", "Skip"])
def test_a_preview_lists_as_running_just_the_links_that_then_run(lab, shop, visit, action):
    shop.closed, shop.silent = {"A"}, {"C"}
    members = {
        "A": shop.pay.si("A").set(ckpt_name="declined"),
        "B": shop.approve.si("B").set(ckpt_name="asking"),
        "C": shop.pay.si("C").set(ckpt_name="doubtful"),
    }
    pairs = (first | shop.fetch.si(name).set(ckpt_name=f"after {name}") for name, first in members.items())
    run = chord(pairs, shop.report.s()).apply_async(run_id="run")
    run.resume()
    shop.closed, revision = set(), run.status().revision
    page = visit("/run?id=run")
    click(page, action)
    expected = ["declined", "after A", "doubtful"] if action == "Resume" else ["after A"]
    expect(page.locator("#runs")).to_have_text(", ".join(expected))
    expect(page.locator("#held")).to_contain_text(re.compile("asking, after B, .*after C, report"))
    if action == "Skip":
        page.get_by_label("Its result").fill('"by hand"')
    click(page, action, "button")
    expect(page.locator("#done")).to_be_visible()
    assert {one.link for one in run.history()[revision:] if one.action == "started"} == set(expected)


def test_sixty_approvals_of_one_run_can_all_be_reached(lab, ask, visit):
    lab.start(group(ask.si(number) for number in range(60)))
    page = visit("/inbox")
    subjects = page.locator(".card pre").all_inner_texts()
    click(page, "Next")
    expect(page.locator(".card")).to_have_count(10)
    assert sorted(map(int, subjects + page.locator(".card pre").all_inner_texts())) == list(range(60))
    confirm(page.locator(".card").last, "Approve")
    expect(page.locator("#progress")).to_contain_text("1 of 60 links")


def test_a_long_subject_is_folded_and_stays_open_while_the_page_refreshes(lab, ask, visit):
    lab.start(ask.si({"lines": [{"sku": number, "note": "x" * 60} for number in range(200)]}))
    page = visit("/inbox")
    card = page.locator(".card", has_text="sku")
    assert card.bounding_box()["height"] < 200
    card.locator("summary").click()
    assert f"\n    {{'sku': 199, 'note': '{'x' * 60}'}}\n" in card.locator("pre").inner_text()
    lab.start(ask.si("another"), run_id="other")
    expect(page.locator(".card")).to_have_count(2)
    expect(card.locator("pre")).to_be_visible()


def test_a_skipped_link_shows_the_time_of_the_skip(runs, visit):
    [*_, link] = runs.failed.status().links
    until(lambda: int(time.time()) > link.finished_at.timestamp())
    runs.failed.skip("pay", value=1)
    at = runs.failed.history()[-1].when
    for path, place in (("/run?id=failed", "#links time"), ("/link?id=failed&link=pay", "#skipped time")):
        page = visit(path)
        shown = page.locator(place).get_attribute("datetime")
        assert link.finished_at < at.fromisoformat(shown) <= at
    expect(page.locator("main")).not_to_contain_text("Last took")


def test_the_focus_stays_on_its_control_while_the_page_refreshes(lab, ask, visit):
    lab.start(ask.si("mine"))
    page = visit("/inbox")
    page.get_by_role("link", name="Reject").focus()
    lab.start(ask.si("newer"), run_id="other")
    expect(page.locator(".card")).to_have_count(2)
    expect(page.locator(".card", has_text="mine").get_by_role("link", name="Reject")).to_be_focused()
    # It must not pass to the card that takes this one's place.
    lab.cli("approve", "run")
    expect(page.locator(".card")).to_have_count(1)
    expect(page.locator("main :focus")).to_have_count(0)


def test_the_focus_stays_in_a_form(lab, ask, visit):
    run = lab.start(group(ask.si(number) for number in range(2)))
    page = visit("/run?id=run&state=WAITING")
    page.get_by_role("button", name="Find").focus()
    run.signal("approval", True, subject=0)
    expect(page.locator("#only-SUCCESS")).to_be_visible()
    expect(page.get_by_role("button", name="Find")).to_be_focused()


def test_a_phone_shows_progress_and_nothing_is_off_the_screen(runs, visit):
    page = visit("/")
    page.set_viewport_size({"width": 360, "height": 4000})
    for scheme, colour in (("light", "rgb(255, 255, 255)"), ("dark", "rgb(18, 21, 26)")):
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("body")).to_have_css("background-color", colour)
    for path, progress in {
        "/": page.locator("#runs .strip").first,
        "/run?id=failed": page.get_by_text("3 of 10"),
        "/link?id=doubt&link=pay": page.get_by_text("3 of 10"),
        "/failures": page.locator(".cause").first,
    }.items():
        page.goto(path)
        expect(progress).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_link_shows_its_input_its_result_and_every_effect(lab, shop, visit):
    keys = []

    @lab.task
    def pay_all(task, names, currency, *, count):
        for number in range(count):
            task.ckpt.effect(f"pay {number:02}", lambda key, n=number: keys.append(key) or f"receipt {n}")
        return {"paid": count}

    lab.start(group(shop.fetch.si(name) for name in "AB"), pay_all.s("EUR", count=60))
    page = visit("/link?id=run&link=pay_all")
    expect(page.locator("#input pre, #keyword-arguments pre, #result pre")).to_have_text(
        ["[['A', 'B'], 'EUR']", "{'count': 60}", "{'paid': 60}"]
    )
    rows = page.locator("#effects tr[id]").all_inner_texts()
    click(page.locator("#effects"), "Next")
    expect(page.locator("#effects tr[id]")).to_have_count(10)
    rows += page.locator("#effects tr[id]").all_inner_texts()
    for number, (key, row) in enumerate(zip(keys, rows, strict=True)):
        assert re.search(f"{key}.*'receipt {number}'.*began {TIME}.*ended {TIME}", row, re.DOTALL)
