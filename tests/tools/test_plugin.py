"""The pytest plugin, as its users meet it."""

from datetime import timedelta

import pytest
from celery import Celery, group

from celery_ckpt import CheckpointTask, InvalidAction, InvalidChain, WaitTimeout, chain

USERS_TESTS = """
from celery import Celery
from celery_ckpt import CheckpointTask, chain

app = Celery("theirs", broker="memory://")
app.conf.ckpt_store_url = "sqlite:///live.db"
paid = {}

def transfer(key):
    paid[key] = 1

@app.task(base=CheckpointTask)
def careless():
    transfer(object())

@app.task(base=CheckpointTask, bind=True)
def careful(self):
    self.ckpt.effect("transfer", transfer, lookup=paid.get)

def pays_once(sandbox, task):
    for trial in sandbox.crash_points(lambda: paid.clear() or chain(task.si())):
        assert (trial.state, len(paid)) == ("SUCCESS", 1)

def test_careless(ckpt_sandbox):
    pays_once(ckpt_sandbox, careless)

def test_careful(ckpt_sandbox):
    pays_once(ckpt_sandbox, careful)
"""


def test_it_fails_a_chain_that_pays_outside_an_effect_and_passes_the_corrected_one(pytester):
    pytester.makepyfile(USERS_TESTS)
    done = pytester.runpytest_subprocess("-rf", "-vv")
    done.assert_outcomes(passed=1, failed=1)
    done.stdout.fnmatch_lines(["FAILED *test_careless*crash after the body, before the commit, of link 'careless'*"])
    assert not list(pytester.path.glob("*.db"))


@pytest.fixture
def ckpt_app():
    return Celery("kit", broker="memory://", set_as_current=False)


@pytest.fixture
def n(ckpt_app):
    @ckpt_app.task(base=CheckpointTask, bind=True, name="node", shared=False)
    def node(self, *inputs, name, do=None):
        make.ran.append(name)
        if do == "sleep":
            self.ckpt.sleep("nap", timedelta(days=1))
        if do == "wait":
            self.ckpt.wait_for("approval", timeout=3600)
        if do == "child":
            chain(make("child")).apply_async(run_id=self.ckpt.key)
        return [name, *inputs]

    def make(name, **kwargs):
        return node.s(name=name, **kwargs).set(ckpt_name=name)

    make.ran = []
    return make


def test_a_sweep_meets_every_point_and_knows_what_was_reused(ckpt_sandbox, n):
    def make():
        n.ran.clear()
        return chain(n("a"), group(n("b", do="sleep"), n("c", do="child")), n("d", do="wait"), n("e"))

    points = {}
    for trial in ckpt_sandbox.crash_points(make, then=lambda trial: trial.run.signal("approval")):
        assert trial.get() == ["e", ["d", [["b", ["a"]], ["c", ["a"]]]]]
        assert "child" in n.ran
        trial.assert_ran(*"abcde")
        points[trial.crash_point] = trial.reused
    assert points["after the commit of link 'a'"] == ["a"]
    assert points["after the claim of link 'e'"] == list("abcd")
    assert (points[None], len(points)) == ([], 1 + 6 * 4 + 3)


@pytest.mark.parametrize("ending", ["replace", "retry", "fail"])
def test_a_sweep_finds_a_careless_payment_however_the_body_ends(ckpt_sandbox, ckpt_app, n, ending):
    paid = []

    @ckpt_app.task(base=CheckpointTask, bind=True, name="pay", shared=False)
    def pay(self):
        if not self.request.retries:
            paid.append(1)
            raise {"replace": lambda: self.replace(n("a")), "retry": self.retry, "fail": ValueError}[ending]()

    trials = ckpt_sandbox.crash_points(lambda: paid.clear() or pay.s())
    twice = [trial.crash_point for trial in trials if len(paid) > 1]
    assert twice == ["after the body has raised, before that is recorded, in link 'pay'"]


def test_nothing_reaches_the_broker_and_nothing_passes_untested(ckpt_sandbox, ckpt_app, n):
    @ckpt_app.task(base=CheckpointTask, name="send", shared=False)
    def send(name):
        ckpt_app.send_task(name, kwargs={"name": "sent"})

    assert (ckpt_sandbox.run(send.s("node")).state, n.ran) == ("SUCCESS", ["sent"])
    assert "Define a stand-in" in str(ckpt_sandbox.run(send.s("elsewhere")).run.result)
    with pytest.raises(InvalidChain, match="stock chain"):
        ckpt_sandbox.run(n("a") | n("b"))
    lengths = iter([3] + [1] * 20)
    with pytest.raises(AssertionError, match="never met its crash point"):
        list(ckpt_sandbox.crash_points(lambda: chain(n(name) for name in "abc"[: next(lengths)])))


def test_messages_can_come_twice_and_the_clock_can_move(ckpt_sandbox, n):
    trial = ckpt_sandbox.run(chain(n("a", do="sleep"), n("b", do="wait")), twice=True)
    ckpt_sandbox.advance(timedelta(hours=23))
    with pytest.raises(AssertionError, match="sleeps at 'nap'"):
        trial.get()
    ckpt_sandbox.advance(3600)
    ckpt_sandbox.advance(3600)
    assert (type(trial.run.result), n.ran) == (WaitTimeout, list("aabb"))


def test_a_run_can_start_in_its_middle(ckpt_sandbox, n):
    plan = chain(n("a"), group(n("b"), n("c")), n("d"))
    trial = ckpt_sandbox.run(plan, start_at="d", results={"b": 1, "c": 2})
    assert trial.get() == ["d", [1, 2]]
    trial.assert_reused("a", "b", "c")
    with pytest.raises(AssertionError, match=r"ran are \['d'\]"):
        trial.assert_ran("a", "d")
    assert ckpt_sandbox.run(plan, start_at="d").state == "PARKED"
    with pytest.raises(InvalidAction, match="does not come before"):
        ckpt_sandbox.run(plan, start_at="b", results={"c": 1})


def test_an_exported_run_goes_on_under_new_code(lab, ckpt_sandbox, ckpt_app, tmp_path):
    @lab.task
    def read(self):
        return 1

    @lab.task
    def pay(self, amount):
        return amount.upper()

    lab.start(read.s(), pay.s())
    lab.cli("export", "-o", tmp_path / "run.jsonl")
    options = {"base": CheckpointTask, "bind": True, "shared": False, "lazy": False}
    ckpt_app.task(read.run.__func__, name="read", ckpt_version=2, ckpt_migrations={1: lambda old: "one"}, **options)
    ckpt_app.task(pay.run.__func__, name="pay", **options)
    trial = ckpt_sandbox.restore(tmp_path / "run.jsonl")
    trial.run.resume()
    assert (trial.get(), trial.ran, trial.reused) == ("ONE", ["pay"], ["read"])
