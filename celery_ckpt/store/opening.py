"""From settings to a store. Nothing connects until the first operation."""

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.settings import Settings
from celery_ckpt.store.store import Store


def open_store(settings: Settings) -> Store:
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
