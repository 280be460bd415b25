"""Defines `find_runs` and `count_runs`, with which an app looks for its own runs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import cast

from celery import Celery, Task, current_app

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.errors import InvalidFilter
from celery_ckpt.model.names import MAX_NAME, is_name
from celery_ckpt.model.states import RUN_STATES, RunState
from celery_ckpt.model.tags import checked_tags
from celery_ckpt.ops.queries import Filter, count_matches, each_run
from celery_ckpt.ops.run import Run

_MAX_PAGE = 500


def find_runs(
    app: Celery | None = None,
    *,
    state: str | Iterable[str] | None = None,
    tags: Mapping[str, str] | None = None,
    task: str | Task | None = None,
    prefix: str | None = None,
    parent_run: str | Run | None = None,
    limit: int | None = 100,
) -> Iterator[Run]:
    """Yield the runs that match every filter that is given, newest first, reading a page at a time.

        for run in find_runs(app, tags={"merchant": "7"}, state="FAILURE"):
            run.resume()

    `state` is one state or several, `task` that of any link, and `prefix` the start of the id. `parent_run` finds a
    run's children, and the runs that its links have sent. `limit=None` yields all.
    """
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InvalidFilter(f"`limit` is a whole number, or None for all, not {limit!r:.60}.")
    wanted, celery = _filter(state, tags, task, prefix, parent_run), _checked_app(app)
    found = each_run(engine_of(celery), wanted, page=min((limit or _MAX_PAGE) + 2, _MAX_PAGE))
    return (Run(run.id, celery) for run in islice(found, limit))


def count_runs(
    app: Celery | None = None,
    *,
    state: str | Iterable[str] | None = None,
    tags: Mapping[str, str] | None = None,
    task: str | Task | None = None,
    prefix: str | None = None,
    parent_run: str | Run | None = None,
) -> Counter[RunState]:
    """Count in each state the runs that `find_runs` would yield with no limit. A state that has none reads as 0."""
    return count_matches(engine_of(_checked_app(app)), _filter(state, tags, task, prefix, parent_run))


def _checked_app(app: object) -> Celery:
    if not isinstance(app, Celery | None):
        raise InvalidFilter(f"The first argument is the Celery app, not {type(app).__name__}. Name each filter.")
    return app or current_app


def _filter(state: object, tags: object, task: object, prefix: object, parent_run: object) -> Filter:
    """Check a user's filters. A wrong one must not read as none, which would show one customer another's runs."""
    states = tuple(state) if isinstance(state, Iterable) and not isinstance(state, str) else (state,)
    if state is not None and not (states and all(one in RUN_STATES for one in states)):
        raise InvalidFilter(f"`state` is one or more of {', '.join(RUN_STATES)}, not {state!r:.60}.")
    try:
        pairs = tuple(checked_tags({} if tags is None else tags).items())
    except ValueError as error:
        raise InvalidFilter(str(error)) from None
    return Filter(
        states=() if state is None else cast(tuple[RunState, ...], states),
        tags=pairs,
        task=_name("task", getattr(task, "name", task)),
        exact_task=True,
        prefix=_name("prefix", None if prefix == "" else prefix),
        parent_run=_name("parent_run", parent_run.id if isinstance(parent_run, Run) else parent_run),
    )


def _name(argument: str, given: object) -> str | None:
    if given is not None and not is_name(given):
        raise InvalidFilter(f"`{argument}` is text of 1 to {MAX_NAME} characters, not {given!r:.60}.")
    return cast(str | None, given)
