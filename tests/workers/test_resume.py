"""A failed run continues where it stopped."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from celery_ckpt import RunConflict, chain
from tests.support.site import link_of, result, stopped
from tests.support.tasks import Declined
from tests.support.waiting import until


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
def test_resumes_by_id_with_an_empty_broker_and_two_resumes_start_it_once(make_site, store):
    site = make_site(store)
    worker = site.worker()
    run = site.chain("abcd", c={"fail_until": "fixed"}).apply_async(run_id="recon")
    with pytest.raises(Declined, match=r"^declined with 51$") as raised:
        result(run)
    assert raised.value.code == 51
    worker.kill()
    site.broker.wipe()
    site.out.set("fixed")

    together = Barrier(2)

    def resume(_):
        together.wait()
        return site.run("recon").resume()

    with ThreadPoolExecutor(2) as pool:
        loser, winner = sorted(pool.map(resume, range(2)), key=lambda done: done.changed)
    assert (loser.changed, winner.changed) == (False, True)
    assert (winner.reuses, winner.runs) == (("a", "b"), ("c", "d"))
    assert site.broker.waiting() == 1

    site.worker()
    assert result(run) == ["a", "b", "c", "d"]
    assert site.out.names() == ["a", "b", "c", "c", "d"]
    first, second = site.out.effects("c")
    assert first["key"] == second["key"]
    assert first["id"] != second["id"]


def test_the_same_run_id_again(site):
    site.worker()
    steps = site.chain("ab", b={"fail_until": "fixed"})
    run = steps.apply_async(run_id="night")
    stopped(run)
    site.out.set("fixed")

    assert steps.apply_async(run_id="night", resume=False).state == "FAILURE"
    with pytest.raises(RunConflict):
        site.chain("ax").apply_async(run_id="night")
    assert run.state == "FAILURE"

    assert result(steps.apply_async(run_id="night")) == ["a", "b"]
    revision = run.status().revision
    assert result(steps.apply_async(run_id="night")) == ["a", "b"]
    assert run.status().revision == revision
    assert site.out.names() == ["a", "b", "b"]


def test_without_a_run_id_every_send_is_a_run(site):
    site.worker()
    steps = site.chain("a")
    assert [result(steps()), result(steps.delay())] == [["a"], ["a"]]
    assert len({effect["key"] for effect in site.out.effects("a")}) == 2


def test_a_resumed_link_gets_the_value_that_a_fresh_one_gets(site):
    site.worker()
    run = chain(site.tasks.produce.s("typed"), site.tasks.show.s()).delay()
    fresh = result(run)
    run.rewind("show")
    assert result(run) == fresh
    assert fresh == "{'amount': Decimal('1.10'), 'day': datetime.date(2026, 1, 2), 'pair': [1, 2], '3': b'\\xff'}"
    assert site.out.names() == ["produce", "show", "show"]


def test_skip_and_rewind(site):
    site.worker()
    run = site.chain("abc", b={"fail_until": "fixed"}).delay()
    stopped(run)
    run.skip("b", value=["by hand"], reason="paid by phone")
    assert result(run) == ["by hand", "c"]

    site.out.set("fixed")
    assert run.rewind("b").runs == ("b", "c")
    assert result(run) == ["a", "b", "c"]
    assert site.out.names() == ["a", "b", "c", "b", "c"]
    assert len({effect["key"] for effect in site.out.effects("c")}) == 1
    assert [(entry.action, entry.link, entry.attempt) for entry in run.history()][:7] == [
        ("submitted", None, None),
        ("started", "a", 1),
        ("committed", "a", 1),
        ("started", "b", 1),
        ("failed", "b", 1),
        ("skip", "b", None),
        ("started", "c", 1),
    ]


@pytest.mark.parametrize("backend", ["redis", "rpc"])
def test_the_result_backend_follows_the_run(make_site, backend):
    site = make_site(**({"result_backend": "rpc://"} if backend == "rpc" else {}))
    site.worker()
    run = site.chain("ab", b={"gate": "go", "fail_until": "fixed"}).apply_async(run_id="night")
    site.out.set("go")
    with pytest.raises(Exception, match="declined with 51"):
        site.app.AsyncResult("night").get(timeout=60)
    site.out.set("fixed")
    run.resume()
    result(run)
    until(lambda: site.app.AsyncResult("night").state == "SUCCESS")
    assert site.app.AsyncResult("night").get(timeout=60) == ["a", "b"]


def test_no_result_backend_is_needed(make_site):
    site = make_site(result_backend=None)
    site.worker()
    assert result(site.tasks.work.apply_async(([], "a"), run_id="one")) == ["a"]


def test_the_command_line_lists_shows_and_resumes(site):
    def ckpt(*arguments):
        return site.command("ckpt", *arguments)

    site.worker()
    run = site.chain("abc", b={"fail_until": "fixed"}).apply_async(run_id="night \x1b[2J")
    stopped(run)
    assert ckpt("ls", "--state", "success").output == "No runs.\n"
    assert ckpt("ls").output.splitlines()[1].split()[:2] == ["FAILURE", "1/3"]
    shown = ckpt("show", run.id).output
    assert shown.startswith("night \\x1b[2J: FAILURE")
    assert "link 'b' failed: Declined: declined with 51" in shown
    assert "Traceback" in shown

    unknown = ckpt("resume", "nope")
    assert (unknown.returncode, unknown.output, unknown.errors.count("\n")) == (3, "", 1)
    assert "No such run" in unknown.errors

    site.out.set("fixed")
    assert "Would resume" in ckpt("resume", run.id, "--dry-run").output
    assert link_of(run, "b").state == "FAILURE"
    assert ckpt("resume", run.id, "--reason", "fixed it").output.splitlines()[1:] == ["Reuses: a", "Runs: b, c"]
    assert result(run) == ["a", "b", "c"]
    assert [entry.why for entry in run.history() if entry.action == "resume"] == ["fixed it"]
