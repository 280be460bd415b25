"""Runs the SQL queries that span many runs."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sa

from celery_ckpt.model.commands import Search
from celery_ckpt.model.records import FORMAT, Listing, RunRecord, Shelf
from celery_ckpt.model.states import RUN_STATES, RunState
from celery_ckpt.model.tags import Term
from celery_ckpt.store.backend import Stop, StoppedLink, batches
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.tables import HAS_FAILED, IS_WAIT, boundaries, counts, links, runs, terms

_FOLD_FROM, _FOLD_AT_MOST = 50, 20_000
_MANY = 2000
WRITABLE = runs.c.format <= FORMAT


def list_runs(
    connection: sa.Connection, namespace: str, listing: Listing | None, limit: int, search: Search
) -> list[RunRecord]:
    """Return the runs in a listing that match a search."""
    query, age = _matching(connection, namespace, listing and [listing], search)
    found = connection.execute(query.order_by(age if search.oldest_first else age.desc()).limit(limit))
    return [rows.run_of(row) for row in found.mappings()]


def count_runs(
    connection: sa.Connection, namespace: str, states: Collection[RunState], search: Search
) -> dict[RunState, int]:
    """Count the runs that match a search in each of these states."""
    query = _matching(connection, namespace, states, search)[0].with_only_columns(runs.c.listing, sa.func.count())
    return {row[0]: row[1] for row in connection.execute(query.group_by(runs.c.listing))}


def _matching(
    connection: sa.Connection, namespace: str, listings: Collection[Listing] | None, search: Search
) -> tuple[sa.Select[Any], sa.ColumnElement[float]]:
    """Return a query for the runs that match, and their age as the index that it goes by has that.

    Planners guess badly at which index is the shortest, so the query leaves them no choice.
    """
    is_listed = runs.c.pruned.is_(None) if listings is None else runs.c.listing.in_(listings)
    query, in_namespace = sa.select(runs).where(is_listed), runs.c.namespace == namespace
    indexes: dict[Term | None, sa.Select[Any]] = {
        term: sa.select(terms.c.run_pk).where(_is_term(terms, namespace, term)) for term in search.terms
    }
    if listings is not None:
        indexes[None] = sa.select(runs.c.pk).where(in_namespace, is_listed)
    age: sa.ColumnElement[float]
    if (first := _shortest(connection, indexes) if search.changed_since is None else None) is None:
        query, age = query.where(in_namespace), runs.c.created_at
    else:
        leading = terms.alias()
        query = query.join(leading, leading.c.run_pk + 0 == runs.c.pk).where(_is_term(leading, namespace, first))
        age = leading.c.created_at
    query = query.where(*(_has(terms, _is_term(terms, namespace, term)) for term in search.terms if term != first))
    if search.changed_since is not None:
        # The sum has no index. Going by age would read every old run that has not changed.
        query, age = query.where(runs.c.changed_minute >= search.changed_since), age + 0
    if search.created_by is not None:
        query = query.where(age <= search.created_by)
    if search.created_since is not None:
        query = query.where(age >= search.created_since)
    if search.prefix:
        query = query.where(runs.c.id.startswith(search.prefix, autoescape=True))
        if connection.dialect.name == "sqlite":  # whose LIKE ignores case
            query = query.where(sa.func.instr(runs.c.id, search.prefix) == 1)
    if search.parent is not None:
        query = query.where(runs.c.parent_run == search.parent)
    if search.task is not None:
        query = query.where(sa.or_(~runs.c.reshaped, _has(links, links.c.task == search.task)))
    return query if search.link is None else query.where(_has(links, links.c.name == search.link)), age


def _is_term(indexed: sa.FromClause, namespace: str, term: Term) -> sa.ColumnElement[bool]:
    return sa.and_(indexed.c.namespace == namespace, indexed.c.kind == term[0], indexed.c.name == term[1])


def _shortest(connection: sa.Connection, indexes: Mapping[Term | None, sa.Select[Any]]) -> Term | None:
    def length(key: Term | None) -> int:
        some = indexes[key].limit(_MANY).subquery()
        return connection.execute(sa.select(sa.func.count()).select_from(some)).scalar_one()

    return min(indexes, key=length) if len(indexes) > 1 else next(iter(indexes), None)


def _has(part: sa.Table, wanted: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    # Unlike EXISTS, this cannot be planned as one pass over the rows of all runs.
    return sa.select(part.c.run_pk).where(part.c.run_pk == runs.c.pk, wanted).limit(1).scalar_subquery().is_not(None)


def list_stopped(
    connection: sa.Connection, namespace: str, stop: Stop, states: Collection[RunState], limit: int | None
) -> list[StoppedLink]:
    """Return the links that have last failed, or last begun to wait for a signal."""
    # A check of a link's inputs that fails leaves its `finished_at`.
    stopped_at = sa.case((links.c.finished_at > links.c.queued_at, links.c.finished_at), else_=links.c.queued_at)
    query = sa.select(runs.c.id, links.c.name, sa.func.coalesce(stopped_at, 0.0), runs.c.state)
    # The sum has the links' index lead, and not that of the runs.
    query = query.where(runs.c.pk == links.c.run_pk + 0, runs.c.listing.in_(states), runs.c.damage.is_(None))
    if stop == "failed":
        query = query.where(links.c.namespace == namespace, HAS_FAILED, links.c.ended_member.is_(None))
        query = query.order_by(links.c.finished_at.desc())
    else:
        waits = boundaries.c
        query = query.where(IS_WAIT, waits.state == "open", waits.part == 0, links.c.awaits == waits.name)
        query = query.where(links.c.run_pk == waits.run_pk + 0, links.c.name == waits.link)
        query = query.where(runs.c.namespace == namespace).order_by(waits.at.desc())
    return list(map(StoppedLink._make, connection.execute(query.limit(limit)).all()))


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
