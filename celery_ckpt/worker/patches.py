"""Installs the hooks that celery_ckpt needs in the whole process: in logging, Celery's signals and SQLAlchemy."""

from functools import cache

from celery_ckpt.adapter import telemetry
from celery_ckpt.appdb import guard
from celery_ckpt.worker import plain, redaction


@cache
def install() -> None:
    """Install the hooks in logging and in Celery's signals, once. This is called when a task is bound to an app."""
    telemetry.label_log_records()
    redaction.filter_tracer_logs()
    plain.report_silent_endings()


def install_for_link() -> None:
    """Install those hooks, and the ones in SQLAlchemy, which a process that runs no link is spared.

    This must come before every link, fused or not: the link before it may have been the first to import the ORM.
    """
    install()
    guard.watch_sqlalchemy()
