"""Provides the command `drill`."""

import signal
import sys
from dataclasses import asdict

import click
from celery import Celery

from celery_ckpt.cli.common import app_name, command, duration, import_symbol, print_json
from celery_ckpt.cli.text import console, printable, table
from celery_ckpt.drill.runner import Drill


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
def drill(
    app: Celery,
    function: str,
    duplicates: str | None,
    runs: int,
    kills: int,
    seed: int,
    lease: float,
    timeout: float,
    as_json: bool,
) -> None:
    """Run the chains that a function of an index returns, and kill their workers. The tasks really run."""
    make, count = import_symbol(function), import_symbol(duplicates) if duplicates else None
    if not callable(make) or not (count is None or callable(count)):
        raise click.UsageError("MODULE:FUNCTION must name a function.")
    click.echo("Warning: the tasks really run, with this app's settings. Their payments and writes are real.", err=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))  # through the clean-up
    module, problem = function.partition(":")[0], None
    wanted = Drill(
        app=app,
        app_name=app_name(),
        module=module,
        make=make,
        runs=runs,
        kills=kills,
        seed=seed,
        lease=lease,
        timeout=timeout,
    )
    report = wanted.run()
    try:
        report.duplicate_effects = int(count()) if count else None
    except Exception as error:
        problem = f"{duplicates} gave no number: {error!r}"
    if report.kills < kills:
        click.echo(f"Warning: it made {report.kills} of {kills} kills. Only CheckpointTasks are killed.", err=True)
    if as_json:
        print_json(report)
    else:
        figures = {name: value for name, value in asdict(report).items() if name != "unfinished"}
        console().print(table(("FIGURE", "VALUE"), [(name, _shown(value)) for name, value in figures.items()]))
        for run in report.unfinished[:20]:
            click.echo(printable(f"Run {run['index']} is {run['state']}: {run['reason']}"))
    if problem:
        click.echo(printable(f"Error: {problem}"), err=True)
    untested = kills and not report.kills
    if problem or untested or report.unfinished or report.committed_repeated or report.duplicate_effects:
        raise SystemExit(1)


def _shown(value: object) -> object:
    return (
        ", ".join(f"{name} {printable(figure)}" for name, figure in value.items()) if isinstance(value, dict) else value
    )
