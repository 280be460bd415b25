"""Puts the Flask app together."""

from collections.abc import Callable
from functools import partial

from celery import Celery
from flask import Flask, render_template
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import HTTPException

from celery_ckpt.dashboard import actions, bulk, lists, rendering, runs
from celery_ckpt.dashboard.access import Access
from celery_ckpt.errors import CheckpointError, InvalidAction, StoreUnavailable, UnknownRun
from celery_ckpt.ops import restores, text

_STATUS = ((UnknownRun, 404), (InvalidAction, 409), (StoreUnavailable, 503), (CheckpointError, 400))
_MAX_FORM = 1024 * 1024


def application(app: Celery, access: Access, redact: Callable[[str], str] | None, app_name: str) -> Flask:
    """Build the dashboard's Flask app."""
    site = Flask(__name__)
    site.config.update(CELERY=app, APP_NAME=app_name, ACCESS=access, REDACT=redact, MAX_CONTENT_LENGTH=_MAX_FORM)
    site.before_request(access.admit)
    site.after_request(access.guard)
    for module in (lists, runs, actions, bulk):
        site.register_blueprint(module.routes)
    site.jinja_env.filters.update(rendering.FILTERS)
    site.jinja_env.globals.update(
        text=text,
        actions=access.actions,
        restored_at=partial(restores.restored_at, app),
        restored_means=restores.EXPLANATION,
    )
    site.register_error_handler(CheckpointError, _refused)
    site.register_error_handler(HTTPException, _failed)
    return site


def _refused(error: CheckpointError) -> ResponseReturnValue:
    status = next(status for kind, status in _STATUS if isinstance(error, kind))
    run_id = error.run_id if status == 409 else None
    return render_template(
        "error.html", title="Refused" if status == 409 else "Error", message=error, run_id=run_id
    ), status


def _failed(error: HTTPException) -> ResponseReturnValue:
    page = render_template("error.html", title=error.name, message=error.description)
    return page, error.code or 500, error.get_headers()
