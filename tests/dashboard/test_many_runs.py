"""What an operator does about many runs, and sees of the ties between them, in Chromium."""

import time
from datetime import timedelta

import pytest
from playwright.sync_api import expect

from celery_ckpt import group
from celery_ckpt.model.writes import RunWrite
from tests.dashboard.conftest import click, confirm, double_click


@pytest.fixture
def night(lab, shop):
    """Six payouts that the bank has declined, and two exports that have failed for another reason."""

    @lab.task(name="books.tasks.export")
    def export(task, number):
        raise KeyError(f"row {number}")

    shop.closed = {f"m{number}" for number in range(6)}
    for name in sorted(shop.closed):
        shop.payout(name).apply_async(run_id=name, tags={"merchant": name})
    for number in range(2):
        lab.start(export.s(number), run_id=f"export {number}")
    return shop


def listed(page):
    return page.locator("#runs a.name")


def test_a_cause_leads_to_its_runs_and_the_list_shows_their_errors(night, visit):
    page = visit("/failures")
    expect(page.locator(".cause strong")).to_have_text(["Declined: # is closed", "KeyError: 'row #'"])
    expect(page.locator(".cause").first).to_contain_text("Such as m5: Declined: m5 is closed")
    click(page, "2 runs")
    expect(listed(page)).to_have_text(["export 1", "export 0"])
    expect(page.locator("#runs .error")).to_have_text(["KeyError: 'row 1'", "KeyError: 'row 0'"])


def test_a_cause_is_resumed_with_a_preview_and_a_report_of_what_was_refused(night, visit):
    page = visit("/")
    click(page.locator(".cause").first, "Resume these…", "button")
    expect(page.locator("#totals")).to_contain_text("12 committed links will be reused")
    expect(page.locator("#plans tr", has_text="m3").locator("td")).to_contain_text(
        ["m3", "fetch, post", "pay", "post · post: done, 'm3'"]
    )
    bob = visit("/run?id=m2", "bob")
    click(bob, "Cancel")
    click(bob, "Cancel the run", "button")
    expect(bob.locator("#done")).to_be_visible()
    night.closed = {"late"}
    night.payout("late").apply_async(run_id="late")
    night.closed = set()
    page.get_by_label("Runs a second").fill("100")
    double_click(page, "Resume 6 runs")
    expect(page.locator("#outcome")).to_have_text("5 resumed, 1 refused, 0 unchanged")
    expect(page.locator("#report")).to_contain_text("cancel by bob (dashboard) at 20")
    assert night.calls("pay") == [f"pay m{number}" for number in (0, 1, 3, 4, 5)]


def test_selected_runs_are_cancelled(lab, night, visit):
    page = visit("/")
    page.get_by_label("Select all on this page").check()
    for name in ("m0", "export 1"):
        page.get_by_label(f"Select {name}").uncheck()
    expect(page.locator("#paused")).to_be_visible()
    click(page, "Cancel selected…", "button")
    page.get_by_label("Runs a second").fill("100")
    click(page, "Cancel 6 runs", "button")
    expect(page.locator("h1 .badge")).to_have_text("done")
    assert [run["id"] for run in lab.cli("ls", "--state", "FAILURE", "--json")] == ["export 1", "m0"]


def test_the_last_hour_has_the_runs_that_failed_in_it(lab, night, visit):
    for name in ("m0", "m1"):
        fields = dict.fromkeys(("created_at", "updated_at"), time.time() - 9000)
        lab.engine.store.backend.change_run(RunWrite(run_id=name, fields=fields))
    night.run("m0").resume()
    page = visit("/?prefix=m")
    page.get_by_label("Last change").select_option("hour")
    click(page, "Filter", "button")
    expect(listed(page)).to_have_text(["m5", "m4", "m3", "m2", "m0"])


def test_a_task_is_found_by_its_short_name_and_a_tag_by_a_click(night, visit):
    page = visit("/")
    page.get_by_label("Task").fill("export")
    click(page, "Filter", "button")
    expect(listed(page)).to_have_text(["export 1", "export 0"])
    page.goto("/run?id=m4")
    click(page, "merchant=m4")
    expect(listed(page)).to_have_text(["m4"])


def test_children_tolerated_members_an_undo_and_a_redo(lab, shop, visit):
    shop.closed = {"B"}
    run = lab.start(group(shop.payout(name, run_id=name) for name in "AB").set(ckpt_tolerate=1))
    page = visit("/run?id=run")
    expect(page.locator("#links .badge")).to_have_text(["SUCCESS", "SUCCESS", "TOLERATED", "FAILURE"])
    click(page, "its child runs")
    expect(listed(page)).to_have_text(["B", "A"])
    click(page, "B")
    click(page.locator("#facts"), "run")
    shop.closed = set()
    for action, state in (("Run the tolerated members again", "SUCCESS"), ("Undo", "UNDONE"), ("Redo", "SUCCESS")):
        confirm(page, action)
        expect(page.locator("#done, h1 .badge")).to_have_text([f"Done: {action}.", state])
    assert (run.get(), sorted(shop.names("reverse")), shop.names("pay")) == (["A", "B"], ["A", "B"], "AB")


def test_a_blocked_link_leads_to_who_holds_its_limit_and_who_waits(shop, visit):
    for name in "ABC":
        shop.awaited(name).apply_async(run_id=name, exclusive="merchant 7")
    page = visit("/run?id=C")
    click(page.locator("#links"), "the exclusive text 'merchant 7'")
    expect(page.locator(".holders a")).to_have_text(["A"])
    expect(page.locator(".waiters a")).to_have_text(["B", "C"])


def test_a_deadline_unmatched_members_and_the_mark_of_a_restored_store(lab, shop, visit):
    shop.replacement = lambda: group(shop.pay.si(name) for name in payees)
    payees = "AB"
    run = lab.start(shop.fan.s(), shop.approve.si("go"), deadline=timedelta(milliseconds=1))
    payees = "AC"
    run.rewind("fan")
    lab.cli("db", "restored")
    page = visit("/run?id=run")
    expect(page.locator("#facts")).to_contain_text("overdue")
    expect(page.locator(".unmatched td.text")).to_have_text(["pay('B')", "pay('C')"])
    expect(page.locator("#restored, #covered")).to_contain_text(["marked as restored since", "unfinished when"])
    lab.cli("db", "restored", "--clear", "--yes")
    expect(page.locator("#restored")).to_have_count(0)
    click(page, "It is new")
    click(page, "Run it", "button")
    expect(page.locator(".unmatched")).to_have_count(0)
    assert shop.names("pay") == "ABC"
