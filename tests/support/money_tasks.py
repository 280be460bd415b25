"""Tasks for the tests of `self.ckpt` on real workers."""

import functools
import gc
import importlib
import os
import signal
import sys
import time
from pathlib import Path

import sqlalchemy as sa
from billiard.einfo import ExceptionInfo
from celery import group

from celery_ckpt.store.sql.columns import TABLE_OPTIONS
from tests.support.bank import ask

journals = sa.Table("journals", sa.MetaData(), sa.Column("entry", sa.String(50)), **TABLE_OPTIONS)
books_at = functools.cache(sa.create_engine)


def post(connection, entry):
    connection.execute(journals.insert(), {"entry": entry})
    return f"posted {entry}"


def add_money_tasks(app, task, out):
    def effect(self, bank, invoice, how, timeout=30, settle=1):
        def transfer(key, invoice):
            return ask(bank, {"key": key, "invoice": invoice}, timeout)

        lookup = (lambda key: ask(f"{bank}/{key}")) if how == "lookup" else None
        return self.ckpt.effect(
            f"pay:{invoice}", transfer, (invoice,), lookup=lookup, settle=settle, idempotent=how == "keys"
        )

    def pay(self, bank, how, **options):
        try:
            return effect(self, bank, "one", how, **options)
        except TimeoutError as error:
            raise self.retry(exc=error, countdown=0) from None

    def pay_one(self, bank, invoice):
        return effect(self, bank, invoice, "lookup")

    def pay_listed(self, bank, path):
        return self.replace(
            group(app.signature("tests.pay_one", (bank, one)) for one in Path(path).read_text().split())
        )

    def book(self, books):
        def work(connection):
            out.record("block")
            return post(connection, "one")

        return self.ckpt.atomic("post", work, using=books_at(books))

    def import_orm(self):
        out.record("importing", first="sqlalchemy.orm" not in sys.modules)
        importlib.import_module("sqlalchemy.orm")

    def book_without_commit(self):
        orm = sys.modules["sqlalchemy.orm"]
        row = type("Row", (), {})
        orm.registry().map_imperatively(row, journals, primary_key=[journals.c.entry])
        with orm.Session() as session:
            self.ckpt.effect("book", lambda key: session.add(row()))

    def book_slowly(self, books, idle):
        def work(connection):
            out.record("block")
            if idle == "before the commit":
                post(connection, "one")
            if idle == "always" or len(out.effects("block")) == 1:
                time.sleep(app.conf.ckpt_lease + 1.5)
            return "posted one" if idle == "before the commit" else post(connection, "one")

        self.ckpt.step("progress", str)
        return self.ckpt.atomic("post", work, using=books_at(books))

    def book_and_pay(self, books, bank, how, entries):
        for entry in self.ckpt.iterate("entries", entries, key=str, every=7):
            self.ckpt.atomic(f"post:{entry}", post, (entry,), using=books_at(books))
            effect(self, bank, entry, how)
        return len(entries)

    def add_up(self, size, every=100, die_at=(), pause=0):
        if die_at and not (out.is_set(f"die at {die_at[-1]}") or out.is_set("fixed")):
            raise ValueError("before any progress")
        loop = self.ckpt.iterate("items", range(size), key=int, every=every, state={"sum": 0})
        for item in loop:
            if item in die_at and out.take(f"die at {item}"):
                os.kill(os.getpid(), signal.SIGKILL)
            out.record("item", item=item, worker=self.request.hostname)
            loop.state["sum"] += item
            time.sleep(pause)
        return loop.state["sum"]

    def approve(self, *_, timeout=None, nap=None):
        out.record("approve")
        try:
            if nap:
                self.ckpt.sleep("nap", nap)
                return "rested"
            return self.ckpt.wait_for("approval", timeout=timeout, subject="invoice 7")
        except Exception as error:
            return type(error).__name__

    def many_effects(self, size):
        """Fails after the last, so that a resume has them all to pass."""
        for number in self.ckpt.iterate("never saved", range(size), key=int, every=size + 1):
            self.ckpt.effect(f"pay:{number}", lambda key, number: key * 30, (number,))
            if number == size - 1 and not out.is_set(f"finish {size}"):
                raise ValueError("after the last")
        return size

    def counted(self, *_, what, numbers, stops, size=0):
        """Makes a link, attempt, step or effect for each number, and waits for the test before those in `stops`."""
        for number in [self.request.retries] if what == "attempt" else numbers:
            if number in stops:
                out.record("stopped", number=number)
                out.wait_for(f"go {number}")
            if what == "attempt" and number < numbers[-1]:
                raise self.retry(countdown=0, max_retries=len(numbers))
            if what in ("step", "effect"):
                getattr(self.ckpt, what)(f"{what}:{number}", lambda *_: os.urandom(size).hex())
        return os.urandom(size).hex()

    def count_tracebacks(self):
        """With the collector off from then on, so that those in cycles stay."""
        gc.disable()
        return sum(type(one) is ExceptionInfo for one in gc.get_objects())

    for function in (pay, pay_one, pay_listed, book, book_slowly, book_and_pay, add_up, many_effects, count_tracebacks):
        task(function.__name__, function)
    task("counted", counted)
    task("import_orm", import_orm)
    task("book_without_commit", book_without_commit)
    task("careful_book", book, ckpt_on_crash="park")
    task("approve", approve, autoretry_for=(Exception,), max_retries=1, default_retry_delay=0)
