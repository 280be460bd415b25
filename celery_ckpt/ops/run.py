"""`Run`: one execution of a chain, and what an operator can do to it."""

from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

from celery_ckpt.bridge.options import LinkOptions
from celery_ckpt.engine.amending import Decision, amend
from celery_ckpt.engine.core import this_user
from celery_ckpt.errors import NotSupported, UnstorableValue
from celery_ckpt.model import actions
from celery_ckpt.model.names import note
from celery_ckpt.model.records import Event, Snapshot
from celery_ckpt.model.requests import Amendment
from celery_ckpt.model.transitions import Moment
from celery_ckpt.ops.handle import RunHandle
from celery_ckpt.ops.views import ActionResult
from celery_ckpt.payload.compare import difference


class Run(RunHandle):
    """A run, by id. It reads the store, so it works in any process that has the app's settings.

    Every action takes `reason`, which history keeps; `dry_run`, which changes nothing; and
    `if_revision`, which refuses the action if the run has moved since `status()` gave that revision.
    """

    def resume(
        self, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None
    ) -> ActionResult:
        """Continue a failed, cancelled or parked run, with fresh retry and crash budgets."""
        return self._act("resume", None, actions.resume, reason, dry_run, if_revision)

    def cancel(
        self, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None
    ) -> ActionResult:
        """Start no further link. One that is running commits if it finishes."""
        return self._act("cancel", None, actions.cancel, reason, dry_run, if_revision)

    def revoke(self) -> ActionResult:
        """`cancel()`, under the name that `AsyncResult` has for it."""
        return self.cancel()

    def rewind(
        self,
        link: str,
        *,
        forget: Collection[tuple[str, str]] = (),
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Run `link` and all after it again. Their idempotency keys stay the same."""
        if forget:
            self._unsupported("rewind(forget=...)")
        return self._act("rewind", link, partial(actions.rewind, link), reason, dry_run, if_revision)

    def rerun(
        self, link: str, *, reason: str | None = None, dry_run: bool = False, if_revision: int | None = None
    ) -> ActionResult:
        """Let a link that parked after a crash run again."""
        return self._act("rerun", link, partial(actions.rerun, link), reason, dry_run, if_revision)

    def skip(
        self,
        link: str,
        *,
        value: Any,
        reason: str | None = None,
        dry_run: bool = False,
        if_revision: int | None = None,
    ) -> ActionResult:
        """Commit a failed or parked link with a value given by hand, and go on."""
        return self._act("skip", link, partial(self._skip, link, value), reason, dry_run, if_revision)

    def resolve(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._unsupported("resolve()")

    def accept_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._unsupported("accept_inputs()")

    def replan(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._unsupported("replan()")

    def signal(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._unsupported("signal()")

    def _unsupported(self, name: str) -> NoReturn:
        raise NotSupported(f"Run.{name} is not supported in this version.", run_id=self.id)

    def _skip(self, name: str, value: Any, seen: Snapshot, at: Moment, event: Event) -> Amendment | None:
        engine, link = self._engine, actions.find(seen, name)
        options = LinkOptions.of(link)
        try:
            stored, value = engine.codec.encode(
                value, (options.defaults | options.given).get("serializer", self.app.conf.task_serializer)
            )
        except UnstorableValue as error:
            raise UnstorableValue(f"The value cannot be stored: {error}", run_id=self.id, link=name) from error
        if link.skipped:
            earlier = engine.store.values(self.id, "result", [name]).get(name)
            if earlier and not difference(engine.codec.decode(earlier), value, "value"):
                return None
        return actions.skip(name, stored, seen, at, event)

    def _act(
        self,
        action: str,
        link: str | None,
        decide: Decision,
        reason: str | None,
        dry_run: bool,
        if_revision: int | None,
    ) -> ActionResult:
        event = Event(action, this_user(), note(str(reason)) if reason else None, link=link)
        seen, amendment = amend(self._engine, self.id, decide, event, dry_run=dry_run, if_revision=if_revision)
        return ActionResult(amendment is not None, *actions.forecast(seen, amendment))
