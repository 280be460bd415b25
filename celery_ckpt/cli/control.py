"""Provides the commands that steer runs. `resume` and `cancel` also take all runs that match a filter."""

import time
from dataclasses import replace
from functools import partial

import click
from celery import Celery

from celery_ckpt.cli.actions import ActionOptions, act, action_options
from celery_ckpt.cli.common import command, confirm, filter_options, import_symbol, json_value, print_json, stack
from celery_ckpt.cli.text import printable, with_progress_bar
from celery_ckpt.errors import InvalidAction, InvalidChain, StoreUnavailable
from celery_ckpt.model.bulk import Target, Verb
from celery_ckpt.ops.listed_runs import (
    DEFAULT_LIMIT,
    DEFAULT_RATE,
    LEFT_BECAUSE,
    Order,
    RunOutcome,
    act_on,
    matching_runs,
)
from celery_ckpt.ops.operators import hold_to
from celery_ckpt.ops.queries import Filter, summarize
from celery_ckpt.ops.run import Run, cancel_for_good, points_of_no_return
from celery_ckpt.ops.text import format_names

_one_or_many = stack(
    click.argument("run_id", required=False),
    action_options,
    filter_options,
    click.option(
        "--rate", type=click.FloatRange(0.001), default=DEFAULT_RATE, show_default=True, help="Runs a second, in bulk."
    ),
    click.option(
        "--limit",
        type=click.IntRange(1, 1_000_000),
        default=DEFAULT_LIMIT,
        show_default=True,
        help="Most runs, in bulk.",
    ),
)
_attempt = click.option("--attempt", type=int, help="Refuse if the link has had another attempt since this one.")
_on_link = stack(click.argument("run_id"), click.argument("link"), _attempt, action_options)


@command("resume")
@_one_or_many
def resume(app: Celery, run_id: str | None, wanted: Filter, rate: float, limit: int, how: ActionOptions) -> None:
    """Continue a failed, cancelled or parked run. In bulk it takes failed runs, unless --state says otherwise.

    With --tolerated, members that failed and were tolerated run again too, and then what follows them.
    """
    if _is_bulk(run_id, replace(wanted, tolerated=False) if run_id else wanted, how):
        _in_bulk(app, "resume", wanted, rate, limit, how)
        return
    run = Run(run_id or "", app)
    status = run.status()
    if status.state == "PARKED" and not run.resume(tolerated=wanted.tolerated, dry_run=True).changed:
        raise InvalidAction(f"It stays parked: {status.reason}")
    hold_to(run, status.revision)
    act(run, ("resume", "Resumed"), partial(run.resume, tolerated=wanted.tolerated), how, asks=False)


@command("cancel")
@_one_or_many
@click.option("--for-good", is_flag=True, help="Give up a damaged run, which can then only be pruned.")
def cancel(
    app: Celery, run_id: str | None, wanted: Filter, rate: float, limit: int, for_good: bool, how: ActionOptions
) -> None:
    """Start no further link. It can be resumed, unless its record is damaged."""
    if for_good and (run_id is None or how.if_revision is not None):
        raise click.UsageError("--for-good is for one run, and takes no --if-revision.")
    if _is_bulk(run_id, wanted, how):
        _in_bulk(app, "cancel", wanted, rate, limit, how)
        return
    # With no revision, unless one is given: a busy run would outpace every cancel.
    run = Run(run_id or "", app)
    act(run, ("cancel", "Cancelled"), partial(cancel_for_good, run) if for_good else run.cancel, how, asks=False)
    if for_good or summarize(app, run.id).damaged:
        click.echo("It is damaged, so a cancel is for good: the run can then only be pruned.", err=True)


def _is_bulk(run_id: str | None, wanted: Filter, how: ActionOptions) -> bool:
    if (run_id is None) == (wanted == Filter()) or "" in (
        wanted.prefix,
        wanted.task,
        wanted.link,
        wanted.at,
        wanted.error,
    ):
        raise click.UsageError("Give either a run id, or a filter such as --state FAILURE that is not empty.")
    if run_id is None and how.if_revision is not None:
        raise click.UsageError("--if-revision is for one run.")
    return run_id is None


def _in_bulk(app: Celery, verb: Verb, wanted: Filter, rate: float, limit: int, how: ActionOptions) -> None:
    runs, has_more = matching_runs(app, verb, wanted, limit)
    if has_more:
        click.echo(f"More runs match than --limit. These are the newest {limit:,}.", err=True)
    if runs and not how.dry_run:
        confirm(
            f"This will {verb} {len(runs):,} runs: {format_names([run.id for run in runs], 10)}. Go ahead?", how.yes
        )
    order, outcomes = Order(verb=verb, tolerated=wanted.tolerated, reason=how.reason), []
    for run in with_progress_bar(runs, len(runs), verb):
        began = time.monotonic()
        try:
            outcomes.append(act_on(app, order, Target(run.id, run.revision), dry_run=how.dry_run))
        except StoreUnavailable as error:
            outcomes.append(RunOutcome(run.id, error=str(error)))
            break
        if not how.dry_run and run is not runs[-1]:
            time.sleep(max(0.0, began + 1 / rate - time.monotonic()))
    _report(outcomes, len(runs), how)


def _report(outcomes: list[RunOutcome], total: int, how: ActionOptions) -> None:
    errors = [one.error for one in outcomes if one.error]
    if how.as_json:
        print_json([{"id": o.id, "changed": o.result.changed, "error": o.error, "left": o.left} for o in outcomes])
    else:
        changed = [one.id for one in outcomes if one.result.changed]
        click.echo(
            f"{len(changed):,} of {total:,} runs {'would change' if how.dry_run else 'changed'}: "
            f"{format_names(changed)}."
        )
        for error in errors:
            click.echo(f"Error: {printable(error)}", err=True)
    for one in outcomes:
        if one.left:
            click.echo(f"Left {format_names(one.left)} of {printable(one.id)}: {LEFT_BECAUSE}", err=how.as_json)
    if errors:
        raise SystemExit(1)


@command("rewind")
@_on_link
@click.option("--forget", nargs=2, multiple=True, metavar="LINK NAME", help="Do this effect or block again too.")
def rewind(app: Celery, run_id: str, link: str, forget: tuple[tuple[str, str], ...], how: ActionOptions) -> None:
    """Run a link and all after it again."""
    run, repeating = Run(run_id, app), f", and repeat {printable(list(forget))}," if forget else ""
    act(
        run,
        (f"rewind to {link!r}{repeating} in", "Rewound"),
        partial(run.rewind, link, forget=forget),
        how,
    )


@command("skip")
@_on_link
@click.option("--value", required=True, metavar="JSON", help="The result to commit for it.")
def skip(app: Celery, run_id: str, link: str, value: str, how: ActionOptions) -> None:
    """Commit a failed or parked link with a value given by hand."""
    run = Run(run_id, app)
    act(
        run,
        (f"commit {link!r} with {printable(value)} in", f"Skipped {link!r} in"),
        partial(run.skip, link, value=json_value(value)),
        how,
        link=link,
    )


@command("rerun")
@click.argument("run_id")
@click.argument("link", required=False)
@click.option("--all", "every", is_flag=True, help="Say that every unmatched member is new, or those that LINK added.")
@_attempt
@action_options
def rerun(app: Celery, run_id: str, link: str | None, every: bool, how: ActionOptions) -> None:
    """Let a link run that parked after a crash, or over a changed list or send."""
    if link is None and (not every or how.attempt is not None):
        raise click.UsageError("Name the link, or pass --all with no --attempt.")
    run, what = Run(run_id, app), "the unmatched members" if every else repr(link)
    verbs = (f"rerun {what} in", f"Rerunning {what} in")
    # With nothing shown and no link to go by, the run need not stand still.
    act(
        run,
        verbs,
        partial(run.rerun, link, all=every),
        how,
        asks=bool(link or not how.yes),
        link=link,
    )


@command("resolve")
@_on_link
@click.argument("effect")
@click.option("--happened/--not-happened", default=None, help="What its receiver says.")
@click.option("--value", metavar="JSON", help="Its result, if it happened.")
def resolve(
    app: Celery, run_id: str, link: str, effect: str, happened: bool | None, value: str | None, how: ActionOptions
) -> None:
    """Settle an effect that is in doubt."""
    if happened is None or happened == (value is None):
        raise click.UsageError("Pass --happened with --value, or --not-happened alone.")
    run = Run(run_id, app)
    action = partial(run.resolve, link, effect, happened=happened, value=... if value is None else json_value(value))
    verb = (
        f"count {effect!r} as done, with {printable(value)}, in" if happened else f"let {effect!r} be called again in"
    )
    act(run, (verb, "Resolved the effect in"), action, how, link=link)


@command("accept-inputs")
@_on_link
def accept_inputs(app: Celery, run_id: str, link: str, how: ActionOptions) -> None:
    """Keep a link's result although its inputs have changed."""
    run = Run(run_id, app)
    act(
        run,
        (f"accept the changed inputs of {link!r} in", "Accepted the inputs in"),
        partial(run.accept_inputs, link),
        how,
        link=link,
    )


@command("replan")
@click.argument("run_id")
@click.argument("plan", metavar="MODULE:NAME")
@action_options
def replan(app: Celery, run_id: str, plan: str, how: ActionOptions) -> None:
    """Adopt a new plan: a chain, or a function that takes the run id and returns one."""
    run, chain = Run(run_id, app), import_symbol(plan)
    if callable(chain) and not isinstance(chain, dict):
        if hasattr(chain, "apply_async"):
            raise InvalidChain("That is a task. Name a chain, or a function that returns one.")
        try:
            chain = chain(run_id)
        except Exception as error:
            raise InvalidChain(f"Called with the run id, {plan} raised {error!r}.") from None
    act(run, ("replan", "Replanned"), partial(run.replan, chain), how)


@command("undo")
@click.argument("run_id")
@action_options
def undo(app: Celery, run_id: str, how: ActionOptions) -> None:
    """Reverse a run that is at rest, by its links' ckpt_undo."""
    run = Run(run_id, app)
    if run.undo(dry_run=True).changed and (left := points_of_no_return(run)):
        click.echo(f"What has no ckpt_undo stays done: {format_names(left)}.", err=True)
    act(run, ("undo", "Undoing"), run.undo, how)


@command("redo")
@click.argument("run_id")
@action_options
def redo(app: Celery, run_id: str, how: ActionOptions) -> None:
    """Start an undone run again. The links that were reversed get new keys."""
    run = Run(run_id, app)
    act(run, ("redo", "Redoing"), run.redo, how)
