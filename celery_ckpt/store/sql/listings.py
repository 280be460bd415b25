"""Runs the SQL queries that span many runs."""

from collections import Counter
from collections.abc import Collection

import sqlalchemy as sa

from celery_ckpt.model.commands import Search
from celery_ckpt.model.records import FORMAT, Listing, RunRecord, Shelf
from celery_ckpt.model.states import RUN_STATES
from celery_ckpt.store.backend import batches
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.tables import counts, links, runs

_FOLD_FROM, _FOLD_AT_MOST = 50, 20_000
WRITABLE = runs.c.format <= FORMAT


def list_runs(
    connection: sa.Connection, namespace: str, listing: Listing | None, limit: int, search: Search
) -> list[RunRecord]:
    """Return the runs in a listing that match a search."""
    wanted = [runs.c.namespace == namespace, runs.c.pruned.is_(None) if listing is None else runs.c.listing == listing]
    if search.prefix:
        wanted.append(runs.c.id.startswith(search.prefix, autoescape=True))
    if search.created_by is not None:
        wanted.append(runs.c.created_at <= search.created_by)
    for column, value in ((links.c.task, search.task), (links.c.name, search.link)):
        if value is not None:
            wanted.append(sa.exists().where(links.c.run_pk == runs.c.pk, column == value))
    order = runs.c.created_at if search.oldest_first else runs.c.created_at.desc()
    found = connection.execute(sa.select(runs).where(*wanted).order_by(order).limit(limit))
    return [rows.run_of(row) for row in found.mappings()]


def list_shelved(
    connection: sa.Connection, namespace: str, shelf: Shelf, before: float, limit: int, skipped: Collection[str]
) -> list[str]:
    """Return the ids of a retention class's runs whose `shelved_at` is no later than `before`."""
    query = sa.select(runs.c.id).filter_by(namespace=namespace, shelf=shelf).where(WRITABLE, runs.c.id.not_in(skipped))
    return list(connection.scalars(query.where(runs.c.shelved_at <= before).order_by(runs.c.shelved_at).limit(limit)))


def read_counts(connection: sa.Connection, namespace: str) -> dict[str, int]:
    """Count the runs in each state, and sum the counters."""
    others = runs.c.listing.in_([state for state in RUN_STATES if state != "SUCCESS"])
    queries = (
        sa.select(runs.c.listing, sa.func.count())
        .where(runs.c.namespace == namespace, others)
        .group_by(runs.c.listing),
        sa.select(counts.c.name, sa.func.sum(counts.c.amount)).filter_by(namespace=namespace).group_by(counts.c.name),
    )
    return {row[0]: int(row[1]) for query in queries for row in connection.execute(query)}


def fold_counts(connection: sa.Connection, namespace: str) -> None:
    """Merge each counter's rows into one. Writers only add rows, so that none waits for another."""
    query = sa.select(counts).filter_by(namespace=namespace).limit(_FOLD_AT_MOST).with_for_update(skip_locked=True)
    found = connection.execute(query).all()
    if len(found) >= _FOLD_FROM:
        sums: Counter[str] = Counter()
        for some in batches(found):
            connection.execute(counts.delete().where(counts.c.pk.in_([row.pk for row in some])))
            for row in some:
                sums[row.name] += row.amount
        folded = [{"namespace": namespace, "name": name, "amount": amount} for name, amount in sums.items()]
        connection.execute(counts.insert(), folded)
