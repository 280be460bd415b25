"""A run whose records cannot be read is named by each command, and stops none."""

import pytest

from celery_ckpt import RunDamaged, RunPruned
from tests.ops.test_dashboard import client_of, get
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

    lab.cli("cancel", "sick", "--yes")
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
