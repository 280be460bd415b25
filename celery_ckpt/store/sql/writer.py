"""Writes one run's rows, inside a transaction that has locked the run."""

from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import sqlalchemy as sa

from celery_ckpt.model.boundaries import Boundary, BoundaryKey
from celery_ckpt.model.formats import BOUNDARY, EVENT, LINK, LINK_PLAN, Row, differences, state_changes
from celery_ckpt.model.records import Event, Link, RestoreMark, RunRecord, ValueKey
from celery_ckpt.model.tags import Term
from celery_ckpt.store.backend import batches
from celery_ckpt.store.sql import rows
from celery_ckpt.store.sql.tables import boundaries, counts, events, links, runs, terms, values
from celery_ckpt.store.sql.view import ALL_LINKS, NAMED_BOUNDARIES, NAMES, RUN, SqlRunView, batches_by_link, read_mark

_THE_LINK = (links.c.run_pk == RUN, links.c.name == sa.bindparam("link"))
_SAVE_RUN = runs.update().where(runs.c.pk == RUN)
_SAVE_LINK = links.update().where(*_THE_LINK)
_DROP_LINK = links.delete().where(*_THE_LINK)
_SUCCESSORS = sa.select(links.c.successors).where(*_THE_LINK)
_UNBLOCK = links.update().where(links.c.run_pk == RUN, links.c.name.in_(NAMES)).values(blockers=links.c.blockers - 1)
_UNBLOCKED = ALL_LINKS.where(links.c.name.in_(NAMES), links.c.blockers == 0)
_WAITING = ALL_LINKS.where(links.c.state == "WAITING")
_DROP_VALUES = values.delete().where(
    values.c.run_pk == RUN, values.c.link.in_(NAMES), values.c.kind == sa.bindparam("its_kind")
)
_DROP_BOUNDARIES = boundaries.delete().where(*NAMED_BOUNDARIES)
_ADD = {table: table.insert() for table in (boundaries, counts, events, links, values)}


class RunWriter(SqlRunView):
    """A view that also writes. Its lock on the run's row puts all changes to the run in one order."""

    locks: ClassVar[bool] = True

    def mark(self) -> RestoreMark:
        """Return the store's restore mark."""
        return read_mark(self._connection, self._namespace)

    def waiting(self) -> list[Link]:
        """Return the links that are WAITING."""
        return self._loaded(self._rows(_WAITING))

    def unblock(self, name: str) -> list[Link]:
        """Take one blocker from each of a link's successors. Return only those now at zero: a wide join is large."""
        ready: list[Link] = []
        for some in batches(self._rows(_SUCCESSORS, link=name)[0]["successors"]):
            self._execute(_UNBLOCK, names=some)
            ready += self._loaded(self._rows(_UNBLOCKED, names=some))
        return ready

    def add_links(self, added: Sequence[Link], kept: Collection[str]) -> None:
        """Add links, in the positions from the record's `size` on. Those that are `kept` get only their new plan."""
        owner, placed = {"run_pk": self._pk, "namespace": self._namespace}, list(enumerate(added, self.record.size))
        for some in batches((position, link) for position, link in placed if link.name not in kept):
            self._connection.execute(_ADD[links], [LINK.dump(link) | owner | {"position": at} for at, link in some])
        for position, link in placed:
            if link.name in kept:
                self.set_link(link.name, LINK_PLAN.dump(link.plan) | {"position": position})

    def add_terms(self, added: Sequence[Term]) -> None:
        """Index the run under those of the terms that it is not under yet."""
        owner = {"run_pk": self._pk, "namespace": self._namespace, "created_at": self.record.created_at}
        for some in batches(added):
            new = [owner | {"kind": kind, "name": name} for kind, name in some]
            self._connection.execute(self._database.insert_if_absent(terms), new)

    def save_link(self, before: Link, after: Link | None) -> None:
        """Write a link's state. None drops the link."""
        if after is None:
            self._execute(_DROP_LINK, link=before.name)
        else:
            self._task_ids[after.name] = after.task_id
            self.set_link(after.name, state_changes(before, after))

    def set_link(self, name: str, fields: Row) -> None:
        """Write some of a link's columns."""
        if fields:
            self._execute(_SAVE_LINK, link=name, **fields)

    def save_values(self, changed: Mapping[ValueKey, bytes | None], *, is_new: bool) -> None:
        """Write values. None deletes one."""
        for kind in () if is_new else dict.fromkeys(kind for _, kind in changed):
            for some in batches(link for link, its_kind in changed if its_kind == kind):
                self._execute(_DROP_VALUES, names=some, its_kind=kind)
        self._add_parts(values, [{"link": k[0], "kind": k[1], "data": v} for k, v in changed.items() if v is not None])

    def save_boundaries(self, changed: Mapping[BoundaryKey, Boundary | None]) -> None:
        """Write boundaries. None drops one."""
        for which in batches_by_link(changed):
            self._execute(_DROP_BOUNDARIES, **which)
        self._add_parts(boundaries, [BOUNDARY.dump(one) for one in changed.values() if one])

    def save_run(self, after: RunRecord) -> None:
        """Write the run's record, and make it this view's."""
        if changed := differences(rows.run_row(self.record), rows.run_row(after)):
            self._execute(_SAVE_RUN, **changed)
        # Successful runs are too many to count on demand.
        if succeeded := (after.listing == "SUCCESS") - (self.record.listing == "SUCCESS"):
            self.count("SUCCESS", succeeded)
        self.record = after

    def count(self, name: str, amount: int) -> None:
        """Add to one of the namespace's counters."""
        self._connection.execute(_ADD[counts], {"namespace": self._namespace, "name": name, "amount": amount})

    def log(self, history: Sequence[Event], token: str | None = None) -> None:
        """Keep the events that lead up to the run's revision. `token` is that of an attempt which they end."""
        for some in batches(enumerate(history, self.record.revision - len(history) + 1)):
            added = [EVENT.dump(event) | {"run_pk": self._pk, "revision": at, "token": token} for at, event in some]
            self._connection.execute(_ADD[events], added)

    def erase(self, tombstone: RunRecord | None) -> None:
        """Remove all of the run, and leave only this record, if any."""
        for table in (links, values, boundaries, events, terms):
            self._connection.execute(table.delete().filter_by(run_pk=self._pk))
        if tombstone is None:
            self._connection.execute(runs.delete().filter_by(pk=self._pk))
        else:
            self.save_run(tombstone)

    def give_up(self, record: RunRecord) -> None:
        """Write the whole record of a damaged run, and stop its links' timers."""
        self._connection.execute(links.update().filter_by(run_pk=self._pk), dict.fromkeys(rows.TIMERS))
        self._execute(_SAVE_RUN, **rows.run_row(record))
        if self.record.listing == "SUCCESS":
            self.count("SUCCESS", -1)

    def _add_parts(self, table: sa.Table, added: Sequence[Row]) -> None:
        small = [row | {"run_pk": self._pk, "part": 0} for row in added if len(row["data"] or b"") <= 4096]
        for some in batches(small):
            self._connection.execute(_ADD[table], some)
        for row in added:
            for part in rows.split_parts(row["data"]) if len(row["data"] or b"") > 4096 else ():
                self._connection.execute(_ADD[table], row | part | {"run_pk": self._pk})

    def _execute(self, statement: sa.Executable, **parameters: object) -> None:
        self._connection.execute(statement, {"run": self._pk, **parameters})
