"""Mounts the dashboard as Django views, behind the project's own middleware and users."""

import io
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from celery import Celery

if TYPE_CHECKING:
    from django.http import HttpRequest
    from django.urls import URLPattern


def dashboard_urls(app: Celery, **options: Any) -> list["URLPattern"]:
    """Return the dashboard's URL patterns.

        path("ckpt/", include(dashboard_urls(app, authorize=staff_name)))

    The options are those of `celery_ckpt.dashboard.create_app`, and `authorize` gets Django's request.
    """
    # Django imports this package before its apps are ready.
    from django.http import HttpResponse
    from django.urls import re_path
    from django.views.decorators.csrf import csrf_exempt
    from werkzeug.wrappers import Response

    from celery_ckpt.dashboard import create_app
    from celery_ckpt.dashboard.access import OUTER_REQUEST

    site = create_app(app, **options)

    def view(request: "HttpRequest", rest: str) -> HttpResponse:
        # A middleware may have read the stream.
        body = urlencode(list(request.POST.lists()), doseq=True).encode()
        environ = request.META | {
            "SCRIPT_NAME": request.path.removesuffix(rest).rstrip("/").encode().decode("latin-1"),
            "PATH_INFO": f"/{rest}".encode().decode("latin-1"),
            "HTTP_HOST": request.get_host(),
            "CONTENT_TYPE": "application/x-www-form-urlencoded",
            "CONTENT_LENGTH": str(len(body)),
            "wsgi.input": io.BytesIO(body),
            "wsgi.url_scheme": request.scheme,
            OUTER_REQUEST: request,
        }
        answer = Response.from_app(site, environ, buffered=True)
        response = HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))
        response.cookies.load(answer.headers.get("Set-Cookie", ""))
        del response["Set-Cookie"]
        return response

    # The dashboard has a check of its own.
    return [re_path(r"^(?P<rest>.*)$", csrf_exempt(view))]
