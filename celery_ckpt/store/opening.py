"""From settings to a store. Nothing connects until the first operation."""

from celery_ckpt.errors import NotSupported
from celery_ckpt.settings import Settings
from celery_ckpt.store.protocol import Store


def open_store(settings: Settings) -> Store:
    scheme = settings.store_url.partition("://")[0].partition("+")[0]
    if scheme in ("redis", "rediss", "sentinel", "mysql", "mariadb"):
        raise NotSupported(
            f"A {scheme} store is not supported in this version. Set ckpt_store_url to SQLite or PostgreSQL."
        )
    from celery_ckpt.store.sql.store import SqlStore

    return SqlStore(settings)
