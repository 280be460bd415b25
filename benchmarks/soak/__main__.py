"""`make soak`. It exits with 1 if a run did not finish, anything was done twice, or memory grew."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.soak.running import STORES, soak
from benchmarks.timing import table

_SPAWN = multiprocessing.get_context("spawn")


def main() -> int:
    parser = argparse.ArgumentParser(prog="make soak")
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--runs", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    # The example reads its settings once, so each store gets a process. They run side by side.
    with ExitStack() as stack:
        pools = {store: stack.enter_context(ProcessPoolExecutor(1, _SPAWN)) for store in given.store or STORES}
        soaks = {store: pool.submit(soak, store, given.runs, given.faults, given.seed) for store, pool in pools.items()}
        found = {store: running.result() for store, running in soaks.items()}
    names = next(iter(found.values())).figures
    table("The soak", ["", *found], [[name, *(one.figures[name] for one in found.values())] for name in names])
    problems = [f"{store}: {problem}" for store, one in found.items() for problem in one.problems]
    print("", *problems or ["Passed."], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
