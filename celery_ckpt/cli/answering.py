"""`signal`, and its short forms."""

from dataclasses import replace
from functools import partial
from typing import Any

import click

from celery_ckpt.cli.actions import How, act, action_options
from celery_ckpt.cli.common import command, json_value, stacked
from celery_ckpt.cli.text import plain
from celery_ckpt.errors import InvalidAction
from celery_ckpt.ops.run import Run
from celery_ckpt.ops.views import RunStatus
from celery_ckpt.ops.words import some

_subject = click.option("--subject", help="What it is about: JSON, or else text.")
_short_form = stacked(
    click.argument("run_id"),
    click.argument("name", required=False),
    _subject,
    click.option("--link", help="The link whose wait to answer, if several wait."),
    action_options,
)


@command("signal")
@click.argument("run_id")
@click.argument("name")
@click.option("--value", default="null", metavar="JSON", help="What wait_for returns.")
@_subject
@action_options
def signal(app: Any, run_id: str, name: str, value: str, subject: str | None, **how: Any) -> None:
    """Answer wait_for, now or when it comes."""
    run = Run(run_id, app)
    _send(run, name, json_value(value), _meant(run.status(), subject), How(**how))


@command("approve")
@_short_form
def approve(app: Any, **options: Any) -> None:
    """Signal true. With no name or subject, it answers the one link that waits."""
    _answer(app, True, **options)


@command("reject")
@_short_form
def reject(app: Any, **options: Any) -> None:
    """Signal false. With no name or subject, it answers the one link that waits."""
    _answer(app, False, **options)


def _answer(
    app: Any, value: bool, run_id: str, name: str | None, subject: str | None, link: str | None, **rest: Any
) -> None:
    run, how = Run(run_id, app), How(**rest)
    status = run.status()
    about = _meant(status, subject)
    waits = {
        one.name: one.awaits
        for one in status.links
        if one.awaits
        and name in (None, one.awaits.signal)
        and link in (None, one.name)
        and (subject is None or one.awaits.subject == about)
    }
    if len(waits) == 1:
        [awaited] = waits.values()
        how = replace(how, if_revision=status.revision) if how.if_revision is None and subject is None else how
        _send(run, awaited.signal, value, awaited.subject, how)
    elif name is not None and link is None and (subject is not None or not waits):
        _send(run, name, value, about, how)
    else:
        found = f"Several links wait: {some(list(waits))}. Pick one with --link" if waits else "No such link waits"
        raise InvalidAction(f"{found}. To answer ahead of time, give the signal's name.", run_id=run_id)


def _send(run: Run, name: str, value: Any, subject: Any, how: How) -> None:
    what = f"{plain(name)} = {plain(repr(value))}" + ("" if subject is None else f" about {plain(repr(subject))}")
    act(run, (f"send {what} to", f"Sent {what} to"), partial(run.signal, name, value, subject=subject), how, asks=False)


def _meant(status: RunStatus, subject: str | None) -> Any:
    """7 is a number, unless a link waits for the text "7"."""
    if subject is None or any(link.awaits and link.awaits.subject == subject for link in status.links):
        return subject
    try:
        return json_value(subject)
    except click.BadParameter:
        return subject
