"""Searches this process's objects for an engine, as the last resort for a database that has no name."""

import gc
import logging
import os
import time
from functools import cache, lru_cache

import sqlalchemy as sa

from celery_ckpt.appdb.alchemy import label_of
from celery_ckpt.errors import InvalidSetting

log = logging.getLogger("celery_ckpt")


def find_engines(label: str) -> list[sa.Engine]:
    """Return every engine with this label. They may differ in ways that a label does not show, such as a schema."""
    _warn_once(label.removesuffix("#"))
    # By `type`, because asking a lazy proxy for its class would evaluate it.
    if engines := [one for one in gc.get_objects() if issubclass(type(one), sa.Engine) and _has_label(one, label)]:
        return engines
    url = sa.make_url(label.removesuffix("#"))
    if label.endswith("#") or (url.get_backend_name() == "sqlite" and not os.path.exists(str(url.database))):
        raise InvalidSetting(f"This process has no engine for {url}. Name it in ckpt_databases.")
    return [sa.create_engine(url, poolclass=sa.NullPool)]


def recent_engines(label: str) -> list[sa.Engine]:
    """Return what `find_engines` has given this minute, for a caller that asks often."""
    return _engines_in(label, time.monotonic() // 60)


@lru_cache(maxsize=16)
def _engines_in(label: str, _minute: float) -> list[sa.Engine]:
    return find_engines(label)


def _has_label(engine: sa.Engine, label: str) -> bool:
    # Another thread may still be making it.
    return hasattr(engine, "url") and label_of(engine) == label


@cache
def _warn_once(url: str) -> None:
    log.warning(
        "An atomic block was recorded on %s under no name, so this process's memory is searched for its engine. "
        "Name that engine in ckpt_databases, and later blocks need no search.",
        url,
    )
