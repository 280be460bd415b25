"""How many resends a lane's arrivals earn."""

from random import Random

import pytest

from celery_ckpt.maintenance.inflight import InFlight
from celery_ckpt.model.lanes import record_arrivals
from celery_ckpt.model.records import Lane


def resends_while_draining(backlog, pick, *, inflow):
    """One slow worker takes a message a minute, and all credit is spent between two. No message is lost."""
    waiting, lane, resent = [float(second) for second in range(1, backlog + 1)], Lane("lane", credit=10_000), 0
    for minute in range(backlog):
        now = backlog + 60.0 * minute
        lane = record_arrivals(lane, now, stamps=[waiting.pop(pick(len(waiting)))], slack=4, probe_after=30)
        copies = max(0, min(lane.credit, sum(stamp < lane.mark - 4 for stamp in waiting)))
        lane = Lane("lane", lane.mark, credit=lane.credit - copies)
        waiting += [now] * (copies + inflow)
        resent += copies
    return resent


@pytest.mark.parametrize("inflow", [0, 1])
@pytest.mark.parametrize("backlog", [200, 1000])
def test_a_slow_worker_on_a_shuffled_backlog_earns_few_resends(backlog, inflow):
    resent = [resends_while_draining(backlog, Random(seed).randrange, inflow=inflow) for seed in range(5)]
    assert max(resent) <= 0.25 * backlog


def test_each_round_of_copies_earns_four_times_as_many_though_they_share_a_stamp():
    lane, rounds = Lane("lane"), [1]
    for now in range(100, 104):
        lane = record_arrivals(Lane("lane", lane.mark), now, stamps=[now] * rounds[-1], slack=4, probe_after=30)
        rounds.append(lane.credit)
    assert rounds == [1, 4, 16, 64, 256]


def test_an_overtaken_arrival_puts_off_no_probe():
    lane = Lane("lane", mark=100.0, probes=2, probe_at=150.0)
    late, timely = (record_arrivals(lane, 200, stamps=[stamp], slack=4, probe_after=30) for stamp in (95, 97))
    assert [(one.probes, one.probe_at) for one in (late, timely)] == [(2, 150), (0, 230)]


def test_a_heartbeat_names_all_that_wait_or_run_and_only_the_first_that_were_given_back():
    in_flight = InFlight()
    *given_back, running, waiting = (in_flight.add() for _ in range(1000))
    for message in (*given_back, running):
        message.waiting = False
    running.pid = 1
    assert in_flight.to_report() == [*given_back[:200], running, waiting]
