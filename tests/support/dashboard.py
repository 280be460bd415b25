"""The dashboard over WSGI, mounted under a prefix."""

import html
import re

from flask import Flask
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.test import Client

from celery_ckpt.dashboard import create_app

ANN = ("ann", "secret")


def client_of(lab, **options):
    site = create_app(lab.app, **{"credentials": dict([ANN]), "actions": True} | options)
    return Client(DispatcherMiddleware(Flask("theirs"), {"/ops/ckpt": site}))


def get(client, path, status=200, **query):
    response = client.get(path if path.startswith("/ops") else f"/ops/ckpt{path}", query_string=query or None, auth=ANN)
    assert response.status_code == status, response.text
    return response.text


def preview_of(client, run, label):
    [url] = re.findall(rf'href="([^"]*)">{label}</a>', get(client, "/run", id=run.id))
    return get(client, html.unescape(url))


def form_of(client, run, label):
    """Where the button with this label leads, and the fields that it would send."""
    page = preview_of(client, run, label)
    fields = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page))
    return html.unescape(re.search(r'method="post" action="([^"]*)"', page)[1]), fields


def press(client, run, label, **more):
    url, fields = form_of(client, run, label)
    assert client.post(url, data=fields | more, auth=ANN).status_code == 303
