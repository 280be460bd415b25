"""Defines our tables in a Django project's database."""

from django.db import models

from celery_ckpt.model.boundaries import ATOMIC_TABLE
from celery_ckpt.model.pending import PENDING_TABLE


class AtomicRecord(models.Model):  # type: ignore[misc]
    """A row that commits with an atomic block's own writes, and so proves that they are there."""

    id = models.CharField(max_length=36, primary_key=True)
    run = models.CharField(max_length=36)
    digest = models.CharField(max_length=64)
    result = models.BinaryField(null=True)

    class Meta:
        db_table = ATOMIC_TABLE
        default_permissions = ()
        indexes = (models.Index(fields=["run"], name="ckpt_atomic_records_by_run"),)


class PendingRun(models.Model):  # type: ignore[misc]
    """A run that `within` has committed with the app's own rows, until the store has it."""

    id = models.CharField(max_length=36, primary_key=True)
    namespace = models.CharField(max_length=36)
    run = models.CharField(max_length=36)
    data = models.BinaryField()

    class Meta:
        db_table = PENDING_TABLE
        default_permissions = ()
        indexes = (models.Index(fields=["run"], name="ckpt_pending_runs_by_run"),)
