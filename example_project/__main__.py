"""`python -m example_project`."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from sqlalchemy.exc import SQLAlchemyError

try:
    from example_project import demo, night_demo
    from example_project.statement import BadStatement, read_statement
except ModuleNotFoundError as error:
    sys.exit(f"The example needs {error.name}. Install celery_ckpt with its `example` extra: pip install '.[example]'")


def _printable(text: object) -> str:
    shown = "".join(char if char.isprintable() else "?" for char in str(text))
    return shown.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)


def _compare(stock: demo.Report, ours: demo.Report) -> None:
    click.echo(f"\n{'':34}{'stock chain':>12}{'celery_ckpt':>14}")
    for label, field in (
        ("Workers killed", "kills"),
        ("Times it had to be sent", "sends"),
        ("Journals and notices written twice", "repeated_writes"),
        ("Invoices paid twice", "repeated_payments"),
    ):
        click.echo(f"{label:34}{getattr(stock, field):>12}{getattr(ours, field):>14}")


def _print(report: demo.Report) -> None:
    click.echo("\nAttempts: " + ", ".join(f"{name} {count}" for name, count in report.attempts.items()))
    summary = report.summary
    click.echo(f"{summary['entries']} entries, net {summary['net']:f}, {summary['payouts']} payouts.")
    click.echo(f"Entries to review: {len(summary['unmatched'])}")
    for entry in summary["unmatched"][:5]:
        click.echo(f"{entry['amount']:>14}  {_printable(entry['text'])[:70]}")


@click.group(invoke_without_command=True)
@click.option(
    "--statement",
    "path",
    type=click.Path(path_type=Path, readable=False),
    default=Path(__file__).with_name("statement.sta"),
    help="An MT940 file. The example has one of its own.",
)
@click.option("--encoding", metavar="NAME", help="The statement's encoding, such as cp852. It is guessed by default.")
@click.option("--json", "as_json", is_flag=True, help="Print only entries, net, kills and duplicates, as JSON.")
@click.option("--running-workers", is_flag=True, help="Send the run to workers that are already up, and kill none.")
@click.pass_context
def main(context: click.Context, path: Path, encoding: str | None, as_json: bool, running_workers: bool) -> None:
    """Reconcile a bank statement on real workers, and kill one of them in mid-run."""
    # Leave through the clean-up, which ends the workers.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    if context.invoked_subcommand:
        return
    try:
        statement = read_statement(path, encoding)
    except BadStatement as error:
        raise click.ClickException(_printable(f"{path}: {error}")) from None
    for warning in statement.warnings:
        click.echo(f"Warning: {warning}.", err=True)

    def say(text: str) -> None:
        if not as_json:
            click.echo(text)

    if running_workers:
        report = demo.on_running_workers(path, statement, say, encoding)
    else:
        with demo.demo(statement, say) as running:
            stock = None if as_json else running.on_stock_celery()
            report = running.checkpointed()
        if stock:
            _compare(stock, report)
    if as_json:
        totals = {"entries": report.summary["entries"], "net": f"{report.summary['net']:f}"}
        click.echo(
            json.dumps(
                {**totals, "kills": report.kills, "duplicates": report.repeated_writes + report.repeated_payments}
            )
        )
    else:
        _print(report)


@main.command()
@click.option("--merchants", type=click.IntRange(1, 10_000), default=200, show_default=True)
@click.option("--database", metavar="URL", help="For the store and the books, in place of SQLite. It keeps both.")
@click.option("--json", "as_json", is_flag=True, help="Print only the result, as JSON.")
def night(merchants: int, database: str | None, as_json: bool) -> None:
    """Settle a night's merchants on real workers, kill some, and redo the failures in the morning."""
    console = Console(stderr=True, markup=False, highlight=False, quiet=as_json)
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        bar = progress.add_task("Paid", total=merchants)
        try:
            report = night_demo.run_night(
                merchants, database, console.print, lambda paid: progress.update(bar, completed=paid)
            )
        except SQLAlchemyError as error:
            raise click.ClickException(_printable(f"The database cannot be used: {error}".partition("\n")[0])) from None
    if as_json:
        click.echo(json.dumps(asdict(report)))
    else:
        for label, value in (
            ("Merchants paid", f"{report.paid:,} of {report.merchants:,}"),
            ("Failed, reversed and redone", f"{report.tolerated:,}"),
            ("Workers killed", report.kills),
            ("Most calls to the bank in a second", report.busiest_second),
            ("Paid twice", report.duplicates),
            ("The books balance", "yes" if report.balanced else "NO"),
        ):
            click.echo(f"{label:36}{value:>14}")
    if report.duplicates or not report.balanced:
        sys.exit(1)


if __name__ == "__main__":
    main()
