"""What a view would do, in a process that has Django set up. A worker is running."""

import django
import pytest
from django.db import transaction
from django.test import Client

from celery_ckpt import InvalidAction, InvalidBoundary, Run, RunParked, UnknownRun, chain
from tests.django_project.app import app, out
from tests.support.waiting import TIMEOUT, until

django.setup()

from tests.django_project.shop import tasks  # noqa: E402
from tests.django_project.shop.models import Order  # noqa: E402

with transaction.atomic():
    undone = chain(tasks.in_a_block.s("undone")).apply_async_on_commit()
    tasks.in_a_block.delay_on_commit("undone too")
    transaction.set_rollback(True)

for flag in ("in_transaction order", "after_work order", "after_work as_a_whole"):
    out.set(f"kill {flag}")
with transaction.atomic():
    run = chain(tasks.in_a_block.s("one"), tasks.as_a_whole.s()).apply_async_on_commit()
    with pytest.raises(UnknownRun):
        run.status()
    with pytest.raises(TypeError):
        chain(tasks.in_a_block.s()).delay_on_commit()

with pytest.raises(RunParked):
    Run(run.id, app).get(TIMEOUT)
with pytest.raises(InvalidAction, match="one again"):
    run.skip("as_a_whole", value=None)
browser = Client(enforce_csrf_checks=True)
assert browser.get("/ops/ckpt/").status_code == 403
browser.cookies["user"] = "ann"
assert b'href="/ops/ckpt/run?id=' in browser.get("/ops/ckpt/").content
action = {"id": run.id, "link": "as_a_whole", "action": "rerun", "revision": run.status().revision}
assert browser.post("/ops/ckpt/act", action).status_code == 403
assert browser.post("/ops/ckpt/act", action | {"csrf": browser.cookies["ckpt_csrf"].value}).status_code == 303
selected = {
    "csrf": browser.cookies["ckpt_csrf"].value,
    "do": "cancel selected",
    "run": [f"{run.id.encode().hex()}:1", "00:1"],
}
assert b"Cancel 1 run?" in browser.get(browser.post("/ops/ckpt/bulk", selected)["Location"]).content
assert "ann (dashboard)" in [entry.who for entry in run.history()]
assert (run.get(TIMEOUT), len(out.effects("killed"))) == ("one again", 3)

with pytest.raises(InvalidBoundary, match="Django transaction on 'default'"):
    chain(tasks.step_in_a_transaction.s()).delay().get(TIMEOUT)
with pytest.raises(transaction.TransactionManagementError):
    chain(tasks.catch_a_database_error.s()).delay().get(TIMEOUT)

with pytest.raises(InvalidBoundary, match="would not commit on the database 'manual'"):
    chain(tasks.without_autocommit.s()).delay().get(TIMEOUT)

hooked = chain(tasks.with_a_failing_hook.s()).delay()
with pytest.raises(ZeroDivisionError):
    hooked.get(TIMEOUT)
hooked.resume()
assert hooked.get(TIMEOUT) == "hooked"

out.set("idle")
assert chain(tasks.idle_once.s()).delay().get(TIMEOUT) == "idled"

with transaction.atomic():  # as in a TestCase
    assert tasks.in_a_block.apply(["in a test"]).get() == "in a test"
    transaction.set_rollback(True)

with transaction.atomic():
    tasks.in_a_block.delay_on_commit("two")
until(Order.objects.filter(name="two").exists)
assert sorted(Order.objects.values_list("name", flat=True)) == ["hooked", "idled", "one", "one again", "two"]
with pytest.raises(UnknownRun):
    undone.status()
