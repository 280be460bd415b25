"""The rules for run ids, and the keys that follow from them."""

import uuid
from decimal import Decimal

import pytest

from celery_ckpt import InvalidRunId, Run, RunConflict, StoreUnavailable, UnknownRun, chain
from celery_ckpt.model.names import idempotency_key


@pytest.mark.parametrize(
    ("run_id", "message"),
    [
        ("x" * 201, "201 characters.*200"),
        ("", "empty"),
        ("a\0", "NUL"),
        ("\ud800", "surrogate"),
        (uuid.UUID(int=1), "str"),
    ],
    ids=["long", "empty", "NUL", "surrogate", "not text"],
)
def test_a_bad_run_id(local, run_id, message):
    with pytest.raises(InvalidRunId, match=message):
        chain(local.tasks.count.s(1)).apply_async(run_id=run_id)
    with pytest.raises(InvalidRunId, match=message):
        Run(run_id, local.app)


@pytest.mark.parametrize("call", ["get", "status", "history", "resume", "cancel", "ready"])
def test_an_unknown_run_id(local, call):
    with pytest.raises(UnknownRun, match=r"run 'nope'.*ckpt_store_url"):
        getattr(Run("nope", local.app), call)()


def test_an_unreachable_store_sends_nothing(local, tmp_path):
    local.app.conf.ckpt_store_url = f"sqlite:///{tmp_path}/missing/ckpt.db"
    with pytest.raises(StoreUnavailable, match=r"run 'night'.*again under this run id is safe"):
        chain(local.tasks.count.s(1).set(queue="untouched")).apply_async(run_id="night")
    with local.app.connection() as connection:
        assert connection.SimpleQueue("untouched").qsize() == 0


def test_the_same_work_is_no_conflict(local):
    def send(value, **options):
        return chain(local.tasks.show.s(value).set(**options)).apply_async(run_id="night")

    first = send({"a": (1, float("nan")), "b": Decimal("1.10")})
    assert send({"b": Decimal("1.10"), "a": [1, float("nan")]}, queue="other") == first
    assert first.status().revision == 1


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (lambda t: [t.show.s({"sum": [1, 3]}), t.count.s()], r"args\[0\]\['sum'\]\[1\] was 2 and is now 3"),
        (lambda t: [t.show.s({"sum": [True, 2]}), t.count.s()], "was 1 and is now True"),
        (lambda t: [t.show.s({"total": [1, 2]}), t.count.s()], r"lost the keys \['sum'\] and gained \['total'\]"),
        (lambda t: [t.show.s({"sum": [1, 2]}), t.show.s()], "was 'tests.count' and is now 'tests.show'"),
        (lambda t: [t.show.s({"sum": [1, 2]}), t.count.s().set(ckpt_name="x")], "was 'count' and is now 'x'"),
        (lambda t: [t.show.s({"sum": [1, 2]})], "it has 2 links and this chain has 1"),
    ],
)
def test_other_work_under_the_same_id_shows_the_difference(local, other, difference):
    chain(local.tasks.show.s({"sum": [1, 2]}), local.tasks.count.s()).apply_async(run_id="night")
    with pytest.raises(RunConflict, match=difference):
        chain(other(local.tasks)).apply_async(run_id="night")


@pytest.mark.parametrize(
    ("parts", "key"),
    [
        (("default", "recon:2026-12-24", "pay"), "d7d9a03d-db8b-5ed0-96ec-32cf4ade1f87"),
        (("bank", "Zürich", "pay#2"), "0ce9b131-d048-5efc-a847-da21f9298946"),
    ],
)
def test_keys_never_change(parts, key):
    assert idempotency_key(*parts) == key
