"""The rows of one run's boundaries."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.boundaries import Boundary, BoundaryKey, BoundaryKind
from celery_ckpt.model.copying import replace
from celery_ckpt.store.batches import batches
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.tables import boundaries

_FIELDS = [field.name for field in fields(Boundary) if field.name != "data"]
_COLUMNS = [boundaries.c[name] for name in _FIELDS]
_NAMED = (
    boundaries.c.run_pk == sa.bindparam("run"),
    boundaries.c.link == sa.bindparam("its_link"),
    boundaries.c.name.in_(sa.bindparam("names", expanding=True)),
)
_READ = sa.select(*_COLUMNS, boundaries.c.data).where(*_NAMED).order_by(boundaries.c.part)
_DROP = boundaries.delete().where(*_NAMED)
_INSERT = boundaries.insert()


def read(connection: sa.Connection, run: int, keys: Collection[BoundaryKey]) -> dict[BoundaryKey, Boundary]:
    found: dict[BoundaryKey, list[Boundary]] = defaultdict(list)
    for which in _by_link(run, keys):
        for row in connection.execute(_READ, which).mappings():
            found[row["link"], row["name"]].append(Boundary(**row))
    return {
        key: replace(first, data=first.data and b"".join(part.data or b"" for part in (first, *rest)))
        for key, (first, *rest) in found.items()
    }


def listed(
    connection: sa.Connection, run: int, links: Collection[str] | None, kinds: Collection[BoundaryKind]
) -> list[Boundary]:
    query = sa.select(*_COLUMNS).filter_by(run_pk=run, part=0).where(boundaries.c.kind.in_(kinds))
    queries = [query] if links is None else [query.where(boundaries.c.link.in_(some)) for some in batches(links)]
    return [Boundary(**row) for query in queries for row in connection.execute(query).mappings()]


def save(connection: sa.Connection, run: int, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
    for which in _by_link(run, changed):
        connection.execute(_DROP, which)
    for boundary in filter(None, changed.values()):
        row = vars(boundary) | {"run_pk": run}
        for part in rows.split_parts(boundary.data):
            connection.execute(_INSERT, row | part)


def _by_link(run: int, keys: Collection[BoundaryKey]) -> Iterator[dict[str, Any]]:
    names = defaultdict(list)
    for link, name in keys:
        names[link].append(name)
    for link, its_names in names.items():
        for some in batches(its_names):
            yield {"run": run, "its_link": link, "names": some}
