"""Publishes links as ordinary Celery messages, and copies a run's outcome to the result backend."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from celery.app.task import Context
from celery.exceptions import SoftTimeLimitExceeded
from kombu.exceptions import EncodeError, OperationalError

from celery_ckpt.bridge import compat, shutdown
from celery_ckpt.bridge.conclusion import conclusion, withheld
from celery_ckpt.bridge.messages import Composer
from celery_ckpt.bridge.notices import Notifier
from celery_ckpt.engine.core import BrokerUnavailable, Expired, Part, Unsendable
from celery_ckpt.errors import StoreUnavailable, UnstorableValue
from celery_ckpt.model.records import Notice
from celery_ckpt.model.requests import Dispatch
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.payload.codec import WITHHELD, Codec
from celery_ckpt.store.store import Store


class _Routed:
    """Stands in for the app's router, which has been asked already."""

    @staticmethod
    def route(options: dict[str, Any], *_: Any) -> dict[str, Any]:
        return options


class CeleryCourier:
    interruptions: tuple[type[Exception], ...] = (SoftTimeLimitExceeded,)
    eager = False
    skips_sleeps = False

    def __init__(self, app: Any, store: Store, codec: Codec) -> None:
        self._app = app
        self._store = store
        self._codec = codec
        self.composer = Composer(app, store, codec)
        self._notifier = Notifier(app, store, codec, eager=self.eager)

    def publish(self, dispatch: Dispatch, ticket: Ticket) -> Ticket:
        try:
            ticket, message = self.composer.compose(dispatch, ticket)
        except (Expired, StoreUnavailable, SoftTimeLimitExceeded):
            raise
        except Exception as error:
            raise Unsendable from error
        try:
            self._app.send_task(dispatch.link.task, router=_Routed, ignore_result=True, add_to_parent=False, **message)
        except (EncodeError, TypeError, ValueError, LookupError) as error:
            raise Unsendable from error
        except OperationalError as error:
            # Kombu also raises this when the broker refuses one message, which must not hold up the rest.
            if not self._broker_answers():
                raise BrokerUnavailable(str(error)) from error
            raise
        return ticket

    def _broker_answers(self) -> bool:
        with suppress(Exception), self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            return True
        return False

    def shutting_down(self) -> bool:
        return not self.eager and (shutdown.has_begun() or compat.told_to_stop())

    def drive(self, run_id: str) -> None:
        """Workers do."""

    def parts_of(self, run_id: str, notice: Notice, *, in_pool: bool) -> Sequence[Part] | None:
        return self._notifier.parts_of(run_id, notice, in_pool=in_pool or self.eager)

    def announce(self, run_id: str) -> int:
        found = conclusion(self._store, self._codec, run_id)
        request = Context(id=run_id, reply_to=found.run.reply_to, correlation_id=run_id)
        backend = self._app.backend
        if found.error is not None:
            # A caller of `AsyncResult.get()` waits for one of Celery's own final states.
            state = "REVOKED" if found.run.state == "REVOKED" else "FAILURE"
            hidden = self._codec.cipher and state == "FAILURE"
            error, traceback = (withheld(found.error), None) if hidden else (found.error, found.traceback)
            backend.store_result(run_id, error, state, traceback=traceback, request=request)
        else:
            hidden = found.run.state == "SUCCESS" and (self._codec.cipher or found.large)
            try:
                backend.store_result(run_id, WITHHELD if hidden else found.value, found.run.state, request=request)
            except EncodeError as error:
                problem = UnstorableValue(f"It succeeded, but {error}. Read it with Run.get().", run_id=run_id)
                backend.store_result(run_id, problem, "FAILURE", request=request)
        return found.run.state_revision
