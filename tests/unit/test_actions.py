"""Which action applies in which state."""

import pytest
from celery.exceptions import TimeoutError as CeleryTimeoutError

from celery_ckpt import InvalidAction, UnstorableValue, chain
from tests.store import driving


@pytest.fixture
def run_in(local):
    """A run of a, b and c in which a has committed and b is in the given state."""

    def make(state):
        links = [local.tasks.count.si(0).set(ckpt_name=name) for name in "abc"]
        run = chain(links).apply_async(run_id="run")
        done = local.engine.codec.encode(1, "json")[0]
        driving.run_link(local.store, "a", result=done)
        if state == "STARTED":
            driving.start(local.store, "b")
        elif state == "REVOKED":
            run.cancel()
        elif state == "SUCCESS":
            for name in "bc":
                driving.run_link(local.store, name, result=done)
        elif state != "QUEUED":
            driving.run_link(local.store, "b", state, parked_by="crash" if state == "PARKED" else None)
        return run

    return make


ACTIONS = {
    "resume": lambda run, **options: run.resume(**options),
    "cancel": lambda run, **options: run.cancel(**options),
    "rewind": lambda run, **options: run.rewind("b", **options),
    "rerun": lambda run, **options: run.rerun("b", **options),
    "skip": lambda run, **options: run.skip("b", value={"by": "hand"}, **options),
}
# The run's state afterwards. "=" is already in effect, and "!" is refused.
TABLE = """
            resume   cancel   rewind   rerun    skip
    QUEUED  =        REVOKED  =        =        !
    STARTED =        STARTED  !        =        !
    FAILURE STARTED  REVOKED  STARTED  !        STARTED
    PARKED  =        PARKED   STARTED  STARTED  STARTED
    REVOKED STARTED  =        STARTED  !        !
    IGNORED !        !        STARTED  !        !
    SUCCESS =        !        STARTED  !        !
"""
HEADINGS, *ROWS = (line.split() for line in TABLE.strip().splitlines())
CASES = [(row[0], action, after) for row in ROWS for action, after in zip(HEADINGS, row[1:], strict=True)]


@pytest.mark.parametrize(("state", "action", "after"), CASES)
def test_each_action_in_each_state(run_in, state, action, after):
    run, act = run_in(state), ACTIONS[action]
    before = run.status()
    if after == "!":
        with pytest.raises(InvalidAction, match="run 'run'"):
            act(run)
        assert run.status() == before
        return
    with pytest.raises(InvalidAction, match="moved on"):
        act(run, if_revision=before.revision - 1)
    preview = act(run, dry_run=True)
    assert run.status() == before
    assert act(run, if_revision=before.revision, reason="because\0") == preview
    assert preview.changed == (after != "=")
    if preview.changed:
        assert run.state == after
        last = run.history()[-1]
        assert (last.action, last.why, "@" in last.who) == (action, "because\ufffd", True)
    assert not act(run).changed
    assert run.status().revision == before.revision + preview.changed


def test_an_action_says_what_it_reuses_and_runs(run_in):
    run = run_in("FAILURE")
    previews = [ACTIONS[name](run, dry_run=True) for name in ("resume", "skip", "cancel")]
    previews.append(run.rewind("a", dry_run=True))
    assert [("".join(done.reuses), "".join(done.runs)) for done in previews] == [
        ("a", "bc"),
        ("ab", "c"),
        ("a", ""),
        ("", "abc"),
    ]


def test_bad_arguments_to_an_action(run_in):
    run = run_in("FAILURE")
    with pytest.raises(InvalidAction, match=r"no link named 'bb'\. Did you mean 'b'"):
        run.rewind("bb")
    with pytest.raises(InvalidAction, match="has not reached it"):
        run.rewind("c")
    with pytest.raises(UnstorableValue, match="link 'b'"):
        run.skip("b", value={1})
    run.skip("b", value=1)
    with pytest.raises(InvalidAction, match="It is SUCCESS"):
        run.skip("b", value=2)


def test_a_run_reads_like_an_async_result(run_in):
    run = run_in("QUEUED")
    assert (run.ready(), run.successful(), run.failed(), run.result) == (False, False, False, None)
    assert run.status().reason == "link 'b' waits for a worker"
    with pytest.raises(CeleryTimeoutError):
        run.get(timeout=0.05)
    run.cancel()
    assert run.ready()
    assert type(run.result) is type(run.get(propagate=False))
