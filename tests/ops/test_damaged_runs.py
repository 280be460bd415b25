"""A run whose records cannot be read is named by each command, and stops none."""

from dataclasses import replace

import pytest

from celery_ckpt import RunDamaged, RunPruned
from celery_ckpt.model.writes import RunWrite
from tests.store import driving
from tests.support.dashboard import client_of, get
from tests.support.kinds import on_each_store
from tests.support.trouble import damage


@pytest.fixture
def wait(lab):
    @lab.task
    def wait(self):
        return self.ckpt.wait_for("approval")

    for run_id in ("older", "newer", "sick"):
        lab.start(wait.s(), run_id=run_id)
    return wait


@on_each_store
@pytest.mark.parametrize("link", [None, "wait"])
def test_it_is_reported_by_name_and_can_be_cancelled_and_pruned(lab, wait, link, tmp_path):
    damage(lab.engine.store, "sick", link)
    listed = {run["id"]: run["damaged"] for run in lab.cli("ls", "--json")}
    assert listed == {"older": False, "newer": False, "sick": link is None}
    assert ("damaged" in lab.cli("ls")) == (link is None)
    [problem] = lab.cli("check", "--json", code=1)["problems"]
    assert (problem["run"], "damaged in the store" in problem["message"]) == ("sick", True)
    for command in ("show", "resume"):
        assert "'sick': It is damaged" in lab.cli(command, "sick", code=1)
    assert "sick" in lab.cli("export", "-o", tmp_path / "runs.jsonl", code=1)
    assert all("newer" in get(client_of(lab), page) for page in ("/", "/inbox"))

    assert "for good" in lab.cli("cancel", "sick", *["--for-good"] * bool(link))
    assert lab.cli("prune", "--state", "REVOKED", "--older-than", "0s", "--yes", "--json")["pruned"] == ["sick"]
    assert lab.cli("check", "--json")["problems"] == []
    with pytest.raises(RunPruned):
        lab.start(wait.s(), run_id="sick")


@on_each_store
def test_it_goes_on_after_a_repair(lab, wait):
    repair = damage(lab.engine.store, "sick")
    with pytest.raises(RunDamaged, match="Repair its records"):
        lab.run.signal("approval", 7)
    repair()
    lab.run.signal("approval", 7)
    assert lab.run.get() == 7


@on_each_store
def test_a_cancel_beside_a_damaged_link_is_an_ordinary_one(lab, wait):
    repair = damage(lab.engine.store, "sick", "wait")
    lab.app.conf.task_always_eager = False
    assert "for good" not in lab.cli("cancel", "sick")
    lab.app.conf.task_always_eager = True
    repair()
    assert lab.run.resume().changed
    lab.run.signal("approval", 7)
    assert lab.run.get() == 7


def test_only_a_plain_cancel_by_its_id_gives_it_up(lab, wait):
    repair = damage(lab.engine.store, "sick")
    assert "for good" in lab.cli("cancel", "sick", "--dry-run")
    assert "damaged" in lab.cli("cancel", "sick", "--if-revision", 999, code=1)
    assert "left alone" in lab.cli("cancel", "--state", "WAITING", "--yes", code=1)
    assert "not damaged" in lab.cli("cancel", "older", "--for-good", code=1)
    repair()
    assert {run["id"]: run["state"] for run in lab.cli("ls", "--json")} == {
        "sick": "WAITING",
        **dict.fromkeys(("older", "newer"), "REVOKED"),
    }


def test_check_finds_a_link_that_a_repair_has_left_waiting_for_nothing(lab, wait):
    first = lab.task(lambda self: 1, name="first")
    run, store = lab.start(first.s(), wait.si()), lab.engine.store
    stranded = driving.link(store, "wait")
    store.backend.change_run(
        RunWrite(run_id="run", moves=((stranded, replace(stranded, state="PENDING", blockers=1)),))
    )
    [problem] = lab.cli("check", "--json", code=1)["problems"]
    assert (problem["link"], "Rewind" in problem["message"]) == ("wait", True)
    run.rewind("first")
    assert lab.cli("check", "--json")["problems"] == []
