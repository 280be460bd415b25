"""Questions about many runs."""

from typing import Any

from celery_ckpt.bridge.apps import engine_of
from celery_ckpt.model.states import RunState
from celery_ckpt.ops.describing import summary_of
from celery_ckpt.ops.views import RunSummary


def list_runs(app: Any, *, state: RunState | None = None, limit: int = 50) -> list[RunSummary]:
    """Newest first."""
    return [summary_of(run) for run in engine_of(app).store.runs(state, limit)]
