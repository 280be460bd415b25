"""An answer names the attempt that it is for, and is judged against its own link."""

import shlex

import pytest
from celery import Task, group

from celery_ckpt import CheckpointTask, InvalidAction, chain, file_digest
from celery_ckpt.engine import outbox
from celery_ckpt.engine.core import Unsendable
from celery_ckpt.engine.plain_task import record_plain_task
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
    with pytest.raises(InvalidAction, match="its inputs accepted"):
        run.rewind("read", attempt=first)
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


@on_each_store
@pytest.mark.parametrize("is_member", [False, True])
def test_an_approval_from_before_a_rewind_is_not_kept_for_the_next_wait(lab, payroll, is_member):
    gate = lab.task(lambda self, *_: self.ckpt.wait_for("gate"), name="gate")
    pay = lab.task(
        lambda self, payee, *_: self.ckpt.wait_for("approval") and payroll.transfer(None, payee), name="approved"
    )
    payroll.shape = lambda payees: gate.s() | pay.si(*payees)
    payroll.payees = ["B"]
    run = payroll.start("B") if is_member else lab.start(payroll.read.s(), gate.s(), pay.si("B"))
    run.signal("gate", True)
    shown = next(link for link in run.status().links if link.awaits)

    payroll.edit("C")
    with pytest.raises(InvalidAction, match="is not waiting"):
        run.signal("approval", True, link=shown.name, attempt=shown.attempts)
    run.signal("gate", True)
    assert (run.state, payroll.paid) == ("WAITING", "")
    run.signal("approval", True, link=shown.name, attempt=lab.link(shown.name).attempts)
    assert payroll.paid == ("C" if is_member else "B")


@on_each_store
@pytest.mark.parametrize("refuser", ["broker", "apply_async"])
@pytest.mark.parametrize("change", ["member", "input", "replan"])
def test_a_skip_does_not_fit_other_work_that_stops_unsent_under_the_same_name(
    lab, payroll, monkeypatch, refuser, change
):
    class Refusing(CheckpointTask):
        ckpt_call_apply_async = True

        def apply_async(self, *_, **__):
            raise PermissionError

    def publish(message, ticket, publish=lab.engine.publisher.publish):
        if refuser == "broker" and message.link.plan.task == "unsent":
            raise Unsendable("no such queue")
        return publish(message, ticket)

    monkeypatch.setattr(lab.engine.publisher, "publish", publish)
    monkeypatch.setattr(outbox, "MAX_SEND_FAILURES", 1)
    unsent = lab.task(lambda self, payee: 1, name="unsent", base=CheckpointTask if refuser == "broker" else Refusing)
    payroll.shape = lambda payees: group(map(unsent.s, payees))
    payroll.payees = ["B"]
    run = lab.start(
        payroll.read.s(), {"member": payroll.fan.s(), "input": unsent.s(), "replan": unsent.si("B")}[change]
    )
    shown = run.status().links[-1]

    run.replan(chain(payroll.read.s(), unsent.si("C"))) if change == "replan" else payroll.edit("C")
    assert lab.link(shown.name).state == shown.state == ("PARKED" if refuser == "broker" else "FAILURE")
    with pytest.raises(InvalidAction, match="moved on"):
        run.skip(shown.name, value=1, attempt=shown.attempts)
    run.skip(shown.name, value=1, attempt=lab.link(shown.name).attempts)
    assert run.state == "SUCCESS"


@pytest.fixture
def lost(lab, monkeypatch):
    """A plain task whose messages no worker takes. They are kept in `sent`."""
    plain, publisher = lab.task(lambda self, *_: 1, name="plain", base=Task), lab.engine.publisher
    plain.sent, run_link = [], publisher._run
    monkeypatch.setattr(
        publisher, "_run", lambda one: plain.sent.append(one) if one.link.plan.task == "plain" else run_link(one)
    )
    monkeypatch.setattr(publisher, "_queue_delayed", lambda run_id: [])
    return plain


def end_plain_task(lab, task, ending):
    ticket = outbox.ticket_for(lab.engine, "run", task.sent.pop().link, 0.0)
    lab.surviving(lambda: record_plain_task(lab.engine, ticket, "worker", ending, None))


@on_each_store
@pytest.mark.parametrize("is_member", [False, True])
def test_a_rerun_of_a_lost_plain_task_does_not_fit_the_message_that_a_rewind_sends(lab, payroll, lost, is_member):
    payroll.shape = lambda payees: lost.si()
    canvas = chain(payroll.read.s(), payroll.fan.s() if is_member else lost.si(), allow_plain=True)
    run = canvas.apply_async(run_id="run")
    shown = run.status().links[-1]

    payroll.edit("")
    with pytest.raises(InvalidAction, match="moved on"):
        run.rerun(shown.name, attempt=shown.attempts)
    assert len(lost.sent) == 2


@on_each_store
@pytest.mark.parametrize("parked_by", ["crash", "unmatched"])
def test_two_operators_who_rerun_a_parked_plain_task_send_it_once(lab, payroll, lost, parked_by):
    payroll.shape = lambda payees: lost.si() if payees else payroll.pay.si("A")
    payroll.payees = [] if parked_by == "unmatched" else ["B"]
    run = chain(payroll.read.s(), payroll.fan.s(), allow_plain=True).apply_async(run_id="run")
    if parked_by == "unmatched":
        payroll.edit("B")
    else:
        lab.crash_at("after_claim")
        end_plain_task(lab, lost, "SUCCESS")
    shown = lab.link("fan/plain")
    assert shown.parked_by == parked_by

    run.rerun(shown.name, attempt=shown.attempts)
    with pytest.raises(InvalidAction, match="moved on"):
        run.rerun(shown.name, attempt=shown.attempts)
    assert len(lost.sent) == 1


@pytest.mark.parametrize("is_member", [False, True])
def test_no_old_command_fits_a_plain_task_that_was_skipped_and_rewound(lab, payroll, lost, is_member):
    payroll.shape = lambda payees: lost.si()
    canvas = chain(payroll.read.s(), payroll.fan.s() if is_member else lost.si(), allow_plain=True)
    run = canvas.apply_async(run_id="run")
    lab.crash_at("after_claim")
    end_plain_task(lab, lost, "SUCCESS")
    (rerun, skip), shown = commands(lab), run.status().links[-1]

    lab.cli(*skip)
    with pytest.raises(InvalidAction, match="has been skipped"):
        run.rewind(shown.name, attempt=shown.attempts)
    run.rewind("read")
    assert "moved on" in lab.cli(*rerun, code=1)
    assert len(lost.sent) == 1


def test_a_rewind_to_a_plain_task_on_its_way_only_lifts_a_cancel(lab, payroll, lost):
    run = chain(payroll.read.s(), lost.si(), allow_plain=True).apply_async(run_id="run")
    run.cancel()
    run.rewind("plain")
    assert (run.status().cancelled, len(lost.sent)) == (False, 1)
    end_plain_task(lab, lost, "SUCCESS")
    assert run.state == "SUCCESS"


@pytest.fixture
def redone(lab, payroll):
    """A run whose redo asks about `wire`, which paid, crashed and was skipped. Return the crash's `rerun` command."""
    release = lab.task(lambda self, *_: None, name="release")
    reserve = lab.task(lambda self: 1, name="reserve", ckpt_undo=release.s())

    @lab.task(ckpt_on_crash="park")
    def wire(self, _):
        lab.crash_at("after_body")
        return payroll.transfer(None, "A")

    run = lab.start(reserve.s(), wire.s())
    rerun, skip = commands(lab)
    lab.cli(*skip), run.undo(), run.redo()
    assert (payroll.parked(), payroll.paid) == (["wire"], "A")
    return rerun


@on_each_store
def test_a_rerun_from_before_an_undo_does_not_answer_the_redo(lab, payroll, redone):
    assert "moved on" in lab.cli(*redone, code=1)
    assert payroll.paid == "A"


@on_each_store
@pytest.mark.parametrize("drops_it_first", [False, True])
def test_a_redos_question_outlasts_a_replan(lab, payroll, redone, drops_it_first):
    run, reserve, wire = lab.run, lab.app.tasks["reserve"].s(), lab.app.tasks["wire"].s()
    if drops_it_first:
        run.replan(chain(reserve))
    run.replan(chain(reserve, wire, payroll.fetch.s()))
    assert (payroll.parked(), payroll.paid) == (["wire"], "A")
    run.skip("wire", value="A", attempt=lab.link("wire").attempts)
    assert (run.get(), payroll.paid) == ("A", "A")


@pytest.fixture
def approved(lab, payroll):
    """Start a run that waits a minute for an approval with no subject, and then pays the first payee."""

    @lab.task
    def approved(self, payees):
        return self.ckpt.wait_for("approval", timeout=60) and payroll.transfer(None, payees[0])

    payroll.payees = ["B"]
    return lab.start(payroll.read.s(), approved.s())


@on_each_store
def test_an_approval_that_its_link_has_yet_to_read_does_not_outlast_a_rewind(payroll, approved):
    approved.cancel()
    approved.signal("approval", True, link="approved", attempt=1)
    assert (payroll.edit("C").state, payroll.paid) == ("WAITING", "")


def test_a_late_approval_does_not_answer_the_wait_after_a_rewind(lab, payroll, approved):
    lab.engine.store.backend.database.skew = 61
    lab.engine.store.wake("run", "approved")
    with pytest.raises(InvalidAction, match="is not waiting"):
        approved.signal("approval", True, link="approved", attempt=1)
    approved.signal("approval", True, link="approved")
    assert approved.state == "FAILURE"
    assert (payroll.edit("C").state, payroll.paid) == ("WAITING", "")


def test_an_attempt_that_has_had_its_answer_takes_it_again_and_no_other(lab, approved, monkeypatch):
    monkeypatch.setattr(lab.engine.publisher, "run_eagerly", lambda run_id: None)
    answers = [approved.signal("approval", True, link="approved", attempt=1) for _ in range(2)]
    assert [answer.changed for answer in answers] == [True, False]
    with pytest.raises(InvalidAction, match="is not waiting"):
        approved.signal("a later one", True, link="approved", attempt=1)
