"""Puts known bugs into the product, one at a time, to show that the simulator finds them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import ANY, patch

from celery_ckpt import CheckpointError
from celery_ckpt.adapter import callbacks, context, publisher
from celery_ckpt.boundaries import effect, journal, parks, sends
from celery_ckpt.engine import admission, children, outbox, relay, rest, slots, submit
from celery_ckpt.maintenance.relay import Relay
from celery_ckpt.model import preconditions, records, semaphores, tolerance, undo
from celery_ckpt.model.boundaries import signal_key
from celery_ckpt.ops import actions as action_planner
from celery_ckpt.ops import listed_runs, operators
from celery_ckpt.ops.queries import summarize
from celery_ckpt.ops.undo import UndoPlanner
from celery_ckpt.planner import matching
from celery_ckpt.store.store import Store


def _members_by_position() -> AbstractContextManager:
    """After a rewind, a fan-out's members get their names, and so their keys, from their places in the new list."""
    return patch.object(matching, "match_members", lambda earlier, new, _: {one: one for one in new if one in earlier})


def _errback_on_every_stop() -> AbstractContextManager:
    """A group's failure fires its errback again each time that a sibling sleeps or ends."""
    find = callbacks._find_failures

    def find_all(store, run_id, notice):
        return find(store, run_id, notice._replace(subject="") if notice.kind == "shared errbacks" else notice)

    return patch.object(callbacks, "_find_failures", find_all)


def _doubt_of_the_attempt() -> AbstractContextManager:
    """A new attempt knows of a doubt only when it meets that effect, so a retry can pay another way."""
    start = journal.Journal.__init__

    def start_without_doubt(self, *arguments):
        start(self, *arguments)
        self.doubt = None

    return patch.object(journal.Journal, "__init__", start_without_doubt)


def _answer_to_any_attempt() -> AbstractContextManager:
    """A command that was meant for one doubt also settles a later one."""
    return patch.object(preconditions, "check_attempt", lambda *_: None)


def _restore_unmarked() -> AbstractContextManager:
    """A store that went back is believed."""
    return patch.object(Store, "mark_restored", lambda *_: True)


def _call_after_a_late_reply() -> AbstractContextManager:
    """A worker calls the receiver however late the reply to its intent has come."""
    return patch.object(
        effect,
        "_write_intent",
        lambda journal, intent, mark, settle: journal.write(intent, duration=settle, mark=mark),
    )


def _no_fence() -> AbstractContextManager:
    """The store takes a running link's writes and its commit from any attempt."""
    complete, save, read = Store.complete, Store.save_boundary, Store.read_boundary

    def current(store, run_id, name):
        return next((link for link in store.read(run_id, [name]).links if link.lease.token), None)

    def complete_for_any(store, run_id, name, token, *rest, **more):
        link = current(store, run_id, name)
        return complete(store, run_id, name, link.lease.token if link else token, *rest, **more | {"seen": None})

    def save_for_any(store, run_id, write):
        link = current(store, run_id, write.link.name)
        return save(store, run_id, replace(write, link=link, number=link.writes + 1) if link else write)

    def read_for_any(store, run_id, name, token, key):
        link = current(store, run_id, name)
        return read(store, run_id, name, link.lease.token if link else token, key)

    return patch.multiple(Store, complete=complete_for_any, save_boundary=save_for_any, read_boundary=read_for_any)


# The rest show that the invariants which those leave alone can fail too.


def _context_lost() -> AbstractContextManager:
    """A link runs with the headers of whoever published it."""
    return patch.object(context.Contexts, "decode", lambda *_: None)


def _no_resend() -> AbstractContextManager:
    """A message that the broker has lost is never sent again."""
    return patch.object(Store, "overdue_lanes", lambda _: [])


def _cancel_ignored() -> AbstractContextManager:
    """Links of a cancelled run go on starting."""
    return patch.object(records.RunRecord, "halted", False)


def _errback_dropped() -> AbstractContextManager:
    """An errback that its worker did not send is never sent."""
    return patch.object(callbacks.Notifier, "_delegate", lambda *_: None)


def _needless_park() -> AbstractContextManager:
    """A doubt parks its link although the receiver can be asked."""
    return patch.object(effect, "_resolve_doubt", lambda journal, *_: journal.end(parks.doubt_outcome(journal, "")))


def _send_forgotten() -> AbstractContextManager:
    """A run that a link sends gets a new id on each attempt."""
    numbered = sends.SendLog._numbered

    def by_attempt(log: sends.SendLog, send: sends.Send, scope: str, identity: str) -> sends.Send:
        return numbered(log, send, f"{scope} {log._journal.attempt.link.attempts}", identity)

    return patch.object(sends.SendLog, "_numbered", by_attempt)


def _override_called_anywhere() -> AbstractContextManager:
    """A sweeper or an operator calls a task's own `apply_async`, outside its run's context."""
    return patch.object(publisher, "current_run", lambda: ANY)


def _limit_ignored() -> AbstractContextManager:
    """A link starts whether or not its limit has a free slot."""
    admits = semaphores.Semaphore.admits
    return patch.object(semaphores.Semaphore, "admits", lambda self, *given: self.rule.size or admits(self, *given))


def _rate_forgotten() -> AbstractContextManager:
    """A start under a rate does not put off the next."""
    return patch.object(semaphores.Semaphore, "start_at", lambda *_: None)


def _slot_leaked() -> AbstractContextManager:
    """A slot that its worker did not free stays taken."""
    return patch.object(slots._Review, "_needs_slot", lambda *_: True)


def _place_not_taken_again() -> AbstractContextManager:
    """A member that has slept or failed goes on without a place."""
    admits = admission.Admission.admits
    return patch.object(admission.Admission, "admits", lambda self, one: one.link.attempts or admits(self, one))


def _text_freed_while_asleep() -> AbstractContextManager:
    """A run gives up its exclusive text whenever nothing of it runs."""
    return patch.object(rest, "needs_its_text", lambda _, run: run.is_busy or bool(run.blocked))


def _payer_tolerated() -> AbstractContextManager:
    """A link that fails after it has paid is tolerated."""
    return patch.object(tolerance, "may_have_done_work", lambda _: False)


def _undo_in_any_order() -> AbstractContextManager:
    """All undo links start at once."""
    order = UndoPlanner._order
    return patch.object(UndoPlanner, "_order", lambda self: dict.fromkeys(order(self), ()))


def _undo_past_no_return() -> AbstractContextManager:
    """A failed run is reversed though one of its payments cannot be."""
    return patch.object(UndoPlanner, "points_of_no_return", lambda _: iter(()))


def _redo_under_old_keys() -> AbstractContextManager:
    """A redo finds the records of what was reversed, and pays nothing."""
    return patch.object(undo, "new_keys", lambda *_: {})


def _children_not_cancelled() -> AbstractContextManager:
    """A parent's cancel stops only its own links."""
    return patch.object(children, "cancel_children", lambda *_: [])


def _deadline_missed() -> AbstractContextManager:
    """No sweeper acts on a deadline."""
    return patch.object(outbox, "deadlines", SimpleNamespace(enforce=lambda *_: []))


def _no_relay() -> AbstractContextManager:
    """A run whose sender has died after the commit is never stored."""
    return patch.object(Relay, "sweep", lambda _: False)


def _commit_not_checked() -> AbstractContextManager:
    """A sender stores its run after any commit, even one that a savepoint has left without the row."""
    write = relay.write_pending

    def write_and_trust(engine, transaction, *arguments, **options):
        write(engine, transaction, *arguments, **options)
        transaction.hooks.append(partial(store_anyway, engine, transaction.rows[-1]))

    def store_anyway(engine, row, _table):
        with suppress(CheckpointError):
            relay.relay(engine, row)

    return patch.object(relay, "write_pending", write_and_trust)


def _row_relayed_twice() -> AbstractContextManager:
    """A row that was not deleted counts as another send, and resumes its failed run."""
    return patch.object(submit, "has_been_sent", lambda *_: False)


def _answer_for_all() -> AbstractContextManager:
    """A signal for one link answers every link that waits for its name."""
    return patch.object(action_planner, "signal_key", lambda awaited, _link=None: signal_key(awaited))


def _bulk_repeated() -> AbstractContextManager:
    """A bulk action that has lost the record of a turn cancels its run again, though someone has resumed it."""

    def forgetful(app, run_id, who, request):
        return operators.acting_as(app, run_id, who, request._replace(revision=summarize(app, run_id).revision))

    return patch.object(listed_runs, "acting_as", forgetful)


def _outage_taken_for_a_refusal() -> AbstractContextManager:
    """A link parks at the first error in sending it, though the broker has only failed to answer."""
    return patch.multiple(outbox, Unsendable=Exception, MAX_SEND_FAILURES=1)


BUGS: dict[str, Callable[[], AbstractContextManager]] = {
    bug.__name__.strip("_").replace("_", "-"): bug
    for bug in (
        _members_by_position,
        _errback_on_every_stop,
        _doubt_of_the_attempt,
        _answer_to_any_attempt,
        _restore_unmarked,
        _call_after_a_late_reply,
        _no_fence,
        _context_lost,
        _no_resend,
        _cancel_ignored,
        _errback_dropped,
        _needless_park,
        _send_forgotten,
        _override_called_anywhere,
        _limit_ignored,
        _rate_forgotten,
        _slot_leaked,
        _place_not_taken_again,
        _text_freed_while_asleep,
        _payer_tolerated,
        _undo_in_any_order,
        _undo_past_no_return,
        _redo_under_old_keys,
        _children_not_cancelled,
        _deadline_missed,
        _no_relay,
        _commit_not_checked,
        _row_relayed_twice,
        _answer_for_all,
        _bulk_repeated,
        _outage_taken_for_a_refusal,
    )
}
