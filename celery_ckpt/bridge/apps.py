"""The engine of a Celery app, built from its configuration."""

from typing import Any

from celery_ckpt.bridge.courier import CeleryCourier
from celery_ckpt.engine.core import Engine
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.payload.codec import Codec
from celery_ckpt.settings import PREFIX, Settings, TaskOptions, names_of, validated
from celery_ckpt.store.opening import open_store


def engine_of(app: Any) -> Engine:
    """One engine for each app, made again if its settings have changed, as they do between tests."""
    source = [app.conf.get(name) for name in (*names_of(Settings), "accept_content")]
    made: tuple[list[Any], Engine] | None = vars(app).get("_ckpt_engine")
    if made is None or made[0] != source:
        settings = settings_of(app)
        store = open_store(settings)
        codec = Codec(app.conf.accept_content, settings.max_result_size)
        made = app._ckpt_engine = (source, Engine(settings, store, codec, CeleryCourier(app, store, codec)))
    return made[1]


def settings_of(app: Any) -> Settings:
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
    return validated(Settings, values, "the app's settings")


def checked_options(task: Any) -> TaskOptions:
    """The `ckpt_` options of a task or its class, with every such name checked."""
    return _options(task, [name for name in dir(task) if name.startswith(PREFIX)])


def options_of(task: Any) -> TaskOptions:
    return _options(task, names_of(TaskOptions))


def _options(task: Any, names: list[str]) -> TaskOptions:
    owner = f"task {task.name or task.__name__!r}"
    return validated(TaskOptions, {name: getattr(task, name, None) for name in names}, owner)
