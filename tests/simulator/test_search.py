"""`make simulate` on fixed seeds: the product passes, the same seed repeats, and each known bug is found."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from simulator import search
from simulator.bugs import BUGS
from tests.support.selection import THOROUGH

LAST_LINE = re.compile(r"(\d+) runs, (\d+) faults, (\d+) violations")
# Where the search starts, and what it must find. A change may move a seed: `--bug NAME` finds the new one.
FOUND = {
    "members-by-position": (136, "paid at most once"),
    "errback-on-every-stop": (64, "one errback for each failure"),
    "doubt-of-the-attempt": (3, "paid at most once"),
    "answer-to-any-attempt": (33, "paid at most once"),
    "restore-unmarked": (1, "paid at most once"),
    "call-after-a-late-reply": (38, "paid at most once"),
    "no-fence": (275, "a stale attempt commits nothing"),
    "context-lost": (0, "context is kept"),
    "no-resend": (0, "every run ends"),
    "cancel-ignored": (1, "a cancel holds"),
    "errback-dropped": (6, "one errback for each failure"),
    "needless-park": (1, "stops are true"),
    "send-forgotten": (6, "paid at most once"),
    "override-called-anywhere": (15, "context is kept"),
    "limit-ignored": (47, "a limit is never exceeded"),
    "rate-forgotten": (4, "a rate is never exceeded"),
    "slot-leaked": (4, "a free slot is used"),
    "place-not-taken-again": (47, "a group keeps to its concurrency"),
    "text-freed-while-asleep": (107, "exclusive runs go one at a time"),
    "payer-tolerated": (24, "only what may be is tolerated"),
    "undo-in-any-order": (29, "reversed in order"),
    "undo-past-no-return": (92, "no undo past a point of no return"),
    "redo-under-old-keys": (18, "paid in a run that succeeded"),
    "children-not-cancelled": (1268, "a cancel reaches children"),
    "deadline-missed": (71, "a deadline is kept"),
    "no-relay": (0, "every run ends"),
    "commit-not-checked": (0, "only a commit starts a run"),
    "row-relayed-twice": (59, "a commit counts once"),
    "answer-for-all": (33, "an answer reaches only its link"),
    "bulk-repeated": (2499, "a bulk action acts once"),
    "outage-taken-for-a-refusal": (0, "stops are true"),
}


def simulate(*arguments, code=0):
    command = [sys.executable, "-m", "simulator", *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == code, done.stdout[-10_000:] + done.stderr
    return done.stdout + done.stderr * (code == 2)


def histories(output):
    """Each seed's lines."""
    parts = re.split(r"^Seed (\d+):$", output.partition("\nWork: ")[0], flags=re.MULTILINE)
    return {int(seed): lines.strip() for seed, lines in zip(parts[1::2], parts[2::2], strict=True)}


@pytest.mark.parametrize("first", range(0, 400, 100) if THOROUGH else [0])
@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
def test_fixed_seeds_pass_and_the_last_gives_the_same_history_alone(store, first):
    faults = 1000 if THOROUGH else 200
    output = simulate("--store", store, "--faults", faults, "--seed", first, "--history")
    runs, struck, violations = map(int, LAST_LINE.fullmatch(output.splitlines()[-1]).groups())
    assert (struck >= faults, violations) == (True, 0)
    assert output.count(" PAID ") > runs
    assert output.count(" FAULT ") + output.count(" the list of ") == struck

    *earlier, (seed, lines) = histories(output).items()
    assert earlier
    assert histories(simulate("--store", store, "--faults", 1, "--seed", seed, "--history"))[seed] == lines


@pytest.mark.parametrize("bug", BUGS)
def test_a_known_bug_is_found(bug, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")  # which the search sets, and this takes back
    seed, invariant = FOUND[bug]
    with search.processes("sqlite", bug, 1) as pool:
        played = search.search(pool, seed, 1, with_lines=False)
        assert any(one.violated == invariant for one, _ in zip(played, range(200), strict=False))


def test_a_failure_exits_with_1_and_prints_its_seed_and_a_short_history():
    output = simulate("--bug", "context-lost", "--seed", FOUND["context-lost"][0], "--shrink", 30, code=1)
    assert LAST_LINE.fullmatch(output.splitlines()[-1])[3] == "1"
    assert re.search(r'Seed (\d+) fails.*ARGS="--store sqlite --seed \1 --faults 1 --bug context-lost"', output)
    before, after = map(int, re.search(r"Shrunk from (\d+) faults to (\d+):", output).groups())
    assert after < before / 4
    assert "Violated: context is kept. " in output
    assert len(output.splitlines()) < 50


def test_a_bad_option_is_refused():
    assert "--faults: must be 1 or more" in simulate("--faults", 0, code=2)
