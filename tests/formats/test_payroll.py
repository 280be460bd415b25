"""Fan-outs, doubts, errbacks and messages that a released format left halfway go on under their old keys."""

import json

import pytest

from celery_ckpt import InvalidSetting, Run
from celery_ckpt.adapter.messages import ticket_text
from celery_ckpt.model.names import idempotency_key
from celery_ckpt.model.ticket import Ticket
from tests.formats import dumps, payroll
from tests.formats.test_formats import FORMATS
from tests.support.lab import Lab
from tests.support.servers.redis import DurableRedis

pytestmark = pytest.mark.parametrize("release", FORMATS, ids=lambda folder: folder.name)


@pytest.fixture
def load(request, new_store, own, release):
    def make(kind, **conf):
        source = "sqlite" if kind == "export" else kind
        folder, store = (
            release / "payroll" / source,
            own(DurableRedis()).new_store() if kind == "redis" else new_store(source),
        )
        lab = Lab(store | payroll.CONF | conf)
        request.addfinalizer(lab.close)
        if kind == "export":
            lab.cli("import", folder / "export.jsonl")
        else:
            dumps.load(kind, store["ckpt_store_url"], (folder / dumps.FILES[kind]).read_text())
        return lab, folder

    return make


@pytest.mark.parametrize("kind", [*dumps.FILES, "export"])
def test_they_go_on_and_pay_nobody_twice(load, kind):
    lab, folder = load(kind)
    world, old_keys = payroll.deploy(lab, fixed=True), dict(json.loads((folder / "paid.json").read_text()))

    def paid_by(run_id, action, payees="BCD"):
        lab.run, before, world.payees = Run(run_id, lab.app), len(world.paid), list(payees)
        action(lab.run)
        lab.engine.publisher.run_eagerly(run_id)
        return lab.run.state, [payee for _, payee in world.paid[before:]]

    def rewind(run):
        run.rewind("read")

    assert lab.cli("check", "--json")["problems"] == []
    assert paid_by("member failed", Run.resume) == ("SUCCESS", ["C"])
    assert world.paid[-1][0] == idempotency_key("payroll", "member failed", "pay_all/pay#2", "transfer:C")
    assert paid_by("paid", rewind, "ABCD") == ("SUCCESS", ["A"])
    assert paid_by("paid", rewind, "ABXD") == ("PARKED", [])
    # Format 1 kept no arguments of the members that it dropped.
    assert paid_by("rewound", Run.resume, "ABCD") == ("PARKED", [])
    assert len(lab.cli("show", "rewound", "--json")["unmatched"][0]["gone"]) == 3

    [doubt] = [link.doubt for link in Run("in doubt", lab.app).status().links if link.doubt]
    assert old_keys[doubt.key] == "C"
    settle = {"happened": True, "value": "C", "attempt": 2}
    assert paid_by("in doubt", lambda run: run.resolve("pay_all/pay#2", doubt.effect, **settle)) == ("SUCCESS", [])
    assert (paid_by("refunded", lambda run: run.signal("go")), world.refunds) == (("FAILURE", []), [])
    assert lab.cli("resume", "--prefix", "result", "--yes", "--json")[0]["left"] == ["receipt"]
    assert (paid_by("crashed", str), lab.run.get()) == (("SUCCESS", []), True)

    def deliver(run):
        for message in json.loads((folder / "messages.json").read_text()):
            if kind != "export" and (text := ticket_text(message["headers"], message["body"][2]["callbacks"])):
                lab.app.tasks[message["headers"]["task"]].apply_link(lab.engine, Ticket.decode(text), {})
        assert run.state == ("STARTED" if kind == "export" else "SUCCESS")

    assert paid_by("members in flight", deliver) == ("SUCCESS", ["B", "C"])
    assert paid_by("members in flight", lambda run: run.rewind("pay_all")) == ("SUCCESS", [])
    assert not old_keys.keys() & dict(world.paid).keys()


@pytest.mark.parametrize("kind", dumps.FILES)
def test_without_auto_migrate_the_upgrade_is_a_step_of_its_own(load, kind):
    lab, _ = load(kind, ckpt_auto_migrate=False)
    with pytest.raises(InvalidSetting, match="ckpt db upgrade"):
        Run("paid", lab.app).status()
    lab.cli("db", "upgrade")
    assert Run("paid", lab.app).get() == list("BCD")
