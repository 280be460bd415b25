"""Simulates the people who send and steer runs.

An operator looks at a run, asks the receivers for the truth, and then takes a while to act. By then another may have
acted. Some commands are pasted a second time, long after, or when the run next stops.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from celery_ckpt import InvalidAction, Run, RunBusy, StoreUnavailable, UnknownRun
from celery_ckpt.adapter.apps import engine_of
from celery_ckpt.ops import bulk, operators
from celery_ckpt.ops.run import Request
from celery_ckpt.ops.views import LinkStatus, RunStatus
from simulator import tasks
from simulator.receivers import Ledger
from simulator.scenario import Event, FanOut, is_under, lineage, list_name
from simulator.scheduler import Process, Thread
from simulator.workers import fresh_app
from simulator.world import World

SKIPPED = "skipped"
_WORK = ("work", "careful", "signed", "pair", "pair and tenant", "rate")

_COMMITTED_BLOCK = re.compile(r"The block '(.+?)' has committed, under the key ([\w-]+)")


class Command(NamedTuple):
    """A call of one of `Run`'s actions. `paths` are those of its link, or else the run's id."""

    action: str
    paths: tuple[str, ...]
    arguments: tuple = ()
    options: dict = {}  # noqa: RUF012


class View(NamedTuple):
    """A run as an operator has read it, with the paths of each link's tasks."""

    status: RunStatus
    paths: dict[str, tuple[str, ...]]


def look_at(run: Run) -> View:
    """Read a run's status, and its links' arguments, which say what business each does."""
    engine, status = engine_of(run.app), run.status()
    calls = engine.store.values(run.id, "call", [link.name for link in status.links])
    paths = {}
    for link in status.links:
        if link.name not in calls:
            raise UnknownRun("The store has gone back between the two reads.")
        arguments = engine.codec.decode(calls[link.name])[0]
        if link.child_run:
            paths[link.name] = (link.child_run,)
            continue
        if link.task == "celery_ckpt.own_result":  # it stands for the link that has added members
            paths[link.name] = paths[link.name.rpartition("/")[0]]
            continue
        is_chunk = link.task == "celery_ckpt.starmap"
        paths[link.name] = tuple(path for path, _ in arguments[1]) if is_chunk else (arguments[-2],)
    return View(status, paths)


class Operator:
    def __init__(self, world: World, ledger: Ledger, name: str, is_running: Callable[[str], bool]) -> None:
        """`is_running` says whether any process, even a frozen one, is still in a body at or under a path."""
        self.process = Process(name, fresh_app(world, name))
        self.abandoned: set[str] = set()
        self._world = world
        self._ledger = ledger
        self._is_running = is_running
        self._likes_bulk = self._chance("bulk") < 0.2
        self._looking: dict[str, Thread] = {}
        self._committed_blocks: dict[tuple[str, str, int], tuple[str, ...]] = {}

    def send(self, run: str, after: float = 0.0) -> None:
        """Send a run, in its tenant's context."""

        def send() -> None:
            canvas = tasks.canvas_to_send(self.process.app, run)
            with suppress(RunBusy):
                canvas.apply_async(run_id=run)
                self._world.record("accepted", run)

        self._spawn(send, after)

    def attend(self, run: str) -> None:
        """Look at a run, and answer what it asks, unless this operator is doing so already."""
        if run not in self._looking or self._looking[run] not in self.process.threads:
            delay = 2 * self._chance("look", run)
            self._looking[run] = self._spawn(partial(self._attend, run), delay)

    def act(self, event: Event) -> None:
        """Do something that the run has not asked for."""
        if event.kind == "send again":
            self.send(event.run)
        else:
            self._spawn(partial(self._act, event), 0.0)

    def reread(self, run: str, name: str) -> None:
        """Rewind to a link that has read a list which has changed since. Try a few times, as it may be refused."""

        def reread() -> None:
            for _ in range(8):
                with suppress(StoreUnavailable):
                    view = self._look(run)
                    readers = [link for link in view.status.links if _reads(view.paths[link.name][0], name)]
                    if not readers or self._issue(run, self._about(view, readers[0], "rewind")):
                        return
                self._world.scheduler.sleep(5)

        self._spawn(reread, 3 * self._chance("reread", run))

    def resume_other(self, run: str) -> None:
        """Resume an errback's own run, or one that a link has sent, which has stopped."""
        self._spawn(Run(run, self.process.app).resume, 0.0)

    def _spawn(self, work: Callable[[], object], after: float) -> Thread:
        def run() -> None:
            tasks.tenant.set("operations")
            with suppress(StoreUnavailable, UnknownRun):
                work()

        return self._world.scheduler.spawn(self.process, self.process.name, run, after)

    @property
    def _faults_go_on(self) -> bool:
        return self._world.scheduler.now < self._world.scenario.faults_end_at

    def _chance(self, *about: str) -> float:
        return self._world.faults.chances(self.process.name, *about)[0]

    def _look(self, run: str) -> View:
        return look_at(Run(run, self.process.app))

    def _attend(self, run: str) -> None:
        for command in self._answers(self._look(run)):
            if self._faults_go_on and self._chance("paste", *command.paths) < 0.5:
                self._paste_last(command.paths)
            self._issue_later(run, command)
        self._world.scheduler.sleep(3)

    def _paste_last(self, paths: tuple[str, ...]) -> None:
        """Give again the command that moved a link on the last time, whoever gave it then."""
        for entry in reversed(self._world.history.entries):
            if entry.kind == "went back":  # the runbook says to look again
                return
            if entry.kind == "command" and entry.facts["paths"] == paths and entry.facts.get("answer") == "done":
                self._spawn(
                    partial(self._issue, entry.facts["on"], Command(*map(entry.facts.get, Command._fields))), 0.0
                )
                return

    def _act(self, event: Event) -> None:
        run = self._pick_child(event) if event.to_child else event.run
        if event.kind == "cancel":
            self._issue(run, Command("cancel", (run,)))
            return
        if event.kind == "undo":
            self._undo(run)
            return
        view = self._look(run)
        links = [link for link in view.status.links if link.state != "PENDING"]
        if not links:
            return
        link = links[event.pick % len(links)]
        paid = [one for one in self._world.recorded("receipt") if is_under(one.about, view.paths[link.name][0])]
        if event.kind == "forget" and paid and link.task != "celery_ckpt.starmap":
            forget = [(link.name, paid[-1].facts["effect"])]
            self._issue_later(run, self._about(view, link, "rewind", forget=forget))
        else:
            self._issue_later(run, self._about(view, link, "rewind"))

    def _pick_child(self, event: Event) -> str:
        """Return a child run that has begun, or the run itself if it has none."""
        links = self._look(event.run).status.links
        children = [link.child_run for link in links if link.child_run and link.attempts] or [event.run]
        return children[event.pick // 2 % len(children)]

    def _undo(self, run: str) -> None:
        """Reverse a run, and cancel it first if it is going. Try a few times, as it may be refused."""
        for tries in range(5):
            with suppress(StoreUnavailable):
                if self._issue(run, Command("undo", (run,))):
                    return
                if not tries:
                    self._issue(run, Command("cancel", (run,)))
            self._world.scheduler.sleep(1 + tries)

    def _issue_later(self, run: str, command: Command) -> None:
        slow, delay, repeats, later = self._world.faults.chances(self.process.name, command.action, command.paths)
        delay *= 15 if self._faults_go_on and slow < 0.25 else 1
        self._spawn(partial(self._issue, run, command), delay)
        if self._faults_go_on and repeats < 0.15:
            self._spawn(partial(self._issue, run, command), delay + 20 * later)

    def _issue(self, run: str, command: Command) -> bool:
        """Give a command, and return whether it was accepted."""
        action, paths, arguments, options = command
        entry = self._world.record("command", paths[0], on=run, **command._asdict())
        try:
            if self._goes_in_bulk(command):
                entry.facts["answer"] = self._issue_in_bulk(run, action)
                return entry.facts["answer"] != "refused"
            result = getattr(Run(run, self.process.app), action)(*arguments, **options)
            entry.facts["answer"] = "done" if result.changed else "no change"
        except InvalidAction as error:
            entry.facts["answer"] = "refused"
            if action == "skip" and (block := _COMMITTED_BLOCK.search(str(error))):
                self._committed_blocks[run, arguments[0], options["attempt"]] = block.groups()
        finally:
            entry.facts["until"] = self._world.scheduler.now
        return entry.facts["answer"] != "refused"

    def _goes_in_bulk(self, command: Command) -> bool:
        can = command.action in ("resume", "cancel") and not command.options and self._faults_go_on
        return can and self._likes_bulk

    def _issue_in_bulk(self, run: str, verb: str) -> str:
        """Give a command as a bulk action, which a second thread takes turns at, as a worker would."""
        app = self.process.app
        if not (records := bulk.records_of(app, [run])):
            return "refused"
        action = bulk.propose(app, verb, records, about="picked", who=self.process.name)
        bulk.start(app, action.id, who=self.process.name, reason=None, rate=10)
        helper = self._spawn(partial(bulk.carry_out, app, action.id), self._chance("help", run))
        try:
            bulk.carry_out(app, action.id)
        finally:
            while helper in self.process.threads:
                self._world.scheduler.sleep(0.5)
        # One that has changed nothing by its report may have had a stalled turn that did.
        return "done" if operators.has_been_done(Run(run, app), Request(action.id, 0)) else "refused"

    def _about(self, view: View, link: LinkStatus, action: str, *arguments: object, **options: object) -> Command:
        return Command(action, view.paths[link.name], (link.name, *arguments), options | {"attempt": link.attempts})

    def _answers(self, view: View) -> Iterator[Command]:
        status = view.status
        is_attended = (
            self._world.scenario.jobs[status.id.partition(".")[0]].attended and status.id not in self.abandoned
        )
        if status.state == "UNDONE":
            yield Command("redo", (status.id,))
        elif status.tolerated and self._faults_go_on and self._chance("tolerated", status.id) < 0.5:
            yield Command("resume", (status.id,), options={"tolerated": True})
        for link in (one for one in status.links if (one.undoes is not None) == status.undoing and not one.tolerated):
            paths = view.paths[link.name]
            if link.state in ("PARKED", "FAILURE"):
                self._world.record("stopped", paths[0], paths=paths, cause=link.parked_by, error=link.error)
            if link.awaits:
                own = {"link": link.name, "attempt": link.attempts} if link.awaits.subject is None else {}
                yield Command("signal", paths, (link.awaits.signal, paths), {"subject": link.awaits.subject} | own)
            elif is_attended and (answer := self._answer(view, link)):
                yield answer
        if status.cancelled and status.state != "STARTED" and is_attended:
            yield Command("resume", (status.id,))

    def _answer(self, view: View, link: LinkStatus) -> Command | None:
        """Return a true answer to a link's question. Return None if it has none, or if the truth is not yet known."""
        world, paths, run = self._world, view.paths[link.name], view.status.id
        about, chance = partial(self._about, view, link), self._chance("answer", paths[0])
        skip = about("skip", value=paths[0] if link.task in _WORK else SKIPPED)
        if link.doubt and (link.state in ("PARKED", "FAILURE") or chance < 0.3):
            if any(payment.key == link.doubt.key for payment in self._ledger.in_flight):
                return None
            if link.state == "FAILURE" and chance < 0.5:
                return Command("resume", (run,))
            if receipt := self._ledger.receipts.get(link.doubt.key):
                return about("resolve", link.doubt.effect, happened=True, value=receipt)
            return about("resolve", link.doubt.effect, happened=False)
        if link.state == "IGNORED":
            return about("rewind")
        if link.state == "FAILURE":
            return skip if chance < 0.1 and link.task in _WORK else Command("resume", (run,))
        match link.parked_by if link.state == "PARKED" else None:
            case "crash":
                if self._may_still_pay(paths):
                    return None
                return skip if any(f"{path}:pay" in self._ledger.receipts for path in paths) else about("rerun")
            case "no return":
                return Command("undo" if chance < 0.4 and self._faults_go_on else "resume", (run,))
            case "unmatched" if world.scenario.is_night:  # whose lists have no corrections, and whose undos look
                return about("rerun")
            case "unmatched":
                # A fan-out's own task stands for its members.
                return self._if_new((f"{paths[0][:-1]}3",) if link.task == "fan" else paths, about("rerun"), skip)
            case "restored":
                if world.scenario.is_night or self._lists_are_unchanged(paths[0]):
                    return about("rerun")
                self.abandoned.add(run)
                world.record("abandoned", run)
            case "inputs":
                return about("rewind" if chance < 0.6 else "accept_inputs")
            case "changed" if "has come back" in link.error:
                return self._if_new(paths, about("rerun"), skip)
            case "changed" if "gone another way" in link.error:
                return skip if chance < 0.4 else about("rewind")
            case "changed" if block := self._committed_blocks.get((run, link.name, link.attempts)):
                # As the refusal of its skip has said to.
                return about("resolve", block[0], happened=True, value=self._ledger.receipts[block[1]])
            case "changed":
                return about("rewind") if "start the loop again" in link.error else skip
            case "sends":  # each send is one piece of business, so other arguments are a correction
                return skip
            case "unsendable":
                return Command("resume", (run,))
            case "missing":
                return about("rerun")
        return None

    def _if_new(self, paths: tuple[str, ...], rerun: Command, skip: Command) -> Command | None:
        """Let a member run if none of its business has been paid or sent for, in any form."""
        begun = [*self._ledger.receipts.values(), *(one.about for one in self._world.recorded("sending"))]
        if any(is_under(business, path) for business in begun for path in paths):
            return skip
        return None if self._may_still_pay(paths) else rerun

    def _may_still_pay(self, paths: tuple[str, ...]) -> bool:
        in_flight = any(is_under(payment.business, path) for payment in self._ledger.in_flight for path in paths)
        return in_flight or any(map(self._is_running, paths))

    def _lists_are_unchanged(self, path: str) -> bool:
        """Return whether each fan-out around a path has only ever been given one list."""
        fans = [f"{at}.2" for at, node in lineage(self._world.scenario, path) if isinstance(node, FanOut)]
        given = {(one.about, tuple(one.facts["items"])) for one in self._world.recorded("started") if one.about in fans}
        return len(given) == len(dict(given))


def _reads(path: str, name: str) -> bool:
    """Return whether the task at a path reads a list: in its loop, or for its fan-out."""
    return list_name(path) in (name, f"{name}.1")
