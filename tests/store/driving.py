"""Short ways to drive a store through its protocol. Durations are 0, for at once, or LONG, for never."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

from celery_ckpt.model.commands import Claim, Heartbeat, Outcome, Plan, PublishConfirm, RunOptions, Submission
from celery_ckpt.model.graph import connect_links
from celery_ckpt.model.records import Event, Link, LinkPlan, Snapshot
from celery_ckpt.model.ticket import Ticket
from celery_ckpt.model.transitions import Moment
from tests.support.waiting import until

LONG = 3600.0
CHAIN = {"a": "", "b": "a", "c": "b"}
DIAMOND = {"a": "", "b": "a", "c": "a", "d": "bc"}


def plan_of(name, after, **fields):
    task, kind = ("", "join") if name[0] == "#" else ("task", "checkpointed")
    return LinkPlan(task=task, kind=kind, after=tuple(after), **fields)


def create(store, run_id="run", graph=CHAIN, grace=LONG, reply_to=None, continuations=(), options=None, **fields):
    """`graph` maps each link's name to the names that it comes after."""
    links = connect_links(
        [
            Link(
                name=name,
                task_id=f"id-{name}",
                plan=plan_of(name, after, **fields.get(name, {})),
            )
            for name, after in graph.items()
        ]
    )
    plan = Plan(links, {name: f"call {name}".encode() for name in graph if name[0] != "#"}, links[-1].name)
    event = Event("submitted", "tester")
    return store.create(
        Submission(
            run_id=run_id,
            plan=plan,
            root_id="root",
            reply_to=reply_to,
            event=event,
            continuations=dict.fromkeys(continuations, b"canvas"),
            options=RunOptions(**options or {}),
        ),
        grace,
    )


def link(store, name, run_id="run"):
    return store.read(run_id, [name]).links[0]


def states(store, run_id="run"):
    return {link.name: link.state for link in store.read(run_id).links}


def ticket(store, name, run_id="run", lane="lane"):
    found = link(store, name, run_id)
    return Ticket(
        store="", namespace="", run=run_id, link=name, epoch=found.epoch, task_id=found.task_id, lane=lane, stamp=0.0
    )


def claim_for(ticket, lease=LONG, holder="holder"):
    return Claim(
        ticket=ticket,
        token=uuid.uuid4().hex,
        holder=holder,
        worker="worker",
        lease=lease,
        crash_limit=3,
        park_on_crash=False,
    )


def start(store, name, run_id="run", **options):
    claimed = store.claim(claim_for(ticket(store, name, run_id), **options))
    if claimed and options.get("lease") == 0:
        wait_for_lapse(store, claimed)
    return claimed


def wait_for_lapse(store, claimed):
    until(lambda: store.backend.now() >= claimed.link.lease.until)


def outcome(state="SUCCESS", action=None, **fields):
    if state == "SUCCESS":
        fields.setdefault("result", b"result")
    return Outcome(state=state, event=Event(action or state.lower(), "worker"), **fields)


def run_link(store, name, state="SUCCESS", run_id="run", grace=LONG, **fields):
    return complete(store, start(store, name, run_id), outcome(state, **fields), grace)


def complete(store, claimed, ending=None, grace=LONG, **options):
    """As a worker does, from what its claim has told it."""
    seen, link = Snapshot(claimed.run, (claimed.link,), claimed.run.updated_at), claimed.link
    return store.complete(claimed.run.id, link.name, link.lease.token, ending or outcome(), grace, seen=seen, **options)


def decide(store, action, *arguments, run_id="run"):
    seen = store.read(run_id)
    return action(*arguments, seen, Moment(seen.now, LONG), Event(action.__name__, "operator"))


def act(store, action, *arguments, run_id="run"):
    return store.update_run(decide(store, action, *arguments, run_id=run_id), LONG)


def beat(store, holders=None, waiting=(), arrivals=None, lease=LONG, probe_after=LONG):
    holders = {**(holders or {}), **{f"waiting {number}": ticket for number, ticket in enumerate(waiting)}}
    holders = {holder: (held,) for holder, held in holders.items()}
    timings = {"lease": lease, "probe_after": probe_after, "slack": 0.0}
    return store.heartbeat(Heartbeat(holders=holders, waiting=tuple(waiting), arrivals=arrivals or {}, **timings))


def mark_sent(store, name, run_id="run", resend_after=0.0, lane="lane"):
    store.confirm_sent([PublishConfirm(ticket(store, name, run_id, lane), resend_after)])


def names(messages):
    return [message.link.name for message in messages]


def due_runs(store):
    return sorted(message.run_id for message in store.take_due(1000, LONG))


def at_once(*functions):
    together = Barrier(len(functions))

    def call(function):
        together.wait()
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(call, functions))
