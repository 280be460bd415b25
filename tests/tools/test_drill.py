"""`celery ckpt drill`, beside a live run and a live worker."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
from celery import Celery
from kombu import Exchange, Queue

from celery_ckpt.adapter import compat
from celery_ckpt.drill.report import _repeats, _resumptions
from example_project.bank_server import Bank
from tests.support.site import ROOT, result
from tests.support.waiting import until


@pytest.mark.parametrize(("store", "broker"), [("redis", "redis"), ("postgres", "classic")])
def test_it_finds_duplicates_touches_nothing_live_and_cleans_up(make_site, store, broker):
    site = make_site(store, broker)
    site.worker()
    live = site.chain("z", z={"gate": "go"}).delay()
    until(site.out.effects)
    kits = "tests.support.drill_kit"
    options = ["--runs", "4", "--kills", "3", "--lease", "2", "--duplicates", f"{kits}:duplicates", "--json"]
    command = site.celery("ckpt", "drill", f"{kits}:careless", *options)
    done = subprocess.run(command, cwd=ROOT, env=site.environment(), capture_output=True, text=True)
    report = json.loads(done.stdout)

    assert (done.returncode, "really run" in done.stderr) == (1, True)
    assert (report["kills"], report["resumed_share"], report["committed_repeated"], report["unfinished"]) == (
        3,
        1,
        0,
        [],
    )
    assert report["duplicate_effects"] == len(site.out.effects()) - 1 - 4 * 2 > 0
    assert 0 < report["checkpoint_latency_ms"]["median"] <= report["checkpoint_latency_ms"]["p99"]
    assert report["kill_to_resume_seconds"]["median"] > 0
    assert "oldest_resumable_seconds" in report
    assert "drill" not in site.workers[0].logs()
    site.out.set("go")
    assert (result(live), len(site.out.effects("z"))) == (["z"], 1)
    if store == "redis":
        with site.store.backend.server.client() as client:
            assert client.keys("*drill*") == []
        assert site.broker.ask("KEYS", "*drill*") == []
        assert "drill" not in str(site.broker.ask("HGETALL", "unacked"))
    else:
        with site.store.backend.database.transaction("read") as connection:
            for table in ("runs", "links", "lanes", "tasks", "counts"):
                assert {row[0] for row in connection.exec_driver_sql(f"SELECT namespace FROM ckpt_{table}")} <= {
                    "default"
                }


def test_other_apps_and_tasks_that_a_body_sends_stay_off_live_queues_and_finish(make_site):
    site = make_site("postgres")

    def drill(function, *options):
        command = site.celery("ckpt", "drill", f"tests.support.drill_kit:{function}", "--runs", "1", *options)
        return subprocess.run(command, cwd=ROOT, env=site.environment(), capture_output=True, text=True)

    refused = drill("of_another_app")
    assert (refused.returncode, "another Celery app" in refused.stderr) == (1, True)
    done = drill("late_payment", "--kills", "0", "--json")
    assert (done.returncode, json.loads(done.stdout)["committed_repeated"]) == (0, 0), done.stderr
    assert site.out.names() == ["paid", "mailed"]
    assert drill("sends_at_exit", "--kills", "0").returncode == 0
    assert site.out.names()[-1] == "sent at exit"
    assert (site.broker.waiting(), site.store.runs(None, 10)) == (0, [])


def test_the_redirect_covers_apps_that_have_sent_before_and_can_be_undone():
    first, second = (Celery(broker="memory://", set_as_current=False) for _ in range(2))
    second.send_task("before", queue="live")
    undo = compat.redirect_tasks(first, Queue("scratch", Exchange("scratch"), "scratch"))
    try:
        first.send_task("first", queue="live")
        second.send_task("second", queue="live")
    finally:
        undo()
    second.send_task("after", queue="live")

    with first.connection_for_read() as connection:
        for queue, expected in (("live", ["before", "after"]), ("scratch", ["first", "second"])):
            messages = iter(partial(connection.default_channel.basic_get, queue, no_ack=True), None)
            assert [message.headers["task"] for message in messages] == expected


def test_the_example_passes_with_no_server_but_its_bank(tmp_path):
    with Bank().start() as bank:
        environment = os.environ | {"EXAMPLE_FOLDER": str(tmp_path), "EXAMPLE_BANK_URL": bank.url}
        command = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "example_project.app",
            "ckpt",
            "drill",
            "example_project.drill:night",
        ]
        options = ["--runs", "3", "--kills", "2", "--duplicates", "example_project.drill:duplicates"]
        done = subprocess.run(command + options, cwd=ROOT, env=environment, capture_output=True, text=True)
        bank.shutdown()
    lines = {" ".join(line.split()) for line in done.stdout.splitlines()}
    assert (done.returncode, len(bank.payments)) == (0, 12), done.stdout + done.stderr
    assert {"kills 2", "resumed_share 1.0", "duplicate_effects 0", "committed_repeated 0"} <= lines


def test_a_repeat_is_work_after_its_record():
    link = [[0, what, "run", "a", None] for what in ("after_body", "after_body", "committed", "after_body")]
    step = [[0, what, "run", "b", "step"] for what in ("after_record", "after_work", "after_record", "after_work")]
    assert (_repeats(link[:3]), _repeats(link + step)) == (0, 2)


def test_a_resumption_is_timed_from_its_kill_and_from_its_runs_first_checkpoint():
    saved = [(1, "committed", "a"), (2, "committed", "b"), (3, "after_claim", "c"), (4, "killed", "c")]
    event_log = [[at, what, "saved", link, None] for at, what, link in [*saved, (9, "after_claim", "c")]]
    event_log += [[10, "killed", "new", "a", None], [12, "after_claim", "new", "a", None]]
    assert _resumptions(event_log) == ([5, 2], [8])
