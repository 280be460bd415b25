"""Configures the Django app."""

from django.apps import AppConfig


class CheckpointConfig(AppConfig):  # type: ignore[misc]
    """The Django app that owns the table of atomic records."""

    name = "celery_ckpt.django"
    label = "celery_ckpt"
    verbose_name = "Celery checkpoints"
