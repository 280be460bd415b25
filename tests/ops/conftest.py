from types import SimpleNamespace

import pytest

from celery_ckpt import file_digest
from tests.night.conftest import shop  # noqa: F401

NASTY = "-<script>alert(1)</script>[bold red]x[/]\x1b[2J\r\n\u202e'\"$(touch no) ../?a=b&c#%2F\\!"


@pytest.fixture
def runs(lab, tmp_path):
    """A run in each kind of trouble. `fixed` lets the failed one through."""
    made, statement = SimpleNamespace(fixed=False, paid=[]), tmp_path / "statement"
    statement.write_text("old")

    @lab.task
    def read(self, value="statement"):
        return value

    @lab.task(ckpt_inputs=file_digest)
    def guarded(self, path):
        return 1

    @lab.task(ckpt_on_crash="park")
    def pay(self, value, how):
        self.ckpt.progress(3, 10)
        if how == "doubt":
            return self.ckpt.effect("transfer", lambda key: made.paid.append(key) or 1 / made.fixed)
        if how == "wait":
            return self.ckpt.wait_for("approval", subject=value)
        if how == "fail" and not made.fixed:
            raise ValueError(value)
        return how

    made.done = lab.start(read.s(), pay.s("pay"), run_id="done")
    made.failed = lab.start(read.s("the bank is closed"), pay.s("fail"), run_id="failed")
    made.nasty = lab.start(read.s(NASTY).set(ckpt_name="<b>[i]\x1b"), pay.s("fail"), run_id=NASTY)
    made.doubt = lab.start(read.s(), pay.s("doubt"), run_id="doubt")
    made.doubt.resume()
    made.waiting = lab.start(read.s({"invoice": 7}), pay.s("wait"), run_id="waiting")
    made.changed = lab.start(guarded.s(str(statement)), pay.s("fail"), run_id="changed")
    statement.write_text("new")
    made.changed.resume()
    lab.crash_at("after_body")
    made.crashed = lab.start(pay.s(1, "pay"), run_id="crashed")
    made.read, made.pay = read, pay
    return made
