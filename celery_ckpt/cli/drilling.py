"""`drill`."""

import signal
import sys
from dataclasses import asdict
from typing import Any

import click

from celery_ckpt.cli.common import app_name, command, duration, imported, print_json
from celery_ckpt.cli.text import console, plain, table
from celery_ckpt.drill.running import Drill
from celery_ckpt.errors import CheckpointError


@command("drill")
@click.argument("function", metavar="MODULE:FUNCTION")
@click.option("--runs", type=click.IntRange(1, 100_000), default=20, show_default=True)
@click.option("--kills", type=click.IntRange(0, 10_000), default=5, show_default=True)
@click.option("--duplicates", metavar="MODULE:FUNCTION", help="Returns how many effects happened more than once.")
@click.option("--seed", type=int, default=0, show_default=True, help="Picks the links and moments of the kills.")
@click.option(
    "--lease", type=click.FloatRange(1, 3600), default=3, show_default=True, help="For ckpt_lease, in seconds."
)
@click.option("--timeout", type=duration, default="30m", show_default=True)
def drill(app: Any, function: str, duplicates: str | None, as_json: bool, **options: Any) -> None:
    """Run the chains that a function of an index returns, and kill their workers. The tasks really run."""
    make, count = imported(function), imported(duplicates) if duplicates else None
    if not callable(make) or not (count is None or callable(count)):
        raise click.UsageError("MODULE:FUNCTION must name a function.")
    click.echo("Warning: the tasks really run, with this app's settings. Their payments and writes are real.", err=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # through the clean-up
    report = Drill(app=app, app_name=app_name(), make=make, **options).carry_out()
    try:
        report.duplicate_effects = int(count()) if count else None
    except Exception as error:
        raise CheckpointError(f"{duplicates} must take no argument and return a number: {error!r}") from None
    if as_json:
        print_json(report)
    else:
        figures = {name: value for name, value in asdict(report).items() if name != "unfinished"}
        console().print(table(("FIGURE", "VALUE"), [(name, _shown(value)) for name, value in figures.items()]))
        for run in report.unfinished[:20]:
            click.echo(plain(f"Run {run['index']} is {run['state']}: {run['reason']}"))
    if report.unfinished or report.committed_repeated or report.duplicate_effects:
        raise SystemExit(1)


def _shown(value: Any) -> Any:
    return ", ".join(f"{name} {plain(figure)}" for name, figure in value.items()) if isinstance(value, dict) else value
