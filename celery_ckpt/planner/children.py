"""Turns a canvas that has a run id of its own into the link that stands for its child run."""

from datetime import timedelta
from typing import Any

from celery_ckpt.adapter.options import RUN_OPTIONS
from celery_ckpt.adapter.protocols import Args, Canvas, Kwargs, Options
from celery_ckpt.errors import InvalidChain
from celery_ckpt.planner.groups import GROUP_OPTIONS
from celery_ckpt.planner.shapes import kind_of, members_of

MAX_NESTING = 20
TOO_DEEP = f"Child runs nest at most {MAX_NESTING} deep. Make it flatter."
_NESTED = ("chain", "group", "chord")
_OF_THE_LINK = ("ckpt_name", "ckpt_undo", "task_id")


def is_child(signature: Canvas) -> bool:
    """Return whether a part of a canvas is a run of its own."""
    return (signature.get("options") or {}).get("run_id") is not None


def split_child(signature: Canvas) -> tuple[Canvas, Options, Options]:
    """Return a child's canvas as plain data, its run options, and the options of the link that stands for it.

    They are kept apart since only the canvas must be the same when the parent is sent again.
    """
    canvas = _as_data(signature)
    if canvas["options"].get("within") is not None:
        raise InvalidChain("A child run starts when its parent reaches it. Give `within` to the outermost canvas.")
    # A group's are about its own members.
    of_link = (*_OF_THE_LINK, *(GROUP_OPTIONS if kind_of(canvas) in (None, "chain") else ()))
    of_run = {name: canvas["options"].pop(name) for name in RUN_OPTIONS if name in canvas["options"]}
    return canvas, of_run, {name: canvas["options"].pop(name) for name in of_link if name in canvas["options"]}


def as_sent(canvas: Canvas, args: Args, kwargs: Kwargs, options: Options) -> Canvas:
    """Return a child's canvas with the arguments that its link has received, and with its options."""
    own = canvas["kwargs"]
    if kwargs:
        own = own | kwargs if kind_of(canvas) is None else own | {"kwargs": own.get("kwargs", {}) | kwargs}
    return {**canvas, "args": (*args, *canvas["args"]), "kwargs": own, "options": canvas["options"] | options}


def _as_data(signature: Canvas) -> dict[str, Any]:
    kind, kwargs = kind_of(signature), dict(signature.get("kwargs") or {})
    if kind == "chord":
        header = kwargs["header"]
        is_group = isinstance(header, dict) and kind_of(header) == "group"
        kwargs["header"] = _as_data(header) if is_group else [*map(_as_data, members_of(signature))]
        kwargs["body"] = kwargs.get("body") and _as_data(kwargs["body"])
    elif kind in _NESTED:
        kwargs["tasks"] = [*map(_as_data, members_of(signature))]
    elif kind is not None and "it" in kwargs:
        kwargs["it"] = list(kwargs["it"])
    options = {name: _option_as_data(name, value) for name, value in (signature.get("options") or {}).items()}
    return {**signature, "args": list(signature.get("args") or ()), "kwargs": kwargs, "options": options}


def _option_as_data(name: str, value: object) -> object:
    if name in ("queue", "exchange"):
        return getattr(value, "name", value)
    return value.total_seconds() if isinstance(value, timedelta) else value
