"""Simulates a prefork worker around the product's own bootstep, request class and tracer."""

import os
from collections import defaultdict, deque
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import count
from types import SimpleNamespace

from billiard.einfo import ExceptionInfo
from celery import Celery
from celery.app.trace import build_tracer
from celery.exceptions import WorkerLostError
from celery.worker import state as worker_state

from celery_ckpt.adapter.apps import worker_engine
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.worker import request
from celery_ckpt.worker.bootsteps import Recovery
from simulator import tasks
from simulator.broker import Broker
from simulator.scheduler import Flag, Process
from simulator.world import World

_PREFETCH = 2  # messages for each child


def fresh_app(world: World, name: str) -> Celery:
    """Return the app as a process that has just started has it."""
    app = tasks.app_of(name)
    app.conf.update(ckpt_lease=world.scenario.lease, ckpt_resend_after=world.scenario.lease)
    vars(app).pop("_ckpt_engines", None)
    vars(app).pop("_ckpt_worker_engine", None)
    request._in_flight.pop(app, None)
    return app


class Worker:
    """A worker that is started again whenever it dies. To Celery's requests it is the consumer and the pool."""

    def __init__(self, world: World, broker: Broker, name: str) -> None:
        self.name = name
        self._world = world
        self._broker = broker
        self._news = Flag(world.scheduler)
        self._pids = count(1)
        self._pipe: tuple[int, ...] = ()
        broker.consumers.append(self._news)
        self._start()

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._children or self._unacknowledged)

    def close(self) -> None:
        for end in self._pipe:
            os.close(end)
        self._pipe = ()

    def shut_down(self) -> None:
        """Begin a warm shutdown, as a deploy does."""
        self.process.is_stopping = True
        self._news.set()

    def apply_async(self, trace: Callable, args: tuple, **callbacks: Callable) -> None:
        self._start_child(partial(trace, *deepcopy(args), app=self.process.app), callbacks)

    def _start(self) -> None:
        self._waiting: deque = deque()
        self._children = 0
        self._unacknowledged: list[dict] = []
        self.process = Process(self.name, fresh_app(self._world, self.name), self._died)
        self._world.scheduler.spawn(self.process, self.name, self._consume)

    def _died(self, seconds: float) -> None:
        self.close()
        while self._unacknowledged:
            self._broker.give_back(self._unacknowledged.pop(0))
        self._world.scheduler.call_later(0.1 + seconds, self._start)

    def _consume(self) -> None:
        process, app, concurrency = self.process, self.process.app, self._world.scenario.concurrency
        blueprint = SimpleNamespace(shutdown_complete=Flag(self._world.scheduler))
        worker = SimpleNamespace(app=app, pool_cls=Worker, blueprint=blueprint, time_limit=None, soft_time_limit=None)
        worker.hostname, worker.consumer = self.name, self._as_consumer()
        recovery = Recovery(worker)
        self._pipe = worker_engine(app).restore_watch._pipe
        recovery.start(worker)
        for name, task in app.tasks.items():
            if task.__trace__ is None:
                task.__trace__ = build_tracer(name, task, app.loader, self.name, app=app)
        strategies = {}
        while self._children or not process.is_stopping:
            self._news.clear()
            if process.is_stopping:
                request.in_flight_of(app).forget_waiting()
            elif self._waiting and self._children < concurrency:
                self._waiting.popleft().execute_using_pool(self)
                continue
            elif self._broker.queue and len(self._waiting) + self._children < _PREFETCH * concurrency:
                kept, message = self._broker.take()
                self._unacknowledged.append(kept)
                name = message.headers["task"]
                if name not in strategies:
                    strategies[name] = app.tasks[name].start_strategy(app, self._as_consumer())
                strategies[name](message, None, partial(self._settle, kept), partial(self._settle, kept), [])
                self._world.scheduler.sleep(0.0002)
                continue
            self._news.wait()
        self._died(1.0)
        self._world.scheduler.kill(*process.threads)

    def _as_consumer(self) -> SimpleNamespace:
        return SimpleNamespace(
            **dict.fromkeys(("event_dispatcher", "apply_eta_task", "_limit_task", "_limit_post_eta")),
            hostname=self.name,
            connection_errors=(),
            timer=SimpleNamespace(call_at=None),
            disable_rate_limits=True,
            task_buckets=defaultdict(None),
            on_task_request=self._waiting.append,
            pool=self,
            controller=SimpleNamespace(state=worker_state),
        )

    def _settle(self, message: dict, _logger: object, _errors: object, requeue: bool = False) -> None:
        self._unacknowledged[:] = [other for other in self._unacknowledged if other is not message]
        if requeue:
            self._broker.give_back(message)

    def _start_child(self, trace: Callable[[], tuple], callbacks: dict[str, Callable]) -> None:
        scheduler, process = self._world.scheduler, self.process

        def run() -> None:
            tasks.attempt.set(tasks.Attempt(scheduler.now))
            callbacks["accept_callback"](next(self._pids), scheduler.now)
            callbacks["callback"](trace())
            ended()

        def lost() -> None:
            try:
                raise WorkerLostError("Worker exited prematurely: signal 9 (SIGKILL).")
            except WorkerLostError:
                callbacks["error_callback"](ExceptionInfo())
            ended()

        def ended() -> None:
            self._children -= 1
            self._news.set()

        self._children += 1
        child = scheduler.spawn(process, self.name, run)
        child.link = _link_of(trace.args[2])
        child.on_death = lambda: scheduler.spawn(process, self.name, lost, after=0.05)


def _link_of(headers: dict) -> str:
    """Name a message's run and link. A lone task has no run yet."""
    if HEADER not in headers:
        return f" {headers['task']}"
    ticket = Ticket.decode(headers[HEADER])
    return f"{ticket.run if ticket.run.startswith('r') else ''} {ticket.link}"
