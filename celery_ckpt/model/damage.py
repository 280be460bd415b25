"""Stands in for a run whose records cannot be read, so that it can be listed, cancelled and pruned."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from celery_ckpt.errors import RunDamaged
from celery_ckpt.model.formats import DAMAGE
from celery_ckpt.model.records import FORMAT, RunRecord
from celery_ckpt.model.states import LINK_STATES, RUN_STATES


def stand_in(run_id: str, cause: object, state: object, created_at: float, format: object = FORMAT) -> RunRecord:
    """Return a record for a damaged run, from what its store's indexes say of it."""
    return RunRecord(
        id=run_id,
        state=next((known for known in RUN_STATES if known == state), "STARTED"),
        tally=dict.fromkeys(LINK_STATES, 0),
        revision=0,
        state_revision=0,
        cancelled=False,
        last_link="",
        ended_by=None,
        root_id=run_id,
        reply_to=None,
        delivery=None,
        size=0,
        shares_errbacks=False,
        continuations=(),
        notices=(),
        created_at=created_at,
        updated_at=created_at,
        named=True,  # so that its id stays taken
        format=format if isinstance(format, int) else FORMAT,
        damage=f"{cause!s:.200}",
    )


def given_up(run: RunRecord, cause: str, now: float) -> RunRecord:
    """Return the record that a cancel leaves of a damaged run. Nothing but pruning can follow."""
    cancelled = stand_in(run.id, run.damage or cause, "REVOKED", run.created_at)
    return replace(cancelled, cancelled=True, updated_at=now)


def damage_error(run_id: str, cause: object, *, cancelled: bool = False) -> RunDamaged:
    """Return the error that names a damaged run, and says what to do."""
    advice = (
        "It was cancelled, and can only be pruned."
        if cancelled
        else "Repair its records, and it goes on. Or check what it has done, `cancel --for-good`, and prune it."
    )
    return RunDamaged(f"It is damaged in the store: {cause!s:.200}. {advice}", run_id=run_id)


@contextmanager
def loading(run_id: str) -> Iterator[None]:
    """Raise `RunDamaged` if the block cannot load one of the run's records."""
    try:
        yield
    except DAMAGE as error:
        raise damage_error(run_id, error) from None
