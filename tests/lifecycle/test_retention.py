"""Pruning, and what it leaves."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import pytest
import sqlalchemy as sa

from celery_ckpt import Run, RunPruned, UnknownRun, chain
from celery_ckpt.engine import faults
from celery_ckpt.maintenance.pruner import Pruner
from tests.support.kinds import on_each_store
from tests.support.money_tasks import post


def listed(lab):
    return sorted(run["id"] for run in lab.cli("ls", "--json"))


@pytest.fixture
def work(lab):
    @lab.task
    def work(self, how="succeed"):
        ran.append(how)
        if how == "doubt":
            self.ckpt.effect("pay", lambda key: 1 / 0)
        if how == "wait":
            self.ckpt.wait_for("approval")
        assert how != "fail"

    ran = work.ran = []
    return work


@on_each_store
def test_retention_takes_only_finished_runs_and_leaves_a_tombstone_for_a_callers_id(lab, work):
    for how in ("succeed", "fail", "wait"):
        lab.start(work.s(how), run_id=how)
    lab.start(work.s(), run_id="own short", retention=0)
    lab.start(work.s(), run_id="own long", retention=3600)
    unnamed = chain(work.s()).delay()
    assert lab.cli("prune", "--json")["pruned"] == ["own short"]
    lab.app.conf.ckpt_retention = 0
    assert len(lab.cli("prune", "--dry-run", "--json")["pruned"]) == 2
    lab.cli("prune")
    assert listed(lab) == ["fail", "own long", "wait"]
    assert lab.engine.store.backend.counts()["SUCCESS"] == 1
    for action in (lambda: lab.start(work.s("succeed"), run_id="succeed"), Run("succeed", lab.app).resume):
        with pytest.raises(RunPruned):
            action()
    with pytest.raises(UnknownRun, match="No such run"):
        unnamed.status()
    assert len(work.ran) == 6


@on_each_store
def test_old_failed_and_cancelled_runs_go_when_asked_and_never_with_a_doubt(lab, work):
    for how in ("fail", "doubt", "wait", "succeed"):
        lab.start(work.s(how), run_id=how)
    Run("wait", lab.app).cancel()
    states = ("--state", "FAILURE", "--state", "REVOKED")
    assert lab.cli("prune", *states, "--older-than", "1h", "--json")["pruned"] == []
    lab.cli("prune", *states, "--older-than", "0", code=1)
    done = lab.cli("prune", *states, "--older-than", "0", "--yes", "--json")
    assert (sorted(done["pruned"]), done["in_doubt"], listed(lab)) == (
        ["fail", "wait"],
        ["doubt"],
        ["doubt", "succeed"],
    )


def test_blobs_and_atomic_records_go_first_and_a_half_pruned_run_is_finished_later(lab, make_books, tmp_path):
    books = make_books("postgres")
    lab.app.conf.update(ckpt_blob_url=str(tmp_path / "blobs"), ckpt_retention=0)

    @lab.task(ckpt_atomic=books.engine)
    def book(self):
        return post(self.ckpt.connection, "a") * 200_000

    def remains():
        with books.engine.connect() as connection:
            return len(list(tmp_path.glob("blobs/*"))), connection.scalar(
                sa.text("SELECT count(*) FROM ckpt_atomic_records")
            )

    run = lab.start(book.s())
    assert remains() == (1, 1)
    with mock.patch.object(lab.engine.databases, "erase_records", side_effect=OSError):
        Pruner(lab.engine).sweep()
    with pytest.raises(RunPruned):
        run.rewind("book")
    assert (remains(), lab.engine.store.run_record("run").shelf) == ((0, 1), "own")
    assert Pruner(lab.engine).prune("run", lambda *_: True)
    assert (remains(), books.entries()) == ((0, 0), ["a"])


def test_an_attempt_that_thaws_after_its_run_was_pruned_adds_no_rows(lab, make_books, request):
    books, frozen = make_books("postgres"), []

    @lab.task(ckpt_atomic=books.engine)
    def book(self):
        post(self.ckpt.connection, "a")

    def meanwhile(point, *_):
        if point == "after_intent" and not frozen:
            frozen.append(True)
            lab.crash()
            with ThreadPoolExecutor() as elsewhere:
                elsewhere.submit(lab.engine.publisher.run_eagerly, "run").result()
            assert lab.cli("prune", "--json")["pruned"] == ["run"]

    faults.hooks.append(meanwhile)
    request.addfinalizer(lambda: faults.hooks.remove(meanwhile))
    with suppress(RunPruned):
        lab.start(book.s(), retention=0)
    assert (books.entries(), listed(lab)) == (["a"], [])


@on_each_store
@pytest.mark.parametrize("step", ["read_record", "change_run", "read_run", "erase_run"])
@pytest.mark.parametrize("run_id", ["named", None])
def test_a_pruner_that_another_overtakes_at_any_step_reports_the_run_as_gone(lab, work, monkeypatch, step, run_id):
    run, backend = chain(work.s()).apply_async(run_id=run_id), lab.engine.store.backend
    real = getattr(backend, step)

    def prune():
        return Pruner(lab.engine).prune(run.id, lambda *_: True)

    def overtaken(*args, **kwargs):
        monkeypatch.setattr(backend, step, real)
        assert prune()
        return real(*args, **kwargs)

    monkeypatch.setattr(backend, step, overtaken)
    assert prune()
    assert (getattr(backend, step), listed(lab), backend.counts().get("SUCCESS", 0)) == (real, [], 0)
