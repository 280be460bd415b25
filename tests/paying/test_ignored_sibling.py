"""A run reads IGNORED once a member has raised `Ignore`, but it has not ended while a sibling waits."""

import pytest
from celery import group
from celery.exceptions import Ignore

from celery_ckpt import InvalidAction
from tests.support.dashboard import client_of, get
from tests.support.kinds import on_each_store


@pytest.fixture
def run(lab, payroll):
    @lab.task
    def stop(self):
        raise Ignore

    @lab.task
    def approve(self):
        self.ckpt.wait_for("go")
        self.ckpt.effect("transfer", payroll.transfer, ("A",))

    run = lab.start(group(stop.s(), approve.s()), retention=0)
    assert (run.state, lab.link("approve").state) == ("IGNORED", "WAITING")
    return run


@on_each_store
def test_it_is_kept_until_the_sibling_has_had_its_signal(lab, payroll, run):
    assert lab.engine.store.backend.shelved("own", 0, 10, ()) == []
    lab.cli("prune", "--state", "ignored", "--older-than", "0s", "--yes")
    run.signal("go")
    assert (run.state, payroll.paid, lab.engine.store.run_record("run").shelf) == ("IGNORED", "A", "own")
    for action in (run.cancel, lambda: run.signal("other")):
        with pytest.raises(InvalidAction, match="It has ended in IGNORED"):
            action()


def test_a_cancel_keeps_the_sibling_from_paying(lab, payroll, run):
    assert ">Cancel<" in get(client_of(lab), "/run", id="run")
    run.cancel()
    run.signal("go")
    assert (run.state, payroll.paid) == ("REVOKED", "")
