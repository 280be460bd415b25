"""Integrates with Django. Add "celery_ckpt.django" to INSTALLED_APPS for atomic blocks and `within` on an alias."""

from celery.contrib.django.task import DjangoTask

from celery_ckpt.canvas.task import CheckpointTask
from celery_ckpt.django.urls import dashboard_urls

__all__ = ["DjangoCheckpointTask", "dashboard_urls"]


class DjangoCheckpointTask(CheckpointTask, DjangoTask):  # type: ignore[misc]
    """A `CheckpointTask` that keeps `delay_on_commit` and `apply_async_on_commit`."""
