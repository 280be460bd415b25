"""Signals for one link."""

import shlex
from unittest import mock

import pytest

from celery_ckpt import InvalidAction, InvalidBoundary, chain, group
from celery_ckpt.dashboard import create_app
from tests.support.kinds import on_each_store


@pytest.fixture
def ask(lab):
    @lab.task
    def ask(task, *_, timeout=None):
        return task.ckpt.wait_for("approval", timeout=timeout)

    return lambda name, **more: ask.si(name, **more).set(ckpt_name=name)


def waiting(run):
    return [link.name for link in run.status().links if link.awaits]


@on_each_store
def test_links_that_await_one_name_get_separate_answers(lab, ask):
    run = lab.start(group(map(ask, "abcd")))
    assert run.signal("approval", "no", link="b", dry_run=True).delivered_to == ("b",)
    assert run.signal("approval", "yes", link="a").delivered_to == ("a",)
    assert run.signal("approval", "no", link="b").delivered_to == ("b",)
    assert [(link.name, link.attempts) for link in run.status().links if link.awaits] == [("c", 1), ("d", 1)]
    again = run.signal("approval", "yes", link="a")
    assert (again.changed, again.delivered_to) == (False, ())
    with pytest.raises(InvalidAction, match="The first one stands"):
        run.signal("approval", "no", link="a")
    assert run.signal("approval", "all").delivered_to == ("c", "d")
    assert run.get() == ["yes", "no", "all", "all"]
    assert run.signal("approval", "all", link="c").changed is False
    assert [entry.link for entry in run.history() if entry.action == "signal"] == ["a", "b", None]


@on_each_store
def test_an_early_answer_is_kept_for_its_link_and_comes_before_a_later_one_for_all(lab, ask):
    run = lab.start(ask("a"), group(ask("b"), ask("c")))
    kept = run.signal("approval", "own", link="c")
    assert (kept.changed, kept.delivered_to, waiting(run)) == (True, (), ["a"])
    assert run.signal("approval", "all").delivered_to == ("a",)
    assert run.get() == ["all", "own"]


@on_each_store
def test_an_answer_that_comes_as_its_link_begins_to_wait_wakes_it(lab, ask, monkeypatch):
    complete, late = lab.engine.store.complete, ["a"]

    def signal_first(run_id, name, *rest, **more):
        if name in late:
            late.clear()
            assert lab.run.signal("approval", "just in time", link="a").delivered_to == ()
        return complete(run_id, name, *rest, **more)

    monkeypatch.setattr(lab.engine.store, "complete", signal_first)
    run = lab.start(group(ask("a"), ask("b")))
    assert (run.result_of("a"), waiting(run)) == ("just in time", ["b"])


@on_each_store
def test_of_two_operators_the_first_to_write_stands(lab, ask, monkeypatch):
    run = lab.start(ask("a"), ask("b"))
    update_run = lab.engine.store.update_run

    def another_first(*arguments):
        monkeypatch.undo()
        lab.engine.publisher.run_eagerly = lambda run_id: None
        run.signal("approval", "all")
        return update_run(*arguments)

    monkeypatch.setattr(lab.engine.store, "update_run", another_first)
    with pytest.raises(InvalidAction, match="The first one stands"):
        run.signal("approval", "own", link="b")


def test_an_answer_outlasts_a_crash_and_a_cancel_but_not_a_rewind(lab, ask):
    run = lab.start(group(ask("a"), ask("b")))
    lab.crash_at("after_claim")
    lab.surviving(lambda: run.signal("approval", 1, link="a"))
    run.cancel()
    run.signal("approval", 2, link="b")
    run.resume()
    assert run.get() == [1, 2]
    run.rewind("a")
    assert waiting(run) == ["a"]
    with pytest.raises(InvalidAction, match="moved on since attempt 1"):
        run.signal("approval", 1, link="a", attempt=1)
    run.signal("approval", 3, link="a", attempt=lab.link("a").attempts)
    assert run.get() == [3, 2]


def test_a_members_answer_does_not_go_to_another_that_gets_its_name(lab, shop, ask):
    shop.replacement = lambda: ask("gate") | ask("payout")
    run = lab.start(shop.fan.s())
    run.signal("approval", True, link="fan/payout")
    run.rewind("fan")
    run.signal("approval", True, link="fan/gate")
    assert waiting(run) == ["fan/payout"]


def test_an_answer_that_can_reach_no_wait_says_so(lab, shop, ask):
    run = lab.start(shop.fetch.s("a"), ask("a", timeout=60))
    for options, cause in (
        ({"link": "b"}, "no link named"),
        ({"link": "fetch"}, "committed"),
        ({"attempt": 1}, "Name"),
    ):
        with pytest.raises(InvalidAction, match=cause):
            run.signal("approval", True, **options)
    assert run.signal("approval", True, link="a", subject="another").delivered_to == ()
    lab.engine.store.backend.database.skew = 61
    assert run.signal("approval", True, link="a").delivered_to == ()
    assert run.state == "FAILURE"


def test_the_commands_and_the_dashboard_answer_one_link(lab, ask):
    run = lab.start(group(map(ask, "abcde")))
    revision = run.status().revision
    assert lab.cli("approve", "run", "--link", "a", "--json")["delivered_to"] == ["a"]
    assert "to b of run" in lab.cli("reject", "run", "--link", "b")
    lab.cli("signal", "run", "approval", "--value", "3", "--link", "c")
    browser = create_app(lab.app, authorize=lambda request: "ops", actions=True).test_client()
    browser.get("/")
    form = {"id": "run", "link": "d", "attempt": 1, "action": "reject", "revision": revision}
    assert browser.post("/act", data=form | {"csrf": browser.get_cookie("ckpt_csrf").value}).status_code == 303
    assert waiting(run) == ["e"]
    lab.cli("approve", "run")
    assert run.get() == [True, False, 3, False, True]


def test_a_second_operators_answer_does_not_pass_a_later_wait(lab, shop):
    run = lab.start(shop.approve.si("a"), shop.approve.si("other"), shop.approve.si("a"))
    lab.cli("approve", "run", "approval", "--subject", "a")
    with pytest.raises(InvalidAction, match="The first one stands"):
        run.signal("approval", False, subject="a")
    with mock.patch("celery_ckpt.ops.status._awaited", return_value=None):  # as if the next link had yet to ask
        assert lab.cli("approve", "run", "approval", "--subject", "a", "--json")["changed"] is False
        assert "The first one stands" in lab.cli("reject", "run", "approval", "--subject", "a", code=1)
    lab.cli("approve", "run")
    assert waiting(run) == ["approve#3"]
    lab.cli("approve", "run")
    assert (run.state, run.signal("approval", True, subject="a").changed) == ("SUCCESS", False)


def test_a_child_runs_link_sends_the_caller_to_the_child(lab, ask):
    run = lab.start(chain(ask("a"), run_id="child"))
    with pytest.raises(InvalidAction, match="the child run 'child'"):
        run.signal("approval", True, link="child")


def test_a_wait_that_expects_data_takes_no_yes_and_show_gives_the_command_that_answers_it(lab):
    @lab.task
    def ask(task, expects):
        return task.ckpt.wait_for("account", subject={"merchant": 7}, expects={"dict": dict, "set": set}[expects])

    run = lab.start(ask.s("dict"))
    assert "expects a dict" in lab.cli("approve", "run", code=1)
    [step] = lab.cli("show", "run", "--json")["next"]
    lab.cli(*shlex.split(step["command"].replace("null", """'{"iban": 1}'"""))[4:])
    assert run.get() == {"iban": 1}
    with pytest.raises(InvalidBoundary, match="`expects` is one of"):
        lab.start(ask.s("set"), run_id="wrong").get()
