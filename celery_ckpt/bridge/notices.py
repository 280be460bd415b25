"""Fires callbacks, errbacks and continuations, each from what the store says and not from a worker's memory."""

from collections.abc import Mapping
from typing import Any

from celery_ckpt.bridge import compat
from celery_ckpt.bridge.conclusion import conclusion
from celery_ckpt.bridge.continuations import as_request, stable
from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine.core import arguments, decoded
from celery_ckpt.errors import UnreadableValue
from celery_ckpt.model.records import Event, Notice
from celery_ckpt.payload.codec import Codec
from celery_ckpt.payload.failures import Failure
from celery_ckpt.store.store import Store


class Notifier:
    def __init__(self, app: Any, store: Store, codec: Codec, *, eager: bool) -> None:
        self._app = app
        self._store = store
        self._codec = codec
        self._eager = eager

    def give(self, run_id: str, notice: Notice) -> bool:
        seed = f"{self._store.identity()}/{run_id}/{notice.revision}/{notice.kind}/{notice.subject}"
        if notice.kind in ("success", "stop"):
            return self._continue(run_id, notice, seed)
        if notice.kind == "callbacks":
            self._callbacks(run_id, notice.subject, seed)
        elif notice.kind == "errbacks":
            events = self._store.history(run_id, range(notice.revision, notice.revision + 1))
            self._errbacks(run_id, events, "errbacks", seed)
        else:
            latest = {event.link: event for event in self._store.history(run_id, range(1, notice.revision + 1))}
            self._errbacks(run_id, [e for e in latest.values() if e.state == "FAILURE"], "shared_errbacks", seed)
        return True

    def _callbacks(self, run_id: str, name: str, seed: str) -> None:
        result = self._store.result(run_id, name)
        seen = self._store.read(run_id, [name])
        # After a rewind there is no result to give. They fire when the link commits again.
        for link in (link for link in seen.links if link.state == "SUCCESS" and result != b""):
            fields = {"id": link.task_id, "root_id": seen.run.root_id, "callbacks": LinkOptions.of(link).callbacks}
            request = as_request(self._app, fields, seed, eager=self._eager)
            for callback in request.callbacks:
                self._send(callback, decoded(self._codec, result), request)

    def _errbacks(self, run_id: str, failures: list[Event], which: str, seed: str) -> None:
        by_name = {event.link or "": event for event in failures}
        seen = self._store.read(run_id, by_name)
        fired: list[Any] = []
        for link in seen.links:
            errbacks = [errback for errback in getattr(LinkOptions.of(link), which) if errback not in fired]
            if not errbacks:
                continue
            fired += errbacks
            event = by_name[link.name]
            fields = {"id": event.task_id, "task": link.task, "root_id": seen.run.root_id, "errbacks": errbacks}
            request = as_request(self._app, fields, f"{seed}/{link.name}", eager=self._eager)
            try:
                request.args, request.kwargs = arguments(self._codec, self._store.inputs(run_id, link))
            except UnreadableValue:
                request.args = None
            failure = Failure.decode(event.error or b"")
            error = failure.rebuilt(run_id, link.name)
            if not self._eager:
                # An errback that takes only the task's id looks the error up there.
                self._app.backend.store_result(
                    request.id, error, "FAILURE", traceback=failure.traceback, request=request
                )
            compat.call_errbacks(self._app, request, error, failure.traceback)

    def _continue(self, run_id: str, notice: Notice, seed: str) -> bool:
        fields = self._codec.decode(self._store.values(run_id, "continuation", [notice.subject])[notice.subject])
        request = as_request(self._app, fields, seed, eager=self._eager)
        task = self._app.tasks.get(request.get("task"))
        backend, keep = (task or self._app).backend, not (request.ignore_result or self._eager)
        found = conclusion(self._store, self._codec, run_id)
        if notice.kind == "stop":
            self._stop(run_id, notice, backend, request, keep or bool(task and task.store_errors_even_if_ignored))
            return True
        if found.run.state != "SUCCESS" or found.error:
            return False  # rewound before this was given
        for callback in request.callbacks:
            self._send(callback, found.value, request)
        if request.chain and found.run.ended_by is None:
            *rest, following = request.chain
            self._send(stable(self._app, following, f"{seed}/chain"), found.value, request, chain=rest)
        backend.mark_as_done(request.id, found.value, request, keep)
        return True

    def _stop(self, run_id: str, notice: Notice, backend: Any, request: Any, keep: bool) -> None:
        events = self._store.history(run_id, range(1, notice.revision + 1))
        last = next(event for event in reversed(events) if event.state == "FAILURE" or event.action == "cancel")
        if last.action == "cancel":
            backend.mark_as_revoked(request.id, last.why or "cancelled", request=request, store_result=keep)
            return
        for link in self._store.read(run_id, [last.link or ""]).links:
            request.args, request.kwargs = arguments(self._codec, self._store.inputs(run_id, link))
        failure = Failure.decode(last.error or b"")
        error = failure.rebuilt(run_id, last.link or "")
        backend.mark_as_failure(request.id, error, failure.traceback, request=request, store_result=keep)

    def _send(self, signature: Any, value: Any, request: Any, **more: Any) -> None:
        options: Mapping[str, Any] = {"parent_id": request.id, "root_id": request.root_id or request.id, **more}
        if self._app.conf.task_inherit_parent_priority:
            options = {**options, "priority": request.get("priority")}
        (signature.apply if self._eager else signature.apply_async)((value,), **options)
