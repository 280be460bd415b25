"""New code meets old results, and old runs get new plans."""

from decimal import Decimal

import pytest
from celery import group
from pydantic import BaseModel, Field, create_model

from celery_ckpt import InvalidAction, RunConflict, chain
from celery_ckpt.payload.fields import changed_field, fields_of, find_mismatch
from tests.support.kinds import on_each_store


def failing_once(lab):
    failures = [ValueError()]

    @lab.task
    def use(self, value):
        if failures:
            raise failures.pop()
        return value

    return use


class Line(BaseModel):
    amount: Decimal = Decimal(0)


CHANGES = {
    "amount is gone and total is new": {"total": (Decimal, 0), "lines": (list[Line], [])},
    "amount was Decimal and is now float": {"amount": (float, 0), "lines": (list[Line], [])},
    "lines.amount is gone": {"amount": (Decimal, 0), "lines": (list[create_model("Line", net=(Decimal, 0))], [])},
    None: {"amount": (Decimal, 0), "lines": (list[Line], []), "note": (str, "added")},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_renamed_or_retyped_field_parks_until_the_version_is_raised(lab, change):
    def deploy(model, **options):
        @lab.task(pydantic=True, **options)
        def read(self) -> model:
            return model(amount=7, lines=[{}])

        return read

    run = lab.start(deploy(create_model("Old", amount=(Decimal, 0), lines=(list[Line], []))).s(), failing_once(lab).s())
    deploy(create_model("New", **CHANGES[change]))
    run.resume()
    if change:
        assert (run.state, change in run.status().reason) == ("PARKED", True)
        deploy(
            create_model("New", **CHANGES[change]),
            ckpt_version=2,
            ckpt_migrations={1: lambda old: {"amount": old["amount"], "total": 7, "lines": []}},
        )
        run.resume()
    assert run.get()["amount"] == "7"


@pytest.mark.parametrize(("migration", "problem"), [(lambda old: 1 / 0, "ZeroDivisionError"), (print, "returned None")])
def test_a_faulty_migration_parks(lab, migration, problem):
    def read(self):
        return 1

    run = lab.start(lab.task(read).s(), failing_once(lab).s())
    lab.task(read, ckpt_version=2, ckpt_migrations={1: migration})
    run.resume()
    assert (run.state, problem in run.status().reason) == ("PARKED", True)


def test_migrations_reach_groups_maps_result_of_steps_and_loops(lab):
    newer = {}

    def read(self, number):
        return number

    @lab.task
    def use(self, results):
        kept = self.ckpt.step("kept", int, (4,), **newer)
        loop = self.ckpt.iterate("loop", [1], key=int, state=5, **newer)
        list(loop)
        assert newer
        return [results, self.ckpt.result_of("read"), kept, loop.state]

    first = lab.task(read)
    run = lab.start(group(first.s(1), first.map([2, 3])), use.s())
    lab.task(read, ckpt_version=2, ckpt_migrations={1: str})
    newer.update(version=3, migrations={1: str})
    run.resume()
    assert "no migration from 2" in run.status().reason
    newer.update(version=2)
    run.resume()
    assert run.get() == [["1", ["2", "3"]], "1", "4", "5"]


@pytest.fixture
def n(lab):
    @lab.task
    def node(self, *inputs, name, fails=False, fans=False):
        make.ran.append(name)
        if fails and not make.fixed:
            raise ValueError(name)
        return self.replace(group(make("x"), make("y", fails=True))) if fans else [name, *inputs]

    def make(name, **kwargs):
        return node.s(name=name, **kwargs).set(ckpt_name=name)

    make.ran, make.fixed = [], False
    return make


@on_each_store
def test_a_new_plan_keeps_what_has_started_and_replaces_the_rest(lab, n):
    started = [n("a"), group(n("b"), n("fan", fans=True))]
    run = lab.start(*started, n("old"))
    for plan, message in [
        (chain(n("a")), "no such link"),
        (chain(n("a", fails=True), started[1]), "gained"),
        (chain(n("a"), n("between"), started[1]), "comes after"),
    ]:
        with pytest.raises(InvalidAction, match=message):
            run.replan(plan)
    plan = chain(n("a"), group(n("b"), n("fan", fans=True), n("added")), n("new"))
    assert run.replan(plan, dry_run=True).runs == ("added",)
    assert (run.replan(plan).changed, run.replan(plan).changed, run.state) == (True, False, "FAILURE")
    with pytest.raises(RunConflict):
        lab.start(*started, n("old"))
    n.fixed = True
    assert plan.apply_async(run_id="run").get() == ["new", [["b", ["a"]], [["x"], ["y"]], ["added", ["a"]]]]
    assert sorted(n.ran) == ["a", "added", "b", "fan", "new", "x", "y", "y"]


@on_each_store
def test_a_new_plan_can_lengthen_a_run_that_has_ended(lab, n):
    run = lab.start(n("a"), n("b", fails=True))
    run.skip("b", value="by hand")
    run.replan(chain(n("a"), n("b", fails=True), n("c")))
    assert (run.get(), n.ran) == (["c", "by hand"], ["a", "b", "c"])


def test_check_finds_what_a_deploy_would_strand(lab, n):
    @lab.task
    def pay(self, value, account):
        pass

    lab.start(n("a"), n("b", fails=True), pay.s("main"))
    report = lab.cli("check", "--json")
    assert (report["runs"], report["problems"], report["oldest_resumable_seconds"] >= 0) == (1, [], True)
    lab.cli("check", "--strict", code=1)

    @lab.task
    def pay(self, value, account, currency):
        pass

    assert "link 'pay': Its arguments no longer fit" in lab.cli("check", code=1)
    del lab.app.tasks["pay"]
    assert "pay is unknown" in lab.cli("check", code=1)


def test_a_retry_with_new_keywords_still_gets_its_input_migrated(lab):
    def read(self):
        return 5

    @lab.task
    def pay(self, amount, note=None):
        if note is None:
            raise self.retry(kwargs={"note": "again"})
        assert amount == 500
        return note

    run = lab.start(lab.task(read).s(), pay.s())
    lab.task(read, ckpt_version=2, ckpt_migrations={1: lambda old: old * 100})
    run.resume()
    assert run.get() == "again"


class Early(BaseModel):
    lines: list["Late"]


class Late(BaseModel):
    amount: Decimal = Field(0, validation_alias="total")


def test_fields_are_found_through_forward_references_aliases_and_unions():
    assert fields_of(Early) == {"lines": "list[model]", "lines.amount(total)": "Decimal"}
    renamed = create_model("Renamed", net=(Decimal, 0))
    assert changed_field(fields_of(tuple[Line, Line]), fields_of(tuple[renamed, Line]))
    assert (find_mismatch({"amount": 1}, fields_of(renamed)), find_mismatch({"total": 1}, fields_of(Late))) == (
        "it has amount and lacks net",
        None,
    )
