"""Gives a view what it knows of the dashboard that it runs in, and of its user."""

from celery import Celery
from flask import current_app, g


def celery() -> Celery:
    """Return the Celery app that this dashboard shows."""
    return current_app.config["CELERY"]


def operator() -> str:
    """Return the name under which the user's actions go into history."""
    return f"{g.user} (dashboard)"


def redacted(text: str) -> str:
    """Return what the app lets the dashboard show of a run's text."""
    redact = current_app.config["REDACT"]
    return str(redact(text)) if redact else text
