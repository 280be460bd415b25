"""Finds the app's database from a block's `using`, or from the label that the store has kept."""

import gc
import os
import sys
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, TypeGuard

import sqlalchemy as sa

from celery_ckpt.appdb.alchemy import AlchemyDatabase, label_of
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.boundaries import AppDatabase

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper
    from sqlalchemy.orm import Session, sessionmaker

_VENDORS = ("postgresql", "mysql", "mariadb", "sqlite")


def open_database(using: object, timeout: float, *, create: bool) -> AppDatabase:
    """Return the database that `using` names. Raise `InvalidSetting` if it cannot run atomic blocks."""
    if isinstance(using, str) and "django" in sys.modules:
        from celery_ckpt.appdb.django import DjangoDatabase

        return DjangoDatabase(using, timeout)
    sessions = using if is_sessionmaker(using) else None
    engine = using if sessions is None else sessions.kw.get("bind")
    if sessions is not None and sessions.kw.get("binds"):
        raise InvalidSetting("One transaction cannot span a sessionmaker's `binds`. Pass one with a single `bind`.")
    if not isinstance(engine, sa.Engine):
        raise InvalidSetting(
            f"`using` is a SQLAlchemy engine, a bound sessionmaker or a Django alias, not {type(using).__name__}."
        )
    if engine.dialect.name not in _VENDORS:
        raise InvalidSetting(f"Atomic blocks need PostgreSQL, MySQL or SQLite, not {engine.dialect.name}.")
    return AlchemyDatabase(engine, sessions, timeout, create=create)


def is_sessionmaker(using: object) -> TypeGuard["sessionmaker[Session]"]:
    """Return whether `using` is a SQLAlchemy sessionmaker."""
    # The ORM is slow to import, and whoever has a sessionmaker has done so.
    orm = sys.modules.get("sqlalchemy.orm")
    return orm is not None and isinstance(using, orm.sessionmaker)


def find_databases(label: str, timeout: float) -> list[AppDatabase]:
    """Return every database that this process has under a label.

    Engines may differ in ways that a label does not show, such as a schema.
    """
    if label.startswith("django:"):
        return [open_database(label.removeprefix("django:"), timeout, create=False)]
    # By `type`, because asking a lazy proxy for its class would evaluate it.
    engines = [one for one in gc.get_objects() if issubclass(type(one), sa.Engine) and _has_label(one, label)]
    if not engines:
        url = sa.make_url(label.removesuffix("#"))
        if label.endswith("#") or (url.get_backend_name() == "sqlite" and not os.path.exists(str(url.database))):
            raise InvalidSetting(f"This process has no engine for {url}. Import the module that makes it.")
        engines = [sa.create_engine(url, poolclass=sa.NullPool)]
    return [open_database(engine, timeout, create=False) for engine in engines]


def _has_label(engine: sa.Engine, label: str) -> bool:
    # Another thread may still be making it.
    return hasattr(engine, "url") and label_of(engine) == label


def erase_records(label: str, keys: Sequence[str]) -> None:
    """Delete atomic records from the databases with this label."""
    for database in _cached_databases(label, time.monotonic() // 60):
        database.delete(keys)


@lru_cache(maxsize=16)
def _cached_databases(label: str, _minute: float) -> list[AppDatabase]:
    return find_databases(label, 0.0)


def django_connections() -> list["BaseDatabaseWrapper"]:
    """Return the Django connections that this thread has used. An app without Django has none."""
    db = sys.modules.get("django.db")
    if db is None or not sys.modules["django.conf"].settings.configured:
        return []
    return list(db.connections.all(initialized_only=True))


def close_old_django_connections() -> None:
    """Close this thread's Django connections that are broken or too old, as Django does around a request."""
    for connection in django_connections():
        connection.close_if_unusable_or_obsolete()
