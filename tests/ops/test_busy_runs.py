"""Operators steer a run whose other members never stand still."""

from itertools import count
from types import SimpleNamespace

import pytest
from celery import group

from celery_ckpt import InvalidAction, Run, chain
from celery_ckpt.model.boundaries import Boundary
from celery_ckpt.model.commands import BoundaryWrite
from celery_ckpt.settings import Settings, validate
from celery_ckpt.store.factory import open_store
from tests.store.driving import LONG, outcome, run_link, start, states
from tests.store.test_conformance_graphs import replace_with
from tests.support.dashboard import ANN, client_of, form_of
from tests.support.kinds import on_each_store

SIZE = 60


@pytest.fixture
def busy(lab, monkeypatch):
    """A group with a committed member, a failed one and one in doubt. Another commits after every read of the run."""
    lab.app.conf.task_always_eager = False
    conf = {name: value for name, value in lab.app.conf.items() if name.startswith("ckpt_")}
    workers, store, numbers = open_store(validate(Settings, conf, "the test")), lab.engine.store, count()

    @lab.task
    def work(self, *_):
        raise AssertionError("The test plays the workers.")

    def plan(*last):
        names = ["done", "failed", "doubtful", *(f"m{number}" for number in range(SIZE))]
        return chain(group(work.si().set(ckpt_name=name) for name in names), *(work.s().set(ckpt_name=n) for n in last))

    def commit(name):
        return run_link(workers, name, result=lab.engine.codec.encode(name, "json")[0])

    def read_run(*args, read=store.backend.read_run, **kwargs):
        found = read(*args, **kwargs)
        if not workers.run_record("run").cancelled:
            commit(f"m{next(numbers)}")
        return found

    run = plan("total").apply_async(run_id="run")
    commit("done")
    run_link(workers, "failed", "FAILURE")
    paying = start(workers, "doubtful")
    intent = Boundary(link="doubtful", name="pay", kind="effect", state="open")
    workers.save_boundary("run", BoundaryWrite(paying.link, LONG, intent, 1))
    workers.complete("run", "doubtful", paying.link.lease.token, outcome("PARKED", parked_by="doubt"), LONG)
    monkeypatch.setattr(store.backend, "read_run", read_run)
    yield SimpleNamespace(run=run, plan=plan, workers=workers, commit=commit, states=lambda: states(workers))
    workers.close()


@on_each_store
def test_each_action_applies_at_its_first_try(lab, busy, monkeypatch):
    run, tries = busy.run, []
    update_run = lab.engine.store.update_run
    monkeypatch.setattr(lab.engine.store, "update_run", lambda *args: tries.append(args) or update_run(*args))
    for action, link, state in [
        (lambda: run.resolve("doubtful", "pay", happened=True, value=7), "doubtful", "QUEUED"),
        (run.resume, "failed", "QUEUED"),
        (lambda: run.rewind("done"), "done", "QUEUED"),
        (lambda: run.signal("approval", True), "total", "PENDING"),
        (lambda: run.replan(busy.plan("total", "report")), "report", "PENDING"),
    ]:
        tries.clear()
        assert (action().changed, len(tries), busy.states()[link]) == (True, 1, state)
    assert busy.states()["m4"] == "SUCCESS"
    *_, last = (busy.commit(name) for name, state in busy.states().items() if state == "QUEUED")
    assert [message.link.name for message in last.messages] == ["total"]


@on_each_store
def test_a_replan_starts_again_if_a_member_has_replaced_itself_since_its_first_read(lab, busy, monkeypatch):
    store = lab.engine.store

    def read(*args, real=store.read):
        found = real(*args)
        monkeypatch.setattr(store, "read", real)
        replace_with(busy.workers, "m59", {"m59/new": ["m59"]})
        return found

    monkeypatch.setattr(store, "read", read)
    assert busy.run.replan(busy.plan("total", "report")).changed
    assert (busy.states()["m59/new"], busy.states()["report"]) == ("QUEUED", "PENDING")


@on_each_store
def test_a_cancel_reads_no_link_and_is_one_write(lab, busy, monkeypatch):
    backend, writes = lab.engine.store.backend, []
    monkeypatch.setattr(
        backend, "change_run", lambda write, apply=backend.change_run: writes.append(write) or apply(write)
    )
    assert busy.run.cancel().changed
    assert [(write.moves, write.read) for write in writes if write.event] == [((), ())]
    assert (busy.states()["m0"], start(busy.workers, "m0")) == ("QUEUED", None)


@pytest.mark.parametrize(
    ("command", "link", "state"),
    [
        (["resume", "run"], "failed", "QUEUED"),
        (["resume", "--state", "STARTED", "--yes"], "failed", "QUEUED"),
        (["rewind", "run", "done"], "done", "QUEUED"),
        (["skip", "run", "failed", "--value", "1"], "failed", "SUCCESS"),
    ],
)
def test_a_command_goes_ahead_though_other_members_have_moved_since_it_asked(lab, busy, command, link, state):
    lab.cli(*command, input="y\n")
    assert busy.states()[link] == state


@pytest.mark.parametrize("meanwhile", ["a second operator", "a cancel"])
def test_a_command_is_refused_if_its_own_link_or_the_whole_run_has_moved(lab, busy, monkeypatch, meanwhile):
    def confirm(*_, **__):
        other = Run("run", lab.app)
        return other.cancel() if meanwhile == "a cancel" else other.rewind("done") and busy.commit("done")

    monkeypatch.setattr("click.confirm", confirm)
    assert "Look at it again" in lab.cli("rewind", "run", "done", code=1)
    assert busy.states()["done"] == "SUCCESS"


def test_an_exact_revision_is_still_exact(busy):
    with pytest.raises(InvalidAction, match="moved on to revision"):
        busy.run.resume(if_revision=busy.run.status().revision)


def test_the_dashboard_acts_on_a_page_that_other_members_have_outdated_but_only_once(lab, busy):
    client = client_of(lab)
    url, fields = form_of(client, busy.run, "Cancel")
    assert client.post(url, data=fields, auth=ANN).status_code == 303
    assert busy.run.resume().changed
    assert client.post(url, data=fields, auth=ANN).status_code == 409
    assert not busy.run.status().cancelled


@on_each_store
def test_an_export_is_of_one_moment(lab, busy, new_store, monkeypatch, tmp_path):
    backend, later = lab.engine.store.backend, reversed(range(SIZE))

    class Overtaken:
        """A view after each of whose reads a member commits."""

        def __init__(self, view):
            self.view = view

        def __getattr__(self, name):
            found = getattr(self.view, name)
            busy.commit(f"m{next(later)}")
            return found

    def read_run(run_id, work, read=backend.read_run, **options):
        return read(run_id, lambda view: work(Overtaken(view)), **options)

    monkeypatch.setattr(backend, "read_run", read_run)
    lab.cli("export", "run", "-o", tmp_path / "run.jsonl")
    lab.engine.store.close()
    lab.app.conf.update(ckpt_store_url=f"sqlite:///{tmp_path / 'copy.db'}", ckpt_store_options={})
    lab.cli("import", tmp_path / "run.jsonl")
    copy = lab.engine.store.read_whole("run")
    committed = {link.name for link in copy.links if link.committed}
    assert committed == {link for link, kind in copy.values if kind == "result"}
    assert committed == {event.link for event in copy.events if event.state == "SUCCESS"}
    assert copy.record.tally["SUCCESS"] == len(committed) < busy.workers.run_record("run").tally["SUCCESS"] - 5
