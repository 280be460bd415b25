"""Holds what the tables of pending runs share, on SQLAlchemy and on Django."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery_ckpt.errors import StoreUnavailable
from celery_ckpt.model.pending import PENDING_TABLE

_MYSQL = (
    "SELECT table_schema FROM information_schema.tables "
    f"WHERE table_schema = DATABASE() AND table_name = '{PENDING_TABLE}'"
)
# By vendor, a query for the schema in which a connection finds the table. A sender names that schema, since its own
# connection may have switched to a tenant's, where no worker looks.
FIND_SCHEMA = {
    "postgresql": "SELECT nspname FROM pg_namespace WHERE oid = "
    f"(SELECT relnamespace FROM pg_class WHERE oid = to_regclass('{PENDING_TABLE}'))",
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "sqlite": f"SELECT 'main' FROM sqlite_master WHERE name = '{PENDING_TABLE}'",
}


@contextmanager
def reaching(name: str, errors: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn a driver's errors into `StoreUnavailable`."""
    try:
        yield
    except errors as error:
        # Later lines may quote a row.
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise StoreUnavailable(
            f"Cannot use {PENDING_TABLE} in the database {name!r} of ckpt_databases: {cause}"
        ) from None
