"""Takes a canvas apart, and limits its size and depth."""

from collections.abc import Iterator, Mapping
from itertools import islice

from celery.exceptions import ImproperlyConfigured

from celery_ckpt.adapter.continuations import RUN_TYPES
from celery_ckpt.adapter.protocols import Canvas
from celery_ckpt.errors import InvalidChain

MAX_LINKS = 50_000
MAX_DEPTH = 100
TOO_MANY_LINKS = f"A plan may have at most {MAX_LINKS} links. Split it into several runs, or use chunks."


def kind_of(signature: object) -> str | None:
    """Return a canvas's kind, such as "chain" or "group", or None for one task. Refuse what is no signature.

    Our canvases have the same kinds as Celery's.
    """
    if not isinstance(signature, Mapping) or "task" not in signature:
        hint = "Write task.s(), not task." if hasattr(signature, "s") else "Use task.s(...) to make one."
        raise InvalidChain(f"A chain is made of signatures, not of {type(signature).__name__}. {hint}")
    # Celery's map, starmap and chunks name no type of their own.
    builtin = signature["task"] in ("celery.map", "celery.starmap", "celery.chunks")
    kind: str | None = signature["task"] if builtin else signature.get("subtask_type")
    return kind.partition(".")[2] if kind and (builtin or kind in RUN_TYPES) else kind


def members_of(signature: Canvas) -> list[Canvas]:
    """Return a chain's or group's tasks, or a chord's header. It stops just past the limit, as they may be endless."""
    members = signature["kwargs"]["header" if kind_of(signature) == "chord" else "tasks"]
    if isinstance(members, Mapping):
        return members_of(members) if kind_of(members) == "group" else [members]
    return list(islice(members, MAX_LINKS + 1))


def _parts_of(signature: Canvas) -> list[Canvas]:
    """Return the members of a chain, group or chord, and a chord's body."""
    body = signature["kwargs"].get("body")
    return members_of(signature) + ([body] if body else [])


def chunks_of(signature: Canvas) -> Iterator[Canvas]:
    """Yield a starmap for each chunk."""
    task, items, size = (signature["kwargs"][name] for name in ("task", "it", "n"))
    if not isinstance(size, int) or size < 1:
        raise InvalidChain(f"The size of a chunk must be 1 or more, not {size!r}.")
    rest = iter(items)
    while part := list(islice(rest, size)):
        yield {"task": "celery.starmap", "kwargs": {"task": task, "it": part}}


def task_names(canvas: Canvas) -> Iterator[str]:
    """Yield the name of each task in a canvas."""
    pending = [canvas]
    while pending:
        one = pending.pop()
        if (kind := kind_of(one)) in ("chain", "group", "chord"):
            pending += _parts_of(one)
        else:
            yield one["kwargs"]["task"]["task"] if kind in ("map", "starmap", "chunks") else one["task"]


def is_empty_chain(canvas: Canvas) -> bool:
    """Return whether a canvas is a chain of nothing, or only of such chains."""
    return kind_of(canvas) == "chain" and all(map(is_empty_chain, members_of(canvas)))


def refuse_empty_replacement(canvas: Canvas) -> None:
    """Raise what Celery does if a task replaces itself with an empty chain."""
    if is_empty_chain(canvas):
        raise ImproperlyConfigured("Cannot replace with an empty chain")


def check_size(signature: Canvas) -> None:
    """Refuse a canvas that is too large or too deep, before any time goes into encoding its arguments."""
    count, pending = 0, [(signature, 1)]
    while pending:
        one, depth = pending.pop()
        kind = kind_of(one)
        if depth > MAX_DEPTH:
            raise InvalidChain(f"A canvas may be nested at most {MAX_DEPTH} deep. Make it flatter.")
        inner: list[Canvas] = []
        if kind == "chunks":
            inner = list(islice(chunks_of(one), MAX_LINKS + 1))
        elif kind in ("chain", "group", "chord"):
            inner = _parts_of(one)
        count += not inner
        pending += [(member, depth + 1) for member in inner]
        if count > MAX_LINKS:
            raise InvalidChain(TOO_MANY_LINKS)
