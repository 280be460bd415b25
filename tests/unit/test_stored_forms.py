"""A stored form is written out by hand, so an attribute that it leaves out would be lost in silence."""

from dataclasses import fields, is_dataclass

import pytest

from celery_ckpt.adapter import options
from celery_ckpt.engine import members
from celery_ckpt.model import formats, pending, ticket
from celery_ckpt.payload import failures

MODULES = (formats, ticket, members, failures, options)
FORMS = [form for module in MODULES for form in vars(module).values() if isinstance(form, formats.StoredForm)]


def attributes(kind, prefix=""):
    for field in fields(kind):
        yield from (
            attributes(field.type, f"{prefix}{field.name}.") if is_dataclass(field.type) else [prefix + field.name]
        )


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.kind.__name__)
def test_every_attribute_has_one_stored_name(form):
    assert sorted(form.paths.values()) == sorted(attributes(form.kind))


def test_a_pending_run_leaves_out_only_what_its_sender_cannot_set():
    left_out = set(attributes(pending.PendingRun)) - set(pending._FORM.paths.values())
    expected = ("delivery", "changed_calls", "parent", "plan.named", "plan.unchanged", "options.raise_if_busy")
    assert {path for path in left_out if ".event." not in path} == {f"submission.{name}" for name in expected}
