"""Provides the command `signal`, and its short forms `approve` and `reject`."""

from dataclasses import replace
from functools import partial
from typing import Any

import click
from celery import Celery

from celery_ckpt.cli.actions import ActionOptions, act, action_options
from celery_ckpt.cli.common import command, json_value, stack
from celery_ckpt.cli.text import printable
from celery_ckpt.errors import InvalidAction
from celery_ckpt.ops.run import Run, last_answered
from celery_ckpt.ops.text import format_names
from celery_ckpt.ops.views import RunStatus

_subject = click.option("--subject", help="What it is about: JSON, or else text.")
_short_form = stack(
    click.argument("run_id"),
    click.argument("name", required=False),
    _subject,
    click.option("--link", help="The link whose wait to answer, if several wait."),
    click.option("--attempt", type=int, help="Refuse if the link has asked again since this attempt."),
    action_options,
)


@command("signal")
@click.argument("run_id")
@click.argument("name")
@click.option("--value", default="null", metavar="JSON", help="What wait_for returns.")
@_subject
@click.option("--link", help="Answer this link alone.")
@click.option("--attempt", type=int, help="Answer the wait of this attempt of --link, whatever its subject.")
@action_options
def signal(
    app: Celery, run_id: str, name: str, value: str, subject: str | None, link: str | None, how: ActionOptions
) -> None:
    """Answer wait_for, now or when it comes."""
    run = Run(run_id, app)
    status = run.status()
    about = _parse_subject(status, subject)
    if subject is None and how.attempt is not None:
        about = next((one.awaits.subject for one in status.links if one.awaits and one.name == link), None)
    _send(run, name, json_value(value), about, link, how)


@command("approve")
@_short_form
def approve(
    app: Celery, run_id: str, name: str | None, subject: str | None, link: str | None, how: ActionOptions
) -> None:
    """Signal true. With no name or subject, it answers the one link that waits."""
    _answer(app, True, run_id, name, subject, link, how)


@command("reject")
@_short_form
def reject(
    app: Celery, run_id: str, name: str | None, subject: str | None, link: str | None, how: ActionOptions
) -> None:
    """Signal false. With no name or subject, it answers the one link that waits."""
    _answer(app, False, run_id, name, subject, link, how)


def _answer(
    app: Celery,
    value: bool,
    run_id: str,
    name: str | None,
    subject: str | None,
    link: str | None,
    how: ActionOptions,
) -> None:
    run, attempt = Run(run_id, app), how.attempt
    status = run.status()
    about = _parse_subject(status, subject)
    waiting = [(one, one.awaits) for one in status.links if one.awaits]
    waits = [
        (one, wait)
        for one, wait in waiting
        if (name or wait.signal, link or one.name, attempt or one.attempts) == (wait.signal, one.name, one.attempts)
        and (subject is None or wait.subject == about)
    ]
    answered = subject is None and any(str(entry.detail).startswith(f"{name!r} =") for entry in run.history())
    if len(waits) == 1:
        [(one, wait)] = waits
        if wait.expects not in (None, "bool"):
            message = f"It expects a {wait.expects}, not a yes or no. Use `signal` with --value."
            raise InvalidAction(message, run_id=run_id, link=one.name)
        _send(run, wait.signal, value, wait.subject, one.name, replace(how, attempt=one.attempts))
    elif waits:
        raise InvalidAction(
            f"Several links wait: {format_names([one.name for one, _ in waits])}. Pick one with --link.", run_id=run_id
        )
    elif name is None or link or attempt or waiting or answered:
        advice = "See `show` and `history`. To answer ahead of time, use `signal` with the wait's exact --subject."
        raise InvalidAction(f"No such link waits. {advice}", run_id=run_id)
    else:
        # If someone has just answered, this is a second answer to that link, and none to a later wait.
        _send(run, name, value, about, last_answered(run, name, about), how)


def _send(run: Run, name: str, value: Any, subject: Any, link: str | None, how: ActionOptions) -> None:
    what = f"{printable(name)} = {printable(repr(value))}" + (
        "" if subject is None else f" about {printable(repr(subject))}"
    )
    to = "to" if link is None else f"to {printable(link)} of"
    send = partial(run.signal, name, value, subject=subject, link=link)
    done = act(run, (f"send {what} {to}", f"Sent {what} {to}"), send, how, asks=False)
    if done.changed and not done.delivered_to:
        click.echo(
            "Nothing goes on yet. It is kept, and answers only a wait with exactly this name and subject.", err=True
        )


def _parse_subject(status: RunStatus, subject: str | None) -> Any:
    """Read a subject as JSON, or else as text. 7 is a number, unless a link waits for the text "7"."""
    if subject is None or any(link.awaits and link.awaits.subject == subject for link in status.links):
        return subject
    try:
        return json_value(subject)
    except click.BadParameter:
        return subject
