"""Runs Celery chains that save each link's result, and resume where they stopped.

Give your tasks the base `CheckpointTask`, and join them with this package's `chain`, `group` or `chord`:

    run = chain(fetch.s(day), match.s(), pay.s()).apply_async(run_id=f"reconcile:{day}")
    run.get()

Each task in the chain is a link, and one execution of the chain is a `Run`. A link that has committed its result does
not run again. Inside a task, `self.ckpt` adds finer checkpoints. To read the source, start at
`celery_ckpt.worker.executor`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery_ckpt.errors import (
    CheckpointError,
    InvalidAction,
    InvalidBoundary,
    InvalidChain,
    InvalidExport,
    InvalidFilter,
    InvalidRunId,
    InvalidSetting,
    LinkFailed,
    NotSupported,
    RunBusy,
    RunConflict,
    RunDamaged,
    RunOverdue,
    RunParked,
    RunPruned,
    RunStopped,
    RunUndone,
    StoreUnavailable,
    UnknownRun,
    UnreadableValue,
    UnstorableValue,
    WaitTimeout,
)

if TYPE_CHECKING:
    from celery_ckpt.appdb.table import atomic_table
    from celery_ckpt.canvas.chain import chain
    from celery_ckpt.canvas.context import LinkContext
    from celery_ckpt.canvas.groups import chord, group
    from celery_ckpt.canvas.task import CheckpointTask
    from celery_ckpt.files import file_digest
    from celery_ckpt.limits import Limit
    from celery_ckpt.ops.metrics import MetricsCollector
    from celery_ckpt.ops.run import Run
    from celery_ckpt.ops.search import count_runs, find_runs
    from celery_ckpt.payload.failed import Failed

__all__ = [
    "CheckpointError",
    "CheckpointTask",
    "Failed",
    "InvalidAction",
    "InvalidBoundary",
    "InvalidChain",
    "InvalidExport",
    "InvalidFilter",
    "InvalidRunId",
    "InvalidSetting",
    "Limit",
    "LinkContext",
    "LinkFailed",
    "MetricsCollector",
    "NotSupported",
    "Run",
    "RunBusy",
    "RunConflict",
    "RunDamaged",
    "RunOverdue",
    "RunParked",
    "RunPruned",
    "RunStopped",
    "RunUndone",
    "StoreUnavailable",
    "UnknownRun",
    "UnreadableValue",
    "UnstorableValue",
    "WaitTimeout",
    "atomic_table",
    "chain",
    "chord",
    "count_runs",
    "file_digest",
    "find_runs",
    "group",
]

# Every `celery` command imports this package, so the heavy names load on first use.
_LAZY = {
    "CheckpointTask": "celery_ckpt.canvas.task",
    "Failed": "celery_ckpt.payload.failed",
    "Limit": "celery_ckpt.limits",
    "LinkContext": "celery_ckpt.canvas.context",
    "MetricsCollector": "celery_ckpt.ops.metrics",
    "Run": "celery_ckpt.ops.run",
    "atomic_table": "celery_ckpt.appdb.table",
    "chain": "celery_ckpt.canvas.chain",
    "chord": "celery_ckpt.canvas.groups",
    "count_runs": "celery_ckpt.ops.search",
    "file_digest": "celery_ckpt.files",
    "find_runs": "celery_ckpt.ops.search",
    "group": "celery_ckpt.canvas.groups",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
