"""`python -m example_project`."""

import json
import signal
import sys
from pathlib import Path

import click

try:
    from example_project import demo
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


@click.command()
@click.option(
    "--statement",
    "path",
    type=click.Path(path_type=Path, readable=False),
    default=Path(__file__).with_name("statement.sta"),
    help="An MT940 file. The example has one of its own.",
)
@click.option("--json", "as_json", is_flag=True, help="Print only entries, net, kills and duplicates, as JSON.")
@click.option("--running-workers", is_flag=True, help="Send the run to workers that are already up, and kill none.")
def main(path: Path, as_json: bool, running_workers: bool) -> None:
    """Reconcile a bank statement on real workers, and kill one of them in mid-run."""
    try:
        statement = read_statement(path)
    except BadStatement as error:
        raise click.ClickException(_printable(f"{path}: {error}")) from None
    for warning in statement.warnings:
        click.echo(f"Warning: {warning}.", err=True)
    # Leave through the clean-up, which ends the workers.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))

    def say(text: str) -> None:
        if not as_json:
            click.echo(text)

    if running_workers:
        report = demo.on_running_workers(path, statement, say)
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


if __name__ == "__main__":
    main()
