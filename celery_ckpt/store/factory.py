"""Opens the store that `ckpt_store_url` names. A backend's driver is imported only when it is needed."""

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.settings import Settings
from celery_ckpt.store.store import Store


def open_store(settings: Settings) -> Store:
    """Return the store for these settings. Nothing connects until it is used."""
    if not settings.store_url.startswith(("redis", "sentinel")):
        from celery_ckpt.store.sql.backend import SqlBackend

        return Store(SqlBackend(settings))
    try:
        from celery_ckpt.store.redis.backend import RedisBackend
    except ModuleNotFoundError as error:
        raise InvalidSetting(
            f"A Redis store needs {error.name}. Install celery_ckpt's `redis` extra, or run: pip install redis"
        ) from None
    return Store(RedisBackend(settings))
