"""Prunes runs on demand, and upgrades the store's schema."""

from collections.abc import Iterator, Sequence

from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.adapter.protocols import App
from celery_ckpt.maintenance.pruner import Pruner
from celery_ckpt.model.records import RunRecord
from celery_ckpt.model.states import RunState
from celery_ckpt.ops.queries import Filter, each_run
from celery_ckpt.store.backend import batches

PRUNABLE: tuple[RunState, ...] = ("SUCCESS", "IGNORED", "FAILURE", "REVOKED", "UNDONE")
MAX_RUNS = 1_000_000


class Pruning:
    """The runs that `prune` would remove.

    With no states, they are those whose retention has passed. Otherwise they have been in one of the states for
    `older_than` seconds.
    """

    def __init__(self, app: App, states: Sequence[RunState] = (), older_than: float = 0.0) -> None:
        self._app = app
        self._engine = engine_of(app)
        self._pruner = Pruner(self._engine)
        self._states = tuple(state for state in states if state in PRUNABLE)
        self._older_than = older_than
        self.ids: list[str] = []
        self.in_doubt: list[str] = []
        if not states:
            due = list(self._pruner.due(MAX_RUNS))
            needed = {
                run.id
                for some in batches(due)
                for run in self._engine.store.backend.records(some)
                if self._pruner.is_still_needed(run)
            }
            self.ids += [run_id for run_id in due if run_id not in needed]
        now = self._engine.store.backend.now()
        for run in each_run(self._engine, Filter(states=self._states, older_than=older_than)) if self._states else ():
            if self._is_old(run, now) and (run.is_prunable or run.doubts) and not self._pruner.is_still_needed(run):
                (self.in_doubt if run.doubts else self.ids).append(run.id)

    def run(self) -> Iterator[tuple[str, bool]]:
        """Prune the runs, and yield each id with whether it went. One that has moved since it was listed stays."""
        self._app.loader.import_default_modules()  # they make the engines of atomic blocks
        for run_id in self.ids:
            yield run_id, self._pruner.prune(run_id, self._is_old if self._states else self._pruner.is_due)

    def _is_old(self, run: RunRecord, now: float) -> bool:
        if run.state == "IGNORED" and not run.has_ended:
            return False
        return run.state in self._states and run.updated_at <= now - self._older_than


def upgrade(app: App) -> str:
    """Upgrade the store's schema, give each named database its table of pending runs, and return the version."""
    engine = engine_of(app)
    version = engine.store.backend.upgrade()
    for table in engine.databases.pending_tables():
        table.create()
    return version


def upgrade_script(app: App) -> str:
    """Return the SQL that `upgrade` would run."""
    return engine_of(app).store.backend.upgrade_script()
