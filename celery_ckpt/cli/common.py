"""Holds what the commands share: error handling, JSON output, and the parsing of arguments."""

import functools
import os
import re
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from datetime import datetime
from typing import Any

import click
from kombu.utils import json
from kombu.utils.imports import symbol_by_name

from celery_ckpt.cli.text import printable
from celery_ckpt.errors import CheckpointError, StoreUnavailable, UnknownRun
from celery_ckpt.model.states import RUN_STATES
from celery_ckpt.ops.queries import Filter
from celery_ckpt.ops.text import parse_tags

_EXIT_CODES = ((UnknownRun, 3), (StoreUnavailable, 4), (CheckpointError, 1))
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
Function = Callable[..., object]
Decorator = Callable[[Function], Function]


def command(name: str, group: click.Group | None = None) -> Decorator:
    """Make a function a command. It gets the app first, and `as_json`. Its errors become exit codes."""

    def decorate(function: Function) -> click.Command:
        @functools.wraps(function)
        def guarded(**options: object) -> None:
            _set_up_django()
            try:
                function(click.get_current_context().obj.app, **options)
            except CheckpointError as error:
                # Not a ClickException: older Celery versions print those with a stack of their own.
                click.echo(f"Error: {printable(error)}", err=True)
                if options["as_json"]:
                    print_json({"error": type(error).__name__, "message": str(error)})
                sys.exit(next(code for kind, code in _EXIT_CODES if isinstance(error, kind)))

        as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        made = click.command(name)(as_json(guarded))
        if group:
            group.add_command(made)
        return made

    return decorate


def _set_up_django() -> None:
    """Load a Django project's apps, as a worker does. Its result backend may have models."""
    if os.environ.get("DJANGO_SETTINGS_MODULE") and (django := sys.modules.get("django")):
        django.setup()


def stack(*decorators: Decorator) -> Decorator:
    """Combine decorators into one, in the order that they would be written."""
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


def app_name() -> str:
    """Return the app's name as the user gave it, for a command to paste."""
    context = click.get_current_context()
    return str(context.find_root().params.get("app") or os.environ.get("CELERY_APP") or context.obj.app.main)


def print_json(value: object) -> None:
    """Print records and users' values as JSON."""
    click.echo(json.dumps(_data(value), indent=2, default_kwargs={"default": _encoded}))


def _encoded(value: object) -> object:
    try:
        return json.JSONEncoder().default(value)
    except TypeError:
        return repr(value)


def _data(value: object) -> object:
    if is_dataclass(value):
        found = {field.name: getattr(value, field.name) for field in fields(value)}
        # A subject is the user's own value, and must read back as it is.
        return {name: item if name == "subject" else _data(item) for name, item in found.items()}
    if isinstance(value, dict) or hasattr(value, "_asdict"):
        return {name: _data(item) for name, item in (value if isinstance(value, dict) else value._asdict()).items()}
    if isinstance(value, list | tuple):
        return [_data(item) for item in value]
    return value.isoformat() if isinstance(value, datetime) else value


def confirm(question: str, yes: bool) -> None:
    """Ask a question unless `yes` is set, and raise if the answer is no."""
    try:
        agreed = yes or click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise CheckpointError("Nothing was changed. Pass --yes to go ahead without being asked.")


def duration(text: object) -> float:
    """Parse a duration such as 90s or 12h into seconds."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw]?)", str(text).strip())
    if not match:
        raise click.BadParameter(f"{printable(text)} is no duration. Write it as 90s, 15m, 12h, 30d or 2w.")
    return float(match[1]) * _UNITS[match[2] or "s"]


def json_value(text: str) -> Any:
    """Parse an option's value as JSON."""
    try:
        return json.loads(text)
    except Exception:
        raise click.BadParameter(f"{printable(text)} is not JSON. Text needs its quotes, as in '\"paid\"'.") from None


def import_symbol(path: str) -> Any:
    """Import what `MODULE:NAME` names, looking in the working directory too."""
    try:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        return symbol_by_name(path)
    except Exception as error:
        raise click.BadParameter(
            f"Cannot find {printable(path)}: {printable(error)}. Write it as MODULE:NAME."
        ) from None


def gathered(kind: type, name: str) -> Decorator:
    """Pass the options that are fields of a dataclass to the function as one such record, under `name`."""

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def with_record(*args: object, **options: object) -> object:
            given = {field.name: options.pop(field.name) for field in fields(kind) if field.name in options}
            return function(*args, **{name: kind(**given)}, **options)

        return with_record

    return decorate


def _tags(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(pair for text in given for pair in parse_tags(text).items())
    except ValueError as error:
        raise click.BadParameter(printable(error)) from None


# The options that pick runs. The function gets them as `wanted`.
filter_options = stack(
    click.option("--state", "states", multiple=True, type=click.Choice(RUN_STATES, case_sensitive=False)),
    click.option("--tag", "tags", multiple=True, callback=_tags, metavar="KEY=VALUE", help="Runs with this tag."),
    click.option("--task", help="Runs that have a link of this task, by its whole name or its last part."),
    click.option("--error", metavar="CAUSE|TEXT", help="Runs whose failure has this cause, or this text."),
    click.option("--link", help="Runs that have this link."),
    click.option("--at", metavar="LINK", help="Runs that have reached this link and not passed it."),
    click.option("--prefix", help="Runs whose id starts with this."),
    click.option("--older-than", type=duration, help="Runs submitted longer ago, such as 12h or 30d."),
    click.option("--newer-than", type=duration),
    click.option("--updated-within", type=duration, help="Runs that last changed no longer ago."),
    click.option("--stuck", is_flag=True, help="Runs that are parked, failed or overdue, or that no worker takes up."),
    click.option("--tolerated", is_flag=True, help="Runs with a failure that was tolerated."),
    click.option("--lone/--no-lone", default=None, help="Only tasks that were sent by themselves, or only the rest."),
    gathered(Filter, "wanted"),
)
