"""Failures grouped by cause, and the filters `--error` and `--task`."""

import pytest

from celery_ckpt import Run, find_runs, group
from celery_ckpt.ops.causes import masked
from celery_ckpt.ops.failures import latest_failures
from tests.support.kinds import on_each_store


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("declined with 51", "declined with #"),
        ("balance -1,204.50 is under 0", "balance # is under #"),
        ("key 7c18daec-46c3-abcf-9065-fbfc2db48b5f is taken", "key # is taken"),
        ("charge ch_3MqLiJ2eZvKYlo2C of cus_NffrFeUfNVdHib", "charge # of #"),
        ("at 2026-12-31T03:00:07+01:00 from 10.0.0.7:443", "at # from #"),
        ("<Socket at 0x7f5ba7491e50>", "<Socket at #>"),
        ("rows [1, 22, 333] of INV-2026-0007", "rows [#] of INV-#"),
        ("no mailbox ada.l+x@bank.example", "no mailbox #"),
        ("'amount' is missing from api_request in Zürich", "'amount' is missing from api_request in Zürich"),
    ],
)
def test_numbers_and_ids_are_masked(message, expected):
    assert masked(message) == expected


@pytest.fixture
def fail(lab):
    @lab.task(name="bank.tasks.pay")
    def fail(task, kind, number):
        if error := fail.errors.get(kind):
            raise error(f"account {number}")

    fail.errors = {"closed": ValueError, "down": TimeoutError}
    return fail


def causes(lab, *options):
    return [(one["exception"], one["runs"], one["links"]) for one in lab.cli("failures", "--json", *options)]


def ids(lab, *options):
    return sorted(run["id"] for run in lab.cli("ls", "--json", *options))


@on_each_store
def test_failures_are_grouped_and_a_cause_picks_its_runs(lab, fail):
    for number in range(3):
        lab.start(fail.s("down", number), run_id=f"down {number}", tags={"odd": str(number % 2)})
    lab.start(group(fail.s(kind, 7) for kind in ("down", "closed", "down", "fine")), run_id="wide")
    lab.start(group([fail.s("closed", 1)]).set(ckpt_tolerate=True), run_id="tolerated")
    lab.start(fail.s("closed", 2), run_id="cancelled").cancel()

    down, closed = lab.cli("failures", "--json")
    assert causes(lab) == [("TimeoutError", 4, 5), ("ValueError", 1, 1)]
    assert (down["task"], down["link"], down["message"]) == ("bank.tasks.pay", "pay", "account #")
    assert down["sample"] == {"run": "wide", "link": "pay#3", "error": "TimeoutError: account 7"}
    assert down["first_at"] < closed["first_at"] == closed["last_at"] < down["last_at"]
    assert causes(lab, "--tag", "odd=1") == [("TimeoutError", 1, 1)]
    assert causes(lab, "--state", "REVOKED") == [("ValueError", 1, 1)]
    assert [(one.exception, one.links) for one in latest_failures(lab.app, 3)[0]] == [
        ("TimeoutError", 2),
        ("ValueError", 1),
    ]
    assert f"{down['cause']}  4 runs, 5 links" in lab.cli("failures")

    assert ids(lab, "--error", closed["cause"]) == ids(lab, "--error", "valueerror: account #") == ["wide"]
    assert (ids(lab, "--error", "account 2"), ids(lab, "--error", "other")) == (["down 2"], [])
    assert "TimeoutError: account 1" in lab.cli("ls", "--prefix", "down 1")
    lab.cli("cancel", "--error", "", "--yes", code=2)

    Run("down 0", lab.app).resume()
    [latest], is_cut = latest_failures(lab.app, 1)
    assert (latest.sample.run, is_cut) == ("down 0", True)

    # Each then fails in another way, which must not be remembered as the first.
    fail.errors["down"] = KeyError
    assert len(lab.cli("resume", "--error", down["cause"], "--rate", 1000, "--yes", "--json")) == 4
    assert causes(lab) == [("KeyError", 4, 5), ("ValueError", 1, 1)]
    lab.cli("prune", "--state", "FAILURE", "--older-than", "0s", "--yes")
    assert causes(lab) == []


def test_a_failure_shows_while_a_sibling_keeps_its_run_going(lab, fail):
    nap = lab.task(lambda task: task.ckpt.wait_for("go"), name="nap")
    lab.app.conf.ckpt_encryption_keys = "k" * 32
    lab.start(group(fail.s("down", 1), nap.s()))
    assert lab.cli("failures", "--json")[0]["sample"]["error"] == "TimeoutError: account 1"


@on_each_store
def test_a_short_name_stands_for_each_task_that_ends_in_it(lab, fail):
    other, repay = (lab.task(lambda task, *_: None, name=name) for name in ("cards.pay", "cards.repay"))
    for run_id, tasks in {"bank": [fail], "cards": [other], "both": [fail, other], "neither": [repay]}.items():
        lab.start(*(task.si("fine", 0) for task in tasks), run_id=run_id)
    assert (ids(lab, "--task", "pay"), ids(lab, "--task", "tasks.pay")) == (["bank", "both", "cards"], ["bank", "both"])
    assert list(find_runs(lab.app, task="pay")) == []
    lab.start(lab.task(lambda task: None, name="pay").s(), run_id="exact")
    assert ids(lab, "--task", "pay") == ["exact"]


@on_each_store
def test_a_run_that_is_cancelled_or_being_undone_has_left_its_cause(lab, shop):
    shop.closed, shop.silent, shop.stuck = {"A", "B"}, {"C"}, {"A"}
    shop.payout("A", undo_on_failure=True).apply_async(run_id="undoing")
    run = lab.start(group(shop.pay.si(name) for name in "BC"))
    run.resume()
    run.cancel()
    assert (run.state, causes(lab)) == ("PARKED", [("TimeoutError", 1, 1)])
    assert (ids(lab, "--error", "closed"), ids(lab, "--error", "books are away")) == ([], ["undoing"])
