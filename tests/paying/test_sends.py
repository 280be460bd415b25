"""Runs that a link sends with no id of their own."""

from contextlib import suppress

import pytest

from celery_ckpt import CheckpointTask, InvalidAction, Run, RunPruned, chain, group
from celery_ckpt.ops import restores
from tests.support.kinds import on_each_store
from tests.support.site import result


class Sender:
    """A link that sends a payment for each payee, and then fails while it is `broken`."""

    def __init__(self, payroll):
        self.lab, self.payroll, self.pay = payroll.lab, payroll, payroll.pay
        self.broken, self.sent, self.send = True, [], self.send_each

        @self.lab.task
        def sender(task):
            self.sent = []
            self.send(task)
            if self.broken:
                raise ValueError("after sending")

        self.task = sender

    def send_one(self, payee):
        self.sent.append(chain(self.pay.s(payee)).delay())

    def send_each(self, task):
        for payee in self.payroll.payees:
            self.send_one(payee)

    def start(self, payees):
        self.payroll.payees = list(payees)
        return self.lab.start(self.task.s())

    def again(self, payees, how="resume", broken=False):
        self.payroll.payees, self.broken = list(payees), broken
        self.lab.run.resume() if how == "resume" else self.lab.run.rewind("sender")
        return self.lab.run.state


@pytest.fixture
def sender(payroll):
    return Sender(payroll)


@on_each_store
def test_a_later_attempt_finds_the_same_runs_in_any_order_and_equal_ones_stay_apart(lab, payroll, sender):
    sender.start("ABBCDEF")
    first = sender.sent
    assert sender.again("FBEDCBAG") == "SUCCESS"
    assert sender.again("ABBCDEF", "rewind") == "SUCCESS"
    assert sender.sent == first
    assert payroll.paid == "ABBCDEFG"
    assert {run.status().parent_run for run in first} == {"run"}
    assert lab.cli("show", first[0].id, "--json")["parent_run"] == "run"
    assert "sent by run run" in lab.cli("show", first[0].id)
    assert set(first) < set(lab.run.children)


@on_each_store
@pytest.mark.parametrize("how", ["resume", "rewind"])
def test_other_arguments_park_until_a_person_says_that_they_are_new(lab, payroll, sender, how):
    sender.start("AB")
    assert sender.again("AC", how) == "PARKED"
    link = lab.link()
    assert (link.parked_by, payroll.paid) == ("sends", "AB")
    assert all(text in link.error for text in ("pay('C')", "pay('B')"))
    assert "rerun --attempt 2" in lab.cli("show", "run")
    assert (sender.again("AC"), sender.again("AC", "rewind")) == ("PARKED", "PARKED")
    with pytest.raises(InvalidAction, match="moved on"):
        lab.run.rerun("sender", attempt=link.attempts)
    lab.run.rerun("sender")
    assert (lab.run.state, payroll.paid) == ("SUCCESS", "ABC")
    assert (sender.again("AC", "rewind"), sender.again("AD", "rewind")) == ("SUCCESS", "PARKED")
    assert (sender.again("AB"), payroll.paid) == ("SUCCESS", "ABC")


def test_a_group_that_has_grown_parks_and_other_tasks_do_not(lab, payroll, sender):
    sender.send = lambda task: group(payroll.pay.s(payee) for payee in payroll.payees).delay()
    sender.start("AB")
    assert sender.again("ABC") == "PARKED"
    sender.send = lambda task: chain(payroll.fetch.s("A")).delay()
    assert (sender.again("A"), payroll.paid) == ("SUCCESS", "AB")


@pytest.mark.parametrize("apart", ["callback", "queue", "tail"])
def test_a_send_that_differs_only_in_this_is_no_match(lab, payroll, sender, apart):
    tails = {"A": payroll.pay, "B": sender.task}
    canvases = {
        "callback": lambda payee: chain(payroll.fetch.s(0), link=payroll.pay.si(payee)),
        "queue": lambda payee: chain(payroll.fetch.s(0), queue=payee),
        "tail": lambda payee: chain(payroll.fetch.s(0), tails[payee].si(*"A"[: payee == "A"])),
    }
    sender.send = lambda task: [canvases[apart](payee).delay() for payee in payroll.payees]
    sender.start("A")
    assert (sender.again("B"), sender.again("A")) == ("PARKED", "SUCCESS")


def test_a_sender_that_is_moved_to_another_store_without_its_runs_does_not_send_them_again(lab, payroll, sender):
    sender.start("A")
    lab.engine.store.erase(sender.sent[0].id)
    assert (sender.again("A"), payroll.paid) == ("SUCCESS", "A")


def test_sends_and_their_runs_move_to_another_store(lab, payroll, sender, new_store, tmp_path):
    sender.start("AB")
    (path := tmp_path / "runs.jsonl").write_text(lab.cli("export"))
    lab.app.conf.update(new_store("postgres"))
    lab.cli("import", path)
    assert (sender.again("AC"), sender.again("BA"), payroll.paid) == ("PARKED", "SUCCESS", "AB")
    assert sender.sent[0].status().parent_run == "run"


def test_a_lone_task_whose_id_comes_again_sends_again(lab, payroll):
    rent = lab.task(lambda task: chain(payroll.pay.s("R")).delay().id, name="rent")
    for _ in range(2):
        rent.apply_async(task_id="monthly")
        lab.cli("prune", "--state", "SUCCESS", "--older-than", "0s", "--yes")
    assert payroll.paid == "RR"


def test_an_own_run_id_does_not_park(lab, payroll, sender):
    sender.send = lambda task: [payroll.pay.apply_async((one,), run_id=f"pay:{one}") for one in payroll.payees]
    sender.start("AB")
    assert (sender.again("AC"), payroll.paid) == ("SUCCESS", "ABC")
    assert Run("pay:C", lab.app).status().parent_run == "run"


def test_equal_sends_are_counted_within_their_step_or_item_and_an_answer_holds_in_one(lab, payroll, sender):
    def send(task):
        task.ckpt.step("first", sender.send_one, ("S",))
        for n in task.ckpt.iterate("rows", range(len(payroll.payees)), key=int):
            sender.send_one(payroll.payees[n])
        sender.send_one("S")

    sender.send = send
    lab.crash_at("after_record", "rows")
    sender.start("SS")
    assert payroll.paid == "SSSS"
    assert sender.again("XY", "rewind") == "PARKED"
    lab.run.rerun(all=True)
    assert (lab.run.state, payroll.paid) == ("PARKED", "SSSSX")
    lab.run.rerun(all=True)
    assert (lab.run.state, payroll.paid) == ("SUCCESS", "SSSSXY")


def test_a_match_neither_resumes_its_run_nor_sends_a_pruned_one_again(lab, payroll, sender):
    payroll.closed = {"B"}
    sender.start("AB")
    payroll.closed = set()
    lab.cli("prune", "--state", "SUCCESS", "--older-than", "0s", "--yes")
    assert (sender.again("AB"), payroll.paid) == ("SUCCESS", "A")
    assert sender.sent[1].state == "FAILURE"
    with pytest.raises(RunPruned):
        sender.sent[0].get()


def test_a_send_is_no_way_around_a_doubt_or_a_cancel(lab, payroll, sender):
    def time_out(key):
        raise TimeoutError

    def fall_back(task):
        with suppress(TimeoutError):
            task.ckpt.effect("transfer", time_out)
        sender.send_one("V")

    sender.send = fall_back
    assert (sender.start("").state, lab.link().parked_by, payroll.paid) == ("PARKED", "doubt", "")
    sender.send = lambda task: [sender.send_one("A"), lab.run.cancel(), sender.send_one("B")]
    assert (lab.start(sender.task.s(), run_id="other").state, payroll.paid) == ("REVOKED", "A")
    assert lab.run.children == sender.sent[:1]


def test_a_send_inside_an_effect_and_a_frozen_one_are_found_again(lab, payroll, sender):
    def send(task):
        task.ckpt.effect("start", lambda key: sender.send_one("A"), idempotent=True)
        frozen = chain(payroll.pay.s("B"))
        assert frozen.freeze() == frozen.delay()

    sender.send = send
    lab.crash_at("after_work", "start")
    payroll.closed = {"B"}
    sender.start("")
    payroll.closed = set()
    assert (sender.again(""), payroll.paid) == ("SUCCESS", "A")
    lab.run.children[1].resume()
    assert payroll.paid == "AB"


def test_a_send_that_was_refused_and_tried_again_is_one_send(lab, payroll, sender):
    refusals = [BlockingIOError()]

    class Locking(CheckpointTask):
        def apply_async(self, *args, **options):
            if refusals:
                raise refusals.pop()
            return super().apply_async(*args, **options)

    def send(task):
        try:
            sender.send_one("A")
        except BlockingIOError:
            sender.send_one("A")

    sender.pay = lab.task(payroll.pay.run.__func__, name="locking", base=Locking, ckpt_call_apply_async=True)
    sender.send = send
    sender.start("")
    assert (sender.again(""), payroll.paid) == ("SUCCESS", "A")


def test_a_member_that_has_sent_is_spent(lab, payroll):
    forward = lab.task(lambda task, payee: chain(payroll.pay.s(payee)).delay().id, name="forward")
    payroll.shape = lambda payees: group(forward.s(payee) for payee in payees)
    payroll.start("AB")
    assert (payroll.edit("BA").state, payroll.edit("AC").state, payroll.paid) == ("SUCCESS", "PARKED", "AB")


def test_a_hook_sends_once_for_a_success_and_for_each_failure(lab, payroll):
    class Hooked(CheckpointTask):
        def on_success(self, *_):
            chain(payroll.pay.s("S")).delay()

        def on_failure(self, *_):
            chain(payroll.pay.s("F")).delay()

    outcomes = iter([0, 0, 1, 1])
    run = lab.start(lab.task(lambda task: 1 / next(outcomes), name="hooked", base=Hooked).s())
    run.resume(), run.resume(), run.rewind("hooked")
    assert (run.state, payroll.paid) == ("SUCCESS", "FFS")


def test_on_a_store_that_went_back_a_sent_run_is_in_doubt_as_its_sender_is(lab, payroll, sender):
    sender.start("")
    restores.set_mark(lab.app)
    sender.again("A")
    assert (sender.sent[0].state, payroll.paid) == ("PARKED", "")


def test_every_crash_point_sends_each_run_once(ckpt_sandbox, payroll, sender):
    def make():
        payroll.payees, payroll.calls[:], sender.broken = list("ABB"), [], False
        return chain(sender.task.s())

    pay = sender.lab.task(lambda task, payee: payroll.calls.append((task.ckpt.key, payee)), name="keyed")
    sender.pay = pay
    for trial in ckpt_sandbox.crash_points(make):
        assert (trial.state, sorted(payee for _, payee in set(payroll.calls))) == ("SUCCESS", list("ABB"))


def test_a_killed_sender_sends_nothing_twice(site):
    site.worker(concurrency=2)
    site.out.set("die")
    run = chain(site.tasks.send_runs.s(["a", "b"], die=True)).delay()
    for sent in result(run):
        result(site.run(sent))
    assert run.status().links[0].attempts == 2
    assert sorted(site.out.names()) == ["a", "b", "member a", "member b"]


def test_equal_sends_for_several_tenants_are_matched_by_tenant(make_site):
    site = make_site(test_tenants="signal")
    site.worker(concurrency=2)
    (site.folder / "tenants").write_text("acme globex")
    run = chain(site.tasks.send_for_tenants.s()).delay()
    for tenants, state in ("globex acme initech", "SUCCESS"), ("hooli acme globex initech", "PARKED"):
        result(run)
        (site.folder / "tenants").write_text(tenants)
        run.rewind("send_for_tenants")
        run.get(timeout=60, propagate=False)
        assert run.state == state
    run.rerun("send_for_tenants")
    result(run)
    for child in run.children:
        result(child)
    assert sorted(one["tenant"] for one in site.out.effects("sent for")) == ["acme", "globex", "hooli", "initech"]
