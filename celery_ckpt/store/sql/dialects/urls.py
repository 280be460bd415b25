"""Picks the SQL database that `ckpt_store_url` names."""

import re
from collections.abc import Callable
from urllib.parse import unquote

import sqlalchemy as sa

from celery_ckpt.errors import InvalidSetting
from celery_ckpt.settings import Settings
from celery_ckpt.store.sql.dialects.base import Database
from celery_ckpt.store.sql.dialects.mysql import MySql
from celery_ckpt.store.sql.dialects.postgres import Postgres
from celery_ckpt.store.sql.dialects.sqlite import Sqlite

_DATABASES: dict[str, Callable[[sa.URL, Settings], Database]] = {
    "sqlite": Sqlite,
    "postgresql": Postgres,
    "mysql": MySql,
    "mariadb": MySql,
}


def database_of(settings: Settings) -> Database:
    """Return the database for these settings, or raise `InvalidSetting` without quoting the URL."""
    try:
        # Celery's result backends put db+ in front, and some hosts hand out postgres://.
        url = _parse(re.sub(r"^postgres://", "postgresql://", settings.store_url.removeprefix("db+")))
    except (sa.exc.ArgumentError, ValueError):
        url = None
    kind = _DATABASES.get(url.get_backend_name()) if url else None
    if url and kind and (kind is Sqlite or not _has_stray_at(settings.store_url)):
        return kind(url, settings)
    raise InvalidSetting(
        "ckpt_store_url is not a SQLite, PostgreSQL, MySQL or Redis URL. Write it as 'sqlite:///ckpt.db' or "
        "'postgresql+psycopg://user:password@host/database', with the password percent-encoded."
    )


def _parse(text: str) -> sa.URL:
    """Parse a URL, which for PostgreSQL may list several hosts as libpq does: `one:5432,two:5433`."""
    listed = re.fullmatch(r"(postgresql[+\w]*://(?:[^@]*@)?)([^@/?]*,[^@/?]*)([^@]*)", text)
    if not listed:
        return sa.make_url(text)
    places = [sa.make_url(f"postgresql://{place}") for place in listed[2].split(",")]
    hosts = ",".join(unquote(place.host or "") for place in places)
    ports = ",".join(str(place.port or "") for place in places)
    url = sa.make_url(listed[1] + listed[3]).set(host=hosts)
    # SQLAlchemy takes several ports only in the query, beside their hosts.
    return url.update_query_dict({"host": hosts, "port": ports}) if ports.strip(",") else url


def _has_stray_at(url: str) -> bool:
    """Return whether a password has an unescaped @, which would leave the rest of it where errors show it."""
    return url.partition("://")[2].partition(":")[2].count("@") > 1
