"""Builds a Celery app's engine from its configuration, and keeps it on the app."""

from functools import partial
from typing import cast

from celery_ckpt.adapter.catalog import known_task
from celery_ckpt.adapter.context import Contexts
from celery_ckpt.adapter.eager import EagerPublisher
from celery_ckpt.adapter.monitors import report_stops
from celery_ckpt.adapter.protocols import App
from celery_ckpt.adapter.publisher import CeleryPublisher
from celery_ckpt.adapter.telemetry import report_change
from celery_ckpt.appdb.databases import Databases
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.commands import Change
from celery_ckpt.model.pending import AppDatabases
from celery_ckpt.payload.blobs import Blobs
from celery_ckpt.payload.cipher import Cipher
from celery_ckpt.payload.codec import Codec
from celery_ckpt.payload.versions import upgrade_result
from celery_ckpt.settings import IN_MEMORY, PREFIX, Settings, setting_names, validate
from celery_ckpt.store.factory import open_store

# No heartbeat runs in eager mode, so a worker that shares the store must not take its links.
_EAGER = {"lease": 86_400.0, "resend_after": 86_400.0}
_NAMES = setting_names(Settings)
# Settings that hold for every app in this process. A drill sets them.
overrides_for_all: dict[str, object] = {}


def engine_of(app: App, *, eager: bool = False) -> Engine:
    """Return the app's engine. It is built again if the settings have changed, as they do between tests.

    `apply()` asks for an `eager` one. That uses a store in memory, as `task_always_eager` does if none is set.
    """
    if stand_in := vars(app).get("_ckpt_stand_in"):
        return cast(Engine, stand_in)
    always_eager = bool(app.conf.task_always_eager)
    in_memory = not app.conf.get("ckpt_store_url") if always_eager else eager
    source = [always_eager, bool(overrides_for_all), *(app.conf.get(name) for name in (*_NAMES, "accept_content"))]
    engines: dict[bool, tuple[list[object], Engine]] = vars(app).setdefault("_ckpt_engines", {})
    if in_memory not in engines or engines[in_memory][0] != source:
        engines[in_memory] = (source, _engine(app, eager=eager or always_eager, in_memory=in_memory))
    return engines[in_memory][1]


def worker_engine(app: App) -> Engine:
    """Return the engine that the worker started with, whose heartbeat renews the leases."""
    return vars(app).get("_ckpt_worker_engine") or engine_of(app)


def start_worker_engine(app: App) -> Engine:
    """Fix the app's engine for the life of the worker, so that no link need read the settings."""
    engine = vars(app)["_ckpt_worker_engine"] = engine_of(app)
    return engine


def replace_engine(app: App, publisher: type[EagerPublisher]) -> Engine:
    """Give the app an engine with a store in memory, whatever its settings say, until `restore_engine`."""
    engine = vars(app)["_ckpt_stand_in"] = _engine(app, eager=True, in_memory=True, publisher=publisher)
    return engine


def restore_engine(app: App) -> None:
    """Undo `replace_engine`."""
    del vars(app)["_ckpt_stand_in"]


def _engine(app: App, *, eager: bool, in_memory: bool, publisher: type[EagerPublisher] = EagerPublisher) -> Engine:
    settings = settings_of(
        app, **({"ckpt_store_url": IN_MEMORY, "ckpt_store_options": {}, "ckpt_auto_migrate": True} if in_memory else {})
    )
    settings = settings.model_copy(update=_EAGER) if eager else settings
    store = open_store(settings)
    catalog = partial(known_task, app)
    codec = Codec(
        app.conf.accept_content,
        settings.max_result_size,
        cipher=Cipher(settings.encryption_keys) if settings.encryption_keys else None,
        blobs=Blobs(settings.blob_url) if settings.blob_url and not in_memory else None,
        upgrade=partial(upgrade_result, catalog),
    )
    made = (publisher if eager else CeleryPublisher)(app, store, codec, settings.per_message_headers)
    made.engine = Engine(settings, store, codec, made, catalog, databases_of(app, settings))
    store.observer = partial(observe, app, made.engine)
    return made.engine


def databases_of(app: App, settings: Settings) -> AppDatabases:
    """Return the way to the databases that these settings name."""
    return Databases(settings, app.loader.import_from_cwd)


def observe(app: App, engine: Engine, change: Change) -> None:
    """Report a stored change to a run: to the log, the app's signal handlers and monitors."""
    report_change(app, change)
    report_stops(app, engine, change)


def settings_of(app: App, **overrides: object) -> Settings:
    """Read and validate the app's `ckpt_` settings. One that Celery would ignore is an error."""
    prefix = f"{app.namespace.rstrip('_')}_".lower() if app.namespace else ""
    values = {}
    for key in list(app.conf):
        name = str(key).lower().removeprefix(prefix)
        if name.startswith((PREFIX, f"celery_{PREFIX}")):
            if name not in app.conf or not name.startswith(PREFIX):
                raise InvalidSetting(
                    f"Celery does not read the setting {key!r}. Did you mean {name.removeprefix('celery_')!r}?"
                )
            values[name] = app.conf[name]
    return validate(Settings, values | overrides_for_all | overrides, "the app's settings")


def publisher_of(engine: Engine) -> CeleryPublisher:
    """Return an engine's publisher, with what it knows of Celery."""
    return cast(CeleryPublisher, engine.publisher)


def contexts_of(engine: Engine) -> Contexts:
    """Return what encodes and decodes the contexts of an engine's runs."""
    return publisher_of(engine).contexts
