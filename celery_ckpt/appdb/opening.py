"""From what a user passes as `using`, or from the label that the store has kept of it, to a database."""

import gc
import os
import sys
from typing import Any

import sqlalchemy as sa

from celery_ckpt.appdb.alchemy import AlchemyDatabase, label_of
from celery_ckpt.errors import InvalidSetting
from celery_ckpt.model.blocks import AppDatabase

_VENDORS = ("postgresql", "mysql", "mariadb", "sqlite")


def open_database(using: Any, patience: float, *, create: bool) -> AppDatabase:
    if isinstance(using, str) and "django" in sys.modules:
        from celery_ckpt.appdb.django import DjangoDatabase

        return DjangoDatabase(using, patience)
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
    return AlchemyDatabase(engine, sessions, patience, create=create)


def is_sessionmaker(using: Any) -> bool:
    # The ORM is slow to import, and whoever has a sessionmaker has done so.
    orm = sys.modules.get("sqlalchemy.orm")
    return orm is not None and isinstance(using, orm.sessionmaker)


def find_database(label: str, patience: float) -> AppDatabase:
    """The label has no password, so prefer an engine that the app's own modules have made in this process."""
    if label.startswith("django:"):
        return open_database(label.removeprefix("django:"), patience, create=False)
    # By `type`, because asking a lazy proxy for its class would evaluate it.
    engines = (found for found in gc.get_objects() if issubclass(type(found), sa.Engine))
    engine = next((engine for engine in engines if label_of(engine) == label), None)
    if engine is None:
        url = sa.make_url(label)
        if (
            url.password
            or "#" in label
            or (url.get_backend_name() == "sqlite" and not os.path.exists(str(url.database)))
        ):
            raise InvalidSetting(f"This process has no engine for {label}. Import the module that makes it.")
        engine = sa.create_engine(url, poolclass=sa.NullPool)
    return open_database(engine, patience, create=False)
