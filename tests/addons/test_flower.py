"""What a real Flower shows of runs that park or wait."""

import json
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

import pytest
from pytest_celery import CeleryTestWorker

from celery_ckpt import chain
from tests.support.process import LocalProcess
from tests.support.servers.base import free_port
from tests.support.site import ROOT, link_of, result
from tests.support.waiting import until


@pytest.mark.parametrize("parked", ["FAILURE", "PARKED"])
def test_a_parked_link_and_a_waiting_one(make_site, parked):
    site, port = make_site(ckpt_parked_state=parked), free_port()
    worker = site.worker(concurrency=2, gossip=True)
    command = site.celery("flower", "--address=127.0.0.1", f"--port={port}")
    environment = site.environment() | {"FLOWER_UNAUTHENTICATED_API": "true"}
    flower = LocalProcess("flower", command, site.folder / "flower.log", cwd=ROOT, env=environment)
    site.workers.append(CeleryTestWorker(flower.start(), site.app))

    def page(path):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/{path}") as response:
            return response.read().decode()

    def shown(run, link):
        with suppress(OSError):
            return json.loads(page("api/tasks")).get(link_of(run, link).task_id, {})
        return {}

    # Flower switches the worker's events on.
    until(lambda: "Events of group {task} enabled" in worker.logs())
    crashed = site.chain("a", task="careful", a={"die_until": "never"}).apply_async(run_id="payroll")
    waiting = chain(site.tasks.count.s(0), site.tasks.approved.si(), fuse=True).apply_async(run_id="payout")
    until(lambda: (shown(crashed, "a").get("state"), shown(waiting, "approved").get("state")) == (parked, "WAITING"))
    assert all(word in shown(crashed, "a")["exception"] for word in ("RunParked", "payroll", "rerun"))
    assert "RunParked" in page(f"task/{link_of(crashed, 'a').task_id}")
    assert all(word in page(f"task/{link_of(waiting, 'approved').task_id}") for word in ("WAITING", "payout", "yes"))
    assert shown(waiting, "approved")["name"] == "tests.approved"

    waiting.signal("yes")
    until(lambda: shown(waiting, "approved")["state"] == "STARTED")
    site.out.set("finish")
    result(waiting)
    until(lambda: shown(waiting, "approved")["state"] == "SUCCESS")
