"""Follows a link's message in the worker's main process, which outlives the child that runs it."""

import time
import weakref
from contextlib import suppress

from celery.exceptions import Terminated, TimeLimitExceeded, WorkerLostError
from kombu import serialization

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.context import DELIVERY
from celery_ckpt.adapter.messages import ticket_text
from celery_ckpt.adapter.protocols import App, Task
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.maintenance.inflight import InFlight, InFlightMessage, RequestEvent
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.worker import lone
from celery_ckpt.worker.fuse import LIMITED

HOLDER = "ckpt_holder"
RUN_REVOKED = "ckpt_run_revoked"
MONITORED = "ckpt_monitored"
GIVEN_UP = "ckpt_given_up"

_in_flight: "weakref.WeakKeyDictionary[App, InFlight]" = weakref.WeakKeyDictionary()
# Only for the consumer's own thread.
requests: "weakref.WeakSet[LinkRequest]" = weakref.WeakSet()


def in_flight_of(app: App) -> InFlight:
    """Return the record of the messages that the app's worker holds."""
    return _in_flight.get(app) or _in_flight.setdefault(app, InFlight())


def _has_time_limit(task: Task) -> bool:
    return bool(task.time_limit or task.soft_time_limit)


class LinkRequest(compat.WorkerRequest):
    """A link's message in the main process. It notes crashes, timeouts and revokes.

    These methods run on the event loop, so they leave all writing to the heartbeat thread.
    """

    _in_flight_message: InFlightMessage | None = None

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self._in_flight = in_flight_of(self.app)
        self._received_at = time.monotonic()
        self.lone = False
        self.request_dict[MONITORED] = self.task.send_events and compat.sends_task_events(self.eventer)
        with suppress(UnreadableValue):  # the tracer reports it
            self._in_flight_message = self._in_flight.add(*self._tickets())
            self.request_dict[HOLDER] = self._in_flight_message.holder
            if self._in_flight_message.tickets[0].fuse:
                self._allow_fusing()
            requests.add(self)
            # For a request that Celery discards with no call to any method.
            self._release = weakref.finalize(self, self._in_flight.release, self._in_flight_message.holder)

    def _allow_fusing(self) -> None:
        # The pool would hold this message's time limit against all the links together.
        if not (self._in_flight.time_limited or any(self.time_limits) or _has_time_limit(self.task)):
            tasks = self.app.tasks.items()
            self.request_dict[LIMITED] = [name for name, task in tasks if task.rate_limit or _has_time_limit(task)]

    def _tickets(self) -> tuple[Ticket, ...]:
        text = ticket_text(self.request_dict, self._callbacks())
        if text is not None:
            self._forget_canvas()
            return (Ticket.decode(text),)
        self.lone = True
        delivery = self.request_dict[DELIVERY] = lone.delivery_of(self.request_dict, self.message.body)
        self.request_dict["ckpt_serializer"] = serialization.registry.type_to_name.get(self.message.content_type)
        return lone.tickets_for(self.task.name, self.request_dict, delivery)

    def _before_success(self, sent: compat.Sent | None) -> None:
        if self._in_flight_message:
            self._release()
        if sent:
            self._in_flight.sent.append(sent)

    @property
    def is_resent(self) -> bool:
        """Whether the store sends the message again if it is lost. It does not for a link that was planned as plain."""
        return not self.lone and HEADER in self.request_dict

    def waited_for(self) -> float:
        """Return how long the message has waited for a slot, with the broker waiting for its acknowledgement."""
        waiting = self._in_flight_message and self._in_flight_message.waiting and not self.acknowledged and not self.eta
        return time.monotonic() - self._received_at if waiting else 0.0

    def let_go(self) -> None:
        """Acknowledge the waiting message, which the store or a copy now stands for.

        A link keeps its turn here, since only one message can claim it. A lone task does not: by then its copy may have
        run, and that run may have been pruned.
        """
        self.acknowledge()
        self.request_dict[GIVEN_UP] = not self.is_resent
        if self._in_flight_message:
            self._in_flight_message.waiting = False

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        """Note which child has begun the task."""
        if self._in_flight_message:
            self._in_flight_message.waiting = False
            self._in_flight_message.pid = pid
            # From here on the store fires them. A lone task that is revoked before this is left to Celery.
            self._forget_canvas()
        super().on_accepted(pid, time_accepted)

    def revoked(self) -> bool:
        """Return whether the task is revoked or expired, and have its run cancelled if so."""
        if self.request_dict.get(GIVEN_UP):  # the tracer drops it, and Celery would fail its chord
            return False
        if self._in_flight_message and not self.lone and compat.is_revoked(self._in_flight_message.tickets[0].run):
            # By `AsyncResult(run.id).revoke()`. No task has that id, so Celery would run them all.
            self.request_dict[RUN_REVOKED] = True
        revoked = bool(super().revoked())
        if revoked:
            self._report(self.hostname, revoked=True)
        return revoked

    def terminate(self, pool: object, signal: int | str | None = None) -> None:
        """Have the run cancelled, and terminate the task."""
        if self._in_flight_message:
            self._in_flight.events.append(
                RequestEvent(self._in_flight_message, self.hostname, revoked=True, terminated=True)
            )
        super().terminate(pool, signal)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """Report a hard time limit, which kills the child before it can commit."""
        if not soft:
            self._report("its hard time limit passed", timeout=TimeLimitExceeded(timeout))
        super().on_timeout(soft, timeout)

    def on_failure(
        self, exc_info: compat.FailureInfo, send_failed_event: bool = True, return_ok: bool = False
    ) -> object:
        """Report a child that died or timed out, and keep Celery from failing a link that will be recovered."""
        error = compat.error_of(exc_info)
        if self._in_flight_message and not return_ok:
            if isinstance(error, TimeLimitExceeded):
                self._report("its hard time limit passed", timeout=error)
            else:
                self._report("its task was terminated" if isinstance(error, Terminated) else repr(error))
            if isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt):
                # The link is recovered from the store. Celery would mark it failed, or send it again.
                # A lone task may not have reached the store, so its message is kept if the task asks for that.
                exc_info = compat.ignore_info(
                    requeue=self.lone and self.task.acks_late and self.task.reject_on_worker_lost
                )
        return super().on_failure(exc_info, send_failed_event=send_failed_event, return_ok=return_ok)

    def _report(self, cause: str, *, timeout: BaseException | None = None, revoked: bool = False) -> None:
        if self._in_flight_message and self._release.alive:
            self._in_flight_message.waiting = False
            self._in_flight.events.append(RequestEvent(self._in_flight_message, cause, timeout, revoked))
            self._release()
