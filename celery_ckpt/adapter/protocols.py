"""Describes what celery_ckpt uses of Celery's app, tasks and requests, because Celery ships no types.

Only documented names are listed here. The others are reached through `compat.py`.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from celery import Signature
from celery.events import EventDispatcher
from celery.result import AsyncResult, EagerResult
from kombu.connection import Connection
from kombu.entity import Queue
from kombu.messaging import Producer

from celery_ckpt.engine.core import Engine
from celery_ckpt.model.ticket import Ticket

# The app's own values.
Args = Sequence[Any]
Kwargs = dict[str, Any]
Headers = dict[str, Any]
# Execution options, as `apply_async` takes them.
Options = dict[str, Any]
# A request as a worker holds it: the message's headers, its canvas, and Celery's own fields.
RequestFields = dict[str, Any]
# A task's arguments, with the results of the links before it.
Arguments = tuple[list[Any], Kwargs]
# A signature, chain, group or chord, or the dict that one is sent as.
Canvas = Mapping[str, Any]


class Request(Protocol):
    """`self.request` inside a task."""

    id: str
    root_id: str | None
    hostname: str | None
    origin: str | None
    args: Args
    kwargs: Kwargs
    callbacks: list[Signature]
    errbacks: list[Signature]
    chain: list[Canvas] | None
    chord: Signature | None
    delivery_info: Mapping[str, object] | None
    ignore_result: bool
    is_eager: bool

    def get(self, name: str) -> object:
        """Return a field or a header, or None."""

    def update(self, fields: Mapping[str, object] = ..., /, **more: object) -> None:
        """Set fields."""


class ResultBackend(Protocol):
    """Celery's result backend."""

    store_result: Callable[..., object]
    get_task_meta: Callable[[str], dict[str, Any]]
    mark_as_done: Callable[..., object]
    mark_as_failure: Callable[..., object]
    mark_as_retry: Callable[..., object]
    mark_as_revoked: Callable[..., object]


class Task(Protocol):
    """A task that is registered with an app."""

    name: str
    app: "App"
    request: Request
    backend: ResultBackend
    run: Callable[..., object]
    serializer: str
    acks_late: bool
    ignore_result: bool
    store_errors_even_if_ignored: bool
    track_started: bool
    rate_limit: str | float | None
    time_limit: float | None
    soft_time_limit: float | None
    apply: Callable[..., EagerResult]
    apply_async: Callable[..., object]
    add_trail: Callable[[AsyncResult], object]
    AsyncResult: Callable[..., object]
    signature: Callable[..., Signature]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the task's body as a function."""

    def shadow_name(self, args: Args, kwargs: Kwargs, options: Options) -> str | None:
        """Return the name to show in logs and monitors, or None for the task's own."""


class LinkTask(Task, Protocol):
    """A `CheckpointTask`, as the packages below `canvas` know it."""

    ckpt_atomic: object

    def apply_link(self, engine: Engine, ticket: Ticket, options: Options) -> EagerResult | None:
        """Run one link in this process."""


class Config(Protocol):
    """`app.conf`."""

    prefix: str | None
    accept_content: Sequence[str]
    broker_url: str | None
    broker_transport_options: dict[str, object]
    task_allow_error_cb_on_chord_header: bool
    task_always_eager: bool
    task_eager_propagates: bool
    task_inherit_parent_priority: bool
    task_serializer: str
    worker_deduplicate_successful_tasks: bool
    worker_enable_remote_control: bool
    worker_pool: str

    def __iter__(self) -> Iterator[str]: ...

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> object: ...

    def get(self, name: str) -> object:
        """Return a setting, or None."""

    def update(self, settings: Mapping[str, object], /) -> None:
        """Change settings."""


class Loader(Protocol):
    """`app.loader`."""

    def import_default_modules(self) -> object:
        """Import the modules that define the app's tasks."""

    def import_from_cwd(self, module: str) -> object:
        """Import a module, looking in the working directory too."""


class Amqp(Protocol):
    """`app.amqp`."""

    queues: Mapping[str, Queue]


class Events(Protocol):
    """`app.events`."""

    def default_dispatcher(self, hostname: str) -> AbstractContextManager[EventDispatcher]:
        """Borrow a dispatcher that publishes at once."""


class App(Protocol):
    """A Celery app, or a proxy for one."""

    main: str | None
    current_worker_task: Task | None
    namespace: str | None
    conf: Config
    tasks: Mapping[str, Task]
    steps: MutableMapping[str, set[type]]
    backend: ResultBackend
    loader: Loader
    amqp: Amqp
    Task: type
    task: Callable[..., Callable[[Callable[..., object]], object]]
    signature: Callable[..., Signature]
    send_task: Callable[..., AsyncResult]
    AsyncResult: Callable[..., object]
    events: Events

    def connection_for_write(self) -> Connection:
        """Return a new connection to the broker."""

    def producer_or_acquire(self, producer: Producer | None = None) -> AbstractContextManager[Producer]:
        """Borrow a producer from the app's pool."""

    def worker_main(self, argv: list[str]) -> None:
        """Run a worker in this process."""
