"""Walks a canvas in reading order, giving each task the inputs that Celery would give it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.options import RUN_OPTIONS, LinkOptions
from celery_ckpt.adapter.protocols import App, Canvas, Options
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidChain, NotSupported
from celery_ckpt.model.commands import Plan
from celery_ckpt.planner.links import Call, Origin, PlanBuilder
from celery_ckpt.planner.shapes import check_size, chunks_of, kind_of, members_of

MAPS = {"map": "celery_ckpt.map", "starmap": "celery_ckpt.starmap"}
# Options of a canvas that are not handed on to its first tasks.
_OWN = ("link", "link_error", "task_id", "stamped_headers", "ckpt_name", "fuse")


def plan_of(app: App, engine: Engine, chain: Canvas, origin: Origin, *, followed: bool) -> Plan:
    """Compile a canvas that is being sent. `followed` says that a stock chain goes on after it."""
    options = {name: value for name, value in chain["options"].items() if name not in RUN_OPTIONS}
    builder = PlanBuilder(app, engine, origin, allow_plain=bool(chain["options"].get("allow_plain")))
    return compile_plan(builder, {**chain, "options": options}, inherited=LinkOptions(followed=followed))


def compile_plan(
    builder: PlanBuilder, canvas: Canvas, *, after: str | None = None, inherited: LinkOptions | None = None
) -> Plan:
    """Compile a canvas to a plan.

    For a replacement, `after` is the link that it replaces, and `inherited` has that link's callbacks and errbacks.
    """
    check_size(canvas)
    parent = inherited or LinkOptions()
    scope = LinkOptions(errbacks=parent.errbacks, shared_errbacks=parent.shared_errbacks, fuse=parent.fuse)
    if after is not None and kind_of(canvas) == "group":  # Celery makes it a chord
        canvas = _with_errbacks(canvas, _header_errbacks(builder, scope))
    last = _add(builder, canvas, after, Call(immutable=after is not None), scope)
    if last is None or last == after:
        raise InvalidChain("The chain is empty. Give it at least one task.")
    builder.add_callbacks(last, parent.callbacks, followed=parent.followed)
    return builder.build(last)


def _add(builder: PlanBuilder, signature: Canvas, after: str | None, outer: Call, scope: LinkOptions) -> str | None:
    """Add a signature's links, and return the one that has its result.

    `scope` has the errbacks of enclosing canvases.
    """
    kind, options = kind_of(signature), signature.get("options") or {}
    call = _call(signature, kind, outer)
    own = [errback for errback in _signatures_in(options, "link_error") if errback not in scope.errbacks]
    if (fuse := options.get("fuse")) is not None:
        if not isinstance(fuse, bool):
            raise InvalidChain(f"The option 'fuse' must be True or False, not {fuse!r}.")
        scope = replace(scope, fuse=fuse)
    inside = replace(scope, errbacks=scope.errbacks + own)
    if kind == "chain":
        last = _sequence(builder, members_of(signature), after, call, inside)
    elif kind in ("group", "chunks"):
        if kind == "chunks":
            call = replace(call, options={"route_name": signature["kwargs"]["task"]["task"]} | call.options)
        members = members_of(signature) if kind == "group" else list(chunks_of(signature))
        last = _group(builder, members, after, call, replace(_share_errbacks(scope, []), errbacks=own))
    elif kind == "chord":
        last = _chord(builder, signature, after, call, inside)
    elif kind in MAPS:
        inner = signature["kwargs"]["task"]["task"]
        call = Call((inner, list(signature["kwargs"]["it"])), {}, {"route_name": inner} | call.options, immutable=True)
        parks = getattr(builder.app.tasks.get(inner), "ckpt_on_crash", None) == "park"
        last = builder.add_task(MAPS[kind], call, after, _deduplicate(inside), parks=parks)
    elif kind is None:
        last = builder.add_task(signature["task"], call, after, _deduplicate(inside))
    else:
        raise NotSupported(f"A signature of the type {kind!r} cannot be part of a run. Send it from a link.")
    if last is not None and last != after:
        builder.add_callbacks(last, _signatures_in(options, "link"))
    return last


def _call(signature: Canvas, kind: str | None, outer: Call) -> Call:
    options = dict(signature.get("options") or {})
    args, kwargs = tuple(signature.get("args") or ()), dict(signature.get("kwargs") or {})
    if kind is not None and kind not in MAPS:
        kwargs = dict(kwargs.get("kwargs") or {})
        # Stamps were put on each task when the canvas was stamped.
        options = {k: v for k, v in options.items() if k not in (*_OWN, *(options.get("stamped_headers") or ()))}
    if "headers" in options and "headers" in outer.options:
        outer = replace(outer, options=outer.options | {"headers": options["headers"] | outer.options["headers"]})
    if signature.get("immutable"):
        return Call(args, kwargs, options | outer.options, immutable=True)
    return Call(outer.args + args, kwargs | outer.kwargs, options | outer.options, outer.immutable)


def _sequence(
    builder: PlanBuilder, members: Sequence[Canvas], after: str | None, call: Call, scope: LinkOptions
) -> str | None:
    last = after
    for member, following in zip(members, [*members[1:], None], strict=False):
        member_scope = scope
        if kind_of(member) in ("group", "chunks") and following is not None:
            member_scope = replace(scope, shared_errbacks=scope.shared_errbacks + _first_errbacks(following))
        # As in Celery, a chain unwraps a group of one and passes over an empty one, unless it has nothing else.
        inner = members_of(member) if kind_of(member) == "group" else None
        if inner is not None and len(inner) < 2 and (inner or last or following):
            member = {**member, "subtask_type": "chain", "kwargs": {"tasks": inner}}
        elif member_scope is not scope:  # Celery makes it a chord
            member = _with_errbacks(member, _header_errbacks(builder, scope))
        last = _add(builder, member, last, call if last == after else Call(), member_scope)
    return last


def _group(builder: PlanBuilder, members: Sequence[Canvas], after: str | None, call: Call, scope: LinkOptions) -> str:
    return builder.add_join(_members(builder, members, after, call, scope), after)


def _members(
    builder: PlanBuilder, members: Sequence[Canvas], after: str | None, call: Call, scope: LinkOptions
) -> list[str]:
    lasts: list[str] = []
    for member in members:
        if kind_of(member) == "group":  # its members become this group's
            inner = replace(scope, errbacks=scope.errbacks + _signatures_in(member.get("options") or {}, "link_error"))
            lasts += _members(builder, members_of(member), after, _call(member, "group", call), inner)
        elif (last := _add(builder, member, after, call, scope)) is not None and last != after:
            lasts.append(last)
    return lasts


def _chord(builder: PlanBuilder, chord: Canvas, after: str | None, call: Call, scope: LinkOptions) -> str | None:
    body = chord["kwargs"].get("body")
    if body is None:
        raise InvalidChain("A chord has no body. Write chord(header, body).")
    header = chord["kwargs"]["header"]
    header_call, errbacks = call, _header_errbacks(builder, scope)
    if isinstance(header, Mapping) and kind_of(header) == "group":
        header_call = _call(header, "group", call)
        errbacks += _signatures_in(header.get("options") or {}, "link_error")
    header_scope = replace(_share_errbacks(scope, _first_errbacks(body)), errbacks=errbacks)
    join = _group(builder, members_of(chord), after, header_call, header_scope)
    options = {name: value for name, value in call.options.items() if name not in ("countdown", "eta")}
    return _add(builder, body, join, Call(options=options), scope)


def _share_errbacks(scope: LinkOptions, more: list[Canvas]) -> LinkOptions:
    return LinkOptions(shared_errbacks=scope.shared_errbacks + scope.errbacks + more, fuse=scope.fuse)


def _header_errbacks(builder: PlanBuilder, scope: LinkOptions) -> list[Canvas]:
    """Return the errbacks that each member of a chord's header fires by itself, if the app's setting says so."""
    if not builder.app.conf.task_allow_error_cb_on_chord_header:
        return []
    # Copied as Celery does, which also keeps them apart from those that the chord fires once.
    return [compat.as_signature(errback).clone(immutable=True) for errback in scope.errbacks]


def _with_errbacks(signature: Canvas, more: list[Canvas]) -> Canvas:
    options = signature.get("options") or {}
    return {**signature, "options": {**options, "link_error": _signatures_in(options, "link_error") + more}}


def _deduplicate(scope: LinkOptions) -> LinkOptions:
    shared = [errback for errback in scope.shared_errbacks if errback not in scope.errbacks]
    return replace(scope, shared_errbacks=[errback for n, errback in enumerate(shared) if errback not in shared[:n]])


def _first_errbacks(signature: Canvas) -> list[Canvas]:
    """Return the errbacks of a signature's first task. In Celery, these fire when a group before it fails."""
    first = members_of(signature)[:1] if kind_of(signature) == "chain" else []
    return _signatures_in(signature.get("options") or {}, "link_error") + (_first_errbacks(first[0]) if first else [])


def _signatures_in(options: Options, name: str) -> list[Canvas]:
    listed = compat.as_signatures(options.get(name))
    for one in listed:
        kind_of(one)
    return listed
