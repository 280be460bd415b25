"""Deploys, changed documents, secrets and pruning, on real workers."""

import base64
import re
import threading

import pytest

from celery_ckpt import RunParked, RunPruned, chain
from tests.support.lab import cli
from tests.support.lifecycle_tasks import MARKER
from tests.support.site import result, stopped
from tests.support.tasks import make_app
from tests.support.waiting import until


def test_a_run_fails_under_one_release_and_resumes_under_the_next(site):
    def deploy(problem, **release):
        app = make_app(site.conf | release, site.out)[0]
        assert (problem or "0 problems") in cli(app, "check", code=1 if problem else 0)
        for worker in site.workers:
            worker.kill()
        site.worker(**release)

    def send(run_id):
        return chain(site.tasks.invoice.s(), site.tasks.node.s(name="pay", fail_until=run_id)).apply_async(
            run_id=run_id
        )

    deploy(None)
    old = send("old")
    stopped(old)
    site.out.set("old")
    deploy("no migration from 2", test_release=3, test_migrations=[1])
    old.resume()
    assert isinstance(stopped(old), RunParked)
    deploy(None, test_release=3, test_migrations=[1, 2])
    old.resume()
    new = send("new")
    assert (result(old), type(stopped(new))) == ({"pay": [{"cents": 500}]}, ValueError)
    deploy("knows only up to 1")
    new.resume()
    assert isinstance(stopped(new), RunParked)
    assert len(site.out.effects("invoice")) == 2


def test_inputs_are_checked_on_their_links_queue_after_a_kill(make_site, tmp_path):
    site, statement = make_site("redis"), tmp_path / "statement"
    statement.write_text("old")
    site.worker("-Q", "files")
    paying = site.worker()
    run = chain(site.tasks.read.s(str(statement)).set(queue="files"), site.tasks.work.s("pay", gate="go")).delay()
    until(lambda: site.out.effects("pay"))
    statement.write_text("new")
    paying.kill()
    site.out.set("go")
    site.worker()
    assert "have changed" in str(stopped(run))
    assert site.out.names() == ["fingerprint", "read", "pay", "fingerprint"]
    assert {effect["pid"] for effect in site.out.effects("fingerprint")} == {site.out.effects("read")[0]["pid"]}
    run.accept_inputs("read")
    assert result(run) == ["old", "pay"]


def test_a_large_secret_reaches_no_message_backend_log_or_file_in_the_clear(make_site, tmp_path):
    site = make_site(ckpt_encryption_keys=["k" * 32], ckpt_blob_url=str(tmp_path / "blobs"), result_extended=True)
    traffic = []
    with site.broker.client().monitor() as monitor:

        def listen():
            traffic.extend(iter(lambda: monitor.next_command()["command"], "ECHO end"))

        listener = threading.Thread(target=listen, daemon=True)
        listener.start()
        worker = site.worker("--task-events", "-l", "DEBUG")
        site.out.set("measure messages")
        errback = site.tasks.keyed.si(0).set(headers={"for": "errback"})
        run = chain(site.tasks.bulky.s(MARKER), site.tasks.secretive.s()).on_error(errback).delay()
        assert MARKER in str(stopped(run))
        assert "ValueError" in str(site.app.AsyncResult(run.id).get(60, propagate=False))
        site.out.set("fixed")
        run.resume()
        run.signal("approval", MARKER, subject=MARKER)
        assert result(run) == [MARKER, len(MARKER) + 20_000_000, MARKER]
        until(
            lambda: (
                site.app.AsyncResult(run.id).successful()
                and "secretive" in worker.logs().rpartition("succeeded")[0][-99:]
            )
        )
        site.broker.ask("ECHO", "end")
        listener.join()

    assert max(effect["size"] for effect in site.out.effects("message")) < 10_000
    assert max(map(len, traffic)) < 10_000
    bodies = [base64.b64decode(body) for command in traffic for body in re.findall(r'"body": "([^"]*)"', command)]
    files = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(bodies) > 10
    assert sum(map(len, files)) > 15_000_000
    for place in (*bodies, *files, " ".join(traffic).encode(), worker.logs().encode()):
        assert MARKER.encode() not in place
    assert site.out.effects("on_success")[0]["real"]


@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_workers_prune_beside_live_traffic(make_site, store):
    site = make_site(store, ckpt_retention=0, ckpt_task_retention=0)
    site.two_workers()
    unfinished = [site.chain("ab", b={"fail_until": "never"}).delay(), chain(site.tasks.approve.s()).delay()]
    for number in range(60):
        site.chain("xyz").apply_async(run_id=f"run {number}")
    assert site.tasks.count.delay(1).get(60) == 2
    until(lambda: len(site.store.runs(None, 99)) == 2)
    assert [run.state for run in unfinished] == ["FAILURE", "WAITING"]
    with pytest.raises(RunPruned):
        site.chain("xyz").apply_async(run_id="run 7")
    assert [len(site.out.effects(name)) for name in "xyz"] == [60] * 3
    assert not any(
        "ERROR" in line and "celery_ckpt" in line for worker in site.workers for line in worker.logs().splitlines()
    )


def test_a_kill_between_a_commit_and_its_message_is_a_break(site, tmp_path):
    statement = tmp_path / "statement"
    statement.write_text("old")
    site.out.set("kill worker after_commit read")
    worker = site.worker()
    run = chain(site.tasks.read.s(str(statement)), site.tasks.work.s("pay")).delay()
    worker.container.wait()
    statement.write_text("new")
    site.worker()
    assert ("have changed" in str(stopped(run)), site.out.effects("pay")) == (True, [])
