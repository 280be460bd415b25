"""What every store must do with messages that are due, sent, held or lost."""

from functools import partial

from celery_ckpt.model import actions
from celery_ckpt.model.commands import PublishConfirm
from tests.store.driving import (
    LONG,
    act,
    at_once,
    beat,
    create,
    due_runs,
    link,
    mark_sent,
    run_link,
    start,
    ticket,
)
from tests.support.waiting import until


def test_a_link_is_due_when_its_sender_has_had_its_grace(store):
    create(store, "in grace")
    create(store, "overdue", grace=0)
    create(store, "sent", grace=0)
    mark_sent(store, "a", "sent", LONG)
    assert due_runs(store) == ["overdue"]
    assert due_runs(store) == []


def test_a_delayed_link_is_sent_by_the_sweeper_when_its_time_comes(store):
    assert create(store, "later", grace=0, a={"delay": LONG}).messages == ()
    assert create(store, "far", grace=0, a={"not_before": 4e9}).messages == ()
    assert create(store, "soon", a={"delay": 0.2}).messages == ()
    [message] = until(lambda: store.take_due(10, LONG))
    assert message.run_id == "soon"
    assert message.stamp >= message.link.due_at


def test_sweepers_share_what_is_due(make_store):
    store = make_store()
    for number in range(30):
        create(store, str(number), grace=0)
    taken = at_once(*[partial(make_store().take_due, 12, LONG) for _ in range(4)])
    ids = [message.run_id for some in taken for message in some] + due_runs(store)
    assert max(map(len, taken)) <= 12
    assert sorted(ids) == sorted(map(str, range(30)))


def test_a_lane_that_the_store_has_lost_is_added_again_by_a_process_that_knew_it(store):
    create(store, "before")
    mark_sent(store, "a", "before", LONG)
    if hasattr(backend := store.backend, "server"):
        with backend.server.client() as client:
            client.delete(backend.keys.lanes)
    else:
        backend.forget_namespace()  # which on SQL leaves the runs
    lost_at = backend.now()
    until(lambda: backend.now() > lost_at + 0.2)  # a store takes that long to come back
    create(store, "after")
    mark_sent(store, "a", "after")
    assert [lane.name for lane in store.overdue_lanes()] == ["lane"]


def test_each_lane_is_overdue_by_its_own_links(store):
    for lane, resend_after in [("a", LONG), ("b", 0), ("c", LONG), ("d", 0)]:
        create(store, lane)
        mark_sent(store, "a", lane, resend_after, lane)
    assert sorted(lane.name for lane in store.overdue_lanes()) == ["b", "d"]


def test_a_late_publish_confirm_changes_nothing(store):
    create(store)
    old = PublishConfirm(ticket(store, "a"), 0)
    run_link(store, "a", "QUEUED", grace=0)
    store.confirm_sent([old])
    assert (store.overdue_lanes(), due_runs(store)) == ([], ["run"])
    current = PublishConfirm(ticket(store, "a"), 0)
    start(store, "a")
    store.confirm_sent([current])
    assert store.overdue_lanes() == []


def test_a_cancelled_link_leaves_the_outbox_unsent(store):
    create(store)
    mark_sent(store, "a")
    act(store, actions.cancel)
    assert store.resend_probe("lane", 0)
    assert due_runs(store) == []
    assert (link(store, "a").outbox.send_at, link(store, "a").outbox.resend_at) == (None, None)
    mark_sent(store, "a")
    beat(store, waiting=[ticket(store, "a")], lease=0)
    assert (store.overdue_lanes(), due_runs(store)) == ([], [])


def test_a_held_message_is_due_only_when_its_worker_falls_silent(store):
    create(store)
    mark_sent(store, "a")
    beat(store, waiting=[ticket(store, "a")])
    assert (store.overdue_lanes(), due_runs(store)) == ([], [])
    beat(store, waiting=[ticket(store, "a")], lease=0)
    assert due_runs(store) == ["run"]


def test_holding_a_stale_message_holds_nothing(store):
    create(store)
    stale = ticket(store, "a")
    run_link(store, "a", "QUEUED", grace=0)
    beat(store, waiting=[stale])
    assert due_runs(store) == ["run"]


def test_only_overdue_links_sent_before_the_mark_are_resent(store):
    for run_id, resend_after, lane in [("lost", 0, "lane"), ("young", LONG, "lane"), ("elsewhere", 0, "other")]:
        create(store, run_id)
        mark_sent(store, "a", run_id, resend_after, lane)
    until(lambda: store.read("lost").now > link(store, "a", "elsewhere").outbox.sent_at)
    create(store, "behind")
    mark_sent(store, "a", "behind")
    mark = link(store, "a", "behind").outbox.sent_at
    beat(store, arrivals={"lane": [mark]})
    assert {lane.name: lane.mark for lane in store.overdue_lanes()} == {"lane": mark, "other": 0}
    assert store.resend_overtaken("lane", mark, 10) == 1
    [message] = store.take_due(10, LONG)
    assert (message.run_id, message.link.outbox.sends, message.link.lane) == ("lost", 1, "lane")


def test_only_arrivals_in_order_let_overtaken_links_be_resent(make_store):
    store, other = make_store(), make_store()
    for number in range(10):
        create(store, f"run {number}")
        mark_sent(store, "a", f"run {number}")
    mark = store.backend.now() + 1

    def resent(*stamps):
        beat(store, arrivals={"lane": stamps})
        return [sweeper.resend_overtaken("lane", mark, 100) for sweeper in (store, other)]

    assert resent(mark, mark - 100) == resent(mark + 1) == [0, 0]
    assert [lane.mark for lane in store.overdue_lanes()] == [mark + 1]
    assert resent(mark + 2) == [4, 0]
    assert resent(mark + 3, mark + 4) == [6, 0]


def test_probes_go_one_at_a_time_in_rotation_until_a_worker_is_heard(store):
    for run_id in "xyz":
        create(store, run_id)
        mark_sent(store, "a", run_id)
    probed = []
    for _ in range(3):
        assert store.resend_probe("lane", 0)
        probed += due_runs(store)
        mark_sent(store, "a", probed[-1], resend_after=0.01)
    assert sorted(probed) == ["x", "y", "z"]
    assert [lane.probes for lane in until(store.overdue_lanes)] == [3]

    beat(store, arrivals={"lane": [1.0]})
    assert [lane.probes for lane in store.overdue_lanes()] == [0]
    assert not store.resend_probe("lane", 0)


def test_sweepers_share_one_probe(make_store):
    store = make_store()
    for run_id in "xyz":
        create(store, run_id)
        mark_sent(store, "a", run_id)
    assert sum(at_once(*[partial(make_store().resend_probe, "lane", LONG) for _ in range(4)])) == 1


def owed(store, grace=0):
    return [
        (one.kind, one.subject)
        for run in store.backend.with_notices(10, ())
        for one in store.take_notices(run, 10, grace)
    ]


def test_a_change_of_state_is_announced_until_the_latest_was_told(store):
    create(store, "silent")
    run_link(store, "a", "FAILURE", "silent", grace=0)
    create(store, reply_to="someone")
    run_link(store, "a", grace=0)
    assert owed(store) == []

    failed = run_link(store, "b", "FAILURE", grace=0)
    assert owed(store, LONG) == [("state", "")]
    assert owed(store, LONG) == []
    resumed = act(store, actions.resume)
    store.confirm_notices("run", resumed.notices, resumed.run.state_revision)
    store.confirm_notices("run", failed.notices, failed.run.state_revision)
    again = store.take_notices("run", 10, 0)
    store.confirm_notices("run", again, resumed.run.state_revision)
    assert store.read("run").run.notices == ()


def test_callbacks_and_errbacks_are_owed_until_they_are_given(store):
    create(store, a={"has_callbacks": True, "has_errbacks": True})
    assert run_link(store, "a", "QUEUED", retried=True).notices == ()
    failed = run_link(store, "a", "FAILURE", grace=0)
    act(store, actions.resume)
    run_link(store, "a", grace=0)
    assert owed(store) == [("errbacks", "a"), ("callbacks", "a")]
    store.confirm_notices("run", failed.notices)
    assert owed(store) == [("callbacks", "a")]


def test_a_continuation_hears_of_each_stop_and_of_one_success(store):
    def told(change):
        return [(notice.kind, notice.subject) for notice in change.notices]

    create(store, graph={"a": ""}, continuations=["first"])
    assert told(run_link(store, "a", "FAILURE")) == [("stop", "first")]
    act(store, actions.resume)
    assert told(store.attach("run", "second", b"canvas", LONG)) == []
    assert told(run_link(store, "a")) == [("success", "first"), ("success", "second")]
    assert told(store.attach("run", "second", b"canvas", LONG)) == []
    assert told(store.attach("run", "third", b"canvas", LONG)) == [("success", "third")]
    act(store, actions.rewind, "a")
    assert told(run_link(store, "a")) == []


def test_workers_say_which_tasks_they_checkpoint(store):
    store.register_tasks({"pay": False, "Pay": False})
    store.register_tasks({"pay": True})
    assert store.tasks() == {"pay": True, "Pay": False}


def test_a_stale_write_to_the_result_backend_is_made_good_though_the_right_one_is_confirmed_after_it(store):
    stale = create(store, graph={"a": ""}, reply_to="caller").run.state_revision
    ended = run_link(store, "a")
    store.confirm_notices("run", [], told_state=stale)
    store.confirm_notices("run", ended.notices, told_state=ended.run.state_revision)
    assert [notice.kind for notice in store.take_notices("run", 10, LONG)] == ["state"]
