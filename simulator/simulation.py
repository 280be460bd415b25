"""Plays one scenario on a store, and returns its history."""

from dataclasses import replace
from functools import partial

from celery_ckpt import Run
from celery_ckpt.model.records import RunRecord
from celery_ckpt.ops import restores
from celery_ckpt.store.store import Store
from simulator import patches, tasks
from simulator.broker import Broker
from simulator.history import FinalLink, FinalRun, History
from simulator.operators import Operator, look_at
from simulator.receivers import Bank, Books, Ledger
from simulator.sampling import sample
from simulator.scenario import CHANGES, Event, Scenario, is_under
from simulator.scheduler import Thread
from simulator.senders import Databases, PendingRuns, Sender
from simulator.stores import SimulatedStore
from simulator.workers import Worker
from simulator.world import World

TICK = 4.0
# A run that has not come to rest this long after the last fault could be drawn has hung.
DEADLINE = 1200.0


def simulate(scenario: Scenario, store: SimulatedStore) -> tuple[Scenario, History]:
    """Return the scenario with the faults that struck written out, so that it can be replayed, and its history."""
    world = World(scenario)
    ledger = Ledger(world)
    services = tasks.Services(world, Broker(world), Bank(world, ledger), Books(world, ledger))
    store.reset(world.scheduler, world.faults)
    pending = PendingRuns(world)
    databases = Databases(services.books, [pending] if any(job.within for job in scenario.jobs.values()) else [])
    with patches.connected(services, store, databases):
        _Simulation(world, store, services.broker, ledger, pending).play()
    return replace(scenario, faults=world.faults.struck, rate=0.0), world.history


class _Simulation:
    def __init__(
        self, world: World, store: SimulatedStore, broker: Broker, ledger: Ledger, pending: PendingRuns
    ) -> None:
        self._world, self._store, self._broker, self._ledger = world, store, broker, ledger
        self._workers = [Worker(world, broker, f"worker{n + 1}") for n in range(world.scenario.workers)]
        self._operators = [Operator(world, ledger, f"operator{n}", self._is_running) for n in (1, 2)]
        self._pending = pending
        self._senders = {run: Sender(world, pending, run) for run, job in world.scenario.jobs.items() if job.within}
        self._is_going_back = self._is_over = False
        world.faults.handlers |= {
            "shutdown": self._shut_down,
            "store outage": self._outage,
            "store refuses": lambda seconds: self._refuse(None, seconds),
            "run refused": lambda seconds: self._refuse(world.scheduler.current.link.partition(" ")[0], seconds),
            "store goes back": self._copy,
        }
        world.faults.can_strike["store goes back"] = lambda: not self._is_going_back

    def play(self) -> None:
        world, scheduler = self._world, self._world.scheduler
        for run, job in world.scenario.jobs.items():
            if job.within:
                self._senders[run].send(job.at)
            else:
                self._operators[0].send(run, job.at)
        for event in world.scenario.events:
            scheduler.call_later(event.at, partial(self._happen, event))
        scheduler.call_later(TICK, self._tick)
        try:
            scheduler.run(lambda: self._is_over)
        finally:
            for worker in self._workers:
                worker.close()

    def _happen(self, event: Event) -> None:
        operator = self._operators[event.pick % 2]
        if event.kind == "send again" and event.run in self._senders:
            self._senders[event.run].send()
        elif event.kind not in CHANGES:
            operator.act(event)
        elif (name := self._world.change_list(event)) and self._world.scenario.jobs[event.run].attended:
            operator.reread(event.run, name)

    def _tick(self) -> None:
        """Page the operators for each run that needs them, and end the simulation once all is at rest."""
        world = self._world
        runs = {run.id: run for run in Store(self._store.backend).runs(None, 1000)}
        for run in runs.values() if world.scenario.is_night else ():
            if self._is_ours(run.id):
                sample(world, run)
        unfinished = [name for name in (*runs, *world.scenario.jobs) if not self._is_settled(runs.get(name))]
        is_over = not unfinished and self._is_quiet()
        if is_over or world.scheduler.now > world.scenario.faults_end_at + DEADLINE or world.recorded("error"):
            self._end(runs, unfinished)
            return
        for name in dict.fromkeys(unfinished):
            self._page(name, runs.get(name))
        world.scheduler.call_later(TICK, self._tick)

    def _page(self, name: str, run: RunRecord | None) -> None:
        if run is None and name in self._senders:
            self._senders[name].send_unless_committed()
        elif run is None:
            self._operators[0].send(name)
        elif not self._is_ours(name):
            if run.state in ("FAILURE", "PARKED"):
                self._operators[0].resume_other(name)
        elif not self._waits_for_morning(name) and (
            run.cancelled
            or run.doubts
            or run.undo
            or run.tolerated
            or any(map(run.tally.get, ("PARKED", "FAILURE", "IGNORED", "WAITING")))
        ):
            for operator in self._operators:
                operator.attend(name)

    def _waits_for_morning(self, run: str) -> bool:
        scenario = self._world.scenario
        return scenario.jobs[run.partition(".")[0]].overnight and self._world.scheduler.now < scenario.morning

    def _is_ours(self, run: str) -> bool:
        """Return whether a run is one of the scenario's, or a child of one."""
        return run.partition(".")[0] in self._world.scenario.jobs

    def _is_settled(self, run: RunRecord | None) -> bool:
        if run is None or any(notice.kind != "deadline" for notice in run.notices):
            return False
        job = self._world.scenario.jobs.get(run.id)
        is_waiting = run.tally["WAITING"] and not run.halted  # as a failed link's sibling may be
        if run.undo == "asked" and run.parent_link:  # which no order to its parent starts again
            return False
        if run.parent_link and not (run.is_live or run.doubts or is_waiting or run.state == "PARKED"):
            return run.state == "SUCCESS" or ((run.undo is None or run.state == "UNDONE") and not self._is_awaited(run))
        if run.state == "SUCCESS" and run.tolerated and self._world.scheduler.now < self._world.scenario.faults_end_at:
            return False
        if job is None or (job.attended and not any(run.id in operator.abandoned for operator in self._operators)):
            return run.state == "SUCCESS"
        return run.state not in ("STARTED", "WAITING") and (
            run.cancelled or bool(run.checks) or not run.tally["WAITING"]
        )

    def _is_awaited(self, child: RunRecord) -> bool:
        """Return whether a parent has stopped for want of this child, which a person must then start again."""
        store = Store(self._store.backend)
        for parent in store.backend.records([child.parent_run]):
            links = store.read(parent.id, [child.parent_link]).links
            stopped = (link for link in links if link.state in ("FAILURE", "PARKED"))
            return any(not link.is_tolerated for link in stopped) and parent.undo is None
        return False

    def _is_quiet(self) -> bool:
        """Return whether nothing is left that could still change a run or make a payment."""
        world = self._world
        return (
            all(event.at < world.scheduler.now for event in world.scenario.events)
            and all(worker.is_idle for worker in self._workers)
            and not any(one.process.threads for one in (*self._operators, *self._senders.values()))
            and not self._pending.committed
            and not (self._broker.queue or self._broker.delayed or self._ledger.in_flight or self._is_going_back)
        )

    def _end(self, runs: dict[str, RunRecord], unfinished: list[str]) -> None:
        history, app = self._world.history, self._operators[0].process.app
        for name in self._world.scenario.jobs.keys() & runs.keys():
            status, paths = look_at(Run(name, app))
            links = (
                FinalLink(one.name, paths[one.name], one.task_id, one.state, one.skipped, one.parked_by, one.error)
                for one in status.links
            )
            entries = Run(name, app).history()
            events = ((event.action, event.link, event.attempt) for event in entries)
            resent = sum(event.why == "it was sent again" for event in entries)
            bulk = tuple(filter(None, (event.request_id for event in Store(self._store.backend).history(name))))
            history.runs[name] = FinalRun(status.state, status.reason, tuple(links), tuple(events), resent, bulk)
        for name in unfinished:
            status = Run(name, app).status() if name in runs else None
            history.unfinished[name] = f"{status.state}: {status.reason}" if status else "not stored"
        if self._pending.committed and not unfinished:
            history.unfinished["a row"] = "pending"
        self._is_over = True

    def _is_running(self, path: str) -> bool:
        children = (thread for worker in self._workers for thread in worker.process.threads)
        return any(
            is_under(one, path)
            for child in children
            if _in_task(child)
            for one in child.gr_context[tasks.attempt].paths
        )

    def _shut_down(self, _seconds: float) -> None:
        process = self._world.scheduler.current.process
        next(worker for worker in self._workers if worker.process is process).shut_down()

    def _outage(self, seconds: float) -> None:
        self._store.down_until = max(self._store.down_until, self._world.scheduler.now + seconds)

    def _refuse(self, run: str | None, seconds: float) -> None:
        self._store.refuses_until[run] = self._world.scheduler.now + seconds

    def _copy(self, seconds: float) -> None:
        """Take the copy that the store will go back to, as a replica that falls behind from now on."""
        if not self._is_going_back:
            self._is_going_back, scheduler = True, self._world.scheduler
            scheduler.call_later(0.0, lambda: scheduler.call_later(seconds, partial(self._go_back, *self._backup())))

    def _backup(self) -> tuple[object, float, set[str]]:
        stored = {run.id for run in Store(self._store.backend).runs(None, 1000)}
        return self._store.copy(), self._world.scheduler.now, stored

    def _go_back(self, copy: object, to: float, stored: set[str]) -> None:
        """Take the store down, and a second later bring up the copy, marked as the runbook says."""

        def come_up() -> None:
            self._store.restore(copy)
            self._store.restores += 1
            restores.set_mark(self._operators[0].process.app)
            self._world.record("went back", "", to=to, lost=sorted(self._world.scenario.jobs.keys() - stored))
            # The runbook says to look again: attempt numbers have gone back with the store.
            for operator in self._operators:
                self._world.scheduler.kill(*operator.process.threads)
            self._is_going_back = False

        self._outage(1.001)
        self._world.scheduler.call_later(1.0, come_up)


def _in_task(thread: Thread) -> bool:
    return not thread.is_killed and thread.gr_context is not None and tasks.attempt in thread.gr_context
