"""What a worker's main process does under Django's connection pool, and what a child of it then gets."""

import os

import django
from django.core.management import call_command
from django.db import connection, transaction

from celery_ckpt import Run
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.appdb.lookup import leave_django_pools_to_the_parent
from tests.app import shop


def backend_pid():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT pg_backend_pid()").fetchone()[0]


django.setup()
call_command("migrate", verbosity=0)
with transaction.atomic():  # on the pool's one connection
    run = shop.place_order("default", "a")
    assert Run("a", shop.app).status == "PENDING"
    engine_of(shop.app).databases.erase_records("django:default", ["key"])
assert run.status == "STARTED"

leave_django_pools_to_the_parent()
parents = backend_pid()
connection.close()  # which leaves it in the pool
if (child := os.fork()) == 0:
    os._exit(backend_pid() == parents)
assert (os.waitpid(child, 0)[1], backend_pid()) == (0, parents)
