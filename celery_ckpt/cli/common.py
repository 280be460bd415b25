"""What the commands share: errors, JSON, and the kinds of their arguments."""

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

_EXIT_CODES = ((UnknownRun, 3), (StoreUnavailable, 4), (CheckpointError, 1))
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
Decorator = Callable[[Callable[..., Any]], Any]


def command(name: str, group: Any = click) -> Decorator:
    """The function gets the app first, and `as_json`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def guarded(**options: Any) -> None:
            try:
                function(click.get_current_context().obj.app, **options)
            except CheckpointError as error:
                # Not a ClickException: older Celery versions print those with a stack of their own.
                click.echo(f"Error: {printable(error)}", err=True)
                if options["as_json"]:
                    print_json({"error": type(error).__name__, "message": str(error)})
                sys.exit(next(code for kind, code in _EXIT_CODES if isinstance(error, kind)))

        as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
        return group.command(name)(as_json(guarded))

    return decorate


def stack(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


def app_name() -> str:
    """As the user gave it, for a command to paste."""
    context = click.get_current_context()
    return str(context.find_root().params.get("app") or os.environ.get("CELERY_APP") or context.obj.app.main)


def print_json(value: Any) -> None:
    click.echo(json.dumps(_data(value), indent=2, default_kwargs={"default": _encoded}))


def _encoded(value: Any) -> Any:
    try:
        return json.JSONEncoder().default(value)
    except TypeError:
        return repr(value)


def _data(value: Any) -> Any:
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
    try:
        agreed = yes or click.confirm(question, err=True)
    except click.Abort:
        agreed = False
    if not agreed:
        raise CheckpointError("Nothing was changed. Pass --yes to go ahead without being asked.")


def duration(text: Any) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhdw]?)", str(text).strip())
    if not match:
        raise click.BadParameter(f"{printable(text)} is no duration. Write it as 90s, 15m, 12h, 30d or 2w.")
    return float(match[1]) * _UNITS[match[2] or "s"]


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except Exception:
        raise click.BadParameter(f"{printable(text)} is not JSON. Text needs its quotes, as in '\"paid\"'.") from None


def import_symbol(path: str) -> Any:
    try:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        return symbol_by_name(path)
    except Exception as error:
        raise click.BadParameter(
            f"Cannot find {printable(path)}: {printable(error)}. Write it as MODULE:NAME."
        ) from None


def filter_options(function: Callable[..., Any]) -> Any:
    """Adds the options that pick runs. The function gets them as `wanted`."""

    @functools.wraps(function)
    def with_filter(*args: Any, **options: Any) -> Any:
        return function(*args, wanted=Filter(**{f.name: options.pop(f.name) for f in fields(Filter)}), **options)

    return stack(
        click.option("--state", "states", multiple=True, type=click.Choice(RUN_STATES, case_sensitive=False)),
        click.option("--task", help="Runs that have a link of this task."),
        click.option("--link", help="Runs that have this link."),
        click.option("--at", metavar="LINK", help="Runs that have reached this link and not passed it."),
        click.option("--prefix", help="Runs whose id starts with this."),
        click.option("--older-than", type=duration, help="Runs submitted longer ago, such as 12h or 30d."),
        click.option("--newer-than", type=duration),
        click.option("--stuck", is_flag=True, help="Runs that are parked, have failed, or that no worker takes up."),
        click.option(
            "--lone/--no-lone", default=None, help="Only tasks that were sent by themselves, or only the rest."
        ),
    )(with_filter)
