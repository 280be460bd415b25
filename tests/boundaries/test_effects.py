"""The rules for doubt, `resolve` and `forget`."""

from contextlib import suppress

import pytest
from celery.exceptions import Ignore

from celery_ckpt import InvalidAction, RunParked
from tests.support.kinds import on_each_store
from tests.support.tasks import Declined


class Teller:
    """Each call does the next thing in `script`: pays, pays and then times out, or raises."""

    def __init__(self, *script):
        self.script, self.keys, self.paid = list(script), [], {}
        self.amount = 10

    def __call__(self, key, amount):
        self.keys.append(key)
        turn = self.script.pop(0) if self.script else "pay"
        if turn in ("pay", "pay and time out"):
            self.paid[key] = f"paid {amount}"
        if turn != "pay":
            raise Declined(51) if turn == "decline" else TimeoutError
        return self.paid[key]


def paying(lab, teller, then=None, **options):
    @lab.task
    def pay(self):
        try:
            return self.ckpt.effect("transfer", teller, (teller.amount,), **options)
        except (TimeoutError, Declined):
            if then is None:
                raise
            return then(self)

    return lab.start(pay.s())


@on_each_store
@pytest.mark.parametrize(("happened", "result", "calls"), [(True, "by hand", 1), (False, "paid 10", 2)])
def test_a_doubt_parks_until_it_is_resolved(lab, happened, result, calls):
    teller = Teller()
    lab.crash_at("after_work", "transfer")
    run = paying(lab, teller)
    with pytest.raises(RunParked, match=teller.keys[0]):
        run.get()
    assert (lab.link().doubt.effect, lab.link().doubt.key) == ("transfer", teller.keys[0])
    run.resume()
    assert run.state == "PARKED"
    for refused, message in [
        (lambda: run.skip("pay", value=1), "in doubt"),
        (lambda: run.rewind("pay", forget=[("pay", "transfer")]), "in doubt"),
        (lambda: run.resolve("pay", "transfer", happened=True), "`value`"),
        (lambda: run.resolve("pay", "transfer", happened=False, value=1), "alone"),
        (lambda: run.resolve("pay", "transfer", happened="no"), "happened=True"),
        (lambda: run.resolve("pay", "transfr", happened=False), "'transfer' is"),
    ]:
        with pytest.raises(InvalidAction, match=message):
            refused()
    answer = {"happened": True, "value": "by hand"} if happened else {"happened": False}
    assert run.resolve("pay", "transfer", dry_run=True, **answer).runs == ("pay",)
    assert run.state == "PARKED"
    run.resolve("pay", "transfer", **answer)
    assert (run.get(), teller.keys, lab.link().doubt) == (result, teller.keys[:1] * calls, None)
    assert not run.resolve("pay", "transfer", happened=True, value=result).changed
    with pytest.raises(InvalidAction, match="has its result"):
        run.resolve("pay", "transfer", happened=False)


def test_a_lookup_settles_a_doubt_and_one_that_raises_leaves_it(lab):
    teller, broken = Teller("pay and time out"), [ConnectionError()]

    def lookup(key):
        if broken:
            raise broken.pop()
        return teller.paid.get(key)

    run = paying(lab, teller, lookup=lookup, idempotent=True, not_applied=ConnectionError)
    run.resume()
    assert isinstance(run.result, ConnectionError)
    assert teller.keys[0] in run.status().reason
    run.resume()
    assert (run.get(), len(teller.keys)) == ("paid 10", 1)


@on_each_store
def test_nothing_found_permits_a_new_call_only_after_settle(lab):
    teller, asked_at = Teller("time out"), []
    run = paying(lab, teller, lookup=lambda key: asked_at.append(lab.engine.store.backend.now()), settle=2)
    since = lab.link().doubt.since.timestamp()
    run.resume()
    assert run.get(timeout=30) == "paid 10"
    assert asked_at[-1] >= since + 2
    assert teller.keys == teller.keys[:1] * 2


def test_not_applied_clears_only_its_own_call(lab):
    run = paying(lab, Teller("decline"), then=lambda task: "declined", not_applied=Declined)
    assert run.get() == "declined"
    teller = Teller("pay and time out", "decline")
    lab.run.rewind("pay", forget=[("pay", "transfer")])

    @lab.task(autoretry_for=(TimeoutError,))
    def again(self):
        with suppress(Declined):
            self.ckpt.effect("transfer", teller, (1,), idempotent=True, not_applied=(Declined,))

    assert (lab.start(again.s(), run_id="other").state, lab.link().doubt.key) == ("PARKED", teller.keys[0])


def test_an_idempotent_effect_is_repeated_only_with_the_same_arguments(lab):
    teller = Teller("time out")
    run = paying(lab, teller, idempotent=True)
    teller.amount = 11
    run.resume()
    assert (run.state, len(teller.keys)) == ("PARKED", 1)
    teller.amount = 10
    run.resume()
    assert (run.get(), teller.keys) == ("paid 10", teller.keys[:1] * 2)


def stop(task):
    raise Ignore


WAYS_ON = {
    "commit": lambda task: "done anyway",
    "stop": stop,
    "pay another way": lambda task: task.ckpt.effect("cheque", pytest.fail),
    "replace": lambda task: task.replace(task.si()),
    "loop on": lambda task: [list(task.ckpt.iterate("rest", [1], key=str)), pytest.fail("went on")],
}


@pytest.mark.parametrize("way", WAYS_ON)
def test_a_body_that_catches_the_timeout_can_only_park(lab, way):
    teller = Teller("pay and time out")
    run = paying(lab, teller, then=WAYS_ON[way], lookup=teller.paid.get)
    assert (run.state, len(run.status().links)) == ("PARKED", 1)
    run.resume()
    assert (run.get(), len(teller.keys)) == ("paid 10", 1)


@on_each_store
def test_a_rewind_repeats_no_effect_unless_it_is_forgotten(lab):
    teller = Teller()
    run = paying(lab, teller)
    run.rewind("pay")
    assert (run.get(), len(teller.keys)) == ("paid 10", 1)
    teller.amount = 11
    run.rewind("pay")
    assert (run.state, len(teller.keys)) == ("PARKED", 1)
    assert "forget=[('pay', 'transfer')]" in run.status().reason
    for forget, message in [([("pay", "other")], "no effect"), (("pay", "transfer"), "pairs"), ([("x", "y")], "again")]:
        with pytest.raises(InvalidAction, match=message):
            run.rewind("pay", forget=forget)
    run.rewind("pay", forget=[("pay", "transfer")])
    assert (run.get(), list(teller.paid.values())) == ("paid 11", ["paid 10", "paid 11"])
    assert "transfer" in [entry for entry in run.history() if entry.action == "rewind"][-1].detail


@on_each_store
def test_the_effects_of_a_replacement_outlive_it(lab):
    teller = Teller("pay and time out")

    @lab.task
    def pay(self):
        return self.ckpt.effect("transfer", teller, (10,), lookup=teller.paid.get)

    @lab.task
    def fan(self):
        return self.replace(pay.s())

    run = lab.start(fan.s())
    with pytest.raises(InvalidAction, match="in doubt"):
        run.rewind("fan")
    run.resume()
    run.rewind("fan")
    assert (run.get(), len(teller.keys)) == ("paid 10", 1)
    run.rewind("fan", forget=[("fan/pay", "transfer")])
    assert len(teller.paid) == 2


def test_an_effect_in_flight_records_its_result_despite_a_cancel_and_cannot_be_resolved(lab):
    calls = []

    def transfer(key):
        calls.append(key)
        lab.run.cancel()
        with pytest.raises(InvalidAction, match="in flight"):
            lab.run.resolve("pay", "a", happened=False)

    @lab.task
    def pay(self):
        self.ckpt.effect("a", transfer)
        self.ckpt.effect("b", calls.append)

    assert (lab.start(pay.s()).state, len(calls), lab.link().doubt) == ("REVOKED", 1, None)
    lab.run.resume()
    assert (lab.run.state, len(calls)) == ("SUCCESS", 2)


def test_resolving_does_not_lift_a_cancel(lab):
    teller = Teller("time out")
    run = paying(lab, teller)
    run.cancel()
    assert run.resolve("pay", "transfer", happened=False).runs == ()
    assert (run.state, teller.paid) == ("REVOKED", {})
    run.resume()
    assert run.get() == "paid 10"


@on_each_store
def test_a_refusal_is_final_once_the_body_has_fallen_back_on_another_write(lab):
    card, wire = Teller("decline"), Teller()

    @lab.task
    def pay(self):
        try:
            return self.ckpt.effect("card", card, (10,), not_applied=Declined)
        except Declined as error:
            return error.code, self.ckpt.effect("wire", wire, (10,))

    lab.crash_at("after_record", "wire")
    assert (lab.start(pay.s()).get(), card.paid, len(wire.paid)) == ([51, "paid 10"], {}, 1)
    lab.run.rewind("pay", forget=[("pay", "card")])
    assert (lab.run.get(), len(set(card.keys))) == ("paid 10", 2)


def test_a_refusal_that_fails_the_link_is_tried_again_under_the_same_key(lab):
    teller = Teller("decline")
    paying(lab, teller, not_applied=Declined).resume()
    assert (lab.run.get(), teller.keys) == ("paid 10", teller.keys[:1] * 2)
