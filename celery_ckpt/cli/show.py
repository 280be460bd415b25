"""Provides the commands `ls`, `failures`, `show`, `history` and `limits`."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields
from textwrap import indent

import click
from celery import Celery
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from celery_ckpt.cli.common import app_name, command, filter_options, print_json
from celery_ckpt.cli.text import console, printable, state_text, table
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model.states import LIVE_STATES
from celery_ckpt.ops import text
from celery_ckpt.ops.details import RunDetails, run_details
from celery_ckpt.ops.failures import FailureGroup, failures
from celery_ckpt.ops.limits import list_limits
from celery_ckpt.ops.queries import Filter, list_runs
from celery_ckpt.ops.run import Run
from celery_ckpt.ops.text import next_steps
from celery_ckpt.ops.views import LinkStatus, RunSummary

_MAX_LINKS, _MAX_ERRORS = 40, 3
_MAX_ERROR = 160  # characters, in a list


@command("ls")
@filter_options
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="How many.")
@click.option("--after", metavar="CURSOR", help="Go on from an earlier page.")
def ls(app: Celery, wanted: Filter, limit: int, after: str | None, as_json: bool) -> None:
    """List runs, newest first."""
    runs = list_runs(app, wanted, limit=limit + 1, after=after)
    found, following = runs[:limit], runs[limit:]
    columns: dict[str, Sequence[object]] = {
        "STATE": [state_text(run.state) for run in found],
        "COMMITTED": [_committed(run) for run in found],
        "UPDATED": [run.updated_at for run in found],
        "RUN": [run.id for run in found],
        "TAGS": [text.format_tags(run.tags) for run in found],
        "ERROR": [_cut(run.error or "") for run in found],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    if as_json:
        print_json(found)
    else:
        console().print(table(list(columns), zip(*columns.values(), strict=True)) if found else "No runs.")
    if following:
        click.echo(f"There are more. Add: --after {found[-1].cursor}", err=True)


def _committed(run: RunSummary) -> str:
    notes = [f"{run.tolerated:,} tolerated"] * bool(run.tolerated) + ["overdue"] * run.overdue
    return "damaged" if run.damaged else ", ".join([f"{run.committed}/{run.links}", *notes])


def _cut(error: str) -> str:
    return error if len(error) <= _MAX_ERROR else f"{error[: _MAX_ERROR - 1]}…"


@command("failures")
@filter_options
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="How many causes.")
def show_failures(app: Celery, wanted: Filter, limit: int, as_json: bool) -> None:
    """Group failed links by cause, the commonest first. A cause's id goes to --error."""
    groups = failures(app, wanted)
    if as_json:
        print_json(groups[:limit])
    else:
        click.echo("\n\n".join(map(_describe_group, groups[:limit])) or "No failures.")
    if len(groups) > limit:
        click.echo(f"There are {len(groups) - limit:,} more causes. Raise --limit.", err=True)


def _describe_group(group: FailureGroup) -> str:
    lines = (
        f"{group.cause}  {text.count_of(group.runs, 'run')}, {text.count_of(group.links, 'link')}, "
        f"from {printable(group.first_at)} to {printable(group.last_at)}",
        f"  {_cut(f'{group.exception}: {group.message}' if group.message else group.exception)}",
        f"  in link {group.link}, task {group.task}",
        f"  such as {group.sample.run}: {_cut(group.sample.error)}",
    )
    return "\n".join(map(printable, lines))


@command("show")
@click.argument("run_id")
@click.option("--watch", is_flag=True, help="Follow it until it ends or stops. Exits with 1 unless it succeeds.")
@click.option("--all", "every_link", is_flag=True, help=f"Every link, not the {_MAX_LINKS} most urgent.")
def show(app: Celery, run_id: str, watch: bool, every_link: bool, as_json: bool) -> None:
    """Show where a run stands, why, and what to do next."""
    details = run_details(app, run_id)
    with (
        Live(console=console(), transient=True, auto_refresh=False) if watch and not as_json else nullcontext() as live
    ):
        while watch and details.is_live:
            if live:
                live.update(Group(*_overview(details, every_link)), refresh=True)
            time.sleep(0.5 + len(details.status.links) / 5000)
            details = run_details(app, run_id)
    status, advice = details.status, next_steps(details, app_name())
    resume = None
    with suppress(InvalidAction):
        resume = Run(run_id, app).resume(dry_run=True) if status.state not in (*LIVE_STATES, "SUCCESS") else None
    if as_json:
        more = {"unmatched": details.unmatched, "restored_at": details.restored_at, "resume": resume, "next": advice}
        print_json({field.name: getattr(status, field.name) for field in fields(status)} | more)
    else:
        console().print(Group(*_overview(details, every_link)))
        for line in (*_errors_and_doubts(status.links, status.state == "STARTED"), *_unmatched(details, every_link)):
            click.echo(line)
        if resume and resume.changed:
            click.echo(
                f"\nA resume reuses {text.format_names(resume.reuses)}, and runs {text.format_names(resume.runs)}."
            )
        for step in advice:
            click.echo(f"\n{step.when}:\n  {step.command}")
    if watch and status.state != "SUCCESS":
        raise SystemExit(1)


def _overview(details: RunDetails, every_link: bool) -> Iterator[RenderableType]:
    status, links = details.status, list(details.status.links)
    states = Counter(link.state for link in links)
    yield Text.assemble(f"{printable(status.id)}: ", state_text(status.state), f" (revision {status.revision})")
    if status.parent_run:
        yield Text(f"sent by run {printable(status.parent_run)}")
    yield from map(Text, text.facts_about(status))
    if status.reason:
        yield Text(printable(status.reason))
    if details.stalled:
        yield Text(
            f"Nothing has taken up {text.format_names(sorted(details.stalled))}. Check that its queue has a worker.",
            "red",
        )
    if details.restored_at:
        marked = f"It was unfinished when the store was marked as restored, at {printable(details.restored_at)}."
        yield Text(f"{marked} If it lost nothing, lift the mark with `db restored --clear RUN`.", "yellow")
    yield _bar(states["SUCCESS"], len(links), ", ".join(f"{count:,} {state}" for state, count in states.items()))
    if len(links) > _MAX_LINKS and not every_link:
        links = text.by_urgency(status.links)[:_MAX_LINKS]
    yield Text()
    headings = ("LINK", "STATE", "ATTEMPTS", "DURATION", "SIZE", "WORKER", "HEARTBEAT", "PROGRESS")
    yield table(headings, (_row(link, details) for link in links))
    if len(links) < len(status.links):
        yield Text(f"and {len(status.links) - len(links):,} more; --all shows them", "dim")


def _row(link: LinkStatus, details: RunDetails) -> tuple[object, ...]:
    progress: RenderableType = text.progress_of(link)
    if link.progress and link.progress.total:
        progress = _bar(link.progress.done, link.progress.total, text.progress_of(link))
    beat = None if link.heartbeat_age is None else f"{text.format_duration(link.heartbeat_age)} ago"
    duration = text.duration_of(link, details.now)
    return (
        link.name,
        Text.assemble(state_text(link.state), f" {printable(note)}" if (note := text.note_on(link)) else ""),
        link.attempts,
        duration,
        text.format_size(link.size),
        link.worker,
        beat,
        progress,
    )


def _bar(done: float, total: float, label: str) -> RenderableType:
    if not console().is_terminal:
        return Text(label)
    grid = Table.grid(padding=(0, 1))
    grid.add_row(ProgressBar(total, done, width=12), Text(label))
    return grid


def _errors_and_doubts(links: tuple[LinkStatus, ...], going: bool) -> Iterator[str]:
    for link in [link for link in links if link.error and (link.state != "PARKED" or going)][:_MAX_ERRORS]:
        # Marked, so that an error's text cannot pass for our advice.
        yield f"\nLink {printable(link.name)}:\n" + indent(
            text.printable_lines(link.traceback or link.error or ""), "| ", bool
        )
    for link in links:
        if doubt := link.doubt:
            what = f"{printable(doubt.effect)} of {printable(link.name)}"
            yield f"\nIn doubt since {printable(doubt.since)}: {what}, key {doubt.key}"


def _unmatched(details: RunDetails, every_link: bool) -> Iterator[str]:
    for lists in details.unmatched:
        for heading, members in (("Gone, and may have done their work", lists.gone), ("New", lists.new)):
            shown = members if every_link else members[:_MAX_LINKS]
            yield f"\nMembers of {printable(lists.link)} with no match. {heading}:"
            yield from (f"| {printable(member.name)}: {printable(member.call)}" for member in shown)
            if len(shown) < len(members):
                yield f"and {len(members) - len(shown):,} more; --all shows them"


@command("history")
@click.argument("run_id")
def history(app: Celery, run_id: str, as_json: bool) -> None:
    """List every attempt and action: who, when and why."""
    entries = Run(run_id, app).history()
    if as_json:
        print_json(entries)
        return
    rows = [
        (e.when, e.action, e.link, e.attempt, e.who, ": ".join(filter(None, (e.detail, e.why))) or None)
        for e in entries
    ]
    console().print(table(("WHEN", "ACTION", "LINK", "ATTEMPT", "WHO", "WHY"), rows))


@command("limits")
@click.option("--limit", type=click.IntRange(1, 100_000), default=200, show_default=True, help="How many.")
def limits(app: Celery, limit: int, as_json: bool) -> None:
    """List the limits, groups and exclusive texts in use: who holds each, and how many wait."""
    found = list_limits(app, limit)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            one.label,
            f"{one.waiting:,}",
            text.format_names([" ".join(filter(None, (h.run, h.link))) for h in one.holders], 5),
        )
        for one in found
    ]
    console().print(table(("WHAT", "WAITING", "HELD BY"), rows) if rows else "Nothing is held or waited for.")
