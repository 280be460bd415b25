"""`celery -A app ckpt`. Every `celery` command imports this module, so the rest loads on use."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from celery_ckpt.cli.text import plain, table
from celery_ckpt.errors import CheckpointError
from celery_ckpt.model.states import RUN_STATES, RunState


@contextmanager
def _no_traceback() -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        # Not a ClickException: older Celery versions print those with a stack of their own.
        click.echo(f"Error: {plain(error)}", err=True)
        raise SystemExit(1) from None


@click.group()
def ckpt() -> None:
    """Inspect and resume checkpointed runs."""


@ckpt.command()
@click.option("--state", type=click.Choice(RUN_STATES, case_sensitive=False), help="Only runs in this state.")
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="How many.")
@click.pass_context
def ls(context: click.Context, state: RunState | None, limit: int) -> None:
    """List runs, newest first."""
    from celery_ckpt.ops.queries import list_runs

    with _no_traceback():
        runs = list_runs(context.obj.app, state=state, limit=limit)
    rows = [(run.state, f"{run.committed}/{run.links}", run.updated_at, run.id) for run in runs]
    click.echo(table(("STATE", "COMMITTED", "UPDATED", "RUN"), rows) if rows else "No runs.")


@ckpt.command()
@click.argument("run_id")
@click.pass_context
def show(context: click.Context, run_id: str) -> None:
    """Show a run and its links."""
    from celery_ckpt.ops.run import Run

    with _no_traceback():
        status = Run(run_id, context.obj.app).status()
    click.echo(f"{plain(status.id)}: {status.state} (revision {status.revision})")
    if status.reason:
        click.echo(plain(status.reason))
    rows = [(link.name, link.state, link.attempts, link.finished_at, link.worker) for link in status.links]
    click.echo("\n" + table(("LINK", "STATE", "ATTEMPTS", "FINISHED", "WORKER"), rows))
    for link in status.links:
        if link.traceback:
            click.echo("\n".join(["", f"Link {plain(link.name)}:", *map(plain, link.traceback.split("\n"))]))


@ckpt.command()
@click.argument("run_id")
@click.option("--reason", help="Why, for the run's history.")
@click.option("--dry-run", is_flag=True, help="Only show what would be reused and what would run.")
@click.pass_context
def resume(context: click.Context, run_id: str, reason: str | None, dry_run: bool) -> None:
    """Continue a failed, cancelled or parked run."""
    from celery_ckpt.ops.run import Run

    with _no_traceback():
        run = Run(run_id, context.obj.app)
        status = run.status()
        done = run.resume(reason=reason, dry_run=dry_run, if_revision=status.revision)
        if not done.changed and status.state == "PARKED":
            raise CheckpointError(f"It stays parked: {status.reason}")
    if not done.changed:
        click.echo(f"Nothing to resume: {plain(run_id)} is {status.state}.")
        return
    click.echo(f"{'Would resume' if dry_run else 'Resumed'} {plain(run_id)}.")
    for label, names in (("Reuses", done.reuses), ("Runs", done.runs)):
        click.echo(f"{label}: {plain(', '.join(names)) or 'nothing'}")


@ckpt.group()
def db() -> None:
    """Manage the store's schema."""


@db.command()
@click.option("--sql", is_flag=True, help="Print the SQL, and change nothing.")
@click.pass_context
def upgrade(context: click.Context, sql: bool) -> None:
    """Create or upgrade the store's tables."""
    from celery_ckpt.ops import schema

    app = context.obj.app
    with _no_traceback():
        click.echo(schema.upgrade_script(app) if sql else f"The store is at version {schema.upgrade(app)}.")
