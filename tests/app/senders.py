"""Places orders as web processes would, each in a process of its own: `python -m tests.app.senders ORDER...`.

An order's name says what goes wrong with it.
"""

import os
import signal
import sys
from contextlib import suppress
from unittest import mock

import django

from celery_ckpt import Run
from celery_ckpt.appdb.alchemy_pending import AlchemyPendingTable
from celery_ckpt.appdb.django_pending import DjangoPendingTable
from celery_ckpt.engine import outbox, relay
from celery_ckpt.store.store import Store
from tests.app import shop

KILLED_AT = {
    "killed after the commit": (relay, "_after_commit"),
    "killed before storing": (Store, "create"),
    "killed before publishing": (outbox, "publish"),
    "killed before deleting": (DjangoPendingTable if shop.ON_DJANGO else AlchemyPendingTable, "delete"),
}


def die(*_):
    shop.out.record("killed")
    os.kill(os.getpid(), signal.SIGKILL)


def place(order):
    if order.startswith("look for "):
        shop.out.record("found", state=str(Run(order.removeprefix("look for "), shop.app).status))
        return
    for point, (owner, name) in KILLED_AT.items():
        if order.startswith(point):
            mock.patch.object(owner, name, die).start()
    if order == "store down":
        shop.app.conf.ckpt_store_url = os.environ["TEST_DOWN"]
    with suppress(ZeroDivisionError), shop.transaction() as within:
        run = shop.place_order(within, order)
        with suppress(ZeroDivisionError), shop.transaction(within) as savepoint:
            shop.place_order(savepoint, f"savepoint of {order}")
            raise ZeroDivisionError
        if order == "rolled back":
            assert run.status == "PENDING"
            raise ZeroDivisionError
        if order == "killed before the commit":
            die()
        if order.endswith("slow"):
            shop.out.set("open")
            shop.out.wait_for("commit")
    shop.out.record("returned", order=order)


if __name__ == "__main__":
    if shop.ON_DJANGO:
        django.setup()
    for given in sys.argv[1:]:
        if (child := os.fork()) == 0:
            place(given)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL)
