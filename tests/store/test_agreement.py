"""PostgreSQL's procedures and Redis's scripts do just what the Python rules do, which SQLite runs."""

import random
from collections import Counter
from dataclasses import fields, is_dataclass, replace

import pytest

from celery_ckpt import InvalidAction
from celery_ckpt.model import actions, undo
from celery_ckpt.model.boundaries import Boundary, signal_key
from celery_ckpt.model.commands import BoundaryWrite, Plan
from celery_ckpt.model.graph import connect_links
from celery_ckpt.model.records import Event, Link, Membership
from celery_ckpt.model.transitions import Moment
from celery_ckpt.settings import Settings, validate
from celery_ckpt.store.factory import open_store
from tests.store import driving
from tests.store.driving import CHAIN, DIAMOND, LONG
from tests.support.selection import THOROUGH

SEEDS = [range(first, first + 50) for first in range(0, 400, 50)] if THOROUGH else [range(8)]
GRAPHS = [CHAIN, DIAMOND, {"a": "", "b": "", "c": "", "#": "abc", "d": "#", "e": "d"}]
PLANS = [{}, {}, {"has_callbacks": True, "has_errbacks": True}, {"immutable": True}, {"delay": LONG}]
ENDINGS = [
    *[("SUCCESS", {})] * 4,
    ("SUCCESS", {"fingerprint": "inputs"}),
    ("SUCCESS", {"transient": "result"}),
    ("SUCCESS", {"ends_run": True}),
    ("FAILURE", {}),
    ("IGNORED", {}),
    ("PARKED", {"parked_by": "crash"}),
    ("QUEUED", {"action": "crashed", "crashed": True}),
    ("QUEUED", {"retried": True, "retry_call": b"again", "delay": LONG}),
    ("WAITING", {"awaits": "wait"}),
]
BOUNDARIES = [("pay", "effect", "open"), ("pay", "effect", "done"), ("read", "step", "done"), ("wait", "wait", "open")]


def comparable(value, now, name=""):
    """With each time as so many LONGs from now, and no random ids."""
    if is_dataclass(value):
        return {one.name: comparable(getattr(value, one.name), now, one.name) for one in fields(value)}
    if isinstance(value, dict):
        return {key: comparable(item, now) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [comparable(item, now) for item in value]
    if isinstance(value, float) and value > 1e9:
        return round((value - now) / LONG), "LONG"
    return bool(value) if name in ("token", "task_id", "parent_id") else value


def pick(dice, store, run_id, *states):
    found = [link for link in store.read(run_id).links if link.state in states and link.plan.kind != "join"]
    return dice.choice(found) if found else None


def claim(dice, store, run_id):
    if link := pick(dice, store, run_id, "QUEUED"):
        ticket = replace(driving.ticket(store, link.name, run_id), fuse=dice.random() < 0.5)
        stale_after = dice.choice([LONG * 10, LONG * 10, -LONG * 10 * (not link.asked_at)])
        return store.claim(replace(driving.claim_for(ticket), stale_after=stale_after))
    return None


def save_boundary(dice, store, run_id):
    if link := pick(dice, store, run_id, "STARTED"):
        name, kind, state = dice.choice(BOUNDARIES)
        boundary = Boundary(link=link.name, name=name, kind=kind, state=state, digest="go", data=dice.randbytes(3))
        return store.save_boundary(run_id, BoundaryWrite(link, LONG, boundary, link.writes + 1))
    return None


def complete(dice, store, run_id, endings=ENDINGS):
    if not (link := pick(dice, store, run_id, "STARTED")):
        return None
    state, options = ("SUCCESS", {"fingerprint": "inputs"}) if link.revisit else dice.choice(endings)
    following = None
    if not (link.revisit or link.plan.parent) and dice.random() < 0.15:
        members = {f"{link.name}/1": [link.name], f"{link.name}/2": [link.name]}
        graph = members | {f"#{link.name}": list(members)}
        inherited = {"parent": link.name, "undoes": link.plan.undoes}  # as the planner has it
        links = [Link(name=name, plan=driving.plan_of(name, graph[name], **inherited)) for name in graph]
        replacement = Plan(connect_links(links), dict.fromkeys(members, b"call"), links[-1].name)
        state, options = "SUCCESS", {"result": None, "replacement": replacement}
    elif link.plan.successors and dice.random() < 0.5:
        ticket = driving.ticket(store, link.plan.successors[0], run_id)
        following = driving.claim_for(replace(ticket, epoch=ticket.epoch + 1, fuse=True))
        following = replace(following, fused_at=store.run_record(run_id).size)
    outcome = driving.outcome(state, **options)
    return store.complete(run_id, link.name, link.lease.token, outcome, LONG, next_claim=following)


def operate(dice, store, run_id):
    name = dice.choice("abc")
    choices = [("resume",), ("resume",), ("cancel",), ("rewind", name), ("rerun", name), ("skip", name, b"by hand")]
    action, *arguments = dice.choice(choices)
    update = driving.decide(store, getattr(actions, action), *arguments, run_id=run_id)
    return update and store.update_run(update, LONG)


def signal(dice, store, run_id):
    link, name = signal_key("go", dice.choice([None, *"abc"]))
    sent = Boundary(link=link, name=name, kind="signal", state="done", data=b"yes")
    return store.update_run(actions.signal(sent, store.read(run_id), Event("signal", "operator")), LONG)


def give_notices(dice, store, run_id):
    return store.confirm_notices(run_id, store.run_record(run_id).notices[: dice.randrange(4)])


def attach(dice, store, run_id):
    return store.attach(run_id, dice.choice(["canvas", "another"]), b"canvas", LONG)


STEPS = [*[claim, complete] * 6, save_boundary, save_boundary, operate, operate, operate, signal, give_notices, attach]


def complete_member(dice, store, run_id):
    tolerated = [(state, {"member_result": b"failed"}) for state in ("FAILURE", "IGNORED", "SUCCESS")]
    return complete(dice, store, run_id, [*ENDINGS, *tolerated * 2, ("WAITING", {"awaits_child": True})])


def block(dice, store, run_id):
    link = pick(dice, store, run_id, "QUEUED")
    return link and store.block(store.read(run_id), [link], "a limit", LONG)


def unblock(dice, store, run_id):
    seen = store.read(run_id)
    blocked = [link for link in seen.links if link.blocked_by]
    return blocked and store.unblock(seen, blocked, LONG)


def undo_or_redo(dice, store, run_id):
    seen, name = store.read(run_id), dice.choice(["/undo/a", "/undo/b"])
    if seen.run.state == "UNDONE":
        return store.update_run(undo.redo(seen, Moment(seen.now, LONG), Event("redo", "operator"), "a")[0], LONG)
    if seen.run.undo or seen.run.is_busy:
        return None
    plan = Plan((Link(name=name, plan=driving.plan_of(name, "", undoes="a")),), {name: b"call"}, name)
    return store.update_run(undo.begin_undo(seen, Event("undo", "operator"), "asked", plan), LONG)


def operate_forwards(dice, store, run_id):
    return None if store.run_record(run_id).undo else operate(dice, store, run_id)


NIGHT_STEPS = [*[claim, complete_member] * 6, block, unblock, undo_or_redo, operate_forwards, give_notices]


def night(store, seed):
    """Two members of two links each, of which one may fail."""
    graph = {"a": "", "b": "a", "c": "", "d": "c", "#": "bd", "e": "#"}
    groups = {name: {"groups": (Membership("group", "bbdd"[at], at // 2, 0, 1),)} for at, name in enumerate("abcd")}
    driving.create(store, str(seed), graph, options={"exclusive": "text", "deadline": 4e9 + 0.5}, **groups)
    return played(store, str(seed), random.Random(seed), NIGHT_STEPS)


def story(store, seed):
    dice, run_id = random.Random(seed), str(seed)
    graph = dice.choice(GRAPHS)
    plans = {name: dice.choice(PLANS[: 3 if name == "#" else None]) for name in graph}
    options = {"reply_to": dice.choice([None, "caller"]), "continuations": ["canvas"] * dice.randrange(2)}
    driving.create(store, run_id, graph, **options, **plans)
    return played(store, run_id, dice, STEPS)


def played(store, run_id, dice, steps):
    """Each step's name and answer, and all that is stored after it."""
    for step in dice.choices(steps, k=40):
        try:
            answer = step(dice, store, run_id)
        except InvalidAction as error:
            answer = str(error)
        whole = store.read_whole(run_id)
        whole = replace(whole, boundaries=sorted(whole.boundaries, key=lambda one: one.key))
        yield step.__name__, *comparable((answer, whole), store.backend.now())


@pytest.mark.parametrize("seeds", SEEDS, ids=lambda seeds: f"from {seeds.start}")
@pytest.mark.parametrize("store_conf", ["postgres", "redis"], indirect=True)
@pytest.mark.parametrize(
    ("play", "wanted"),
    [
        (story, {"success", "crashed", "waiting", "signal", "rewind", "resume", "cancel", "checking"}),
        (night, {"blocked", "woke", "tolerated", "undo", "redo"}),
    ],
    ids=["story", "night"],
)
def test_a_server_that_runs_the_rules_itself_agrees_with_python(store, new_store, request, play, wanted, seeds):
    reference = open_store(validate(Settings, new_store("sqlite"), "the test"))
    request.addfinalizer(reference.close)
    seen = Counter()
    for seed in seeds:
        for expected, found in zip(play(reference, seed), play(store, seed), strict=True):
            assert found == expected, f"seed {seed}"
        seen.update(event[field] for event in found[2]["events"] for field in ("action", "detail"))
    assert seen.keys() >= wanted
