"""The store's schema, for a deploy that migrates as a step of its own."""

from typing import Any

from celery_ckpt.adapter.apps import engine_of


def upgrade(app: Any) -> str:
    """Returns the version that the store now has."""
    return engine_of(app).store.backend.upgrade()


def upgrade_script(app: Any) -> str:
    return engine_of(app).store.backend.upgrade_script()
