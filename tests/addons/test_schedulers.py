"""The manual's scheduled run under three real schedulers, with django-celery-results as the result backend."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from pytest_celery import CeleryTestWorker

from celery_ckpt.ops.queries import Filter, list_runs
from tests.support.process import LocalProcess
from tests.support.site import ROOT
from tests.support.waiting import until

SCHEDULERS = ["celery.beat:Scheduler", "django_celery_beat.schedulers:DatabaseScheduler", "redbeat.RedBeatScheduler"]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_period_gets_one_run_and_commands_reach_the_backend(site, scheduler):
    environment = site.environment() | {"DJANGO_SETTINGS_MODULE": "tests.addons.scheduled.settings"}
    celery = [sys.executable, "-m", "celery", "-A", "tests.addons.scheduled.app"]

    def run(*command):
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")

    def in_backend(run_id):
        with closing(sqlite3.connect(site.folder / "django.db")) as database:
            query = "select status from django_celery_results_taskresult where task_id = ?"
            return database.execute(query, [run_id]).fetchall()

    run(sys.executable, "-m", "django", "migrate")
    for name, *options in ["worker", "-c", "1", "--without-mingle"], ["beat", "--scheduler", scheduler]:
        process = LocalProcess(name, [*celery, name, *options], site.folder / f"{name}.log", cwd=ROOT, env=environment)
        site.workers.append(CeleryTestWorker(process.start(), site.app))
    until(lambda: len(list_runs(site.app, Filter(task="start_night", states=("SUCCESS",)))) >= 4)
    days = [effect["day"] for effect in site.out.effects("read")]
    assert sorted(one.id for one in list_runs(site.app, Filter(lone=False))) == [f"night:{day}" for day in days]
    assert len(set(days)) == len(days) > 0  # two, if it is midnight

    night = f"night:{days[0]}"
    until(lambda: in_backend(night) == [("FAILURE",)])
    run(*celery, "ckpt", "cancel", night, "--yes")
    assert in_backend(night) == [("REVOKED",)]
    site.out.set("fixed")
    run(*celery, "ckpt", "resume", night, "--yes")
    until(lambda: in_backend(night) == [("SUCCESS",)])
