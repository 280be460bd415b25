"""`export` and `import`."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import click

from celery_ckpt.cli.common import command, filter_options, print_json
from celery_ckpt.errors import InvalidExport
from celery_ckpt.ops import transfer
from celery_ckpt.ops.queries import Filter
from celery_ckpt.ops.text import format_names, printable


@command("export")
@click.argument("run_ids", nargs=-1)
@filter_options
@click.option("--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="Default: standard output.")
def export(app: Any, run_ids: tuple[str, ...], wanted: Filter, output: Path | None, as_json: bool) -> None:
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
    """An export that fails leaves an earlier file as it was."""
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
def import_(app: Any, file: IO[bytes], dry_run: bool, as_json: bool) -> None:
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
