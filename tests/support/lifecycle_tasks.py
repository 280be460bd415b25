"""Tasks for the tests of deploys, changed documents and secrets on real workers."""

import base64
import os
from pathlib import Path

from celery_ckpt import file_digest

MARKER = "IBAN-" + "DE89370400440532013000"
MIGRATIONS = {1: lambda old: {"amount": old["total"]}, 2: lambda old: {"cents": old["amount"] * 100}}


def add_lifecycle_tasks(app, task, out):
    release = app.conf.get("test_release", 1)

    def invoice(self):
        out.record("invoice")
        return {1: {"total": 5}, 3: {"cents": 500}}[release]

    def fingerprint(path):
        out.record("fingerprint")
        return file_digest(path)

    def read(self, path):
        out.record("read")
        return [Path(path).read_text()]

    def bulky(self, secret):
        return secret + base64.b64encode(os.urandom(15_000_000)).decode()

    def secretive(self, value):
        self.ckpt.step("copy", lambda: value[:99])
        self.update_state(state="PROGRESS")
        if not self.request.retries and not out.is_set("fixed"):
            raise self.retry(exc=ValueError(value[:99]), countdown=0)
        if not out.is_set("fixed"):
            raise ValueError(value[:99])
        return [value[: len(MARKER)], len(value), self.ckpt.wait_for("approval", subject=value[: len(MARKER)])]

    def on_success(self, value, *_):
        out.record("on_success", real=value[0] == MARKER)

    migrations = {version: MIGRATIONS[version] for version in app.conf.get("test_migrations", [])}
    task("invoice", invoice, ckpt_version=release, ckpt_migrations=migrations)
    task("read", read, ckpt_inputs=fingerprint)
    task("bulky", bulky)
    task("secretive", secretive, track_started=True, on_success=on_success)
