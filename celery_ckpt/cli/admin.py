"""Provides the commands that look after a store: `check`, `stats`, `prune`, `db`, `export` and `import`."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import click
from celery import Celery

from celery_ckpt.cli.common import command, confirm, duration, filter_options, print_json
from celery_ckpt.cli.text import console, printable, table, with_progress_bar
from celery_ckpt.errors import CheckpointError, InvalidAction, InvalidExport
from celery_ckpt.model.states import RunState
from celery_ckpt.ops import admin, restores, transfer
from celery_ckpt.ops.admin import PRUNABLE, Pruning
from celery_ckpt.ops.check import check_runs
from celery_ckpt.ops.metrics import task_stats
from celery_ckpt.ops.queries import Filter
from celery_ckpt.ops.run import Run
from celery_ckpt.ops.text import format_duration, format_names, format_size

_MAX_FINDINGS = 100


@command("check")
@click.option("--strict", is_flag=True, help="Count warnings as problems.")
def check(app: Celery, strict: bool, as_json: bool) -> None:
    """Hold every unfinished run against this code. Exits with 1 on a problem."""
    report = check_runs(app)
    if as_json:
        print_json(report)
    else:
        for label, findings in (("Warning", report.warnings), ("Problem", report.problems)):
            for found in findings[:_MAX_FINDINGS]:
                click.echo(printable(f"{label}: {CheckpointError(found.message, run_id=found.run, link=found.link)}"))
        if report.oldest_resumable_seconds is not None:
            click.echo(
                f"The oldest checkpoint that can resume is {format_duration(report.oldest_resumable_seconds)} old."
            )
        click.echo(
            f"{report.runs:,} unfinished runs, {len(report.problems):,} problems, {len(report.warnings)} warnings."
        )
    if report.problems or (strict and report.warnings):
        raise SystemExit(1)


@command("stats")
@filter_options
@click.option("--limit", type=click.IntRange(1), default=1000, show_default=True, help="How many of the newest runs.")
def stats(app: Celery, wanted: Filter, limit: int, as_json: bool) -> None:
    """For each task, what its checkpoints cost beside its work."""
    found = task_stats(app, wanted, limit)
    if as_json:
        print_json(found)
        return
    rows = [
        (
            *(
                one.task,
                one.links,
                format_size(one.bytes_stored),
                format_duration(one.work_seconds),
                format_duration(one.checkpoint_seconds),
            ),
            "costs more than its work" if one.costs_more_than_it_protects else "",
        )
        for one in found
    ]
    console().print(table(("TASK", "LINKS", "STORED", "WORKING", "CHECKPOINTING", ""), rows) if rows else "No links.")


@command("prune")
@click.option("--state", "states", multiple=True, type=click.Choice(PRUNABLE, case_sensitive=False))
@click.option("--older-than", type=duration, help="How long they have been in that state, such as 30d.")
@click.option("--dry-run", is_flag=True, help="Only list them.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def prune(
    app: Celery, states: tuple[RunState, ...], older_than: float | None, dry_run: bool, yes: bool, as_json: bool
) -> None:
    """Remove runs whose retention has passed, or old ones in the given states. Never one with a doubt."""
    if bool(states) != (older_than is not None):
        raise click.UsageError("--state and --older-than go together.")
    pruning = Pruning(app, states, older_than or 0.0)
    gone = pruning.ids
    if gone and not dry_run:
        confirm(f"This will remove {len(gone):,} runs for good: {format_names(gone, 10)}. Go ahead?", yes or not states)
        gone = [run_id for run_id, went in with_progress_bar(pruning.run(), len(gone), "prune") if went]
    left = sorted(set(pruning.ids) - set(gone))
    if as_json:
        print_json({"pruned": gone, "in_doubt": pruning.in_doubt, "left": left, "dry_run": dry_run})
        return
    click.echo(f"{'Would prune' if dry_run else 'Pruned'} {len(gone):,} runs: {format_names(gone, 10)}.")
    if pruning.in_doubt:
        click.echo(f"Kept, with an effect in doubt: {format_names(pruning.in_doubt)}.")
    if left:
        click.echo(f"Left, because they moved or their blobs or records could not be removed: {format_names(left)}.")


db = click.Group("db", help="Manage the store's schema, and say that it was restored.")


@command("upgrade", db)
@click.option("--sql", is_flag=True, help="Print the SQL, and change nothing.")
def upgrade(app: Celery, sql: bool, as_json: bool) -> None:
    """Create or upgrade the store's tables."""
    found = admin.upgrade_script(app) if sql else admin.upgrade(app)
    if as_json:
        print_json({"sql" if sql else "version": found})
    else:
        click.echo(found if sql else f"The store is at version {found}.")


@command("restored", db)
@click.argument("run_ids", nargs=-1)
@click.option("--clear", is_flag=True, help="Lift the mark, for the named runs or for all.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
def restored(app: Celery, run_ids: tuple[str, ...], clear: bool, yes: bool, as_json: bool) -> None:
    """Mark the store as having gone back, so that unfinished runs ask or park before they pay."""
    if run_ids and not clear:
        raise click.UsageError("The mark is for all runs. Name runs only with --clear.")
    seen_at, cleared = restores.restored_at(app), []
    if not clear:
        restores.set_mark(app)
    elif seen_at is not None:
        for run_id in run_ids:
            Run(run_id, app).ready()  # a mistyped id clears none
        which = format_names(run_ids) if run_ids else "all runs"
        confirm(f"This lifts the mark for {which}: a payment that the store has lost is made again. Go ahead?", yes)
        cleared = [run_id for run_id in run_ids if restores.clear_run(app, run_id)]
        if not (run_ids or restores.clear_mark(app, seen_at)):
            raise InvalidAction("The mark has changed since. Look at it again with `check`.")
    marked_at = restores.restored_at(app)
    if as_json:
        print_json({"restored_at": marked_at, "cleared": cleared})
    elif not clear:
        click.echo(f"The store is marked as restored at {printable(marked_at)}. {restores.EXPLANATION}")
        click.echo("The mark is for this app's namespace. When you have checked its runs, lift it with --clear.")
    elif seen_at is None:
        click.echo("The store has no mark.")
    else:
        click.echo(
            f"Lifted the mark for {format_names(cleared) if run_ids else 'all runs'}. Links that have parked stay so."
        )


@command("export")
@click.argument("run_ids", nargs=-1)
@filter_options
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Default: standard output.")
def export(app: Celery, run_ids: tuple[str, ...], wanted: Filter, output: Path | None, as_json: bool) -> None:
    """Write whole runs as JSON Lines: those named, those that match, or all."""
    if run_ids and wanted != Filter():
        raise click.UsageError("Give either run ids or a filter.")
    complaints: list[str] = []
    lines = transfer.export_runs(app, run_ids, wanted, complain=complaints.append)
    try:
        if output is None or str(output) == "-":
            sys.stdout.writelines(lines)
        else:
            _write_whole(output, lines)
            if as_json:
                print_json({"output": str(output)})
    except OSError as error:
        raise InvalidExport(f"Cannot write {output or 'the export'}: {error.strerror}.") from None
    for complaint in complaints:
        click.echo(f"Error: {printable(complaint)}", err=True)
    if complaints:
        raise SystemExit(1)


def _write_whole(path: Path, lines: Iterable[str]) -> None:
    """Write lines to a file in one step, so that an export which fails leaves an earlier file as it was."""
    if path.exists() and not path.is_file():  # a pipe or a device
        with path.open("w") as stream:
            stream.writelines(lines)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "export")
        draft.touch(0o600)
        with draft.open("w") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@command("import")
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Only check the file.")
def import_(app: Celery, file: IO[bytes], dry_run: bool, as_json: bool) -> None:
    """Add the runs of an export. Unfinished ones go on, so stop the workers of their old store first."""
    ids: dict[str, list[str]] = {"imported": [], "already_there": [], "pruned": []}
    try:
        for run_id, added in transfer.import_runs(app, file, dry_run=dry_run):
            ids[added].append(run_id)
    except InvalidExport as error:
        before = (
            f" The {len(ids['imported']):,} whole runs before it were imported."
            if ids["imported"] and not dry_run
            else ""
        )
        raise InvalidExport(f"{error}{before}") from None
    if as_json:
        print_json({**ids, "dry_run": dry_run})
        return
    click.echo(f"{'Would import' if dry_run else 'Imported'} {len(ids['imported']):,} runs.")
    if ids["already_there"]:
        click.echo(f"Left as they are, because their ids are taken: {format_names(ids['already_there'])}.")
    if ids["pruned"]:
        click.echo(
            f"Not imported, because this store has pruned them: {format_names(ids['pruned'])}. Use another store."
        )
