"""Provides the dashboard as a WSGI app to mount in your own. It needs the `web` extra."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from celery import Celery

from celery_ckpt.errors import InvalidSetting

try:
    from celery_ckpt.dashboard.access import LOOPBACK, Access
    from celery_ckpt.dashboard.application import application
except ModuleNotFoundError as error:
    raise ImportError(f"The dashboard needs {error.name}. Run: pip install 'celery-ckpt[web]'") from None

if TYPE_CHECKING:
    from flask import Flask

__all__ = ["create_app"]


def create_app(
    app: Celery,
    *,
    authorize: Callable[[Any], str | None] | None = None,
    credentials: Mapping[str, str] | None = None,
    actions: bool = False,
    allowed_hosts: Collection[str] = LOOPBACK,
    redact: Callable[[str], str] | None = None,
    app_name: str | None = None,
) -> "Flask":
    """Return the dashboard of a Celery app, as a WSGI app. It needs `authorize` or `credentials`.

    `authorize` takes the request, and returns the user's name or None. `credentials` maps names to passwords, for HTTP
    Basic. It is read-only unless `actions` is set, and answers only under the names in `allowed_hosts`. `redact` sees a
    run's errors, values and reasons before they are shown. `app_name` is what follows `celery -A` in the commands that
    it suggests.
    """
    if not (authorize or credentials):
        raise InvalidSetting("A mounted dashboard needs `authorize` or `credentials`.")
    access = Access(credentials=credentials, authorize=authorize, hosts=allowed_hosts, actions=actions)
    return application(app, access, redact, app_name or app.main or "app")
