"""Calls a task's own `apply_async` for a link, and catches what that passes on to Celery in place of sending it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.options import RUN_OPTIONS, LinkOptions, start_time, storable_options
from celery_ckpt.adapter.protocols import App, Args, Arguments, Kwargs, Options, Task
from celery_ckpt.engine.core import encode_call, log
from celery_ckpt.errors import InvalidChain, LinkFailed
from celery_ckpt.model.names import MAX_NAME, is_name
from celery_ckpt.model.records import Link, LinkKind, ValueKind
from celery_ckpt.payload.codec import Codec
from celery_ckpt.payload.compare import difference

OPTION = "ckpt_call_apply_async"


class Passed(NamedTuple):
    """What an override has passed on to Celery."""

    args: Args
    kwargs: Kwargs
    options: Options


class Kept(NamedTuple):
    """The same, as it is stored."""

    link: Link  # with its task id and `retry_options`
    options: LinkOptions
    call: tuple[ValueKind, bytes] | None  # None if the arguments are as they were
    start: tuple[float, float | None]


@dataclass
class _Catch:
    task_name: str
    on_send: Callable[[Passed], object]
    has_sent: bool = False


class _TaskId(str):
    """A link's task id, by which its send is known even if the override puts that off, as until a commit."""

    catch: _Catch

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


_catch: ContextVar[_Catch | None] = ContextVar("celery_ckpt.catch", default=None)
# A task whose `apply_async` is under way in this thread, and what is left of that to call.
_under_way: ContextVar[tuple[Task, Callable[..., object]] | None] = ContextVar("celery_ckpt.under_way", default=None)
_warned: set[str] = set()


def is_called(task: Task, kind: LinkKind) -> bool:
    """Return whether a link is to be sent through its task's own `apply_async`. Warn once of one that is not."""
    wanted = getattr(task, OPTION, None)
    if wanted and kind == "checkpointed":
        return True
    if wanted is not False and task.name not in _warned and _has_override(task):
        _warned.add(task.name)
        log.warning(
            "%s has an apply_async of its own, which a run does not call. "
            "On a CheckpointTask, set %s=True to have it called, or False to silence this.",
            *(task.name, OPTION),
        )
    return False


def is_due(link: Link, codec: Codec) -> bool:
    """Return whether a link's override is still to be called."""
    # Such a link is planned with callbacks, which spares decoding the options of most others.
    return link.plan.has_callbacks and LinkOptions.of(link, codec).calls_apply_async


def _has_override(task: Task) -> bool:
    bases, under_way = type(task).__mro__, _under_way.get()
    if under_way and under_way[0] is task:  # those before ours have been called
        bases = bases[bases.index(compat.TracedTask) :]
    modules = (one.__module__ for one in bases if "apply_async" in vars(one))
    return not all(name.startswith(("celery.", "celery_ckpt.")) for name in modules)


@contextmanager
def going_on_with(task: Task, rest: Callable[..., object]) -> Iterator[None]:
    """Say that the run which is sent in this block comes out of the task's `apply_async`, of which `rest` is left."""
    previous = _under_way.set((task, rest))
    try:
        yield
    finally:
        _under_way.reset(previous)


def call(task: Task, arguments: Arguments, options: Options, on_send: Callable[[Passed], object]) -> object:
    """Call the task's `apply_async`, and return what it does. If it sends, `on_send` is called in Celery's place."""
    compat.wrap_send_task(task.app, _send_task)
    under_way = _under_way.get()
    apply_async = under_way[1] if under_way and under_way[0] is task else task.apply_async
    task_id = _TaskId(options["task_id"])
    task_id.catch = _Catch(task.name, on_send)
    previous = _catch.set(task_id.catch), _under_way.set(None)
    try:
        return apply_async(tuple(arguments[0]), arguments[1], **options | {"task_id": task_id})
    finally:
        _catch.reset(previous[0])
        _under_way.reset(previous[1])


def is_catching(task_name: str, options: Options) -> bool:
    """Return whether a send with these options is the one that `call` waits for."""
    catch = _catch_of(options)
    return catch is not None and catch.task_name == task_name and not catch.has_sent


def caught(args: Args | None, kwargs: Kwargs | None, options: Options) -> object:
    """Hand a send to `call`'s caller. Only call this if `is_catching`."""
    catch, task_id = _catch_of(options), options.get("task_id")
    assert catch
    catch.has_sent = True
    options = options | {"task_id": str(task_id)} if isinstance(task_id, _TaskId) else options
    return catch.on_send(Passed(args or (), kwargs or {}, options))


def _catch_of(options: Options) -> _Catch | None:
    task_id = options.get("task_id")
    return task_id.catch if isinstance(task_id, _TaskId) else _catch.get()


def _send_task(
    send: Callable[..., object],
    _app: App,
    name: str,
    args: Args | None = None,
    kwargs: Kwargs | None = None,
    *positional: object,
    **options: object,
) -> object:
    return (
        caught(args, kwargs, options)
        if is_catching(name, options)
        else send(name, args, kwargs, *positional, **options)
    )


def options_for(link: Link, stored: LinkOptions) -> Options:
    """Return the options with which a link's override is called."""
    return stored.given | {"task_id": link.task_id, "headers": stored.headers}


def keep(app: App, codec: Codec, link: Link, original: Arguments, results: int, passed: Passed) -> Kept:
    """Work out what to store of what was passed on. The first `results` of the `original` arguments are results."""
    task, stored = app.tasks[link.plan.task], LinkOptions.of(link, codec)
    options = {name: value for name, value in passed.options.items() if name not in RUN_OPTIONS}
    # Celery has added the task's own defaults, which a deploy may change.
    defaults = storable_options(app, compat.task_defaults(task)) | {"ignore_result": task.ignore_result, "headers": {}}
    given = {
        name: value
        for name, value in storable_options(app, options).items()
        if name in stored.given or name not in defaults or defaults[name] != value
    }
    task_id = options.get("task_id") or link.task_id
    if not is_name(task_id):
        raise InvalidChain(f"A task id is text of at most {MAX_NAME} characters.")
    kept = replace(
        stored,
        given=given,
        callbacks=stored.callbacks + compat.as_signatures(options.get("link")),
        errbacks=stored.errbacks + compat.as_signatures(options.get("link_error")),
        calls_apply_async=False,
    )
    args, changed = list(passed.args), None
    if difference(original, (args, passed.kwargs), "call"):
        # Results that it has left alone still come from the store.
        results = 0 if difference(original[0][:results], args[:results], "results") else results
        kind: ValueKind = "retry keywords" if results else "retry"
        changed = kind, encode_call(codec, args[results:], passed.kwargs, given.get("serializer", task.serializer))
    return Kept(replace(link, task_id=task_id, retry_options=kept.encode(codec)), kept, changed, start_time(options))


def not_sent(run_id: str, link: Link, returned: object) -> LinkFailed:
    """Return the error of a link whose override has returned without sending."""
    return LinkFailed(
        f"The apply_async of {link.plan.task} did not send it, and returned {returned!r:.200}. "
        "Resume the run to ask again, or skip the link.",
        run_id=run_id,
        link=link.name,
    )
