"""Defines `self.ckpt`, through which a task's body saves checkpoints and asks about its link."""

import hashlib
import inspect
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any, TypeVar, cast

from celery import current_app

from celery_ckpt.adapter.apps import databases_of
from celery_ckpt.adapter.options import MAX_DELAY
from celery_ckpt.adapter.protocols import App, LinkTask
from celery_ckpt.boundaries.atomic import run_atomic
from celery_ckpt.boundaries.effect import Receiver, effects_of, run_effect
from celery_ckpt.boundaries.iterate import Items, Loop, SavedLoop
from celery_ckpt.boundaries.journal import Journal
from celery_ckpt.boundaries.parks import park_if_in_doubt
from celery_ckpt.boundaries.step import result_of, run_step
from celery_ckpt.boundaries.wait import sleep, wait_for
from celery_ckpt.errors import InvalidBoundary, InvalidSetting
from celery_ckpt.model.boundaries import ANSWER_TYPES, AppDatabase
from celery_ckpt.ops.run import Run
from celery_ckpt.payload.envelope import header_of
from celery_ckpt.payload.versions import Migrations, Schema
from celery_ckpt.settings import Settings, TaskOptions, validate
from celery_ckpt.worker.current import current_execution
from celery_ckpt.worker.execution import Execution

T = TypeVar("T")
Duration = float | timedelta
Keywords = Mapping[str, Any] | None
Errors = type[BaseException] | tuple[type[BaseException], ...]


class LinkContext:
    """The `self.ckpt` of a running task.

    Each call that takes a `name` is a boundary, which is a checkpoint inside the link. Once it has finished, later
    attempts get what it stored. Names are unique within a link.

    A task that is called as a function has no link, so its calls go straight through and nothing is stored.
    """

    def __init__(self, execution: Execution | None = None, item: int | None = None, app: App | None = None) -> None:
        self._app = app
        self._execution = execution
        self._journal = execution.journal if execution else None
        self._prefix = "" if item is None else f"{item}/"
        self._connection: Any = None
        self._item = item

    @cached_property
    def key(self) -> str:
        """This link's idempotency key, the same for every attempt. Pass it to a system that ignores repeats.

        In a task that is called as a function, it is random.
        """
        key = self._execution.attempt.read_key() if self._execution else str(uuid.uuid4())
        return key if self._item is None else f"{key}:{self._item}"

    @property
    def run(self) -> Run:
        """The run that this link is part of."""
        if self._execution is None:
            raise InvalidBoundary("self.ckpt.run needs a run, and this task was called as a function. Send it instead.")
        attempt = self._execution.attempt
        run = Run(attempt.run_id, self._execution.task.app)
        run._applied = attempt.engine.publisher.eager
        return run

    @property
    def connection(self) -> Any:
        """The connection or session of a task that has `ckpt_atomic`."""
        if self._connection is None:
            raise InvalidBoundary("self.ckpt.connection is for the body of a task that has ckpt_atomic.")
        return self._connection

    def step(
        self,
        name: str,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Keywords = None,
        *,
        ttl: Duration | None = None,
        version: int = 1,
        migrations: Migrations | None = None,
    ) -> T:
        """Call `fn(*args, **kwargs)`, store what it returns, and return that. Use it for work that is safe to repeat.

            rates = self.ckpt.step("rates", fetch_rates, (day,))

        It runs again only if it did not finish, its arguments differ, or `ttl` has passed. `migrations` maps an older
        `version` to the function that upgrades its stored value.
        """
        call, lasts = Call(name, fn, args, kwargs), None if ttl is None else seconds_of("ttl", ttl)
        if self._journal is None:
            return cast(T, call())
        return cast(
            T,
            run_step(
                self._journal, self._named(name), call, call.arguments, lasts, schema_of(name, version, migrations)
            ),
        )

    def effect(
        self,
        name: str,
        fn: Callable[..., T],
        args: Sequence[Any] = (),
        kwargs: Keywords = None,
        *,
        lookup: Callable[[str], T | None] | None = None,
        settle: Duration = 60,
        idempotent: bool = False,
        not_applied: Errors = (),
    ) -> T:
        """Store the intent, call `fn(key, *args, **kwargs)`, and store its result. Use it to change another system.

            receipt = self.ckpt.effect("pay", bank.pay, (iban, amount), lookup=bank.find)

        `key` is an idempotency key, the same for every attempt. After a crash or an exception, the effect is in doubt.
        The next attempt asks `lookup(key)` for its result. It calls again if the receiver is `idempotent`, or if
        `lookup` still gives None after `settle` seconds. With neither, the run parks for a person.

        `settle` must be longer than a call can be in flight. `not_applied` lists the exceptions which prove that
        nothing happened, and so leave no doubt. Never list a timeout: the call would be made twice.
        """
        call = Call(name, fn, args, kwargs)
        if lookup is not None and not callable(lookup):
            raise InvalidBoundary(f"`lookup` of {name!r} must be a function of the key, not {type(lookup).__name__}.")
        receiver = Receiver(
            lookup=lookup,
            settle=seconds_of("settle", settle),
            idempotent=idempotent,
            not_applied=errors_of(not_applied),
        )
        if self._journal is None:
            _refuse_callers_doubt(name)
            return cast(T, call(str(uuid.uuid4())))
        return cast(T, run_effect(self._journal, self._named(name), call, call.arguments, receiver))

    def atomic(
        self, name: str, fn: Callable[..., T], args: Sequence[Any] = (), kwargs: Keywords = None, *, using: Any
    ) -> T:
        """Commit `fn(connection, *args, **kwargs)` and its record in one transaction of the app's database.

        `using` is a name in `ckpt_databases`, a SQLAlchemy engine, a sessionmaker (`fn` then gets a session) or a
        Django alias.
        """
        call, database, journal = Call(name, fn, args, kwargs), self._database(using), self._journal
        if journal is None:
            _refuse_callers_doubt(name)
            with database.transaction(None) as (connection, _):
                return cast(T, call(connection))
        name = self._named(name)
        digest = journal.digest(name, call.arguments)
        kept = run_atomic(journal, name, lambda connection: journal.encode(name, call(connection))[0], digest, database)
        return cast(T, journal.decode(name, kept))

    def iterate(
        self,
        name: str,
        items: Items[T],
        *,
        key: Callable[[T], Any],
        every: int = 1,
        state: Any = None,
        version: int = 1,
        migrations: Migrations | None = None,
    ) -> Loop[T]:
        """Return a loop over `items` that saves its position and its `.state` after each `every` items.

            for row in self.ckpt.iterate("rows", rows, key=lambda row: row["id"], every=100):
                post(row)

        A later attempt starts after the last save, so the items since then run again. `items` is an iterable, or a
        function that takes the last key, or None, and gives all the items after it.
        """
        if not callable(key) or type(every) is not int or every < 1:
            raise InvalidBoundary(f"For {name!r}, `key` must be a function and `every` a whole number from 1.")
        if isinstance(items, set | frozenset):
            raise InvalidBoundary(f"The items of {name!r} are a set, whose order differs by process. Sort them.")
        if self._execution is None:
            return Loop(items, state)
        report = self._execution.reporter.report
        return SavedLoop(
            self._execution.journal,
            self._named(name),
            items,
            key,
            every,
            state,
            schema_of(name, version, migrations),
            report,
        )

    def wait_for(
        self, name: str, *, timeout: Duration | None = None, subject: Any = None, expects: type | None = None
    ) -> Any:
        """Free the worker until `run.signal(name, subject=subject)`, and return the signal's value.

        The body then starts again, and passes the boundaries that it has finished. After `timeout`, this raises
        `WaitTimeout`. `expects` tells people what to answer with: `bool` for yes or no, or another of JSON's types.
        """
        if expects not in (None, *ANSWER_TYPES.values()):
            raise InvalidBoundary(f"`expects` is one of {', '.join(ANSWER_TYPES)}, not {expects!r:.60}.")
        lasts = None if timeout is None else seconds_of("timeout", timeout)
        return wait_for(self._needed("wait_for"), self._named(name), name, subject, lasts, expects)

    def sleep(self, name: str, duration: Duration) -> None:
        """Free the worker for this long. The body then starts again, and passes the boundaries that it has finished."""
        if self._journal is None:
            time.sleep(seconds_of("duration", duration))
        else:
            sleep(self._journal, self._named(name), seconds_of("duration", duration))

    def result_of(self, link: str) -> Any:
        """Return the result of a link that comes before this one, by its name."""
        return result_of(self._needed("result_of"), link)

    def effects_of(self, link: str | None = None) -> dict[str, Any]:
        """Return what a link's effects and atomic blocks gave, by their names. Only those that happened are there.

        `link` is one that comes before this one. In an undo it is any, and by default the one that is being reversed.
        """
        return effects_of(self._needed("effects_of"), link)

    def throttle(self) -> None:
        """Wait for one more start under the task's rates. Call it before each request but the body's first."""
        if self._execution is not None:
            journal = self._execution.journal
            journal.attempt.turn.wait_for_start(journal.retrying, journal.check_while_waiting)
            journal.raise_if_timed_out()

    def progress(self, done: float, total: float | None = None) -> None:
        """Report how far the link has got, for `status()`, the command line and the dashboard."""
        try:
            figures = float(done), float(0 if total is None else total)
        except (TypeError, ValueError, OverflowError):
            figures = math.nan, math.nan
        if not all(map(math.isfinite, figures)):
            raise InvalidBoundary(f"progress() takes finite numbers, not {done!r} and {total!r}.")
        if self._execution is not None:
            self._execution.reporter.report(figures[0], None if total is None else figures[1], by_body=True)

    def _run_as_atomic(self, task: LinkTask, body: Callable[[], Any], arguments: Any) -> Any:
        """Run a task's whole body as one atomic block, for `ckpt_atomic`."""
        database, execution, request = self._database(task.ckpt_atomic), self._execution, task.request

        def connected(connection: Any) -> Any:
            try:
                self._connection = connection
                return body()
            finally:
                self._connection = None

        if execution is None:
            _refuse_callers_doubt(task.name)
            with database.transaction(None) as (connection, _):
                return connected(connection)
        journal, name = execution.journal, self._prefix or execution.journal.link

        def work(connection: Any) -> bytes:
            followed, value = bool(request.chain), connected(connection)
            execution.raise_if_asked()
            # An attempt that only finds the record must end the chain too.
            ending = {"ends_chain": True} if followed and not request.chain else {}
            return execution.encoded_result(partial(journal.encode, name, **execution.metadata(task), **ending), value)[
                0
            ]

        try:
            digest = journal.digest(name, arguments)
        except InvalidBoundary:  # objects that only the task's serializer knows
            digest = hashlib.sha256(repr(execution.attempt.inputs).encode()).hexdigest()
        kept = run_atomic(journal, name, work, digest, database)
        value = journal.decode(name, kept)
        if header_of(kept).get("ends_chain"):
            request.chain = None
        return value

    def _named(self, name: str) -> str:
        return self._prefix + name if isinstance(name, str) else name

    def _database(self, using: Any) -> AppDatabase:
        if self._journal:
            return self._journal.engine.databases.open(using)
        # A task that is called as a function needs no store.
        app = self._app or current_app
        given = {"ckpt_store_url": "unused", "ckpt_databases": app.conf.get("ckpt_databases")}
        return databases_of(app, validate(Settings, given, "the app's settings")).open(using)

    def _needed(self, call: str) -> Journal:
        if self._journal is None:
            raise InvalidBoundary(f"{call}() needs a run, and this task was called as a function. Send it instead.")
        return self._journal


def _refuse_callers_doubt(name: str) -> None:
    """Park the calling link if it has a doubt, since this direct call's write may be its fallback."""
    if (execution := current_execution.get()) and execution.journal.in_body and not execution.journal.in_boundary:
        park_if_in_doubt(execution.journal, f" So {name!r} may not start.")


class Call:
    """A boundary's function and arguments, checked."""

    def __init__(self, name: str, fn: Callable[..., Any], args: Sequence[Any], kwargs: Keywords) -> None:
        if not callable(fn):
            raise InvalidBoundary(f"{name!r} needs a function, not a {type(fn).__name__}. Pass it without calling it.")
        if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
            raise InvalidBoundary(f"The function of {name!r} must do its work when it is called, not when awaited.")
        if not isinstance(args, list | tuple) or not isinstance(kwargs, Mapping | None):
            raise InvalidBoundary(f"For {name!r}, `args` must be a tuple or a list, and `kwargs` a dict.")
        self.arguments = (args, kwargs or {})
        self._fn = fn

    def __call__(self, *first: Any) -> Any:
        """Call the function, with `first` before its arguments."""
        return self._fn(*first, *self.arguments[0], **self.arguments[1])


def seconds_of(what: str, duration: Duration) -> float:
    """Return a duration in seconds. `what` names the argument in an error."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= MAX_DELAY:
        raise InvalidBoundary(f"`{what}` is seconds or a timedelta, from 0 to 100 years, not {duration!r}.")
    return float(seconds)


def schema_of(name: str, version: int, migrations: Migrations | None) -> Schema:
    """Validate a boundary's version and migrations."""
    if version != 1 or migrations is not None:
        try:
            validate(TaskOptions, {"ckpt_version": version, "ckpt_migrations": migrations}, repr(name))
        except InvalidSetting as error:
            raise InvalidBoundary(str(error).replace("ckpt_", "")) from None
    return Schema(version, migrations or {})


def errors_of(given: Errors) -> tuple[type[BaseException], ...]:
    """Validate an effect's `not_applied`."""
    errors = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if not all(isinstance(error, type) and issubclass(error, BaseException) for error in errors):
        raise InvalidBoundary(f"`not_applied` is an exception class or a tuple of them, not {given!r}.")
    return errors
