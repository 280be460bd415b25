"""Reads what this process knows of a task: its `ckpt_` options, and the model that it returns."""

import inspect
from contextlib import suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import get_type_hints

from celery_ckpt.adapter.compat import TracedTask
from celery_ckpt.adapter.protocols import App, Task
from celery_ckpt.engine.limits import conflict, rules_of
from celery_ckpt.limits import Limit
from celery_ckpt.model.semaphores import Rule
from celery_ckpt.payload.fields import Fields, fields_of
from celery_ckpt.payload.versions import KnownTask
from celery_ckpt.settings import PREFIX, TaskOptions, setting_names, validate

_NAMES = setting_names(TaskOptions)
_attributes = attrgetter("run", *_NAMES)


def known_task(app: App, name: str) -> KnownTask | None:
    """Describe the app's task of this name. Return None if the app has no such `CheckpointTask`."""
    task = app.tasks.get(name)
    return _known(task) if isinstance(task, TracedTask) else None


def checked_options(task: Task | type) -> TaskOptions:
    """Validate every `ckpt_` attribute of a task or its class, so that a mistyped name is an error."""
    return _options(task, [name for name in dir(task) if name.startswith(PREFIX)])


def options_of(task: Task) -> TaskOptions:
    """Return a task's `ckpt_` options."""
    return _known(task).options


def limits_of(app: App) -> list[Limit]:
    """Return the limits of all the app's tasks. Raise `InvalidSetting` if one key has two numbers."""
    tasks = [task for task in list(app.tasks.values()) if isinstance(task, TracedTask) and task.ckpt_enabled]
    limits = [
        (task.name, limit) for task in tasks if getattr(task, "ckpt_limits", ()) for limit in options_of(task).limits
    ]
    rules: dict[str, Rule] = {}
    for name, limit in limits:
        key = limit.key or name
        for rule in rules_of(name, limit, key, repr(key)) if isinstance(key, str) else ():
            if (other := rules.setdefault(rule.key, rule)).numbers != rule.numbers:
                raise conflict(rule, other)
    return [limit for _, limit in limits]


def _known(task: Task) -> KnownTask:
    """Describe a task. The answer is cached until the task is changed, as a test may do."""
    source = (_attributes(task), dict(getattr(task, "ckpt_migrations", None) or ()))
    memory: tuple[object, KnownTask] | None = vars(task).get("_ckpt_known")
    if memory is None or memory[0] != source:
        memory = vars(task)["_ckpt_known"] = (source, KnownTask(_options(task, _NAMES), _returned_fields(task)))
    return memory[1]


def _options(task: Task | type, names: list[str]) -> TaskOptions:
    owner = f"task {getattr(task, 'name', None) or getattr(task, '__name__', '')!r}"
    return validate(TaskOptions, {name: _unbound(task, name) for name in names}, owner)


def _unbound(task: Task | type, name: str) -> object:
    """Return an option's value. A function that Python has made into a method is unbound again."""
    value = getattr(task, name, None)
    if inspect.ismethod(value) and value.__self__ is task and value.__name__ != name:
        return value.__func__
    return value


def _returned_fields(task: Task) -> Fields:
    # Only this annotation is resolved: another may name what is imported only for type checkers.
    with suppress(Exception):
        function = inspect.unwrap(task.run)
        returned = function.__annotations__["return"]
        if isinstance(returned, str):
            holder = SimpleNamespace(__annotations__={"return": returned})
            returned = get_type_hints(holder, function.__globals__)["return"]
        return fields_of(returned)
    return {}
