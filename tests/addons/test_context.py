"""django-tenants, django-structlog, Sentry and OpenTelemetry on one real worker: each step has its sender's context.

The add-ons patch Celery for a whole process, so only the worker and the sender import them.
"""

import json
import subprocess
import sys
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest
import sqlalchemy as sa
from pytest_celery import CeleryTestWorker

from celery_ckpt.model.boundaries import ATOMIC_TABLE
from celery_ckpt.model.states import LIVE_STATES
from celery_ckpt.ops.queries import Filter, list_runs
from tests.addons.ways import SETUPS, STEPS, TENANTS, request_name, steps_of
from tests.boundaries.test_django import django_settings
from tests.support.process import LocalProcess
from tests.support.servers.redis import Redis
from tests.support.site import NO_RESENDS, ROOT, Site
from tests.support.waiting import until

EXPECTED = sorted(step for tenant in TENANTS for step in steps_of(tenant))


class Played(NamedTuple):
    """What is left when every run has ended and the worker has stopped."""

    site: Site
    database: sa.Engine

    def query(self, statement):
        with self.database.connect() as connection:
            return sorted(tuple(row) for row in connection.execute(sa.text(statement)))

    def steps(self):
        return sorted((step["request"], step["step"]) for step in self.site.out.effects("step"))

    def strays(self, field):
        """The steps in which the field differs from the sender's."""
        senders = {sent["request"]: sent[field] for sent in self.site.out.effects("request")}
        assert all(senders.values())
        assert len(set(senders.values())) == len(senders)
        assert set(self.steps()) == set(EXPECTED)
        steps = self.site.out.effects("step")
        return [(one["request"], one["step"], one[field]) for one in steps if one[field] != senders[one["request"]]]


def play(site, environment):
    options = ["-n", "addons@test", "-l", "INFO", "-c", "2", "--without-gossip", "--without-mingle"]
    command = [sys.executable, "-m", "celery", "-A", "tests.addons.project.app", "worker", *options]
    worker = LocalProcess("addons", command, site.folder / "addons.log", cwd=ROOT, env=environment)
    site.workers.append(CeleryTestWorker(worker.start(), site.app))
    subprocess.run([sys.executable, "-m", "tests.addons.project.story"], cwd=ROOT, env=environment, check=True)

    def missing():
        return set(EXPECTED) - {(step["request"], step["step"]) for step in site.out.effects("step")}

    def is_idle():
        has_messages = site.broker.ask("EXISTS", "celery", "unacked")
        return not has_messages and not list_runs(site.app, Filter(states=LIVE_STATES))

    try:
        until(lambda: not missing(), interval=0.1)
    except AssertionError:
        pytest.fail(f"These steps were never reached: {sorted(missing())}")
    # A step that ran twice must have had the time to.
    until(is_idle)
    worker.kill("SIGTERM")
    assert worker.wait() == 0


@pytest.fixture(scope="module", params=SETUPS)
def played(request, shared_server, tmp_path_factory):
    postgres = shared_server("postgres")
    url = postgres.new_store()["ckpt_store_url"]
    with ExitStack() as stack:
        broker = stack.enter_context(Redis())
        # With no resends, a step that runs twice is a fault, however slow the machine.
        conf = broker.conf() | postgres.new_store() | NO_RESENDS | {"ckpt_encryption_keys": SETUPS[request.param].keys}
        conf["worker_lost_wait"] = 0.1
        site = stack.enter_context(closing(Site(tmp_path_factory.mktemp("addons"), broker, conf)))
        database = sa.create_engine(url)
        stack.callback(database.dispose)
        variables = {
            "DJANGO_SETTINGS_MODULE": "tests.addons.project.settings",
            "TEST_DATABASE": json.dumps(django_settings(url)),
            "TEST_SETUP": request.param,
        }
        play(site, site.environment() | variables)
        yield Played(site, database)


def test_each_step_runs_once(played):
    assert played.steps() == EXPECTED


def test_a_child_with_its_parents_headers_is_a_run_of_its_own(played):
    children = played.site.out.effects("child")
    assert len(children) == [step for _, step in EXPECTED].count("child")
    for child in children:
        assert child["headers"]["_schema_name"] in TENANTS
        assert [name for name in child["headers"] if name.startswith("ckpt")] == []
        links = played.site.run(child["id"]).status().links
        assert [(link.name, link.state, link.attempts) for link in links] == [("work", "SUCCESS", 1)]


def test_links_still_fuse(played):
    ids = {sent["request"]: sent["id"] for sent in played.site.out.effects("sent")}
    log = played.site.workers[0].logs()
    for tenant in TENANTS:
        links = played.site.run(ids[request_name(tenant, "fused")]).status().links
        assert [f"[{link.task_id}] received" in log for link in links] == [True, False, False]


def test_rows_are_in_the_senders_schema_and_no_other(played):
    rows = {schema: played.query(f"SELECT request, step FROM {schema}.ledger_entry") for schema in ("public", *TENANTS)}
    assert rows == {"public": []} | {tenant: steps_of(tenant) for tenant in TENANTS}


def test_a_tenants_block_is_recorded_in_the_shared_table_and_survives_a_kill(played):
    assert played.query(f"SELECT schemaname FROM pg_tables WHERE tablename = '{ATOMIC_TABLE}'") == [("public",)]
    assert played.query(f"SELECT count(*) FROM public.{ATOMIC_TABLE}") == [(len(TENANTS),)]
    for tenant in TENANTS:
        request = request_name(tenant, "atomic")
        assert not played.site.out.is_set(f"kill after_work {request}")
        rows = played.query(f"SELECT step FROM {tenant}.ledger_entry WHERE request = '{request}'")
        assert rows == sorted((step,) for step in STEPS["atomic"])


def test_structlog_binds_the_senders_request_id(played):
    assert played.strays("request_id") == []


@pytest.mark.parametrize("played", ["with-sentry"], indirect=True)
def test_sentry_continues_the_senders_trace(played):
    assert played.strays("sentry_trace") == []


def test_opentelemetry_continues_the_senders_trace(played):
    assert played.strays("otel_trace") == []


def test_opentelemetry_has_the_senders_baggage(played):
    assert played.strays("otel_baggage") == []
