"""Publishes links as ordinary Celery messages, and copies a run's outcome to the result backend."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery.app.routes import MapRoute
from celery.app.task import Context
from celery.exceptions import SoftTimeLimitExceeded
from kombu import serialization
from kombu.exceptions import EncodeError, OperationalError

from celery_ckpt.bridge import compat
from celery_ckpt.bridge.conclusion import conclusion
from celery_ckpt.bridge.options import ROUTING, LinkOptions
from celery_ckpt.engine.core import BrokerUnavailable, Unsendable, arguments
from celery_ckpt.errors import StoreUnavailable, UnreadableValue, UnstorableValue
from celery_ckpt.model.requests import Dispatch
from celery_ckpt.model.ticket import HEADER, Ticket
from celery_ckpt.payload.codec import Codec
from celery_ckpt.store.store import Store


class _Routed:
    """Stands in for the app's router, which has been asked already."""

    @staticmethod
    def route(options: dict[str, Any], *_: Any) -> dict[str, Any]:
        return options


class CeleryCourier:
    interruptions: tuple[type[Exception], ...] = (SoftTimeLimitExceeded,)

    def __init__(self, app: Any, store: Store, codec: Codec) -> None:
        self._app = app
        self._store = store
        self._codec = codec

    def publish(self, dispatch: Dispatch, ticket: Ticket) -> Ticket:
        try:
            ticket, message = self._message(dispatch, ticket)
        except (StoreUnavailable, SoftTimeLimitExceeded):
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

    def _message(self, dispatch: Dispatch, ticket: Ticket) -> tuple[Ticket, dict[str, Any]]:
        link = dispatch.link
        task = self._app.tasks.get(link.task)
        stored = LinkOptions.of(link)
        options = (compat.task_defaults(task) if task else stored.defaults) | stored.given
        args, kwargs = self._small_arguments(dispatch, options)
        if task and "shadow" not in options and "argsrepr" not in options:
            options["shadow"] = task.shadow_name(args, kwargs, options)

        router, routed_by = self._app.amqp.router, (args, kwargs)
        if "argsrepr" in options and not all(isinstance(route, MapRoute) for route in router.routes):
            routed_by = arguments(self._codec, self._store.inputs(dispatch.run_id, link))
        options = router.route(options, link.task, *routed_by, task)
        if link.lane and link.lane != _lane(options):
            # It goes where its first message went, though this process would route it elsewhere.
            options = router.expand_destination(options | dict(zip(ROUTING, json.loads(link.lane), strict=True)))
        ticket = replace(ticket, lane=_lane(options))
        Ticket.decode(ticket.encode())  # what a worker would drop is not sent

        # It is sent as ignored, or this process would subscribe to a result that it never reads.
        # The header then puts the link's own wish back for the worker.
        ignore_result = options.pop("ignore_result", task.ignore_result if task else None)
        return ticket, options | {
            "args": args,
            "kwargs": kwargs,
            "headers": options.get("headers", {}) | {HEADER: ticket.encode(), "ignore_result": ignore_result},
            "task_id": link.task_id,
            "root_id": dispatch.root_id,
            "parent_id": dispatch.parent_id,
            "retries": link.retries,
            "task_type": task,
        }

    def _broker_answers(self) -> bool:
        with suppress(Exception), self._app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            return True
        return False

    def _small_arguments(self, dispatch: Dispatch, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """A copy for monitors. The worker takes the real ones from the store."""
        if dispatch.inputs is not None:
            with suppress(UnreadableValue, EncodeError):
                found = arguments(self._codec, dispatch.inputs)
                # The link before may have used a serializer that knows more types.
                serialization.dumps(found, options.get("serializer"))
                return found
        options.setdefault("argsrepr", "(<in the store>)")
        return [], {}

    def announce(self, run_id: str) -> int:
        found = conclusion(self._store, self._codec, run_id)
        request = Context(id=run_id, reply_to=found.run.reply_to, correlation_id=run_id)
        backend = self._app.backend
        if found.error is not None:
            # A caller of `AsyncResult.get()` waits for one of Celery's own final states.
            state = "REVOKED" if found.run.state == "REVOKED" else "FAILURE"
            backend.store_result(run_id, found.error, state, traceback=found.traceback, request=request)
        else:
            try:
                backend.store_result(run_id, found.value, found.run.state, request=request)
            except EncodeError as error:
                problem = UnstorableValue(f"It succeeded, but {error}. Read it with Run.get().", run_id=run_id)
                backend.store_result(run_id, problem, "FAILURE", request=request)
        return found.run.state_revision


def _lane(options: dict[str, Any]) -> str:
    route = [getattr(options.get(name), "name", options.get(name)) for name in ROUTING]
    return json.dumps(route, separators=(",", ":"))
