"""Carries out an action on one run for a command: read the run, show the plan, ask, and act."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import TypeVar

import click

from celery_ckpt.cli.common import confirm, gathered, print_json, stack
from celery_ckpt.cli.text import printable
from celery_ckpt.errors import InvalidAction
from celery_ckpt.ops.operators import hold_to, lift_no_later_cancel
from celery_ckpt.ops.queries import summarize
from celery_ckpt.ops.run import Run
from celery_ckpt.ops.text import format_names
from celery_ckpt.ops.views import ActionResult

Result = TypeVar("Result", bound=ActionResult)


@dataclass(frozen=True)
class ActionOptions:
    """The options that every action's command has."""

    reason: str | None
    dry_run: bool
    yes: bool
    if_revision: int | None
    as_json: bool
    attempt: int | None = None


# The function gets these, `--json` and any `--attempt` as `how`.
action_options = stack(
    click.option("--reason", help="Why, for the run's history."),
    click.option("--dry-run", is_flag=True, help="Only show what would be reused and what would run."),
    click.option("--yes", "-y", is_flag=True, help="Do not ask."),
    click.option("--if-revision", type=int, help="Refuse if the run is not at this revision."),
    gathered(ActionOptions, "how"),
)


def act(
    run: Run,
    verbs: tuple[str, str],
    action: Callable[..., Result],
    how: ActionOptions,
    *,
    asks: bool = True,
    link: str | None = None,
) -> Result:
    """Show what an action would do, ask, do it, and print the result.

    `verbs` are as in "resume" and "Resumed". What is done is what was shown: it is refused if a link that it changes
    moves between. An answer about one `link` is refused only after another attempt of that link, or a cancel.
    """
    if how.attempt is not None:
        action = partial(action, attempt=how.attempt)
    if asks and not how.dry_run:
        status = run.status()
        lift_no_later_cancel(run, status.revision)
        if link is None:
            hold_to(run, status.revision)
        elif how.attempt is None:
            action = partial(action, attempt=next((one.attempts for one in status.links if one.name == link), None))
        plan = action(dry_run=True, if_revision=how.if_revision)
        if plan.changed and not how.yes:
            click.echo(_describe(f"This will {verbs[0]} {printable(run.id)}.", plan), err=True)
            if status.cancelled and plan.runs:
                click.echo("The run is cancelled, and this lifts the cancel.", err=True)
            confirm("Go ahead?", yes=False)
            if not status.cancelled and run.status().cancelled:
                raise InvalidAction("It has been cancelled since. Look at it again.", run_id=run.id)
    done = action(reason=how.reason, dry_run=how.dry_run, if_revision=how.if_revision)
    after = summarize(run.app, run.id)
    if how.as_json:
        print_json({"id": run.id, "state": after.state, "dry_run": how.dry_run, **asdict(done)})
    elif done.changed:
        click.echo(_describe(f"{f'Would {verbs[0]}' if how.dry_run else verbs[1]} {printable(run.id)}.", done))
    else:
        click.echo(f"Nothing to {verbs[0]}: {printable(run.id)} is {'cancelled' if after.cancelled else after.state}.")
    return done


def _describe(headline: str, result: ActionResult) -> str:
    return f"{headline}\nReuses: {format_names(result.reuses)}\nRuns: {format_names(result.runs)}"
