"""`within=` with real senders that are killed, real workers and real servers. Shipments are counted at the end."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
from pytest_celery import CeleryTestWorker

from celery_ckpt import find_runs
from tests.app.conftest import pending
from tests.boundaries.test_django import django_settings
from tests.support.process import LocalProcess
from tests.support.servers.base import free_port
from tests.support.site import LEASE, ROOT, result
from tests.support.waiting import holds, until

AFTER_THE_COMMIT = [
    "killed after the commit",
    *(f"killed before {doing}" for doing in ("storing", "publishing", "deleting")),
]


@pytest.mark.parametrize(
    ("framework", "database", "store"),
    [
        ("sqlalchemy", "sqlite", "postgres"),
        ("sqlalchemy", "postgres", "redis"),
        ("sqlalchemy", "mariadb", "sqlite"),
        ("sqlalchemy", "mysql", "mysql"),
        ("django", "sqlite", "redis"),
        ("django", "postgres", "mariadb"),
        ("django", "mariadb", "postgres"),
        ("django", "mysql", "sqlite"),
    ],
)
def test_each_commit_gives_one_run_and_nothing_else_any(make_site, make_books, framework, database, store):
    site, books = make_site(store), make_books(database)
    url = site.conf["ckpt_store_url"]
    down = "sqlite:////no/such/folder/ckpt.db" if store == "sqlite" else re.sub(r"1:\d+", f"1:{free_port()}", url)
    environment = site.environment() | {"TEST_BOOKS": books.url, "TEST_DOWN": down}
    if framework == "django":
        environment["DJANGO_SETTINGS_MODULE"] = "tests.django_project.settings"
        environment["TEST_DATABASE"] = json.dumps(django_settings(books.url))

    def python(*arguments):
        return subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, env=environment)

    def stored():
        return {run.id for run in find_runs(site.app)}

    def shipped():
        return sorted((effect["order"], effect["tenant"]) for effect in site.out.effects("shipped"))

    migrate = (
        ("django", "migrate") if framework == "django" else ("celery", "-A", "tests.app.shop", "ckpt", "db", "upgrade")
    )
    assert python(*migrate).wait() == 0
    committed = ["no fault", "store down", *AFTER_THE_COMMIT]
    looks = ["look for killed after the commit", "look for killed before the commit"]
    assert python("tests.app.senders", *committed, "rolled back", "killed before the commit", *looks).wait() == 0
    # No worker has run yet.
    assert [effect["order"] for effect in site.out.effects("returned")] == ["no fault", "store down", "rolled back"]
    assert [effect["state"] for effect in site.out.effects("found")] == ["STARTED", "PENDING"]
    assert stored() == set(committed) - {"store down", "killed before storing"}
    assert (len(site.out.effects("killed")), pending(books)) == (5, 5)

    slow = python("tests.app.senders", "killed after the commit and slow")
    try:
        until(lambda: site.out.is_set("open"))
        command = [sys.executable, "-m", "celery", "-A", "tests.app.shop", "worker", "-c", "1", "--without-mingle"]
        worker = LocalProcess("shop", command, site.folder / "shop.log", cwd=ROOT, env=environment)
        site.workers.append(CeleryTestWorker(worker.start(), site.app))
        # The open transaction holds up no run, and is not given up on when a lease has passed.
        until(lambda: len(shipped()) >= len(committed))
        holds(lambda: stored() == set(committed), LEASE)
    finally:
        site.out.set("commit")
        assert slow.wait() == 0
    committed.append("killed after the commit and slow")
    until(lambda: not pending(books))
    for order in committed:
        result(site.run(order))
    assert books.entries() == sorted(stored()) == sorted(committed)
    assert shipped() == [(order, f"of {order}") for order in sorted(committed)]


@pytest.mark.skipif(version("django") < "5.1", reason="Django has a pool from 5.1 on")
def test_djangos_pool_is_neither_used_up_nor_shared_with_a_child(site, make_books):
    books = make_books("postgres")
    database = django_settings(books.url) | {"OPTIONS": {"pool": {"min_size": 1, "max_size": 1, "timeout": 10}}}
    django = {"DJANGO_SETTINGS_MODULE": "tests.django_project.settings", "TEST_DATABASE": json.dumps(database)}
    environment = site.environment() | django | {"TEST_BOOKS": books.url}
    subprocess.run([sys.executable, "-m", "tests.app.django_pool"], cwd=ROOT, env=environment, check=True)
