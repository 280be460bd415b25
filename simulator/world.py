"""Holds what the parts of one simulation share: its clock, its faults, the lists that tasks read, and its history."""

import traceback
from collections import Counter

from simulator.faults import Faults
from simulator.history import Entry, History
from simulator.scenario import Event, Scenario, letter, list_names
from simulator.scheduler import Scheduler

_ITEMS = "ABCDEF"


class World:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.history = History()
        self.scheduler = Scheduler(self.record_error)
        self.faults = Faults(scenario, self.scheduler, self.record)
        # Every version of each list, the latest last.
        self.lists = {
            name: [list("BCD"[: 2 + len(name) % 2])]
            for run, job in scenario.jobs.items()
            for name in list_names(job.canvas, run)
        }
        self.visits: Counter[str] = Counter()  # how often bodies have reached each statement that fails

    def record(self, kind: str, about: str, **facts: object) -> Entry:
        thread = self.scheduler.current
        entry = Entry(self.scheduler.now, thread.name if thread else "", kind, about, facts)
        self.history.entries.append(entry)
        return entry

    def recorded(self, kind: str) -> list[Entry]:
        return [entry for entry in self.history.entries if entry.kind == kind]

    def record_error(self, error: BaseException) -> None:
        """Record an exception that nothing should have raised."""
        self.record("error", "", text="".join(traceback.format_exception(error, limit=-4)))

    def change_list(self, event: Event) -> str | None:
        """Edit one of a run's lists, and return its name. Return None if the edit makes no difference."""
        names = [name for name in self.lists if name.partition(".")[0] == event.run]
        if not names:
            return None
        versions = self.lists[name := names[event.pick % len(names)]]
        items, pick = list(versions[-1]), event.pick // len(names)
        if event.kind == "add" and (unused := sorted({*_ITEMS} - {*map(letter, items)})):
            items.insert(pick % (len(items) + 1), unused[0])
        elif event.kind == "remove" and items:
            del items[pick % len(items)]
        elif event.kind == "correct" and items:
            corrected = items.pop(pick % len(items)) + "'"
            items.insert(pick // 7 % (len(items) + 1), corrected)
        elif event.kind == "revert":
            items = versions[max(0, len(versions) - 2)]
        elif event.kind == "reorder":
            items = items[1:] + items[:1]
        if items == versions[-1]:
            return None
        self.record("list changed", name, before=versions[-1], items=items)
        versions.append(items)
        return name
