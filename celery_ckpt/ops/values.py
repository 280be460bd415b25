"""Reads what one link of a run has returned and recorded, for `Run.result_of` and `Run.effects_of`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from celery_ckpt.engine.core import Engine, decode_result
from celery_ckpt.errors import InvalidAction, UnreadableValue
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Result
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.names import is_name
from celery_ckpt.model.records import Link


def link_result(engine: Engine, run_id: str, name: str) -> Any:
    """Return a link's result, or raise `InvalidAction` with why it has none."""
    link = _find(engine, run_id, name)
    if is_whole(stored := engine.store.result(run_id, name)):
        with _naming(run_id, name):
            return decode_result(engine.codec, stored)
    if link.result.dropped:
        why = "Its result was dropped by ckpt_keep_result."
    elif link.replaced_by:
        why = "It has replaced itself, and its replacement has no result."
    else:
        why = f"It is {link.state}, and has no result."
    raise InvalidAction(why, run_id=run_id, link=name)


def link_effects(engine: Engine, run_id: str, name: str) -> dict[str, Any]:
    """Return the results of a link's effects and atomic blocks that have happened, in that order."""
    # A member that a rewind has dropped is no link any more, and has paid all the same.
    if not (found := engine.store.effects(run_id, name) if is_name(name) else []):
        _find(engine, run_id, name)
    with _naming(run_id, name):
        return {one.name: engine.codec.decode(one.data or b"") for one in found if one.state == "done"}


def _find(engine: Engine, run_id: str, name: str) -> Link:
    named = tasks_of(engine.store.read(run_id, [name] if is_name(name) else []).links)
    # Only the error needs the other links, for the nearest name.
    return next(iter(named), None) or actions.find_link(engine.store.read(run_id), name)


def is_whole(result: Result) -> bool:
    """Return whether no part of a result is missing."""
    return bool(result) if isinstance(result, bytes) else all(map(is_whole, result))


@contextmanager
def _naming(run_id: str, link: str) -> Iterator[None]:
    try:
        yield
    except UnreadableValue as error:
        raise UnreadableValue(f"Its value cannot be read: {error}", run_id=run_id, link=link) from None
