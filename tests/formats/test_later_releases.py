"""What a later release has stored is kept, and a run that needs that release is left alone."""

import json

import pytest
import sqlalchemy as sa

from celery_ckpt import InvalidAction, InvalidSetting, Run
from celery_ckpt.model.commands import Search
from celery_ckpt.model.writes import RunWrite
from celery_ckpt.ops import transfer
from celery_ckpt.payload.codec import RECORDS
from celery_ckpt.store.sql import schema, tables
from tests.store import driving
from tests.store.conftest import databases, make_store, store, store_conf  # noqa: F401
from tests.support.kinds import on_each_store

four_stores = pytest.mark.parametrize("store_conf", ["sqlite", "postgres", "mariadb", "redis"], indirect=True)
LATER = {"later": [1, {"field": "é"}]}


def edited(exported, edit):
    lines = [json.loads(line) for line in exported.splitlines()]
    return "".join(
        transfer.dump_line(edit({name: value for name, value in line.items() if name != "crc"})) for line in lines
    )


@on_each_store
def test_unknown_fields_outlive_attempts_actions_and_exports(lab):
    calls = []

    @lab.task
    def pay(self):
        self.ckpt.effect("transfer", lambda key: calls.append(key) or 1 / (len(calls) - 1), idempotent=True)
        if not self.request.retries:
            raise self.retry(priority=3)

    def with_later_fields(line):
        if line["type"] == "link":
            line["options"] = RECORDS.encode(LATER, "json")[0]
        return line | ({"id": "copy"} if line["type"] == "run" else {"run": "copy"} if "run" in line else {}) | LATER

    lab.start(pay.s())
    lab.cli("import", "-", input=edited(lab.cli("export"), with_later_fields))
    run = Run("copy", lab.app)
    run.resume()
    run.rewind("pay")
    assert run.state == "SUCCESS"
    lines = [json.loads(line) for line in lab.cli("export", "copy").splitlines()]
    assert [line["type"] for line in lines if LATER.items() <= line.items()] == [
        "run",
        "link",
        "boundary",
        *["event"] * 3,
    ]
    assert RECORDS.decode(lab.engine.store.read("copy").links[0].retry_options)["later"] == LATER["later"]


@pytest.mark.parametrize("store_conf", ["redis"], indirect=True)
def test_in_redis_they_stay_where_they_were_written(store):  # noqa: F811
    driving.create(store)
    driving.mark_sent(store, "a")
    keys = store.backend.keys
    places = [(keys.run("run"), field) for field in ("run", "link:a", "link:b", "plan:b", "event:1")] + [
        (keys.lanes, "lane")
    ]
    with store.backend.server.client() as client:
        for place in places:
            client.hset(*place, json.dumps(json.loads(client.hget(*place)) | LATER))
        driving.beat(store, arrivals={"lane": [1.0]})
        driving.run_link(store, "a"), driving.run_link(store, "b")
        assert len(store.history("run")) == 5
        assert [json.loads(client.hget(*place))["later"] for place in places] == [LATER["later"]] * len(places)


def need_newer_release(store, run_id):  # noqa: F811
    store.backend.change_run(RunWrite(run_id=run_id, fields={"format": 3}))


@four_stores
def test_a_run_that_needs_a_newer_release_is_not_touched_and_holds_up_no_other(store):  # noqa: F811
    for run_id in ("newer", "known"):
        driving.create(store, f"{run_id} due", grace=0)
        driving.create(store, f"{run_id} lapsed")
        driving.start(store, "a", f"{run_id} lapsed", lease=0)
        driving.create(store, f"{run_id} done", {"a": ""}, reply_to="sender")
        driving.run_link(store, "a", run_id=f"{run_id} done", grace=0)
    newer = [run.id for run in store.each_run(None, Search("newer"))]
    for run_id in newer:
        need_newer_release(store, run_id)
    before = [store.read_whole(run_id) for run_id in newer]

    assert [message.run_id for message in store.take_due(1, 60)] == ["known due"]
    assert [run_id for run_id, _ in store.lapsed(1)] == ["known lapsed"]
    assert store.backend.with_notices(1, ()) == ["known done"]
    driving.beat(store, {"holder": driving.ticket(store, "a", "newer lapsed")})
    token = driving.link(store, "a", "newer lapsed").lease.token
    for write in (
        lambda: driving.start(store, "a", "newer due"),
        lambda: store.complete("newer lapsed", "a", token, driving.outcome(), 0),
        lambda: store.begin_pruning("newer done", lambda *_: True),
    ):
        with pytest.raises(LookupError, match="format 3"):
            write()
    assert [store.read_whole(run_id) for run_id in newer] == before


def test_operators_are_told_of_it(lab):
    run = lab.start(lab.task(lambda self: 1 / 0, name="fail").s())
    exported = edited(lab.cli("export"), lambda line: line | ({"format": 3} if line["type"] == "run" else {}))
    need_newer_release(lab.engine.store, "run")
    with pytest.raises(InvalidAction, match="format 3"):
        run.resume()
    assert "FAILURE" in lab.cli("show", "run")
    for command in ("check", "export"):
        assert "format 3" in lab.cli(command, code=1)
    assert "Line 2: its run has format 3" in lab.cli("import", "-", input=exported, code=1)


@pytest.mark.parametrize("store_conf", ["sqlite", "postgres", "mariadb"], indirect=True)
def test_a_later_schema_is_used_if_it_says_that_it_can_be(make_store):  # noqa: F811
    later = make_store()
    driving.create(later)

    def execute(statement):
        with later.backend.database.transaction("write") as connection:
            return connection.execute(statement)

    execute(sa.text("ALTER TABLE ckpt_links ADD COLUMN later INTEGER DEFAULT 7"))
    execute(sa.text(f"UPDATE {schema.VERSION_TABLE} SET version_num = '0009'"))
    execute(tables.identity.insert().values(slot="oldest schema", id="0003"))
    with pytest.raises(InvalidSetting, match="schema 0009"):
        make_store().identity()
    execute(tables.identity.update().filter_by(slot="oldest schema").values(id=schema.HEAD))
    assert make_store().identity() == later.identity()
    assert driving.run_link(make_store(), "a")
