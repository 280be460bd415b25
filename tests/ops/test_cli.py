"""The command line, in this process."""

import re
import subprocess

import pytest
from celery import group

from celery_ckpt import chain
from tests.ops.conftest import NASTY
from tests.support.kinds import on_each_store
from tests.support.lab import cli
from tests.support.site import result
from tests.support.waiting import until


def ids(lab, *options):
    return [run["id"] for run in lab.cli("ls", "--json", *options)]


def paste(lab, run_id, when, *more):
    """Runs the command that `show` suggests, as a shell would split it."""
    [command] = [step["command"] for step in lab.cli("show", "--json", "--", run_id)["next"] if when in step["when"]]
    assert command.isprintable()
    script = f'celery() {{ printf "%s\\0" "$@"; }}; {command}'
    words = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]
    assert words[:3] == ["-A", "lab", "ckpt"]
    return lab.cli(words[3], *more, *words[4:])


@on_each_store
def test_ls_filters_and_pages(lab, runs):
    everything = ["crashed", "changed", "waiting", "doubt", NASTY, "failed", "done"]
    assert ids(lab) == ids(lab, "--newer-than", "1h") == ids(lab, "--link", "pay") == everything
    assert ids(lab, "--state", "failure", "--state", "SUCCESS") == [NASTY, "failed", "done"]
    assert (ids(lab, "--task", "guarded"), ids(lab, "--at", "guarded")) == (["changed"], ["changed"])
    assert (ids(lab, "--prefix", "do"), ids(lab, "--prefix", NASTY[:-1])) == (["doubt", "done"], [NASTY])
    assert (
        ids(lab, "--prefix", "DO")
        == ids(lab, "--prefix", "%")
        == ids(lab, "--older-than", "1h")
        == ids(lab, "--at", "read")
        == []
    )
    assert ids(lab, "--stuck") == ["crashed", "changed", "doubt", NASTY, "failed"]
    paged, after = [], []
    while page := lab.cli("ls", "--json", "--limit", 2, *after):
        paged, after = paged + [run["id"] for run in page], ["--after", page[-1]["cursor"]]
    assert paged == everything


def test_runs_of_one_instant_are_paged_without_loss(lab, runs):
    with lab.engine.store.backend.database.transaction("write") as connection:
        connection.exec_driver_sql("UPDATE ckpt_runs SET created_at = 5")
    first = lab.cli("ls", "--json", "--limit", 1)
    assert ids(lab)[1:2] == ids(lab, "--limit", 1, "--after", first[0]["cursor"]) == ["failed"]


def test_show_says_where_why_and_what_a_resume_would_repeat(lab, runs):
    shown = lab.cli("show", "failed")
    for text in (
        "failed: FAILURE",
        "3 of 10",
        "ValueError: the bank is closed",
        "reuses read, and runs pay",
        "Traceback",
    ):
        assert text in shown
    assert runs.paid[0] in lab.cli("show", "doubt")
    assert lab.cli("show", "doubt", "--json")["links"][1]["doubt"]["key"] == runs.paid[0]


def test_each_suggested_command_works_as_pasted(lab, runs):
    runs.fixed = True
    paste(lab, NASTY, "cause is fixed")
    paste(lab, "doubt", "did not happen", "--yes")
    assert "{'invoice': 7}" in paste(lab, "waiting", "say no")
    paste(lab, "changed", "keep the old", "--yes")
    paste(lab, "crashed", "was done", "--yes")
    found = [getattr(runs, name).get() for name in ("nasty", "doubt", "waiting", "changed", "crashed")]
    assert found == ["fail", 1, False, "fail", None]


@pytest.mark.parametrize("command", [["ls"], ["show", "--", NASTY], ["history", "--", NASTY], ["cancel", "--", NASTY]])
def test_users_text_stays_text(lab, runs, command):
    shown = lab.cli(*command, color=True)
    assert "[bold red]x[/]\\x1b[2J\\r" in shown
    assert shown.replace("\n", "").isprintable()


def test_what_repeats_work_shows_its_plan_and_asks(lab, runs):
    revision = runs.done.status().revision
    assert "Runs: pay" in lab.cli("rewind", "done", "pay", input="n\n", code=1)
    assert "--yes" in lab.cli("rewind", "done", "pay", code=1)
    assert lab.cli("rewind", "done", "read", "--dry-run", "--json")["runs"] == ["read", "pay"]
    assert "moved on" in lab.cli("rewind", "done", "pay", "--yes", "--if-revision", 1, code=1)
    assert runs.done.status().revision == revision
    lab.cli("rewind", "done", "pay", "--reason", "wrong rate", input="y\n")
    assert [entry["why"] for entry in lab.cli("history", "done", "--json") if entry["action"] == "rewind"] == [
        "wrong rate"
    ]


def test_a_run_that_moves_while_the_question_is_open_is_refused(lab, runs, monkeypatch):
    monkeypatch.setattr("click.confirm", lambda *_, **__: runs.failed.resume().changed)
    assert "moved on" in lab.cli("skip", "failed", "pay", "--value", "1", code=1)


def plan(run_id):
    return chain(plan.read.s("the bank is closed"), plan.pay.s("fail"), plan.read.s())


def test_signals_and_replanning(lab, runs):
    lab.cli("signal", "waiting", "approval", "--value", '"fine"', "--subject", '{"invoice": 7}')
    text = lab.start(runs.pay.s("7", "wait"), run_id="text")
    lab.cli("approve", "text", "--subject", "7")
    assert (runs.waiting.get(), text.get()) == ("fine", True)
    lab.start(group(runs.pay.s(1, "wait"), runs.pay.s(2, "wait")), run_id="two")
    assert "Pick one with --link" in lab.cli("approve", "two", code=1)
    plan.read, plan.pay = runs.read, runs.pay
    lab.cli("replan", "failed", f"{__name__}:plan", "--yes")
    assert len(runs.failed.status().links) == 3


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["show", "nothing"], 3, "No such run"),
        (["show", "x" * 300], 1, "limit is 200"),
        (["resume", "crashed"], 1, "stays parked"),
        (["resume"], 2, "either a run id"),
        (["cancel", "--prefix", ""], 2, "not empty"),
        (["cancel", "done"], 1, "nothing is left"),
        (["skip", "failed", "pay", "--value", "False"], 2, "not JSON"),
        (["skip", "failed", "pya", "--value", "1"], 1, "Did you mean 'pay'"),
        (["resolve", "doubt", "pay", "transfer", "--happened"], 2, "--value"),
        (["replan", "failed", "no.such:plan"], 2, "Cannot find"),
        (["replan", "failed", "os:sep"], 1, "signatures"),
        (["ls", "--older-than", "soon"], 2, "no duration"),
        (["ls", "--after", "x"], 1, "no cursor"),
        (["approve", "failed"], 1, "No such link waits"),
        (["prune", "--state", "FAILURE"], 2, "go together"),
        (["export", "-o", "/no/such/folder/file"], 1, "Cannot write"),
        (["serve", "--host", "0.0.0.0"], 1, "need --user"),
        (["serve", "--actions"], 1, "need --user"),
        (["serve", "--user", "ann"], 1, "needs a password"),
    ],
)
def test_a_mistake_gets_a_message_and_a_code(lab, runs, arguments, code, message):
    assert message in lab.cli(*arguments, code=code)


def test_an_error_is_json_too(lab):
    assert lab.cli("show", "nothing", "--json", code=3)["error"] == "UnknownRun"


def test_bulk_resume_and_cancel_keep_to_their_rate_and_to_the_links_queues(site, monkeypatch):
    site.worker("-Q", "payments")
    failing = {"fail_until": "fixed", "options": {"queue": "payments"}}
    runs = [site.chain("a", a=failing).apply_async(run_id=f"{kind} {n}") for kind in ("day", "night") for n in range(3)]
    until(lambda: all(run.failed() for run in runs))
    site.out.set("fixed")
    assert "3 of 3 runs would change" in cli(site.app, "resume", "--prefix", "day", "--dry-run")
    assert "This will resume 3 runs" in cli(site.app, "resume", "--prefix", "day", code=1)
    cli(site.app, "resume", "--prefix", "day", "--yes", "--rate", 4)
    cli(site.app, "cancel", "--state", "FAILURE", "--yes")
    assert ([result(run) for run in runs[:3]], {run.state for run in runs[3:]}) == ([["a"]] * 3, {"REVOKED"})
    first, _, last = (next(entry.when for entry in run.history() if entry.action == "resume") for run in runs[:3])
    assert (last - runs[0].history()[2].when).total_seconds() >= 0.5
    assert first < last


def test_watch_follows_a_run_and_a_run_with_no_worker_is_stuck(make_site):
    site = make_site(ckpt_resend_after=0.1, ckpt_lease=1)
    run = site.chain("ab").delay()
    until(lambda: cli(site.app, "ls", "--stuck", "--json"), interval=0.2)
    assert "Check that its queue has a worker" in cli(site.app, "show", run.id)
    site.launch(ckpt_lease=30)
    assert ": SUCCESS" in cli(
        site.app, "show", run.id, "--watch", env={"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "dumb"}
    )


def test_an_answer_that_would_answer_nothing_is_refused_and_history_says_what_was_said(lab, runs):
    for arguments in (["aproval"], ["approval", "--subject", "8"], ["--attempt", "2"]):
        assert "No such link waits" in lab.cli("reject", "waiting", *arguments, code=1)
    lab.cli("reject", "waiting")
    assert "'approval' = False about {'invoice': 7}" in lab.cli("history", "waiting")
    assert "It is kept" in lab.cli("approve", "failed", "approval")


def test_a_cancel_shows_on_a_parked_run_and_is_not_lifted_unawares(lab, runs):
    runs.crashed.cancel()
    runs.doubt.cancel()
    assert "it is cancelled" in lab.cli("show", "crashed")
    assert "lifts the cancel" in lab.cli("rerun", "crashed", "pay", code=1)
    assert [run["id"] for run in lab.cli("resume", "--state", "PARKED", "--yes", "--json")] == ["changed"]


def test_check_finds_callbacks_and_errbacks_that_no_worker_knows(lab):
    fail, mail = lab.task(lambda task: 1 / 0, name="fail"), lab.task(lambda task, _: None, name="mail")
    page = lab.task(lambda request, error, traceback: None, name="page", bind=False)
    lab.start(fail.s().set(link=chain(mail.s(), lab.app.signature("crm.note"))), link_error=page.s())

    def found(kind, code):
        report = lab.cli("check", "--json", code=code)
        return [re.search(r"(callback|errback) \S+\w", one["message"])[0] for one in report[kind] if one["run"]]

    assert found("warnings", 0) == ["callback crm.note"]
    lab.engine.store.register_tasks({"crm.note": False, "mail": True, "page": True})
    assert found("warnings", 0) == []
    del lab.app.tasks["mail"], lab.app.tasks["page"]
    assert found("problems", 1) == ["callback mail", "errback page"]
