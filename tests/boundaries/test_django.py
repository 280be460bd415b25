"""A real Django project, with its own migrations, worker and database."""

import json
import subprocess
import sys

import pytest
import sqlalchemy as sa
from pytest_celery import CeleryTestWorker

from celery_ckpt import atomic_table
from tests.support.process import LocalProcess
from tests.support.site import ROOT


def django_settings(url):
    url = sa.make_url(url)
    engine = {"sqlite": "sqlite3", "mariadb": "mysql"}.get(url.get_backend_name(), url.get_backend_name())
    found = {"NAME": url.database, "USER": url.username, "PASSWORD": url.password, "HOST": url.host, "PORT": url.port}
    options = {"init_command": "SET default_storage_engine = InnoDB"} if engine == "mysql" else {}
    return {"ENGINE": f"django.db.backends.{engine}", "OPTIONS": options} | {k: v for k, v in found.items() if v}


@pytest.mark.parametrize("database", ["sqlite", "postgres", "mariadb"])
def test_blocks_and_sending_on_commit(make_site, make_books, database):
    site, books = make_site(), make_books(database)
    environment = site.environment() | {
        "DJANGO_SETTINGS_MODULE": "tests.django_project.settings",
        "TEST_DATABASE": json.dumps(django_settings(books.url)),
    }

    def python(*arguments):
        subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT, env=environment, check=True)

    python("django", "migrate", "--run-syncdb")
    if database == "sqlite":
        python("django", "makemigrations", "--check", "celery_ckpt")
    declared = atomic_table(sa.MetaData())
    migrated = sa.Table(declared.name, sa.MetaData(), autoload_with=books.engine)
    assert [(c.name, c.nullable) for c in migrated.c] == [(c.name, c.nullable) for c in declared.c]

    command = [
        sys.executable,
        "-m",
        "celery",
        "-A",
        "tests.django_project.app",
        "worker",
        "-c",
        "1",
        "--without-mingle",
    ]
    worker = LocalProcess("django", command, site.folder / "django.log", cwd=ROOT, env=environment)
    site.workers.append(CeleryTestWorker(worker.start(), site.app))
    python("tests.django_project.story")
