import time
from contextlib import suppress

from celery import shared_task
from django.db import IntegrityError, transaction

from tests.django_project.app import app, out
from tests.django_project.shop.models import Order


def order(connection, name):
    return Order.objects.create(name=name).name


@shared_task(bind=True)
def in_a_block(self, name):
    return self.ckpt.atomic("order", order, (name,), using="default")


@shared_task(ckpt_atomic="default", ckpt_on_crash="park")
def as_a_whole(name):
    return order(None, f"{name} again")


@shared_task(bind=True)
def step_in_a_transaction(self):
    with transaction.atomic():
        self.ckpt.step("order", order, (None, "may roll back"))


@shared_task(ckpt_atomic="default")
def catch_a_database_error():
    order(None, "rolled back")
    with suppress(IntegrityError):
        order(None, None)


@shared_task(ckpt_atomic="default")
def with_a_failing_hook():
    transaction.on_commit(lambda: 1 / 0)
    return order(None, "hooked")


@shared_task(ckpt_atomic="default")
def idle_once():
    if out.take("idle"):
        time.sleep(app.conf.ckpt_lease + 1.5)
    return order(None, "idled")


@shared_task(bind=True)
def without_autocommit(self):
    self.ckpt.atomic("order", lambda connection: Order.objects.using("manual").create(name="lost").name, using="manual")
