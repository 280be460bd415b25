"""Checks the runs that are sent within a transaction. That each which commits is run is `stops.every_run_ends`."""

from collections.abc import Iterator

from simulator.model.evidence import Evidence, Violation


def only_commits_start_runs(seen: Evidence) -> Iterator[Violation]:
    for start in seen["started"]:
        if seen.scenario.jobs[start.run].within and not any(one.at <= start.at for one in seen["ordered", start.run]):
            yield Violation("only a commit starts a run", f"{start.about} started with no commit", start.at)


def a_commit_counts_once(seen: Evidence) -> Iterator[Violation]:
    """The first commit of an id stores its run, and each later one may resume it."""
    for run, final in seen.history.runs.items():
        commits = len(seen["ordered", run])
        if seen.scenario.jobs[run].within and final.resent >= commits:
            yield Violation("a commit counts once", f"{commits} commits of {run} resumed it {final.resent} times")
