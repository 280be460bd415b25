"""Defines Celery signals for runs and links. The sender is the app.

Each is sent after the store has the change, by the process that made it. A crash between the two loses it.
"""

# The class of Celery's own signals. It cannot come through `compat`, which is in a higher layer.
from celery.utils.dispatch import Signal  # noqa: TID251

__all__ = ["link_finished", "link_started", "run_acted_on", "run_overdue", "run_state_changed", "run_submitted"]

run_submitted = Signal(name="run_submitted", providing_args={"run_id"})
run_state_changed = Signal(name="run_state_changed", providing_args={"run_id", "state"})
run_overdue = Signal(name="run_overdue", providing_args={"run_id", "deadline"})
run_acted_on = Signal(name="run_acted_on", providing_args={"run_id", "action", "link", "who"})
link_started = Signal(name="link_started", providing_args={"run_id", "link", "attempt", "worker"})
link_finished = Signal(name="link_finished", providing_args={"run_id", "link", "attempt", "state", "action"})
