"""What each kind of work costs in round trips, counted on the wire between a real worker and its store."""

import pytest
from celery import group

from celery_ckpt import chain
from celery_ckpt.store.factory import open_store
from tests.store.driving import LONG, create, run_link
from tests.support.site import result
from tests.support.waiting import until

# The first ones also connect, load scripts and prepare statements.
STOPS = (10, 30)
NUMBERS = list(range(STOPS[1] + 1))
# Random bytes as hex, which come to just under a blob.
LARGE = 120_000
COSTS = {
    "link": 2,
    "link with a large result": 2,
    "member": 2,
    "member with a large result": 2,
    "attempt": 2,
    "fused link": 1,
    "step": 1,
    "step with a large result": 1,
    "effect": 2,
}


def canvas(task, work):
    what, _, large = work.partition(" with ")
    options = {"what": what, "stops": STOPS, "size": LARGE if large else 10}
    if what in ("attempt", "step", "effect"):
        return chain(task.s(numbers=NUMBERS, **options))
    links = [task.s(numbers=[number], **options) for number in NUMBERS]
    return chain(group(links)) if what == "member" else chain(links, fuse=what == "fused link")


@pytest.mark.no_resends
@pytest.mark.parametrize("store", ["postgres", "pgbouncer-psycopg2", "redis"])
def test_each_kind_of_work_takes_its_number_of_round_trips(make_site, proxy_for, store):
    site = make_site(store, ckpt_sweep_interval=600)
    proxy = proxy_for(site)
    # The only sweep sends this, after it has registered the worker's tasks.
    delayed = chain(site.tasks.occupy.s("first")).apply_async(countdown=0.01)
    site.worker("--prefetch-multiplier=1", ckpt_store_url=proxy.url, test_no_pauses=True)
    result(delayed)
    costs = {}
    for work in COSTS:
        run, counts = canvas(site.tasks.counted, work).delay(), []
        for number in STOPS:
            stops = 2 * len(costs) + len(counts) + 1
            until(lambda stops=stops: len(site.out.effects("stopped")) == stops)
            counts.append(len(proxy.round_trips))
            site.out.set(f"go {number}")
        result(run)
        assert all(site.out.take(f"go {number}") for number in STOPS)
        costs[work] = (counts[1] - counts[0]) / (STOPS[1] - STOPS[0])
    assert costs == COSTS


@pytest.mark.parametrize("store", ["postgres", "mariadb", "redis"])
def test_a_sweep_takes_no_more_round_trips_for_many_members_than_for_few(make_site, proxy_for, request, store):
    site, trips = make_site(store), []
    proxy = proxy_for(site)
    far = open_store(site.engine.settings.model_copy(update={"store_url": proxy.url}))
    request.addfinalizer(far.close)
    # PostgreSQL's driver prepares a statement at its fifth use.
    for number, size in enumerate([2] * 8 + [50]):
        create(site.store, str(number), {"first": "", **{f"m{member}": ["first"] for member in range(size)}})
        run_link(site.store, "first", run_id=str(number), grace=0)
        before = len(proxy.round_trips)
        messages = far.take_due(100, LONG)
        trips.append(len(proxy.round_trips) - before)
        assert [message.inputs.results for message in messages] == [(b"result",)] * size
    assert trips[-1] <= max(trips[1:-1])
