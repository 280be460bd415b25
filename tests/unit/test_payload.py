"""Stored values and errors."""

import pickle
import sys
import threading
from dataclasses import replace
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import celery_ckpt
from celery_ckpt import CheckpointError, LinkFailed, UnreadableValue, UnstorableValue
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import RECORDS, Codec
from celery_ckpt.payload.compare import difference
from celery_ckpt.payload.failures import Failure
from tests.support.tasks import Declined

CODEC = Codec(accept=["json"], max_size=1_000_000)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.dates() | st.uuids()
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=5), inner), max_leaves=15
)


@given(VALUES)
def test_a_value_reads_back_as_it_was_handed_on(value):
    stored, handed_on = CODEC.encode(value, "json")
    assert difference(value, handed_on, "value") is None
    assert difference(handed_on, CODEC.decode(stored), "value") is None


def test_the_stored_formats():
    stored = (
        b'{"format":1,"type":"application/json","encoding":"utf-8","text":true,"sum":"5a1bbbed2f71eae6"}\n'
        + b'[{"__type__": "decimal", "__value__": "1.10"}]'
    )
    assert CODEC.encode([Decimal("1.10")], "json") == (stored, [Decimal("1.10")])
    header = (
        '{"format":1,"store":"s","namespace":"n","run":"r","link":"l","epoch":2,"task_id":"t","lane":"q",'
        '"stamp":1.5,"fuse":false}'
    )
    current = header.replace('"format":1', '"format":2')
    assert Ticket.decode(header).encode() == Ticket.decode(current).encode() == current
    assert Ticket.decode(current.replace("}", ',"later":1}')) == Ticket.decode(current)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        (b"", "damaged"),
        (b'{"format": 2}\n1', "format 2.*Upgrade"),
        (Codec(["pickle"], 100).encode({1}, "pickle")[0], "accept_content"),
        (CODEC.encode([1, 2], "json")[0][:-2], "checksum"),
    ],
)
def test_an_unreadable_value(stored, message):
    with pytest.raises(UnreadableValue, match=message):
        CODEC.decode(stored)


@pytest.mark.parametrize("header", ["", "[]", 5, '{"format":1}', '{"format":1,"run":"\\u0000"}'])
def test_a_damaged_ticket(header):
    with pytest.raises(UnreadableValue, match="damaged"):
        Ticket.decode(header)


def test_a_value_nested_too_deeply_is_refused():
    value = []
    for _ in range(200_000):
        value = [value]
    with pytest.raises(UnstorableValue):
        CODEC.encode(value, "json")


class Keywords(Exception):
    def __init__(self, *, account):
        super().__init__("frozen")
        self.account = account


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


def stored_and_rebuilt(error):
    return Failure.decode(Failure.of(error).encode(), RECORDS).to_exception("run", "link")


@pytest.mark.parametrize(
    "error",
    [
        ValueError("nul \0 and \ud800"),
        KeyError("missing"),
        FileNotFoundError(2, "No such file", "statement.sta"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        Declined(51),
        Keywords(account="42"),
        ValueError(threading.Lock()),
        LinkFailed("it broke", run_id="other", link="pay"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_error_comes_back_with_its_class_text_and_attributes(error):
    rebuilt = stored_and_rebuilt(error)
    assert (type(rebuilt), str(rebuilt), vars(rebuilt)) == (type(error), str(error), vars(error))


def test_a_huge_or_unprintable_error_is_still_stored():
    assert len(str(stored_and_rebuilt(ValueError("🏦" * 5_000_000)))) == 2000
    assert type(stored_and_rebuilt(Unprintable())) is Unprintable
    with pytest.raises(ValueError, match="x") as raised:
        raise ValueError("x" * 100_000)
    assert "test_payload.py" in str(stored_and_rebuilt(raised.value).__cause__)


@pytest.mark.parametrize(("module", "name"), [("antigravity", "Error"), ("os", "getcwd"), ("builtins", "SystemExit")])
def test_stored_text_imports_and_calls_nothing(module, name):
    rebuilt = replace(Failure.of(ValueError("text")), module=module, type=name).to_exception("run", "link")
    assert type(rebuilt) is LinkFailed
    assert f"{module}.{name}: text" in str(rebuilt)
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize("kind", CheckpointError.__subclasses__())
def test_our_errors_are_exported_and_pickle(kind):
    assert getattr(celery_ckpt, kind.__name__) is kind
    copy = pickle.loads(pickle.dumps(kind("Do this.", run_id="night", link="pay")))
    assert (type(copy), str(copy), copy.run_id, copy.link) == (
        kind,
        "run 'night', link 'pay': Do this.",
        "night",
        "pay",
    )
