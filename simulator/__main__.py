"""`make simulate`. It exits with 1 on a violation, and its last line gives the runs, faults and violations."""

import argparse
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

from simulator.bugs import BUGS
from simulator.search import SHRINK_TRIES, Totals, explain, processes, search, stop_on_signals
from simulator.stores import STORES

_PROGRESS_EVERY = 60.0
_INTERRUPTED = 130


def main() -> int:
    given, totals = _arguments(), Totals()
    stop_on_signals()
    try:
        with processes(given.store, given.bug, given.jobs) as pool:
            _search(pool, given, totals)
            _summarize(totals)
            if totals.violations:
                seed = given.seed + totals.simulations - 1
                again = f"--store {given.store} --seed {seed} --faults 1" + f" --bug {given.bug}" * bool(given.bug)
                print(f'\nSeed {seed} fails. To repeat it: make simulate ARGS="{again}"', flush=True)
                print(pool.submit(explain, seed, given.shrink).result(), end="\n\n")
        print(f"Seeds {given.seed} to {given.seed + totals.simulations - 1} on {given.store}, history {totals.digest}")
        status = totals.violations
    except KeyboardInterrupt:
        print(f"Interrupted. To go on, pass --seed {given.seed + totals.simulations}")
        status = _INTERRUPTED
    print(f"{totals.runs} runs, {totals.faults} faults, {totals.violations} violations")
    return status


def _search(pool: ProcessPoolExecutor, given: argparse.Namespace, totals: Totals) -> None:
    report_at = time.monotonic() + _PROGRESS_EVERY
    for played in search(pool, given.seed, given.jobs, with_lines=given.history):
        totals.add(played)
        if given.history:
            print(f"Seed {played.seed}:", *played.lines, sep="\n")
        if played.violated or totals.faults >= given.faults:
            return
        if time.monotonic() > report_at:
            report_at += _PROGRESS_EVERY
            print(f"... seed {played.seed}, {totals.faults} faults", file=sys.stderr, flush=True)


def _summarize(totals: Totals) -> None:
    for what in ("work", "runs", "faults", "faults in", "commands", "parks seen"):
        counts = [f"{kind} {number}" for (its, kind), number in totals.seen.most_common() if its == what]
        print(f"{what.capitalize()}: {', '.join(counts) or 'none'}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make simulate", description="Search for violations. See docs/simulator.md.")
    parser.add_argument("--faults", type=_at_least(1), default=2000, help="stop once so many have struck (2000)")
    parser.add_argument(
        "--seed", type=_at_least(0), default=0, help="the first simulation's; the next has one more (0)"
    )
    parser.add_argument("--store", choices=STORES, default="sqlite")
    parser.add_argument("--jobs", type=_at_least(1), default=1, help="processes to use; the results are the same (1)")
    parser.add_argument("--bug", choices=BUGS, help="put a known bug into the product, to see it found")
    parser.add_argument("--shrink", type=_at_least(0), default=SHRINK_TRIES, help="replays to spend on a failure (300)")
    parser.add_argument("--history", action="store_true", help="print all that happens in each simulation")
    return parser.parse_args()


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
