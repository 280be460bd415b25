"""`make simulate`. It exits with 1 on a violation, and its last line gives the runs, faults and violations."""

import argparse
import signal
import sys
import time

from simulator.bugs import BUGS
from simulator.search import SHRINK_TRIES, Totals, explain, processes, search
from simulator.stores import STORES

_PROGRESS_EVERY = 60.0


def main() -> int:
    given = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    totals, failed, report_at = Totals(), None, time.monotonic() + _PROGRESS_EVERY
    with processes(given.store, given.bug, given.jobs) as pool:
        for played in search(pool, given.seed, given.jobs, with_lines=given.history):
            totals.add(played)
            if given.history:
                print(f"Seed {played.seed}:", *played.lines, sep="\n")
            failed = played if played.violated else None
            if failed or totals.faults >= given.faults:
                break
            if time.monotonic() > report_at:
                report_at += _PROGRESS_EVERY
                print(f"... seed {played.seed}, {totals.faults} faults", file=sys.stderr, flush=True)
        for what in ("work", "runs", "faults", "commands", "parks seen"):
            counts = [f"{kind} {number}" for (its, kind), number in totals.seen.most_common() if its == what]
            print(f"{what.capitalize()}: {', '.join(counts) or 'none'}")
        if failed:
            again = f"--store {given.store} --seed {failed.seed} --faults 1" + f" --bug {given.bug}" * bool(given.bug)
            print(f'\nSeed {failed.seed} fails. To repeat it: make simulate ARGS="{again}"', flush=True)
            print(pool.submit(explain, failed.seed, given.shrink).result(), end="\n\n")
    print(f"Seeds {given.seed} to {played.seed} on {given.store}, with the history {totals.digest}")
    print(f"{totals.runs} runs, {totals.faults} faults, {totals.violations} violations")
    return totals.violations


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


def _at_least(least: int):
    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
