"""What each released format has stored opens whole, and its unfinished runs go on without repeating anything."""

import gc
import json
import re
import shutil
import time
from decimal import Decimal
from pathlib import Path

import pytest
import sqlalchemy as sa

from celery_ckpt import Run, RunPruned
from celery_ckpt.adapter.messages import ticket_text
from celery_ckpt.appdb import heap
from celery_ckpt.model.names import run_key
from celery_ckpt.model.ticket import Ticket
from tests.formats import dumps, scenario
from tests.support.indexes import assert_indexes_agree
from tests.support.lab import Lab
from tests.support.money_tasks import journals
from tests.support.servers.redis import DurableRedis

FORMATS = sorted(folder for folder in Path(__file__).parent.iterdir() if folder.name.isdigit())
assert FORMATS
STATEMENT = {"net": Decimal("1.10")}


@pytest.mark.parametrize("kind", [*dumps.FILES, "export"])
@pytest.mark.parametrize("release", FORMATS, ids=lambda folder: folder.name)
def test_stored_runs_open_and_go_on(request, new_store, own, tmp_path, monkeypatch, release, kind):
    source = "sqlite" if kind == "export" else kind
    folder, store = release / source, own(DurableRedis()).new_store() if kind == "redis" else new_store(source)
    monkeypatch.chdir(tmp_path)
    dumps.load("sqlite", scenario.BOOKS, (folder / "books.sql").read_text())
    lab = Lab(store | scenario.CONF | {"ckpt_encryption_keys": scenario.KEY})
    request.addfinalizer(lab.close)
    if kind == "export":
        lab.cli("import", folder / "export.jsonl")
    else:
        dumps.load(kind, store["ckpt_store_url"], (folder / dumps.FILES[kind]).read_text())
        shutil.copytree(folder / "blobs", "blobs")
    world = scenario.deploy(lab, fixed=True)

    def went_on(run_id, action):
        lab.run, before = Run(run_id, lab.app), len(world.did)
        action(lab.run)
        return lab.run.get(timeout=0), world.did[before:]

    def approve(run):
        lab.crash()
        lab.engine.publisher.run_eagerly(run.id)
        run.signal("approval", "yes", subject=STATEMENT)

    def deliver(run):
        message = json.loads((folder / "message.json").read_text())
        ticket = Ticket.decode(ticket_text(message["headers"], message["body"][2]["callbacks"]))
        # A message names the store that sent it, so an imported run is sent anew.
        assert (world.read.apply_link(lab.engine, ticket, {}) is None) == (kind == "export")
        lab.engine.publisher.run_eagerly(run.id)

    assert {run["id"]: run["state"] for run in lab.cli("ls", "--json")} == {
        "done": "SUCCESS",
        "failed": "FAILURE",
        "encrypted": "FAILURE",
        "waiting": "WAITING",
        **dict.fromkeys(["paying", "posting", "in flight"], "STARTED"),
    }
    by_task = {run["id"] for run in lab.cli("ls", "--task", world.close.name, "--json")}
    assert by_task == {"failed", "encrypted", "in flight"}
    assert len(lab.cli("ls", "--updated-within", "9999w", "--json")) == 7
    for run in lab.engine.store.runs(None, 10):
        assert_indexes_agree(lab.engine.store, run.id)
    assert [(one["runs"], one["message"]) for one in lab.cli("failures", "--json")] == [(2, "the bank is closed")]
    with pytest.raises(RunPruned):
        lab.start(world.read.s(), run_id="pruned")
    assert went_on("done", lambda run: lab.start(world.read.s(), run_id="done")) == (STATEMENT, [])
    assert [entry.action for entry in lab.run.history()] == ["submitted", "started", "committed"]
    with pytest.raises(ValueError, match="the bank is closed"):
        Run("failed", lab.app).get()
    assert went_on("failed", Run.resume) == ([STATEMENT, scenario.LARGE], ["close"])
    assert went_on("encrypted", Run.resume) == (STATEMENT, ["close"])
    settled = [Decimal("2.20"), 3, "yes"]
    assert went_on("waiting", approve) == (settled, [])
    assert went_on("paying", approve) == (settled, ["pay"])
    assert went_on("posting", approve) == (settled, ["pay", "pay"])
    assert went_on("in flight", deliver) == (STATEMENT, ["read", "close"])
    with world.books.connect() as connection:
        assert sorted(connection.scalars(sa.select(journals))) == sorted("abc" * 3)

    # Format 1 put the blobs of a run's copy in another store beside its own.
    copys = Path("blobs", run_key("formats", "failed"), "0" * 32)
    copys.parent.mkdir(exist_ok=True), copys.touch()
    # The captured URL is relative, so an engine that the last test's pruning made leads to that test's folder.
    heap._engines_in.cache_clear(), gc.collect()
    lab.cli("prune", "--state", "SUCCESS", "--older-than", "0", "--yes")
    assert list(Path("blobs").glob("*/*")) == [copys]
    with world.books.connect() as connection:
        assert connection.exec_driver_sql("SELECT * FROM ckpt_atomic_records").all() == []


@pytest.mark.parametrize("kind", ["sqlite", "postgres", "mariadb"])
def test_a_run_of_format_1_is_found_by_a_change_long_after_it_was_stored(request, new_store, kind):
    store = new_store(kind)
    dumps.load(kind, store["ckpt_store_url"], (FORMATS[0] / kind / dumps.FILES[kind]).read_text())
    url = re.sub("^mysql:", "mysql+pymysql:", store["ckpt_store_url"])
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql("UPDATE ckpt_runs SET created_at = 1000, updated_at = 2000")
        connection.exec_driver_sql(f"UPDATE ckpt_runs SET updated_at = {time.time()} WHERE id = 'failed'")
    lab = Lab(store | scenario.CONF)
    request.addfinalizer(lab.close)
    assert [run["id"] for run in lab.cli("ls", "--updated-within", "1h", "--json")] == ["failed"]
