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


def _print(report: demo.Report) -> None:
    click.echo("\nLINK    ATTEMPTS")
    for name, attempts in report.attempts.items():
        note = "reused after the kill" if name in report.reused else "cut short, ran again" if attempts > 1 else ""
        click.echo(f"{name:8}{attempts:<10}{note}".rstrip())
    summary = report.summary
    click.echo(f"\n{summary['entries']} entries, net {summary['net']:f}, {summary['payouts']} payouts.")
    click.echo(f"Duplicates at the books, the bank and the inbox: {report.duplicates}")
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

    report = demo.on_running_workers(path, statement, say) if running_workers else demo.with_a_kill(statement, say)
    if as_json:
        totals = {"entries": report.summary["entries"], "net": f"{report.summary['net']:f}"}
        click.echo(json.dumps({**totals, "kills": report.kills, "duplicates": report.duplicates}))
    else:
        _print(report)


if __name__ == "__main__":
    main()
