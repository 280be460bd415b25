"""From signatures to a plan. What a run could not honour is refused here, before anything is stored."""

import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from celery_ckpt.bridge import compat
from celery_ckpt.bridge.options import LinkOptions, storable, timing
from celery_ckpt.engine.core import encoded_call
from celery_ckpt.errors import InvalidChain, NotSupported, UnstorableValue
from celery_ckpt.model.graph import wired
from celery_ckpt.model.names import MAX_NAME, is_name
from celery_ckpt.model.records import Link
from celery_ckpt.model.requests import Plan
from celery_ckpt.payload.codec import Codec

CHAIN_TYPE = "celery_ckpt.chain"
MAX_LINKS = 50_000
MAX_DEPTH = 50


@dataclass(frozen=True)
class _Call:
    task: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]
    immutable: bool


def is_checkpointed(task: Any) -> bool:
    kind = task if isinstance(task, type) else type(task)
    return issubclass(kind, compat.TracedTask) and bool(task.ckpt_enabled) and not task.name.startswith("celery.")


def compile_plan(app: Any, codec: Codec, chain: Mapping[str, Any]) -> Plan:
    calls: list[_Call] = []
    for call in _flattened(chain, depth=1):
        calls.append(call)
        if len(calls) > MAX_LINKS:
            raise InvalidChain(f"A chain may have at most {MAX_LINKS} links. Split it into several runs.")
    if not calls:
        raise InvalidChain("The chain is empty. Give it at least one task.")

    links: list[Link] = []
    stored = {}
    for name, call in zip(_names(calls), calls, strict=True):
        try:
            link, stored[name] = _link(app, codec, name, call, after=(links[-1].name,) if links else ())
        except (InvalidChain, NotSupported) as error:
            raise type(error)(str(error), link=name) from None
        except UnstorableValue as error:
            raise UnstorableValue(f"Its arguments cannot be stored: {error}", link=name) from error
        links.append(link)
    return Plan(wired(links), stored)


def _flattened(signature: Any, depth: int) -> Iterator[_Call]:
    if not isinstance(signature, Mapping) or "task" not in signature:
        hint = "Write task.s(), not task." if hasattr(signature, "s") else "Use task.s(...) to make one."
        raise InvalidChain(f"A chain is made of signatures, not of {type(signature).__name__}. {hint}")
    kind = signature.get("subtask_type")
    outer = _Call(
        signature["task"],
        tuple(signature.get("args") or ()),
        dict(signature.get("kwargs") or {}),
        dict(signature.get("options") or {}),
        bool(signature.get("immutable")),
    )
    if not kind:
        yield outer
        return
    if kind not in ("chain", CHAIN_TYPE):
        raise NotSupported(f"A {kind} inside a chain is not supported in this version.")
    if depth > MAX_DEPTH:
        raise InvalidChain(f"Chains may be nested at most {MAX_DEPTH} deep. Join them with | instead.")
    inner = (call for member in outer.kwargs["tasks"] for call in _flattened(member, depth + 1))
    # As in Celery, a chain's own arguments and options go to its first task.
    if first := next(inner, None):
        if not first.immutable:
            kwargs = first.kwargs | outer.kwargs.get("kwargs", {})
            first = replace(first, args=outer.args + first.args, kwargs=kwargs, immutable=outer.immutable)
        # Celery leaves the id of its last task on a stock chain that has been frozen or sent.
        options = {name: value for name, value in outer.options.items() if (kind, name) != ("chain", "task_id")}
        yield replace(first, options=first.options | options)
    yield from inner


def _names(calls: list[_Call]) -> list[str]:
    names: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for call in calls:
        name = call.options.get("ckpt_name")
        if name is None:
            name = stem = call.task.rpartition(".")[2]
            while name in names:
                repeats[stem] += 1
                name = f"{stem}#{repeats[stem] + 1}"
        if not is_name(name):
            raise InvalidChain(f"A link's name is text of 1 to {MAX_NAME} characters. Set ckpt_name on {call.task}.")
        if name in names:
            raise InvalidChain("Two links have this name. Give one another ckpt_name.", link=name)
        names[name] = None
    return list(names)


def _link(app: Any, codec: Codec, name: str, call: _Call, after: tuple[str, ...]) -> tuple[Link, bytes]:
    task = app.tasks.get(call.task)
    if task is None:
        raise NotSupported(f"A task known only by name is not supported in this version. Import {call.task}.")
    if not is_checkpointed(task):
        raise NotSupported(
            f"{call.task} is not checkpointed, and allow_plain is not supported in this version. "
            "Give the task base=CheckpointTask."
        )
    earlier_result = (None,) if after and not call.immutable else ()
    try:
        compat.check_arguments(task, earlier_result + call.args, call.kwargs)
    except TypeError as error:
        hint = " It receives the result before it first; use .si() if it should not." if earlier_result else ""
        raise TypeError(f"link {name!r}: {error}.{hint}") from None

    given = {option: value for option, value in call.options.items() if option != "ckpt_name"}
    defaults = {k: v for k, v in compat.task_defaults(task).items() if k not in ("immediate", "mandatory")}
    options = LinkOptions(storable(app, given), storable(app, defaults))
    delay, not_before = timing(given)
    link = Link(
        name=name,
        task=call.task,
        task_id=str(uuid.uuid4()),
        after=after,
        immutable=call.immutable,
        options=options.encode(),
        delay=delay,
        not_before=not_before,
    )
    return link, encoded_call(codec, call.args, call.kwargs, given.get("serializer") or task.serializer)
