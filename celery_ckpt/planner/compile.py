"""Walks a canvas in reading order, giving each task the inputs that Celery would give it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.messages import CHILD_RUN
from celery_ckpt.adapter.options import LINK_OPTIONS, ROUTING, RUN_OPTIONS, LinkOptions, storable_options
from celery_ckpt.adapter.protocols import App, Canvas, Options
from celery_ckpt.adapter.run_options import run_options_of
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidChain, NotSupported
from celery_ckpt.model.commands import Plan
from celery_ckpt.model.graph import tasks_of
from celery_ckpt.model.names import validate_run_id
from celery_ckpt.planner import children
from celery_ckpt.planner.groups import GROUP_OPTIONS, concurrency_of, is_tolerant, tolerance_of
from celery_ckpt.planner.links import Call, Origin, PlanBuilder, Span
from celery_ckpt.planner.shapes import check_size, chunks_of, kind_of, members_of

MAPS = {"map": "celery_ckpt.map", "starmap": "celery_ckpt.starmap"}
# Options of a canvas that are not handed on to its first tasks.
_OWN = ("link", "link_error", "task_id", "stamped_headers", "fuse", *LINK_OPTIONS)


def plan_of(app: App, engine: Engine, chain: Canvas, origin: Origin, *, followed: bool) -> Plan:
    """Compile a canvas that is being sent. `followed` says that a stock chain goes on after it."""
    options = {name: value for name, value in chain["options"].items() if name not in RUN_OPTIONS}
    builder = PlanBuilder(app, engine, origin, allow_plain=bool(chain["options"].get("allow_plain")))
    builder.exclusive = chain["options"].get("exclusive") or ""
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
    last = add_signature(builder, canvas, after, Call(immutable=after is not None), scope)
    if last is None or last == after:
        raise InvalidChain("The chain is empty. Give it at least one task.")
    builder.add_callbacks(last, parent.callbacks, followed=parent.followed)
    return builder.build(last)


def add_signature(
    builder: PlanBuilder, signature: Canvas, after: str | None, outer: Call, scope: LinkOptions
) -> str | None:
    """Add a signature's links, and return the one that has its result.

    `scope` has the errbacks of enclosing canvases.
    """
    kind, options, start = kind_of(signature), signature.get("options") or {}, len(builder)
    is_child, is_group = children.is_child(signature), kind in ("group", "chunks", "chord")
    if tolerates := not is_group and is_tolerant(options):
        # Its failure is not that of the canvases around it.
        scope = _share_errbacks(scope, [])
    if options.get("ckpt_undo") not in (None, False if is_child else None) and (
        is_child or is_group or kind == "chain"
    ):
        raise InvalidChain("ckpt_undo is for one task. A canvas or a child run is reversed by those of its tasks.")
    last = (_child if is_child else _add_parts)(builder, signature, after, outer, scope)
    if tolerates and last is not None and last != after:
        builder.add_group([Span(start, len(builder), last)], 0, None)
    return last


def _add_parts(
    builder: PlanBuilder, signature: Canvas, after: str | None, outer: Call, scope: LinkOptions
) -> str | None:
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
        last = _group(builder, members, after, call, replace(_share_errbacks(scope, []), errbacks=own), options)
    elif kind == "chord":
        last = _chord(builder, signature, after, call, inside)
    elif kind in MAPS:
        inner = signature["kwargs"]["task"]["task"]
        call = Call((inner, list(signature["kwargs"]["it"])), {}, {"route_name": inner} | call.options, immutable=True)
        if getattr(builder.app.tasks.get(inner), "ckpt_limits", None):
            raise NotSupported(
                f"{inner} has ckpt_limits, which the items of a map or chunk would get past. Use a group."
            )
        parks = getattr(builder.app.tasks.get(inner), "ckpt_on_crash", None) == "park"
        last = builder.add_task(MAPS[kind], call, after, _deduplicate(inside), parks=parks)
    elif kind is None:
        last = builder.add_task(signature["task"], call, after, _deduplicate(inside))
    else:
        raise NotSupported(f"A signature of the type {kind!r} cannot be part of a run. Send it from a link.")
    if last is not None and last != after:
        builder.add_callbacks(last, _signatures_in(options, "link"))
    return last


def _child(builder: PlanBuilder, signature: Canvas, after: str | None, outer: Call, scope: LinkOptions) -> str:
    """Add the link that stands for a child run. The child is compiled too, so that its sender hears of any fault."""
    canvas, of_run, of_link = children.split_child(signature)
    run_id, texts = validate_run_id(of_run["run_id"]), (*builder.origin.texts, builder.exclusive)
    if len(texts) > children.MAX_NESTING:
        raise InvalidChain(children.TOO_DEEP)
    if (text := run_options_of(of_run, float).exclusive) in texts:
        raise InvalidChain(f"Its exclusive text {text!r} is an ancestor's, so it would wait for ever.", run_id=run_id)
    outer = Call(options=outer.options, immutable=True) if signature.get("immutable") else outer
    handed_on = {
        name: value for name, value in storable_options(builder.app, outer.options).items() if name != "expires"
    }
    if "headers" in handed_on and "headers" in canvas["options"]:
        handed_on["headers"] = canvas["options"]["headers"] | handed_on["headers"]
    of_run = {"allow_plain": builder.allow_plain} | handed_on | of_run | {"resume": False}
    received = [None] * (after is not None and not outer.immutable)
    sent = children.as_sent(canvas, (*received, *outer.args), outer.kwargs, of_run)
    plan = plan_of(builder.app, builder.engine, sent, Origin(is_sent=False, texts=texts), followed=False)
    stored = [LinkOptions.decode(link.plan.options, builder.engine.codec) for link in tasks_of(plan.links)]
    # It goes where the child's first task does, which is sure to have a worker, and carries what its tasks can.
    first = {"route_name": tasks_of(plan.links)[0].plan.task} | stored[0].defaults | stored[0].given
    options = {name: first[name] for name in (*ROUTING, "route_name", "headers") if name in first}
    if any((one.defaults | one.given).get("serializer") == "pickle" for one in stored):
        options["serializer"] = "pickle"
    options |= {"ckpt_name": run_id} if builder.is_free(run_id) else {}
    options |= {
        name: outer.options[name] for name in ("countdown", "eta", "expires") if name in outer.options
    } | of_link
    call = Call(outer.args, {"canvas": canvas, "kwargs": outer.kwargs}, options, outer.immutable)
    name = builder.add_task(CHILD_RUN, call, after, replace(_deduplicate(scope), child=of_run))
    builder.add_child(name, run_id)
    return name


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
        inner = members_of(member) if kind_of(member) == "group" and not children.is_child(member) else None
        if inner is not None and len(inner) < 2 and (inner or last or following):
            member = _unwrapped(member, inner)
        elif member_scope is not scope and not children.is_child(member):  # Celery makes it a chord
            member = _with_errbacks(member, _header_errbacks(builder, scope))
        last = add_signature(builder, member, last, call if last == after else Call(), member_scope)
    return last


def _unwrapped(group: Canvas, members: list[Canvas]) -> Canvas:
    """Return a group of one or none as a chain, which tolerates what the group would."""
    options = group.get("options") or {}
    concurrency_of(options, 1)
    options = {**options, "ckpt_concurrency": None, "ckpt_tolerate": tolerance_of(options, 1) != 0}
    return {**group, "subtask_type": "chain", "kwargs": {"tasks": members}, "options": options}


def _group(
    builder: PlanBuilder, members: Sequence[Canvas], after: str | None, call: Call, scope: LinkOptions, options: Options
) -> str:
    return builder.add_join([span.last for span in _members(builder, members, after, call, scope, options)], after)


def _members(
    builder: PlanBuilder, members: Sequence[Canvas], after: str | None, call: Call, scope: LinkOptions, options: Options
) -> list[Span]:
    spans: list[Span] = []
    for member in members:
        start = len(builder)
        if kind_of(member) == "group" and not children.is_child(member):  # its members become this group's
            own = member.get("options") or {}
            inner = replace(scope, errbacks=scope.errbacks + _signatures_in(own, "link_error"))
            spans += _members(builder, members_of(member), after, _call(member, "group", call), inner, own)
        elif (last := add_signature(builder, member, after, call, scope)) is not None and last != after:
            spans.append(Span(start, len(builder), last))
    builder.add_group(spans, concurrency_of(options, len(spans)), tolerance_of(options, len(spans)))
    return spans


def _chord(builder: PlanBuilder, chord: Canvas, after: str | None, call: Call, scope: LinkOptions) -> str | None:
    body = chord["kwargs"].get("body")
    if body is None:
        raise InvalidChain("A chord has no body. Write chord(header, body).")
    header = chord["kwargs"]["header"]
    header_call, errbacks = call, _header_errbacks(builder, scope)
    rules = {name: value for name, value in (chord.get("options") or {}).items() if name in GROUP_OPTIONS}
    if isinstance(header, Mapping) and kind_of(header) == "group":
        header_call, rules = _call(header, "group", call), rules | (header.get("options") or {})
        errbacks += _signatures_in(header.get("options") or {}, "link_error")
    header_scope = replace(_share_errbacks(scope, _first_errbacks(body)), errbacks=errbacks)
    join = _group(builder, members_of(chord), after, header_call, header_scope, rules)
    options = {name: value for name, value in call.options.items() if name not in ("countdown", "eta")}
    return add_signature(builder, body, join, Call(options=options), scope)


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
