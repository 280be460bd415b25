"""An answer names the attempt that it is for, and is judged against its own link."""

import shlex

import pytest
from celery import group

from celery_ckpt import InvalidAction, chain, file_digest
from tests.ops.conftest import runs  # noqa: F401
from tests.support.dashboard import ANN, client_of, form_of
from tests.support.kinds import on_each_store


def commands(lab, run_id="run"):
    return [[*shlex.split(step["command"])[4:], "--yes"] for step in lab.cli("show", run_id, "--json")["next"]]


@on_each_store
@pytest.mark.parametrize("trouble", ["doubt", "crash"])
def test_commands_that_were_printed_for_one_attempt_are_refused_after_the_next(lab, payroll, trouble):
    @lab.task(ckpt_on_crash="park" if trouble == "crash" else "retry")
    def pay(self):
        return payroll.transfer(None, "A") if trouble == "crash" else self.ckpt.effect("t", payroll.transfer, ("A",))

    for point in (
        [("after_claim", None), ("after_body", None)]
        if trouble == "crash"
        else [("after_intent", "t"), ("after_work", "t")]
    ):
        lab.crash_at(*point)
    run = lab.start(pay.s())
    printed = commands(lab)
    [again] = [words for words in printed if words[0] == "rerun" or "--not-happened" in words]
    lab.surviving(lambda: lab.cli(*again))
    for words in printed:
        assert "moved on since attempt" in lab.cli(*words, code=1)
    assert (run.state, payroll.paid) == ("PARKED", "A")


def test_every_printed_command_about_a_link_has_its_attempt(lab, runs):  # noqa: F811
    printed = [words for name in ("doubt", "waiting", "changed", "crashed") for words in commands(lab, name)]
    assert {words[0] for words in printed if "--attempt" in words} == {
        *("resolve", "approve", "reject", "rewind", "accept-inputs", "rerun", "skip")
    }
    assert {words[0] for words in printed if "--attempt" not in words} <= {"resume"}
    with pytest.raises(InvalidAction, match="whole number"):
        runs.crashed.rerun("pay", attempt="1")


@on_each_store
def test_accepting_one_change_of_inputs_does_not_accept_the_next(lab, tmp_path):
    document, logins = tmp_path / "statement", []
    document.write_text("1")
    read = lab.task(lambda self, path: logins.append(1), name="read", ckpt_inputs=file_digest, ckpt_ttl=3600)
    run = lab.start(read.s(str(document)), lab.task(lambda self, _: 1 / 0, name="pay").s())
    document.write_text("2")
    run.resume()
    first = lab.link("read").attempts
    run.accept_inputs("read", attempt=first)
    document.write_text("3")
    run.resume()
    with pytest.raises(InvalidAction, match="moved on"):
        run.accept_inputs("read", attempt=first)
    run.accept_inputs("read", attempt=lab.link("read").attempts)
    # Its result can still be renewed.
    read.ckpt_ttl = 0
    run.resume()
    assert (run.state, len(logins)) == ("FAILURE", 2)


@pytest.fixture
def busy(lab, payroll, monkeypatch):
    """A run with a link in doubt and one that has crashed. A sibling moves it on before every write of an action."""

    @lab.task
    def poll(self):
        for turn in range(1000):
            self.ckpt.wait_for(str(turn))

    @lab.task
    def unsure(self):
        return self.ckpt.effect("t", payroll.transfer, ("A",))

    lab.crash_at("after_work", "t")
    lab.crash_at("after_body")
    run = lab.start(group(unsure.s(), lab.task(lambda self: 1, name="careful", ckpt_on_crash="park").s(), poll.s()))
    store, turns = lab.engine.store, iter(range(1000))
    amend = store.update_run

    def move():
        run.signal(str(next(turns)))

    def after_a_move(update, grace):
        if not update.signal:
            move()
        return amend(update, grace)

    monkeypatch.setattr(store, "update_run", after_a_move)
    monkeypatch.setattr("click.confirm", lambda *_, **__: move() or True)
    return run


@on_each_store
def test_an_answer_goes_through_while_siblings_are_busy(lab, busy):
    with pytest.raises(InvalidAction, match="moved on to revision"):
        busy.rerun("careful", if_revision=busy.status().revision)
    lab.cli("resolve", "run", "unsure", "t", "--happened", "--value", "1")
    lab.cli("rerun", "run", "careful")
    assert [link.state for link in busy.status().links] == ["SUCCESS", "SUCCESS", "WAITING"]


def test_a_dashboard_form_goes_by_its_link_and_never_lifts_a_cancel_unseen(lab, busy):
    client = client_of(lab)
    (resolve, fields), (rerun, its_fields) = (
        form_of(client, busy, label) for label in ("It did not happen", "Run it again")
    )
    lab.crash_at("after_work", "t")
    lab.surviving(lambda: client.post(resolve, data=fields, auth=ANN))
    assert lab.link("unsure").attempts == 4
    assert client.post(resolve, data=fields, auth=ANN).status_code == 409
    busy.cancel()
    assert client.post(rerun, data=its_fields, auth=ANN).status_code == 409
    assert busy.status().cancelled


@on_each_store
def test_of_two_operators_who_answer_at_once_the_second_is_judged_afresh(lab, payroll, monkeypatch):
    lab.crash_at("after_work", "transfer:A")
    run = lab.start(payroll.pay.s("A"))
    run.cancel()
    amend = lab.engine.store.update_run

    def after_the_other(update, grace):
        monkeypatch.undo()
        run.resolve("pay", "transfer:A", happened=True, value="A", attempt=2)
        return amend(update, grace)

    monkeypatch.setattr(lab.engine.store, "update_run", after_the_other)
    with pytest.raises(InvalidAction, match="has its result"):
        run.resolve("pay", "transfer:A", happened=False, attempt=2)
    run.resume()
    assert (run.get(), payroll.paid) == ("A", "A")


@on_each_store
def test_an_answer_for_a_link_that_waits_for_siblings_loses_none_of_their_commits(lab, payroll, monkeypatch):
    @lab.task
    def slow(self):
        self.ckpt.wait_for("go")

    @lab.task
    def report(self, _):
        return self.ckpt.effect("mail", payroll.transfer, ("M",))

    lab.crash_at("after_work", "mail")
    run = lab.start(slow.s(), slow.si(), report.s())
    lab.surviving(lambda: run.signal("go"))
    run.rewind("slow")
    amend = lab.engine.store.update_run

    def after_a_commit(update, grace):
        monkeypatch.undo()
        run.signal("go")
        return amend(update, grace)

    monkeypatch.setattr(lab.engine.store, "update_run", after_a_commit)
    run.resolve("report", "mail", happened=True, value="M")
    assert (run.get(), payroll.paid) == ("M", "M")


@on_each_store
def test_a_skip_follows_the_plan_that_another_operator_has_just_adopted(lab, payroll, monkeypatch):
    fail, pay, amend = lab.task(lambda self: 1 / 0, name="fail"), payroll.pay.si, lab.engine.store.update_run
    run = lab.start(fail.s(), pay("B").set(ckpt_name="B"))

    def after_a_replan(*arguments):
        monkeypatch.undo()
        run.replan(chain(fail.s(), pay("A").set(ckpt_name="A"), pay("B").set(ckpt_name="B")))
        return amend(*arguments)

    monkeypatch.setattr(lab.engine.store, "update_run", after_a_replan)
    run.skip("fail", value=1, attempt=1)
    assert (run.state, [payee for _, payee in payroll.calls]) == ("SUCCESS", ["A", "B"])


def test_an_answer_about_a_member_does_not_fit_its_next_list(lab, payroll):
    payroll.start("BCD"), payroll.edit("BDX")
    shown = lab.link("fan/pay#4")
    with pytest.raises(InvalidAction, match="moved on"):
        payroll.edit("BX").rerun(shown.name, attempt=shown.attempts)
    assert payroll.paid == "BCD"
