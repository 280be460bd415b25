"""Decides who may see the dashboard, who may act in it, and from where."""

import hmac
import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from flask import Response, abort, g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import Unauthorized

from celery_ckpt.errors import InvalidSetting

LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Where a framework that mounts the dashboard puts its own request, for `authorize`.
OUTER_REQUEST = "celery_ckpt.request"
_COOKIE = "ckpt_csrf"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; "
    "img-src data:; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True, kw_only=True)
class Access:
    """A dashboard's rules of access."""

    credentials: Mapping[str, str] | None
    authorize: Callable[[Any], str | None] | None
    hosts: Collection[str]
    actions: bool

    def __post_init__(self) -> None:
        if isinstance(self.hosts, str):
            raise InvalidSetting("allowed_hosts is a list of names, not one name.")
        if not all(isinstance(password, str) and password for password in (self.credentials or {}).values()):
            raise InvalidSetting("Each of the dashboard's users needs a password that is not empty.")

    def admit(self) -> None:
        """Refuse a request from a wrong host name or an unknown user, or a form from another site."""
        # Or any web page could point a name of its own at this address, and read the runs.
        host = request.host.lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not {name, host} & {allowed.lower() for allowed in self.hosts}:
            abort(400, "This host name is not allowed. Add it with --allow-host, or to allowed_hosts.")
        g.user = self._user()
        g.csrf = request.cookies.get(_COOKIE) or secrets.token_urlsafe(32)
        if request.method == "POST":
            self.require_actions()
            foreign = request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
            foreign = foreign or (request.origin or f"//{host}").lower().partition("//")[2] != host
            if foreign or not hmac.compare_digest(request.form.get("csrf", "").encode(), g.csrf.encode()):
                abort(403, "This form did not come from the dashboard. Load its page again.")

    def require_actions(self) -> None:
        """Refuse the request if the dashboard is read-only."""
        if not self.actions:
            abort(403, "This dashboard is read-only. Use the command line, or start it with actions allowed.")

    def guard(self, response: Response) -> Response:
        """Add the security headers and the CSRF cookie to a response."""
        response.headers.update(_HEADERS)
        if "csrf" in g and not request.cookies.get(_COOKIE):
            path = request.script_root or "/"
            response.set_cookie(_COOKIE, g.csrf, path=path, httponly=True, samesite="Lax", secure=request.is_secure)
        return response

    def _user(self) -> str | None:
        name = None
        if self.credentials:
            given = request.authorization
            name = given.username if given and given.type == "basic" else None
            password = self.credentials.get(name or "", "")
            if not (given and password and hmac.compare_digest(password.encode(), (given.password or "").encode())):
                raise Unauthorized("Sign in.", www_authenticate=WWWAuthenticate("basic", {"realm": "celery_ckpt"}))
        if self.authorize:
            name = self.authorize(request.environ.get(OUTER_REQUEST, request))
            # Only a name will do: history must say who acted, and an anonymous user's object is true.
            if not (isinstance(name, str) and name):
                abort(403, "You may not see this. (The authorize function must return a user's name.)")
        return name
