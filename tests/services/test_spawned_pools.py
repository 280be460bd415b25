"""Prefork pools whose children are new interpreters, and inherit nothing."""

import json
import subprocess

import celery
import pytest

from celery_ckpt import chain
from tests.support.site import ROOT, link_of, stopped
from tests.support.waiting import until


@pytest.fixture(params=["by default", "by the setting"])
def site(request, make_site):
    if celery.VERSION < (5, 7):
        pytest.skip("This Celery does not set a spawned child up.")
    how = {"test_as_on_macos": True} if request.param == "by default" else {"worker_pool_start_method": "spawn"}
    site = make_site("postgres", worker_proc_alive_timeout=120, **how)
    site.module = "tests.services.spawned_app"
    return site


def test_a_warm_shutdown_hands_a_loop_over(site):
    first = site.worker()
    run = chain(site.tasks.add_up.s(5000, pause=0.05)).delay()
    until(site.out.effects)
    first.kill("SIGTERM")
    assert first.container.wait() == 0
    site.worker()
    until(lambda: site.out.effects()[-1]["worker"] != first.name())
    run.cancel()
    stopped(run)
    items = [(effect["item"], effect["started_by"]) for effect in site.out.effects()]
    assert (items, link_of(run, "add_up").crashes) == ([(item, "spawn") for item in range(len(items))], 0)


def test_a_drill_kills_and_finishes_apart_from_live_runs(site):
    command = site.celery("ckpt", "drill", f"{site.module}:drilled", "--runs", "2", "--kills", "1", "--json")
    done = subprocess.run(command, cwd=ROOT, env=site.environment(), capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert (done.returncode, report["kills"], report["unfinished"]) == (0, 1, [])
    assert {effect["started_by"] for effect in site.out.effects()} == {"spawn"}
    assert (site.broker.waiting(), site.store.runs(None, 10)) == (0, [])


def test_check_warns_of_an_engine_that_a_spawned_child_cannot_get(lab, make_books):
    lab.app.conf.update(ckpt_databases={"books": make_books("sqlite").engine}, worker_pool_start_method="spawn")
    assert "cannot be given an engine" in lab.cli("check")
    lab.app.conf.ckpt_databases = {}
    assert "cannot be given an engine" not in lab.cli("check")
