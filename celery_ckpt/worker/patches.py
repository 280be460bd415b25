"""Installs the hooks that celery_ckpt needs in the whole process: in logging, Celery's signals and SQLAlchemy."""

from functools import cache

from celery_ckpt.adapter import telemetry
from celery_ckpt.appdb import guard
from celery_ckpt.worker import plain, redaction


def install() -> None:
    """Install each hook once. This is called when a task is bound to an app, and again before each link."""
    _install_once()
    guard.watch_sessions()  # the app may have imported SQLAlchemy's ORM since the last call


@cache
def _install_once() -> None:
    telemetry.label_log_records()
    redaction.filter_tracer_logs()
    plain.report_silent_endings()
    guard.watch_statements()
