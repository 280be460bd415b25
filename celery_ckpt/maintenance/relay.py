"""Starts the pending runs that their senders have left in one of the app's databases."""

from celery_ckpt.engine import relay
from celery_ckpt.engine.core import Engine, log, new_turns
from celery_ckpt.errors import CheckpointError, UnknownRun
from celery_ckpt.model.pending import PendingTable

BATCH = 50


class Relay:
    """The work of a relay thread. Each named database has its own, since any may be slow or down."""

    def __init__(self, engine: Engine, table: PendingTable) -> None:
        self._engine, self._table = engine, table
        self._turns = new_turns(engine, f"start, from the database {table.name!r}, the pending")
        self._may_create = engine.settings.auto_migrate
        self._after = ""

    def sweep(self) -> bool:
        """Relay a batch of rows. Return whether more are waiting."""
        engine, done = self._engine, []
        self._create_table()
        rows = self._table.rows(relay.namespace_of(engine), BATCH, after=self._after)
        # Each round starts from the first row, since a long transaction commits behind later ones.
        self._after = ""
        if rows:
            engine.restore_watch.check(engine.store)
        try:
            for row in (row for row in rows if not self._turns.is_set_aside(row.id)):
                with self._turns.working_on(row.id):
                    try:
                        relay.relay(engine, row)
                        done.append(row.id)
                    except UnknownRun as error:  # its id is that of a pruned or evicted run, or of a newer release's
                        self._turns.set_aside(row.id, error)
            # Before the delete, so that rows which cannot be deleted hold up no others.
            self._after = rows[-1].id if len(rows) == BATCH else ""
        finally:
            if done:
                self._table.delete(done)
        return bool(self._after)

    def _create_table(self) -> None:
        """Try once, ahead of the senders. On SQLite they cannot, once their transaction has written."""
        if self._may_create:
            self._may_create = False
            try:
                self._table.create()
            except CheckpointError as error:
                log.warning("`within` needs a table that may be missing: %s", error)
