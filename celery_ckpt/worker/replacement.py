"""Plans the links that a body adds to its run, with `replace()` or `add_to_chord()`.

Both are stored with the link's commit, as its replacement. For added members that is a group, whose first member only
gives the link's own result. `engine.core.decode_result` spreads such a group's results in the group around it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from celery_ckpt.adapter.context import overriding_headers
from celery_ckpt.adapter.options import LinkOptions, route_of
from celery_ckpt.adapter.protocols import App, Canvas, Headers
from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.names import OWN_RESULT_NAME
from celery_ckpt.planner.compile import compile_plan
from celery_ckpt.planner.links import Origin, PlanBuilder
from celery_ckpt.planner.matching import match_replacement

# The task that gives the result of a member which has added others.
OWN_RESULT = "celery_ckpt.own_result"


class Replacer:
    """Compiles canvases that take one link's place."""

    def __init__(self, app: App, journal: Journal, options: LinkOptions, context: Headers, serializer: str) -> None:
        self._app = app
        self._journal = journal
        self._options = options
        self._context = context
        self._serializer = serializer

    def check(self, canvas: Canvas) -> Plan:
        """Compile a member that is being added, so that the body hears of what is wrong with it."""
        return self._compile(canvas, LinkOptions(), self._options.nesting)

    def plan(self, replacement: Canvas | None, value: Any, added: Sequence[Canvas]) -> tuple[Plan, bytes | None]:
        """Return the link's new links and its list of members. Without a `replacement`, its result is `value`."""
        journal, attempt, options = self._journal, self._journal.attempt, self._options
        nesting = options.nesting + (replacement is not None)
        if replacement is not None and not added:
            plan = self._compile(replacement, options, nesting)
        else:
            members = {"tasks": [self._first_member(replacement, value), *added]}
            group = {"task": "celery.group", "subtask_type": "group", "kwargs": members}
            plan = self._compile(group, replace(options, callbacks=[], errbacks=[]), nesting)
        with journal.parking_if_unreadable("an earlier member"):
            plan, listed = journal.retrying(partial(match_replacement, attempt.engine, attempt.run, journal.link, plan))
        if attempt.link.suspect:
            plan = replace(plan, links=tuple(replace(link, suspect=True) for link in plan.links))
        return plan, listed

    def _first_member(self, replacement: Canvas | None, value: Any) -> Canvas:
        lane, options = self._journal.attempt.link.lane, self._options
        own = (route_of(lane) if lane else {}) | {"ckpt_name": OWN_RESULT_NAME, "serializer": self._serializer}
        result = {"task": OWN_RESULT, "args": (value,) if replacement is None else (), "options": own}
        return {
            "task": "celery.chain",
            "subtask_type": "chain",
            "kwargs": {"tasks": [result] if replacement is None else [replacement, result]},
            "options": {"link": options.callbacks, "link_error": options.errbacks},
        }

    def _compile(self, canvas: Canvas, inherited: LinkOptions, nesting: int) -> Plan:
        options, name = self._options, self._journal.link
        builder = PlanBuilder(
            self._app,
            self._journal.engine,
            Origin(root_id=options.root_id, has_root=True, nesting=nesting),
            allow_plain=options.allow_plain,
            parent=self._journal.attempt.link,
            headers=overriding_headers(self._context, options.headers),
        )
        return compile_plan(builder, canvas, after=name, inherited=inherited)
