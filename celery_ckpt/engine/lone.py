"""Records a lone task as a run of one link, when a worker first takes it."""

from collections.abc import Callable
from dataclasses import replace

from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.patience import retry_while_unavailable
from celery_ckpt.model.commands import Submission
from celery_ckpt.model.ticket import Ticket


def _find_or_create_run(engine: Engine, tickets: tuple[Ticket, ...], submission: Callable[[str], Submission]) -> Ticket:
    """The ticket of the run that this delivery has, or now gets. A task id that another send took is passed over."""

    def attempt() -> Ticket:
        for ticket in tickets:
            wanted = submission(ticket.run)
            made = engine.store.create(wanted, engine.settings.grace)
            if made or engine.store.run_record(ticket.run).delivery == wanted.delivery:
                break
        return replace(ticket, store=engine.store.identity(), namespace=engine.settings.namespace)

    return retry_while_unavailable(engine, attempt)
