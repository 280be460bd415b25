"""Export and import."""

import gzip
import json

import pytest
from celery import group

from celery_ckpt import Run, RunPruned
from tests.support.kinds import on_each_store
from tests.support.money_tasks import post
from tests.support.servers.redis import Redis


@pytest.fixture
def exported(lab, tmp_path):
    """A file of three runs, and what their tasks have done."""
    lab.app.conf.update(ckpt_encryption_keys="k" * 32, ckpt_blob_url=str(tmp_path / "old blobs"))
    ran = []

    @lab.task
    def make(self, size=1):
        ran.append("make")
        return "é" * size

    @lab.task
    def pay(self, made):
        self.ckpt.effect("pay", ran.append)
        return [len(made[0]), self.ckpt.wait_for("approval")]

    lab.start(make.s(), run_id="pruned", retention=0)
    lab.cli("prune")
    lab.start(make.s(), run_id="done")
    lab.start(group(make.s(300_000), make.s()), pay.s(), run_id="Zürich/1")
    lab.cli("export", "-o", tmp_path / "runs.jsonl")
    return tmp_path / "runs.jsonl", ran


def move(lab, conf):
    lab.engine.store.close()
    lab.app.conf.update({"ckpt_store_options": {}} | conf)


@on_each_store
@pytest.mark.parametrize("to", ["mariadb", "redis"])
def test_runs_move_between_stores_whole_and_go_on(lab, exported, new_store, own, tmp_path, to):
    (file, ran), run = exported, lab.run
    before = (run.status(), run.history())
    store = own(Redis()).new_store() if to == "redis" else new_store(to)
    move(lab, store | {"ckpt_blob_url": str(tmp_path / "new blobs"), "ckpt_namespace": lab.engine.settings.namespace})
    assert len(lab.cli("import", file, "--json")["imported"]) == 3
    assert len(lab.cli("import", file, "--json")["already_there"]) == 3
    assert lab.cli("export").splitlines() == file.read_text().splitlines()
    assert (run.status(), run.history()) == before
    assert lab.engine.store.backend.counts()["SUCCESS"] == 1
    run.signal("approval", "yes")
    assert (run.get(), len(ran), len(list(tmp_path.glob("new blobs/*/*")))) == ([300_000, "yes"], 5, 1)
    with pytest.raises(RunPruned):
        Run("pruned", lab.app).status()


def test_a_damaged_or_cut_file_imports_no_part_of_a_run_and_names_the_line(lab, exported, tmp_path):
    lines = lab.cli("export", "Zürich/1").splitlines(keepends=True)
    move(lab, {"ckpt_store_url": f"sqlite:///{tmp_path / 'new.db'}"})
    for place, line in enumerate(lines[:-1]):
        before, after = lines[:place], lines[place + 1 :]
        edited = line.replace('"type":"', '"type":"x', 1)
        for harmed in (before, [*before, line[:30]], [*before, edited, *after], before + after):
            assert f"Line {place + 1}:" in lab.cli("import", "-", input="".join(harmed), code=1)
    assert lab.cli("ls", "--json") == []
    assert "1 whole runs before it were imported" in lab.cli("import", "-", input="".join(lines[:-1]), code=1)
    assert "Line 1: it is cut off" in lab.cli("import", "-", input=gzip.compress(lines[0].encode())[:12], code=1)
    lab.app.conf.ckpt_namespace = "other"
    assert "keys would change" in lab.cli("import", exported[0], code=1)


FORMS = [
    lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: text.encode("utf-16-le"),
    lambda text: text.encode("utf-32"),
    lambda text: gzip.compress(text.encode()),
    lambda text: gzip.compress(text.encode("utf-16")),
    lambda text: "\n".join(
        json.dumps(json.loads(line), sort_keys=True, ensure_ascii=False) for line in text.splitlines()
    ).encode(),
    lambda text: (text * 2).encode(),
]


@pytest.mark.parametrize("form", FORMS)
def test_a_file_survives_editors_shells_and_archives(lab, exported, tmp_path, form):
    move(lab, {"ckpt_store_url": f"sqlite:///{tmp_path / 'new.db'}"})
    assert len(lab.cli("import", "-", "--json", input=form(exported[0].read_text()))["imported"]) == 3
    assert lab.cli("export") == exported[0].read_text()


@on_each_store
@pytest.mark.parametrize("pruned", ["old", "new"])
def test_pruning_one_store_deletes_nothing_that_the_other_uses(lab, make_books, tmp_path, pruned):
    books, blobs = make_books("sqlite"), tmp_path / "blobs"
    lab.app.conf.ckpt_blob_url = str(blobs)

    @lab.task(ckpt_max_crashes=1)
    def book(self, made):
        return [self.ckpt.atomic(entry, post, (entry,), using=books.engine) for entry in "abc"] and len(made)

    lab.crash_at("after_work", "b")
    run = lab.start(lab.task(lambda self: "é" * 300_000, name="make").s(), book.s())
    old = {name: lab.app.conf.get(name) or {} for name in ("ckpt_store_url", "ckpt_store_options")}
    stores, exported = {"old": old, "new": {"ckpt_store_url": f"sqlite:///{tmp_path / 'new.db'}"}}, lab.cli("export")
    move(lab, stores["new"])
    lab.cli("import", "-", input=exported)

    move(lab, stores.pop(pruned))
    assert lab.cli("prune", "--state", "FAILURE", "--older-than", "0", "--yes", "--json")["pruned"] == ["run"]
    move(lab, *stores.values())
    run.resume()
    assert (run.get(), books.entries()) == (300_000, list("abc"))
    lab.cli("prune", "--state", "SUCCESS", "--older-than", "0", "--yes")
    with books.engine.connect() as connection:
        assert (list(blobs.iterdir()), connection.exec_driver_sql("SELECT * FROM ckpt_atomic_records").all()) == (
            [],
            [],
        )
