"""`ckpt_inputs` and `ckpt_ttl`."""

import itertools
from dataclasses import replace

import pytest
from celery import group

from celery_ckpt import InvalidAction, InvalidBoundary, file_digest
from tests.store import driving
from tests.support.kinds import on_each_store
from tests.support.waiting import until


@pytest.fixture
def statement(tmp_path):
    path = tmp_path / "statement"
    path.write_text("old")
    return path


def reconcile(lab, statement, ran, *, then=lambda task: None):
    @lab.task(ckpt_inputs=file_digest)
    def read(self, path):
        ran.append("read")
        return statement.read_text()

    @lab.task
    def pay(self, text):
        ran.append("pay")
        then(self)
        return text

    return lab.start(read.s(str(statement)), pay.s())


@on_each_store
@pytest.mark.parametrize(
    ("action", "result", "then_ran"), [("rewind", "new", ["read", "pay"]), ("accept_inputs", "old", ["pay"])]
)
def test_a_changed_document_parks_the_run_before_any_link_starts(lab, statement, action, result, then_ran):
    ran = []
    run = reconcile(lab, statement, ran, then=lambda task: 1 / (len(ran) - 2))
    statement.write_text("new")
    for _ in range(2):
        assert run.resume().reuses == ("read",)
        assert (run.state, ran, lab.link("read").attempts, lab.link("pay").attempts) == (
            "PARKED",
            ["read", "pay"],
            1,
            1,
        )
    with pytest.raises(InvalidAction, match="accept_inputs"):
        run.skip("read", value=1)
    getattr(run, action)("read")
    assert (run.get(), ran[2:]) == (result, then_ran)
    assert not run.accept_inputs("read").changed


@on_each_store
def test_a_message_that_comes_late_waits_for_one_check_of_the_inputs(lab):
    store = lab.engine.store

    def claim_late():
        store.claim(replace(driving.claim_for(driving.ticket(store, "b")), stale_after=0))

    driving.create(store)
    driving.run_link(store, "a", fingerprint="old")
    claim_late()
    assert (driving.link(store, "a").revisit, driving.states(store)["b"]) == ("check", "WAITING")
    driving.run_link(store, "a", action="checked", result=None)
    claim_late()
    assert driving.states(store) == {"a": "SUCCESS", "b": "STARTED", "c": "PENDING"}


@on_each_store
def test_one_check_serves_all_the_members_that_came_late(lab):
    store, members = lab.engine.store, "bcde"
    driving.create(store, graph={"a": "", **dict.fromkeys(members, "a")})
    driving.run_link(store, "a", fingerprint="old")
    queued = driving.link(store, "e").due_at
    until(lambda: store.backend.now() > queued + 0.2)

    def claim_late(name):
        """Late when counted from its queueing, and in time when counted from any later check."""
        stale_after = store.backend.now() - queued - 0.001
        return store.claim(replace(driving.claim_for(driving.ticket(store, name)), stale_after=stale_after))

    assert not any(map(claim_late, "bc"))
    driving.run_link(store, "a", action="checked", result=None)
    assert all(map(claim_late, members))
    assert [event.action for event in store.history("run")].count("checking") == 1


def test_a_crash_and_a_wait_are_breaks_and_a_retry_is_not(lab, statement):
    ran = []

    def then(task):
        statement.write_text(str(len(ran)))
        if not task.request.retries:
            raise task.retry()
        task.ckpt.wait_for("approval")

    lab.crash_at("after_intent", "approval")
    run = reconcile(lab, statement, ran, then=then)
    assert (run.state, len(ran)) == ("PARKED", 3)
    run.accept_inputs("read")
    statement.unlink()
    run.signal("approval")
    assert "cannot be read (FileNotFoundError" in run.status().reason
    statement.write_text("3")
    run.resume()
    assert run.get() == "old"


def test_a_link_that_failed_on_its_document_takes_a_new_one_unless_it_had_saved_work(lab, statement):
    @lab.task(ckpt_inputs=file_digest)
    def read(self, path):
        assert statement.read_text() != "old"
        text = self.ckpt.step("text", statement.read_text)
        assert statement.read_text() != "second"
        return text

    run = lab.start(read.s(str(statement)))
    for text, state in (("second", "FAILURE"), ("third", "PARKED")):
        statement.write_text(text)
        run.resume()
        assert run.state == state
    run.accept_inputs("read")
    assert run.get() == "second"


@on_each_store
def test_an_old_token_is_renewed_once_for_each_attempt_and_the_links_between_stay(lab):
    numbers, ran, failures = itertools.count(1), [], [ValueError()]

    def login(self):
        return self.ckpt.step("token", lambda: f"token {next(numbers)}")

    @lab.task
    def post(self):
        ran.append("post")

    @lab.task
    def pay(self):
        token = self.ckpt.result_of("login")
        assert self.ckpt.result_of("login") == token
        ran.append(token)
        if failures:
            raise failures.pop()
        return token

    run = lab.start(lab.task(login, ckpt_ttl=3600).s(), post.si(), pay.si())
    lab.task(login, ckpt_ttl=0)
    failures.append(ValueError())
    run.resume()
    run.resume()
    assert (run.get(), ran) == ("token 3", ["post", "token 1", "token 2", "token 3"])


def test_a_renewal_serves_a_whole_group_and_can_fail_and_resume(lab):
    logins = []

    @lab.task(ckpt_ttl=0)
    def login(self):
        logins.append(1)
        assert len(logins) != 2
        return len(logins)

    @lab.task
    def call(self, token):
        return token

    run = lab.start(login.s(), group(call.s(), call.s(), call.s()))
    assert run.state == "FAILURE"
    run.resume()
    assert (run.get(), len(logins)) == ([3, 3, 3], 3)


def test_a_task_with_a_time_to_live_makes_no_effects(lab):
    @lab.task(ckpt_ttl=60)
    def login(self):
        self.ckpt.effect("a", pytest.fail)

    assert isinstance(lab.start(login.s()).result, InvalidBoundary)


def test_accepting_one_document_checks_the_others_again(lab, statement, tmp_path):
    other = tmp_path / "other"
    other.write_text("old")

    @lab.task(ckpt_inputs=file_digest)
    def read(self, path):
        pass

    @lab.task
    def pay(self):
        assert other.read_text() == "new"

    run = lab.start(group(read.s(str(statement)), read.s(str(other))), pay.si())
    other.write_text("new")
    run.resume()
    statement.write_text("new")
    run.accept_inputs("read#2")
    assert (lab.link("read").state, lab.link("pay").attempts) == ("PARKED", 1)
    run.accept_inputs("read")
    assert run.state == "SUCCESS"


def test_a_check_gets_a_fresh_token(lab):
    tokens, failures = [], [ValueError()]

    @lab.task(ckpt_ttl=0)
    def login(self):
        tokens.append(len(tokens))
        return tokens[-1]

    @lab.task(ckpt_inputs=lambda token: 1 / (token == tokens[-1]))
    def fetch(self, token):
        pass

    @lab.task
    def pay(self):
        if failures:
            tokens.append("the old one has expired")
            raise failures.pop()

    lab.start(login.s(), fetch.s(), pay.si()).resume()
    assert lab.run.state == "SUCCESS"
