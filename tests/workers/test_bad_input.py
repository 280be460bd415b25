"""Mistakes lose nothing, and say what to do."""

import pytest

from celery_ckpt import CheckpointError, RunParked, UnstorableValue, chain
from tests.support.site import link_of, result, stopped
from tests.support.tasks import Closed, Declined
from tests.support.waiting import until


def test_a_result_that_cannot_be_stored_fails_the_link_once(make_site):
    site = make_site(ckpt_max_result_size=100_000)
    site.worker()
    causes = {"set": "set is not JSON serializable", "undecodable": "would not read back", "large": "max_result_size"}
    for number, (kind, cause) in enumerate(causes.items(), 1):
        run = chain(site.tasks.count.s(0), site.tasks.produce.si(kind), site.tasks.show.s()).delay()
        with pytest.raises(UnstorableValue, match=f"link 'produce'.*{cause}.*skip"):
            result(run)
        assert link_of(run, "count").state == "SUCCESS"
        run.skip("produce", value=1)
        assert result(run) == "1"
        assert len(site.out.effects("produce")) == number


def test_an_exception_that_cannot_be_stored_keeps_its_type_text_and_traceback(site):
    site.worker()
    run = site.chain("ab", b={"fail_until": "fixed", "error": "awkward"}).delay()
    with pytest.raises(Declined, match=r"^declined with <unlocked _thread\.lock"):
        result(run)
    assert "in work" in run.traceback
    site.out.set("fixed")
    run.resume()
    assert result(run) == ["a", "b"]


def test_an_exception_that_is_frozen_fails_its_link_like_any_other(site):
    worker = site.worker()
    run = site.chain("a", a={"fail_until": "fixed", "error": "frozen"}).delay()
    assert stopped(run) == Closed("CH93")
    until(lambda: site.app.AsyncResult(run.id).state == "FAILURE" and "raised unexpected" in worker.logs())
    assert "FrozenInstanceError" not in worker.logs()


def test_the_log_has_the_error_that_a_failing_body_was_handling(site):
    worker = site.worker()
    site.chain("a", a={"fail_until": "fixed", "error": "in a handler"}).delay()
    until(lambda: "raised unexpected" in worker.logs())
    assert "KeyError: 'iban'" in worker.logs()


def test_an_input_that_the_worker_may_not_decode_parks_the_run(make_site):
    site = make_site(accept_content=["json", "literal"])
    site.worker()
    strict = site.worker("-Q", "strict", accept_content=["json"])
    run = chain(site.tasks.literal.s("set"), site.tasks.show.s().set(queue="strict")).delay()
    with pytest.raises(RunParked, match="accept_content"):
        result(run)
    assert run.resume().changed
    assert isinstance(stopped(run), RunParked)
    strict.kill()
    site.worker("-Q", "strict")
    run.resume()
    assert result(run) == "{1, 2}"
    assert site.out.names() == ["produce", "show"]


def test_a_worker_with_a_bad_setting_does_not_start(site):
    worker = site.launch(ckpt_leese=5)
    assert worker.container.wait() != 0
    assert "Did you mean 'ckpt_lease'?" in worker.logs()
    assert "Traceback" not in worker.logs()


def test_a_worker_on_another_store_runs_nothing_and_loses_nothing(site):
    wrong = site.worker(ckpt_store_url=f"sqlite:///{site.folder / 'other.db'}")
    run = site.chain("ab").apply_async(run_id="night")
    wrong.assert_log_exists("Run 'night', link 'a' belongs to another store")
    assert "the same ckpt_store_url" in wrong.logs()
    assert not site.out.effects()
    wrong.kill()
    site.worker()
    assert result(run) == ["a", "b"]


def test_a_worker_waits_for_a_store_that_is_not_there_yet(make_site, tmp_path):
    site = make_site(ckpt_store_url=f"sqlite:///{tmp_path / 'later' / 'ckpt.db'}")
    site.worker().assert_log_exists("will wait for the store")
    (tmp_path / "later").mkdir()
    assert result(site.chain("a").delay()) == ["a"]


def test_a_damaged_header_never_runs_the_body(site):
    worker = site.worker()
    site.app.send_task("tests.work", ([], "a"), headers={"ckpt": '{"format": 3}'})
    worker.assert_log_exists("Upgrade celery_ckpt on this worker")
    assert not site.out.effects()


def test_inside_a_link(site):
    site.worker()

    def attempt(how):
        return chain(site.tasks.misuse.s(how)).delay()

    for how, error, advice in [
        ("no connection", CheckpointError, "ckpt_atomic"),
        ("key in a thread", CheckpointError, "pass it on"),
    ]:
        with pytest.raises(error, match=advice):
            result(attempt(how))

    parent = attempt("child run")
    child = site.run(result(parent))
    parent.rewind("misuse")
    assert result(parent) == child.id
    assert result(child) == ["child"]
    assert len(site.out.effects("child")) == 1

    before, called, after = result(attempt("call another"))
    assert called == ["called"]
    assert before == after != site.out.effects("called")[0]["key"]
    assert site.tasks.disabled.delay(1).get(timeout=60) == 2


@pytest.mark.parametrize("where", ["before_start", "__call__"])
def test_an_error_in_a_users_base_class_fails_the_link(site, where):
    site.worker()
    site.out.set(f"fail in {where}")
    run = site.chain("ab", a={"task": "hooked"}).delay()
    assert str(stopped(run)) == f"declined with in {where}"
    until(lambda: site.out.effects("on_failure"))
    run.resume()
    assert result(run) == ["a", "b"]


def test_an_unstorable_result_parks_a_link_that_must_not_run_twice(site):
    site.worker()
    with pytest.raises(RunParked, match="cannot be stored"):
        result(chain(site.tasks.careful_producer.s("set")).delay())


def test_a_task_that_was_disabled_does_not_run_a_link_as_a_plain_task(site):
    worker = site.worker(task_annotations={"tests.work": {"ckpt_enabled": False}})
    run = site.chain("a").delay()
    worker.assert_log_exists("has ckpt_enabled=False here")
    assert not site.out.effects()
    worker.kill()
    site.worker()
    assert result(run) == ["a"]


def test_a_router_sees_large_arguments_and_one_that_raises_parks_the_run(make_site):
    site = make_site(task_routes=["tests.support.tasks.route_by_argument"], ckpt_resend_after=0.5)
    site.worker("-Q", "celery,x")
    assert result(chain(site.tasks.produce.s("large"), site.tasks.show.s()).delay()).startswith("'xxx")

    run = chain(site.tasks.count.s(1), site.tasks.show.s()).delay()
    with pytest.raises(RunParked, match=r"link 'show'.*message cannot be sent: TypeError"):
        result(run)
    run.skip("show", value="by hand")
    assert result(run) == "by hand"
