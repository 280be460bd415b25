"""Defines `Trial`: one run in a sandbox, and what a test can assert of it."""

from typing import Any

from celery_ckpt.model.graph import tasks_of
from celery_ckpt.ops.run import Run
from celery_ckpt.testing.environment import Environment

_BREAKS = ("resume", "rewind", "rerun", "skip", "resolve", "accept_inputs", "undo", "redo")


class Trial:
    """One run in a sandbox. `run` is its `Run`, and `crash_point` says where it was crashed, if it was."""

    def __init__(self, environment: Environment, run_id: str) -> None:
        self.run = Run(run_id, environment.app)
        self.crash_point: str | None = None
        self._store = environment.engine.store
        self._began = 0  # the revision up to which its history is not this test's doing
        self._crashed = 0
        self._created_at = self._store.run_record(run_id).created_at

    @property
    def state(self) -> str:
        """The run's state."""
        return self.run.state

    def get(self) -> Any:
        """Return the run's result, or raise what `Run.get()` raises. Fail at once if the run has not ended."""
        __tracebackhide__ = True
        if not self.run.ready():
            raise AssertionError(f"The run is {self.state}: {self.run.status().reason}")
        return self.run.get()

    @property
    def ran(self) -> list[str]:
        """The name of each attempt's link, in order."""
        events = self._store.history(self.run.id)[self._began :]
        return [event.link or "" for event in events if event.action == "started"]

    @property
    def reused(self) -> list[str]:
        """The links that had committed before the last crash, resume or restore, and have not run since."""
        events = self._store.history(self.run.id)
        actions = [revision for revision, event in enumerate(events, 1) if event.action in _BREAKS]
        since = {
            event.link for event in events[max(self._began, self._crashed, *actions) :] if event.action == "started"
        }
        return [
            link.name
            for link in tasks_of(self._store.read(self.run.id).links)
            if link.committed and link.name not in since
        ]

    def assert_ran(self, *links: str) -> None:
        """Assert that these links, and no others, had an attempt."""
        __tracebackhide__ = True
        if set(links) != set(self.ran):
            raise AssertionError(f"The links that ran are {self.ran}, not {list(links)}.")

    def assert_reused(self, *links: str) -> None:
        """Assert that these links, and no others, were reused."""
        __tracebackhide__ = True
        if set(links) != set(self.reused):
            raise AssertionError(f"The links that were reused are {self.reused}, not {list(links)}.")

    def _revision(self) -> int:
        return self._store.run_record(self.run.id).revision
