"""Makes a random scenario from a seed.

Each scenario uses only some of the features and some of the faults, so that a few meet often.
"""

from dataclasses import replace
from random import Random

from simulator.faults import WEIGHTS
from simulator.nights import Night
from simulator.scenario import (
    CHANGES,
    Chain,
    Chord,
    Compute,
    Event,
    Fail,
    FanOut,
    Group,
    Job,
    Loop,
    Node,
    Pay,
    PayUnguarded,
    Scenario,
    Send,
    Sleep,
    Statement,
    Wait,
    Within,
    Work,
    list_names,
)

_EFFECTS = ("idempotent", "lookup", "bare")
_FOCUSES = (
    (),
    ("bank", "books"),
    ("store.save_boundary", "after_intent", "after_work", "in_transaction"),
    ("store.claim", "store.complete", "after_claim", "after_body", "after_commit"),
    ("publish", "store.confirm", "store.take", "store.heartbeat"),
    ("store.update_run", "store.read", "store.values"),
)


def generate(seed: int) -> Scenario:
    random = Random(seed)
    canvases = _Canvases(random)
    jobs = {
        f"r{n}": Job(canvases.chain(2), random.choice(("acme", "globex", "initech")), attended=random.random() < 0.85)
        for n in range(1, random.randint(2, 4) + 1)
    }
    if (habits := Random(f"habits {seed}")).random() < 0.3:
        jobs = {run: replace(job, canvas=_with_habits(habits, job.canvas)) for run, job in jobs.items()}
    events = [event for run, job in jobs.items() for event in _events(random, run, job)]
    spared = []
    if (turns := Random(f"turns {seed}")).random() < 0.4:
        night = Night(turns)
        # Most of a night's invariants cannot hold once the store has gone back.
        spared = ["store goes back"] * (turns.random() < 0.75)
        jobs = {run: night.job() for run in jobs}
        events = [event for run, job in jobs.items() for event in night.events(run, job)]
    elif turns.random() < 0.25:
        jobs = {run: replace(job, canvas=_with_turns(turns, job.canvas)) for run, job in jobs.items()}
    if (app := Random(f"app {seed}")).random() < 0.3:
        jobs = {run: _within_a_transaction(app, job) for run, job in jobs.items()}
    common = [kind for kind in WEIGHTS if kind != "refused message"]
    rare = ["refused message"] * (Random(f"broker {seed}").random() < 0.25)
    return Scenario(
        seed,
        jobs,
        events=tuple(sorted(events)),
        rate=random.choice((0.04, 0.1, 0.2, 0.3)),
        kinds=tuple(kind for kind in (*_some(random, common), *rare) if kind not in spared),
        focus=random.choice(_FOCUSES),
        workers=random.choice((2, 2, 2, 3)),
        concurrency=random.choice((1, 2, 3)),
        lease=random.choice((8.0, 16.0)),
        settle=random.choice((1.0, 3.0, 10.0)),
        faults_end_at=random.choice((60.0, 120.0, 180.0)),
        answers_by_link=app.random() < 0.4,
        keeps_order=app.random() < 0.8,
    )


def _within_a_transaction(random: Random, job: Job) -> Job:
    if job.canvas.run and job.canvas.run.if_busy == "raise":
        return job
    failures = random.choices(("rollback", "savepoint"), k=random.choice((0, 0, 1, 2)))
    return replace(job, within=Within(random.choice((0.0, 0.0, 0.0, 5.0, 5.0, 150.0)), tuple(failures)))


def _with_habits(random: Random, node: Node) -> Node:
    """Have some payments made by a run that is sent, some tasks override `apply_async`, and some fan-outs add."""

    def changed(statement: Statement) -> Statement:
        return (
            Send(Pay(random.choice(_EFFECTS[:2])))
            if isinstance(statement, Pay) and random.random() < 0.5
            else statement
        )

    match node:
        case Work():
            body = {name: changed(statement) for name, statement in node.body.items()}
            return replace(node, body=body, signed=random.random() < 0.4)
        case FanOut():
            shape = "added" if node.shape == "group" and random.random() < 0.6 else node.shape
            return replace(node, member=_with_habits(random, node.member), shape=shape)
        case Chord():
            return Chord(_with_habits(random, node.header), _with_habits(random, node.body))
    return replace(node, parts={label: _with_habits(random, part) for label, part in node.parts.items()})


def _with_turns(random: Random, node: Node) -> Node:
    """Give some tasks a limit, and some groups a concurrency."""
    match node:
        case Work():
            may = not (node.parks or node.signed) and random.random() < 0.5
            return replace(node, limit=random.choice(("pair", "pair and tenant", "rate"))) if may else node
        case FanOut():
            is_group = node.shape in ("group", "named", "chord")
            member = node.member if node.shape == "chunks" else _with_turns(random, node.member)
            return replace(node, member=member, concurrency=random.choice((None, 1, 2)) if is_group else None)
        case Chord():
            return Chord(_with_turns(random, node.header), _with_turns(random, node.body))
    node = replace(node, parts={label: _with_turns(random, part) for label, part in node.parts.items()})
    return replace(node, concurrency=random.choice((None, 1, 2))) if isinstance(node, Group) else node


def _some(random: Random, choices: list) -> list:
    return [one for one in choices if random.random() < 0.65] or choices


def _events(random: Random, run: str, job: Job) -> list[Event]:
    kinds = ["rewind", "rewind", "cancel", "forget", "send again"] if job.attended else []
    if any(list_names(job.canvas, run)):
        kinds += [*CHANGES, "add", "add", "correct"]
    events = []
    for _ in range(random.choice((0, 2, 3, 4, 6)) if kinds else 0):
        at = round(random.uniform(0, random.choice((1, 15, 50, 90))), 3)
        events.append(event := Event(at, random.choice(kinds), run, random.randrange(9999)))
        if event.kind in CHANGES and random.random() < 0.3:  # someone takes the edit back
            events.append(event._replace(at=round(at + random.uniform(5, 40), 3), kind="revert"))
    return events


class _Canvases:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._shapes = _some(random, [self.chain, self.group, self.chord, self.fan_out, self.fan_out])
        self._receivers = _some(random, [*_EFFECTS, "block"])
        self._statements = _some(random, ["pay", "fallback", "compute", "sleep", "wait", "fail", "loop"])
        self._statements += ["pay"] * (len(self._statements) // 2)

    def node(self, depth: int) -> Node:
        if depth == 0 or self._random.random() < (0.4 if depth == 2 else 0.75):
            return self.work()
        return self._random.choice(self._shapes)(depth - 1)

    def chain(self, depth: int) -> Chain:
        parts = {str(n + 1): self.node(depth) for n in range(self._random.randint(1, 3))}
        return Chain(parts, fuse=self._random.random() < 0.35)

    def group(self, depth: int) -> Group:
        return Group({label: self.node(depth) for label in "abc"[: self._random.randint(2, 3)]})

    def chord(self, depth: int) -> Chord:
        return Chord(self.group(depth), self.work())

    def fan_out(self, depth: int) -> FanOut:
        shape = self._random.choice(("group", "group", "group", "named", "chord", "chunks"))
        member = self.work() if shape in ("named", "chunks") else self.node(depth)
        return FanOut(member, shape, checked=self._random.random() < 0.25)

    def work(self) -> Work:
        random, errback = self._random, self._random.random() < 0.3
        if random.random() < 0.08:
            return Work({"pay": PayUnguarded()}, parks=True, errback=errback)
        if random.random() < 0.1:
            # Alone, since any other retry would take the voucher's branch after the transfer was made.
            return Work(
                {"pay": Pay(random.choice(_EFFECTS), random.choice(("on retry", "by arguments")))}, errback=errback
            )
        kinds = random.choices(self._statements, k=random.randint(1, 3))
        body = {f"{kind}{n + 1}": self._statement(kind) for n, kind in enumerate(kinds)}
        return Work(body, parks=random.random() < 0.05, errback=errback)

    def _statement(self, kind: str) -> Statement:
        random = self._random
        match kind:
            case "pay":
                return Pay(random.choice(self._receivers))
            case "fallback":
                return Pay(random.choice(_EFFECTS), random.choice(("when caught", "when caught", "give up")))
            case "compute":
                return Compute(random.choice((0.1, 2.0, 10.0)))
            case "sleep":
                return Sleep(random.choice((0.5, 3.0, 10.0)))
            case "wait":
                return Wait(random.choice((None, 3.0)))
            case "fail":
                return Fail(random.choice(("raise", "raise", "retry", "ignore", "reject")), random.randint(1, 2))
        return Loop(Pay(random.choice(self._receivers)), every=random.choice((1, 1, 2)))
