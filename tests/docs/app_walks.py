"""The walks of the pages on runs in a web app."""

import asyncio
import json
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace as Stub

import sqlalchemy as sa
from fastapi.testclient import TestClient
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from celery_ckpt import CheckpointTask, Run, atomic_table, chain, find_runs, group
from celery_ckpt.testing.sandbox import Sandbox


class Base(orm.DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id = sa.Column(sa.Integer, primary_key=True)


def _shop(page):
    """Give a page its database and its tasks, of which `ship` waits for a signal."""
    engine = sa.create_engine("sqlite:///shop.db", poolclass=sa.NullPool)
    atomic_table(Base.metadata)
    Base.metadata.create_all(engine)

    @page.app.task(base=CheckpointTask, bind=True, shared=False)
    def charge(self, number):
        return self.ckpt.effect("transfer", lambda key: f"receipt {number}")

    @page.app.task(base=CheckpointTask, bind=True, shared=False)
    def ship(self, receipt):
        return self.ckpt.wait_for("shipped")

    return {"engine": engine, "Session": orm.Session, "charge": charge, "ship": ship}


def transactions(page):
    page.run("within=", orders=Order.__table__, **_shop(page))
    assert page["run"].state == "WAITING"


def finding(page):
    printed = []
    page.run("find_runs", print=lambda *words: printed.append(words), **_shop(page))
    page.run("result_of")
    assert (printed, page.failed) == ([("order:7", "WAITING", "1 of 2")], 0)
    assert (page.receipt, page.transfers) == ("receipt 7", {"transfer": "receipt 7"})


def fastapi(page):
    page.run("def place_order", Order=Order, **_shop(page))
    page.run("def progress")
    page.run("run_sync")
    browser = TestClient(page.api)
    assert browser.post("/orders").json() == {"id": 1}
    progress = {"state": "WAITING", "done": 1, "failed": 0, "waiting": 1, "parked": 0, "total": 2, "running": {}}
    assert browser.get("/orders/1/progress").json() == progress
    assert browser.get("/orders/1/result?wait=0").json() == {"ready": False}
    Run("order:1", page.app).signal("shipped", "XY123")
    assert browser.get("/orders/1/result").json() == {"ready": True, "tracking": "XY123"}
    assert [browser.get(f"/orders/2/{what}").status_code for what in ("progress", "result")] == [404, 404]

    async def in_an_async_view():
        async with AsyncSession(create_async_engine("sqlite+aiosqlite:///shop.db", poolclass=sa.NullPool)) as session:
            await page.start(session, 2)
            await session.rollback()
            await page.start(session, 3)
            await session.commit()

    asyncio.run(in_an_async_view())
    assert [run.id for run in find_runs(page.app)] == ["order:3", "order:1"]


def webhooks(page):
    charged, alerts, at_once = [], [], set()

    def confirm(reference, payment, status="paid"):
        event = {"reference": reference, "payment": payment, "status": status}
        assert browser.post("/webhooks/payments", json=event).status_code == 204

    def charge(key, amount, reference):
        charged.append(amount)
        if amount in at_once:
            confirm(reference, f"payment {amount}")
        return f"payment {amount}"

    page.run("def charge", provider=Stub(charge=charge, verify=lambda body, headers: json.loads(body)))
    page.run("def payment_settled", alert=alerts.append)
    browser = TestClient(page.api)
    with closing(Sandbox(page.app)) as sandbox:
        at_once.add(1)
        run = sandbox.run(group(page.charge.s(amount) for amount in (1, 2, 3))).run
        assert (run.result_of("charge"), run.progress().waiting) == ("payment 1", 2)
        for payment in ("payment 2", "payment 2", "payment 3", "payment 3", "payment 1"):
            confirm(run.id, payment)
        assert (run.get(), alerts) == (["payment 1", "payment 2", "payment 3"], [])
        confirm(run.id, "payment 1", "declined"), confirm(run.id, "payment 9"), confirm("no run", "payment 1")
        assert len(alerts) == 3

        declined, late = (sandbox.run(chain(page.charge.s(amount))).run for amount in (4, 5))
        confirm(declined.id, "payment 4", "declined")
        sandbox.advance(timedelta(days=4))
        confirm(late.id, "payment 5")
        assert (declined.state, late.state) == ("FAILURE", "FAILURE")
        late.rewind("charge")
        assert (late.get(), charged) == ("payment 5", [1, 2, 3, 4, 5])
