"""Implements the `ckpt_sandbox` fixture."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from celery import Signature

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.protocols import App
from celery_ckpt.canvas import submit
from celery_ckpt.canvas.chain import chain_under_test
from celery_ckpt.engine import faults, outbox
from celery_ckpt.engine.attempt import claim, new_claim
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidAction
from celery_ckpt.model import actions
from celery_ckpt.model.commands import Outcome
from celery_ckpt.model.records import Event
from celery_ckpt.ops import transfer
from celery_ckpt.payload.versions import result_metadata
from celery_ckpt.settings import TaskOptions
from celery_ckpt.testing.environment import Environment
from celery_ckpt.testing.trial import Trial

_POINTS = {
    "after_claim": "after the claim of",
    "after_body": "after the body, before the commit, of",
    "after_raise": "after the body has raised, before that is recorded, in",
    "after_commit": "after the commit of",
    "after_publish": "after sending what follows",
    "before_renewal": "before running again",
    "after_intent": "after recording the intent of",
    "in_transaction": "before the transaction commits in",
    "after_work": "after the work, before the record, of",
    "after_record": "after the record of",
}


class _Crash(BaseException):
    pass


class Sandbox:
    """Runs chains on the real engine in the test's process, and crashes them at every point that a worker could.

    for trial in ckpt_sandbox.crash_points(lambda: chain(fetch.s(), pay.s())):
        assert trial.get() == "paid"
    """

    def __init__(self, app: App) -> None:
        self.crash_point: str | None = None
        self._app = app
        self._environments: dict[int, Environment] = {}
        self._reached: list[str] = []
        self._victim: tuple[int, Environment, Trial] | None = None
        self._environment(app)
        faults.hooks.append(self._on_fault_point)

    def close(self) -> None:
        """Give each app its own settings and store back. The fixture calls this."""
        faults.hooks.remove(self._on_fault_point)
        for environment in self._environments.values():
            environment.close()

    def run(
        self,
        canvas: Signature,
        *,
        run_id: str | None = None,
        start_at: str | None = None,
        results: Mapping[str, Any] | None = None,
        twice: bool = False,
    ) -> Trial:
        """Run a chain until it ends, stops, sleeps or waits for a signal, and return its `Trial`.

        With `start_at`, the links before that one count as committed, with the `results` given by name. With `twice`,
        every message is delivered twice.
        """
        if results and start_at is None:
            raise TypeError("`results` are those of the links before `start_at`. Pass that too.")
        environment, trial = self._submit(canvas, run_id)
        if start_at is not None:
            _commit_links_before(environment.app, environment.engine, trial.run.id, start_at, results or {})
            trial._began = trial._revision()
        environment.publisher.twice = twice
        environment.run_until_blocked(trial.run.id, through_sleeps=False)
        return trial

    def crash_points(
        self, make: Callable[[], Signature], *, then: Callable[[Trial], object] | None = None
    ) -> Iterator[Trial]:
        """Run `make()` undisturbed, then once for each point where its process could die. Yields each, recovered.

        Sleeps pass at once. `then` is called when a run first stops or waits, to signal it or resume it.
        """
        undisturbed = self._trial(make, then, None)
        points = len(self._reached)
        yield undisturbed
        for position in range(points):
            yield self._trial(make, then, position)
        self.crash_point = None

    def advance(self, duration: float | timedelta) -> None:
        """Move the store's clock, and run what falls due. `time.time()` does not move."""
        for environment in self._environments.values():
            environment.move_clock(duration.total_seconds() if isinstance(duration, timedelta) else duration)
            for run in environment.runs():
                environment.run_until_blocked(run.id, through_sleeps=False)

    def restore(self, path: str | os.PathLike[str], run_id: str | None = None) -> Trial:
        """Load a file from `celery ckpt export`. Its run stands as it did: resume it, signal it or `advance`."""
        environment = self._environment(self._app)
        with open(path, "rb") as file:
            ids = [found for found, _ in transfer.import_runs(environment.app, file)]
        if run_id not in ids and (run_id is not None or len(ids) != 1):
            raise LookupError(f"{path} holds the runs {ids[:20]}. Pass one of them as run_id.")
        environment.end_leases()
        trial = Trial(environment, run_id or ids[0])
        trial._began = trial._revision()
        return trial

    def _trial(
        self, make: Callable[[], Signature], then: Callable[[Trial], object] | None, position: int | None
    ) -> Trial:
        self.crash_point = None
        environment, trial = self._submit(make(), str(uuid.uuid4()))
        self._reached.clear()
        self._victim = None if position is None else (position, environment, trial)
        try:
            self._through_a_crash(environment, trial)
            if then and trial.state != "SUCCESS":
                with suppress(_Crash):
                    then(trial)
                self._through_a_crash(environment, trial)
            if self._victim:
                raise AssertionError(
                    "This run was shorter than the undisturbed one, and never met its crash point. "
                    "Have your function reset all that the tasks remember."
                )
        finally:
            self._victim = None
        return trial

    def _through_a_crash(self, environment: Environment, trial: Trial) -> None:
        with suppress(_Crash):
            environment.run_until_blocked(trial.run.id, through_sleeps=True)
        # The runs that it started may have died with it.
        for run in [run for run in environment.runs() if run.created_at >= trial._created_at and not run.is_prunable]:
            environment.run_until_blocked(run.id, through_sleeps=True)

    def _on_fault_point(self, point: str, run_id: str, link: str, boundary: str | None) -> None:
        where = f"link {link!r}" if boundary is None else f"{boundary!r} in link {link!r}"
        self._reached.append(f"{_POINTS[point]} {where}")
        if self._victim and self._victim[0] == len(self._reached) - 1:
            (_, environment, trial), self._victim = self._victim, None
            self.crash_point = trial.crash_point = self._reached[-1]
            # First, so that the body's `finally` blocks can record nothing, as after a real kill.
            environment.end_leases()
            trial._crashed = trial._revision()
            raise _Crash

    def _submit(self, canvas: Signature, run_id: str | None) -> tuple[Environment, Trial]:
        ours = chain_under_test(canvas)
        environment = self._environment(ours.app)
        with environment.paused():
            prepared = submit.Prepared(environment.app, ours.clone(run_id=run_id))
            prepared.start()
        return environment, Trial(environment, prepared.run.id)

    def _environment(self, app: App) -> Environment:
        if id(app.conf) not in self._environments:  # the app may be a proxy
            self._environments[id(app.conf)] = Environment(compat.app_behind(app))
        return self._environments[id(app.conf)]


def _commit_links_before(app: App, engine: Engine, run_id: str, name: str, results: Mapping[str, Any]) -> None:
    snapshot = engine.store.read(run_id)
    before = set(actions.find_link(snapshot, name).plan.after)
    for link in reversed(snapshot.links):
        before |= set(link.plan.after) if link.name in before else set()
    if stray := results.keys() - before:
        raise InvalidAction(f"`results` has {min(stray)!r}, which does not come before it.", run_id=run_id, link=name)
    for planned in (link for link in snapshot.links if link.name in before and link.plan.kind != "join"):
        [link] = engine.store.read(run_id, [planned.name]).links
        ticket = outbox.ticket_for(engine, run_id, link, snapshot.now)
        attempt = claim(engine, new_claim(engine, ticket, "test", "test", TaskOptions(), has_run=True))
        assert attempt is not None
        stored = None
        if link.name in results:
            serializer = getattr(app.tasks.get(link.plan.task), "serializer", app.conf.task_serializer)
            metadata = result_metadata(engine.catalog, link.plan.task, attempt.link, attempt.now())
            stored = engine.codec.encode(results[link.name], serializer, **metadata)[0]
        # With no result, a link that asks for it parks, and does not go on with a guess.
        outcome = Outcome(state="SUCCESS", event=Event("committed", "test"), result=stored)
        engine.store.complete(run_id, link.name, attempt.token, outcome, 0)
