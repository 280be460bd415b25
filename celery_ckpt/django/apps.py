"""Configures the Django app."""

from django.apps import AppConfig


class CheckpointConfig(AppConfig):  # type: ignore[misc]
    """The Django app that owns the tables of atomic records and pending runs."""

    name = "celery_ckpt.django"
    label = "celery_ckpt"
    verbose_name = "Celery checkpoints"
