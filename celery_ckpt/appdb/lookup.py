"""Opens the app's database from an engine, a sessionmaker or a Django alias, without importing what it lacks."""

import os
import sys
from functools import cache
from typing import TYPE_CHECKING, TypeGuard

import sqlalchemy as sa

from celery_ckpt.appdb.alchemy import AlchemyDatabase
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.boundaries import AppDatabase

if TYPE_CHECKING:
    from django.db.backends.base.base import BaseDatabaseWrapper
    from sqlalchemy.orm import Session, sessionmaker

# Kept, since collecting one would close it.
_parents_pools: list[object] = []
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
            f"A database is a SQLAlchemy engine, a bound sessionmaker or a Django alias, not {type(using).__name__}."
        )
    if engine.dialect.is_async:
        raise InvalidSetting(f"Workers need a blocking driver, not {engine.driver}. Make a second engine for them.")
    if engine.dialect.name not in _VENDORS:
        raise InvalidSetting(f"The app's database must be PostgreSQL, MySQL or SQLite, not {engine.dialect.name}.")
    return AlchemyDatabase(engine, sessions, timeout, create=create)


def is_sessionmaker(using: object) -> TypeGuard["sessionmaker[Session]"]:
    """Return whether `using` is a SQLAlchemy sessionmaker."""
    # The ORM is slow to import, and whoever has a sessionmaker has done so.
    orm = sys.modules.get("sqlalchemy.orm")
    return orm is not None and isinstance(using, orm.sessionmaker)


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


@cache
def leave_django_pools_to_the_parent() -> None:
    """Have each child of this process start with no pool of Django's. A result backend may have opened one here.

    Children that shared its sockets would get each other's rows.
    """
    os.register_at_fork(after_in_child=_forget_django_pools)


def _forget_django_pools() -> None:
    if backend := sys.modules.get("django.db.backends.postgresql.base"):
        pools = getattr(backend.DatabaseWrapper, "_connection_pools", {})  # from Django 5.1 on
        _parents_pools.extend(pools.values())
        pools.clear()
