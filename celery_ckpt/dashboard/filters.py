"""Reads the filter in a list's query."""

from flask import abort, current_app, request

from celery_ckpt.model.states import RUN_STATES
from celery_ckpt.ops import text
from celery_ckpt.ops.causes import CAUSE_ID
from celery_ckpt.ops.queries import Filter

AGES = {"hour": 3600, "day": 86_400, "week": 604_800}
_KINDS = {"lone": True, "not lone": False}
_NAMES = ("state", "error", "prefix", "tag", "task", "link", "parent", "age", "stuck", "tolerated", "kind")


def asked_for() -> dict[str, str]:
    """Return the query's arguments that pick runs."""
    return {name: value for name in _NAMES if (value := request.args.get(name))}


def filter_of(asked: dict[str, str]) -> Filter:
    """Return the filter that they stand for. One that is wrong is refused, or a bulk action would take too much."""
    state, age, kind = (asked.get(name) for name in ("state", "age", "kind"))
    if state not in (None, *RUN_STATES) or age not in (None, *AGES) or kind not in (None, *_KINDS):
        abort(400, "There is no such state, age or kind.")
    if "error" in asked and current_app.config["REDACT"] and not CAUSE_ID.fullmatch(asked["error"]):
        abort(400, "This dashboard redacts errors, so it does not search their text. Pick a cause under Failures.")
    try:
        tags = text.parse_tags(asked["tag"]) if "tag" in asked else {}
    except ValueError as error:
        abort(400, str(error))
    return Filter(
        states=(state,) if state else (),
        error=asked.get("error"),
        tags=tuple(tags.items()),
        prefix=asked.get("prefix"),
        task=asked.get("task"),
        link=asked.get("link"),
        parent_run=asked.get("parent"),
        updated_within=AGES.get(age or ""),
        stuck="stuck" in asked,
        tolerated="tolerated" in asked,
        lone=_KINDS.get(kind or ""),
    )
