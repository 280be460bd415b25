"""When a worker may take a lease away."""

import math
from dataclasses import replace

import pytest

from celery_ckpt import StoreUnavailable
from celery_ckpt.maintenance.inflight import InFlight
from celery_ckpt.maintenance.leases import LeaseKeeper
from tests.store import driving
from tests.support.waiting import until


class Steered:
    """The real store, but the test says what time each heartbeat reports."""

    def __init__(self, store):
        self._store = store
        self.now = None
        self.origin = store.backend.now()

    def heartbeat(self, beat, turns):
        if self.now is None:
            raise StoreUnavailable("down")
        return self.origin + self.now

    def __getattr__(self, name):
        return getattr(self._store, name)


@pytest.mark.parametrize(
    ("beats", "reaped_at"),
    [
        ([0, 10, 20, 29, 30], 30),
        ([0, 10, None, 20, 30, 40, 49, 50], 50),
        ([0, 10, 40, 50, 60, 69, 70], 70),
    ],
    ids=["just started", "after an error", "after a silence"],
)
def test_a_worker_must_be_in_touch_for_one_lease_before_it_reaps(local, beats, reaped_at):
    driving.create(local.store)
    driving.start(local.store, "a", lease=0)
    store = Steered(local.store)
    store.origin = math.ceil(store.origin)
    keeper = LeaseKeeper(replace(local.engine, store=store), InFlight(), wake_sweeper=lambda: None)
    for store.now in beats:
        if store.now is None:
            with pytest.raises(StoreUnavailable):
                keeper.beat()
        else:
            keeper.beat()
        assert driving.link(local.store, "a").crashes == (store.now == reaped_at)


def test_a_lease_that_lapsed_while_the_store_stalled_is_left(local):
    store = Steered(local.store)
    driving.create(local.store)
    until(lambda: local.store.backend.now() > store.origin)
    driving.start(local.store, "a", lease=0)
    keeper = LeaseKeeper(replace(local.engine, store=store), InFlight(), wake_sweeper=lambda: None)
    # The last heartbeat began before the lease ran out, and came back after.
    for store.now in (-40, -30, -20, -10, 0):
        keeper.beat()
    assert driving.link(local.store, "a").state == "STARTED"
