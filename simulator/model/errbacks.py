"""Checks that each failure has one errback. A failure is known by its task's id, which a resume renews."""

from collections.abc import Iterator

from simulator.history import Entry
from simulator.model.evidence import Evidence, Violation
from simulator.scenario import FanOut, Work, lineage

_INVARIANT = "one errback for each failure"


def errbacks_fire_at_most_once(seen: Evidence) -> Iterator[Violation]:
    """An errback that is a `CheckpointTask` may be sent twice, and knows the repeat by its id, which is its run's."""
    fired: dict[tuple[str, str], Entry] = {}
    for errback in seen["errback"]:
        first = fired.setdefault((errback.about, errback.facts["failed"]), errback)
        if first.facts["id"] != errback.facts["id"] and not seen.went_back(0.0, errback.at):
            text = f"the errback of {errback.about} fired again for the failure that it had at {first.at:.3f}"
            yield Violation(_INVARIANT, text, errback.at)


def errbacks_fire(seen: Evidence) -> Iterator[Violation]:
    # An errback is a lone task. The broker may lose its message, and a store that goes back its run.
    lost_at = max((loss.at for loss in seen["went back"]), default=-1.0)
    for run, final in seen.history.runs.items():
        if run in seen.history.unfinished or seen["lost errback", run]:
            continue
        failed = (one for one in seen["failed"] if one.run == run and one.facts["started"] > lost_at)
        failures = {(one.about, one.facts["id"]) for one in failed}
        if not seen["went back"]:
            failures |= {(link.paths[0], link.task_id) for link in final.links if link.state == "FAILURE"}
            if final.state == "FAILURE" and not seen["errback", run]:
                yield Violation(_INVARIANT, f"{run} failed, and its errback did not fire")
        for path, task_id in sorted(failures):
            if _has_errback(seen, path) and not any(one.facts["failed"] == task_id for one in seen["errback", path]):
                yield Violation(_INVARIANT, f"{path} failed, and its errback did not fire")


def _has_errback(seen: Evidence, path: str) -> bool:
    *_, (_, outer), (_, node) = lineage(seen.scenario, path)
    is_in_a_chunk = isinstance(outer, FanOut) and outer.shape == "chunks"  # whose items have no signatures
    return isinstance(node, Work) and node.errback and not is_in_a_chunk
