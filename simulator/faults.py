"""Decides which calls go wrong, and makes them do so.

Every delay and choice is a hash of the seed and the point, so taking one fault out of a scenario leaves the rest alone.
"""

import math
import struct
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from itertools import accumulate
from typing import TypeVar

from simulator.scenario import Fault, Point, Scenario
from simulator.scheduler import Killed, Process, Scheduler

T = TypeVar("T")

# Each kind of fault, and how often it is drawn beside the others.
WEIGHTS = {
    "crash": 0.5,
    "child crash": 1.5,
    "freeze": 0.7,
    "freeze until taken over": 0.5,
    "shutdown": 0.1,
    "lost request": 2.0,
    "lost reply": 3.0,
    "late reply": 3.0,
    "late call": 3.0,
    "refusal": 8.0,
    "lost message": 4.0,
    "repeated message": 4.0,
    "late message": 4.0,
    "broker wiped": 0.5,
    "refused message": 6.0,
    "store outage": 0.05,
    "store refuses": 0.1,
    "run refused": 0.5,
    "store goes back": 0.15,
}
PROCESS = ("crash", "child crash", "freeze", "freeze until taken over", "shutdown")
ROUND_TRIP = (*PROCESS, "lost request", "lost reply", "late reply")
NO_FAULT = Fault("", after=False, seconds=0.0)
_MAX_RATE = 0.6
_IN_A_LINK = ("child crash", "freeze until taken over", "shutdown", "run refused")


class Faults:
    def __init__(self, scenario: Scenario, scheduler: Scheduler, record: Callable[..., object]) -> None:
        self.struck: dict[Point, Fault] = {}
        # For the faults that strike a server or a whole worker, and not only the call.
        self.handlers: dict[str, Callable[[float], None]] = {}
        # For those that would change nothing at some moments, and are not drawn then.
        self.can_strike: dict[str, Callable[[], object]] = {}
        self._scenario = scenario
        self._scheduler = scheduler
        self._record = record
        # By link, a frozen process, and how many calls its successor makes before it wakes.
        self._to_thaw: dict[str, tuple[Process, int]] = {}
        self._calls: Counter[tuple[str, str]] = Counter()

    def chances(self, *about: object) -> list[float]:
        """Return four numbers in [0, 1) that depend only on the seed, on `about`, and on how often it was given."""
        self._calls[about] += 1
        digest = blake2b(repr((self._scenario.seed, about, self._calls[about])).encode(), digest_size=16).digest()
        return [number / 2**32 for number in struct.unpack(">4I", digest)]

    def draw(self, call: str, kinds: tuple[str, ...]) -> tuple[Fault, float]:
        """Return the fault of the running thread's next call, if any, and the latency each way."""
        thread = self._scheduler.current
        if thread.is_killed:
            raise Killed
        who = thread.link or thread.name
        if who in self._to_thaw:
            self._count_down(who)
        whether, when, length, latency = self.chances(who, call)
        point = Point(who, call, self._calls[who, call])
        fault = self._scenario.faults.get(point) or self._new_fault(call, kinds, whether, when, length)
        if fault.kind:
            self.struck[point] = fault
            self._record(
                "fault", (thread.link or "").partition(" ")[0], fault=fault, call=call, link=(thread.link or "").strip()
            )
        return fault, 0.0002 * 25**latency if latency < 0.98 else 0.05

    def _count_down(self, link: str) -> None:
        process, calls = self._to_thaw.pop(link)
        if calls:
            self._to_thaw[link] = (process, calls - 1)
        else:
            self._scheduler.thaw(process)

    def _new_fault(self, call: str, kinds: tuple[str, ...], whether: float, when: float, length: float) -> Fault:
        scenario, thread = self._scenario, self._scheduler.current
        rate = min(
            _MAX_RATE, scenario.rate * _share_of(call, thread.name) * (3 if call.startswith(scenario.focus) else 1)
        )
        if whether >= rate or self._scheduler.now >= scenario.faults_end_at:
            return NO_FAULT
        kinds = [kind for kind in kinds if kind in scenario.kinds and (thread.link or kind not in _IN_A_LINK)]
        kinds = [kind for kind in kinds if kind not in self.can_strike or self.can_strike[kind]()]
        if not kinds:
            return NO_FAULT
        bounds = list(accumulate(WEIGHTS[kind] for kind in kinds))
        kind = kinds[bisect(bounds, bounds[-1] * whether / rate)]
        # Half are short, and the rest are around the lease, which is where timeouts meet.
        seconds = 0.005 * 200 ** (2 * length) if length < 0.5 else (length - 0.5) * 6 * scenario.lease
        return Fault(kind, after=when < 0.5 or kind in ("late reply", "lost reply"), seconds=round(seconds, 3))

    def interrupt(self, fault: Fault, *, after: bool) -> None:
        """Carry out a fault that strikes the caller's process or a server, if it is for this side of the call."""
        if not fault.kind or fault.after != after:
            return
        scheduler = self._scheduler
        thread, process = scheduler.current, scheduler.current.process
        if fault.kind == "crash":
            process.on_death(fault.seconds / 4)
            scheduler.kill(*process.threads)
        elif fault.kind == "child crash":
            thread.on_death()
            scheduler.kill(thread, *thread.helpers)
        elif fault.kind == "freeze":
            scheduler.freeze(fault.seconds)
        elif fault.kind == "freeze until taken over":
            self._to_thaw[thread.link] = (process, int(fault.seconds * 1000) % 12)
            scheduler.freeze(self._scenario.longest_fault)
        elif fault.kind == "late reply":
            scheduler.sleep(fault.seconds)
        elif fault.kind in self.handlers:
            self.handlers[fault.kind](fault.seconds)

    def pass_point(self, point: str) -> None:
        """Pass one of the product's own fault points, where only the process can fail."""
        fault, _ = self.draw(point, PROCESS)
        self.interrupt(fault, after=fault.after)

    @contextmanager
    def round_trip(self, fault: Fault, latency: float, error: Callable[[], Exception]) -> Iterator[None]:
        """Run the block as a server would a request. Nothing else runs inside it."""
        self.interrupt(fault, after=False)
        self._scheduler.sleep(latency)
        if fault.kind == "lost request":
            raise error()
        yield
        self.interrupt(fault, after=True)
        self._scheduler.sleep(latency)
        if fault.kind == "lost reply":
            raise error()

    def call(
        self,
        call: str,
        kinds: tuple[str, ...],
        work: Callable[[], T],
        error: Callable[[], Exception],
        latest: float = math.inf,
    ) -> T:
        """Make a round trip that can also land after its caller has given up."""
        fault, latency = self.draw(call, (*kinds, "late call"))
        if fault.kind == "late call":
            self._scheduler.call_later(min(fault.seconds, latest), lambda: _ignoring_errors(work))
            self._scheduler.sleep(latency)
            raise error()
        with self.round_trip(fault, latency, error):
            return work()


def _share_of(call: str, thread: str) -> float:
    """Return how likely a call is to fail, beside one of a link's to the store."""
    if call.startswith(("bank", "books", "publish")) or thread.startswith("web"):  # few calls, and much at stake
        return 2.5
    if thread.endswith(
        ("heartbeat", "sweeper", "waker", "notifier", "pruner", "relay")
    ):  # most of these find nothing to do
        return 0.15
    return 1.0 if call.startswith("store") else 0.15


def _ignoring_errors(work: Callable[[], object]) -> None:
    with suppress(ConnectionError):  # nobody is left to hear that the server is down
        work()
