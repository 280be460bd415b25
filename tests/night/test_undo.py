import pytest

from celery_ckpt import Failed, InvalidAction, InvalidChain, InvalidSetting, RunParked, RunUndone, chain, chord, group
from celery_ckpt.testing.sandbox import Sandbox
from tests.night.conftest import Shop
from tests.support.kinds import on_each_store
from tests.support.money_tasks import post


def posts(shop, names):
    return [shop.post.si(name).set(ckpt_name=name) for name in names]


@on_each_store
def test_a_failed_run_is_reversed_and_a_redo_has_new_keys_only_there(lab, shop):
    shop.closed = {"B"}
    first = shop.pay.si("A").set(ckpt_undo=False, ckpt_name="fee")
    run = lab.start(*posts(shop, "X"), first, shop.payout("B"), undo_on_failure=True)
    with pytest.raises(RunUndone, match="because link 'pay' failed: Declined: B is closed"):
        run.get()
    assert (run.state, shop.calls("post", "pay", "reverse")[2:]) == ("UNDONE", ["post B", "reverse B", "reverse X"])
    shop.closed, before = set(), len(shop.log)
    lab.start(*posts(shop, "X"), first, shop.payout("B"), undo_on_failure=True)
    with pytest.raises(InvalidAction, match="redo"):
        run.resume()
    assert (run.undo().changed, len(shop.log)) == (False, before)
    run.redo()
    assert (run.get(), shop.names("post"), shop.names("pay")) == ("B", "XBXB", "AB")
    run.undo()
    assert (shop.names("reverse"), len(set(shop.keys))) == ("BXBX", len(shop.keys))


def test_a_link_is_reversed_only_after_all_that_came_after_it(lab, shop):
    a, b, c, d, e = posts(shop, "ABCDE")
    run = lab.start(a, chord([chain(b, c), d, shop.fetch.si("-")], shop.report.s()), e)
    assert set(run.undo(dry_run=True).runs) == {f"/undo/{name}" for name in "ABCDE"}
    run.undo()
    order = shop.names("reverse")
    assert (order[0], order[-1], sorted(order), order.index("C") < order.index("B")) == ("E", "A", list("ABCDE"), True)


def test_it_parks_at_a_point_of_no_return_and_a_person_can_go_either_way(lab, shop):
    for run_id, go_on in (("forward", True), ("back", False)):
        shop.closed, shop.log = {"B"}, []
        run = lab.start(shop.payout("A"), shop.pay.si("B"), run_id=run_id, undo_on_failure=True)
        with pytest.raises(RunParked, match=r"B is closed.*link 'pay' has completed .* point of no return"):
            run.get()
        assert shop.calls("reverse") == []
        shop.closed = set()
        output = lab.cli("resume" if go_on else "undo", run_id, "--yes")
        assert (run.state, shop.names("reverse")) == (("SUCCESS", "") if go_on else ("UNDONE", "A"))
        assert ("stays done: link 'pay'" in output) != go_on
    lab.cli("redo", "back", "--yes")
    assert (run.get(), shop.names("pay"), shop.names("post")) == ("B", "AB", "AA")


def test_it_is_refused_while_the_run_goes_on_or_is_in_doubt(lab, shop):
    shop.silent = {"A"}
    run = lab.start(*posts(shop, "X"), shop.approve.si("A"), shop.pay.s(), undo_on_failure=True)
    with pytest.raises(InvalidAction, match="still going"):
        run.undo()
    shop.answer("A")
    assert type(run.result) is TimeoutError
    with pytest.raises(InvalidAction, match="in doubt"):
        run.undo()
    run.resume()
    with pytest.raises(InvalidAction, match="parked"):
        run.undo()
    shop.closed = {"A"}
    run.resolve("pay", "pay", happened=False)
    assert (run.state, shop.names("reverse")) == ("UNDONE", "X")


def test_a_failure_waits_for_its_sibling_and_a_cancel_or_a_tolerated_failure_reverses_nothing(lab, shop):
    shop.closed = {"A"}
    run = lab.start(group(shop.payout("A"), chain(shop.approve.s("B"), shop.post.s())), undo_on_failure=True)
    assert (run.state, shop.calls("reverse")) == ("FAILURE", [])
    shop.answer("B")
    assert (run.state, sorted(shop.names("reverse"))) == ("UNDONE", ["A", "B"])
    shop.log.clear()
    cancelled = lab.start(*posts(shop, "C"), shop.approve.s(), run_id="cancelled", undo_on_failure=True)
    cancelled.cancel()
    tolerant = lab.start(shop.payout("A").set(ckpt_tolerate=True), run_id="tolerant", undo_on_failure=True)
    assert (cancelled.state, type(tolerant.get()), shop.calls("reverse")) == ("REVOKED", Failed, [])


@on_each_store
def test_it_lifts_a_cancel_and_the_run_goes_forward_no_more(lab, shop):
    run = lab.start(*posts(shop, "A"), shop.approve.s(), shop.pay.s())
    run.cancel()
    shop.stuck = {"A"}
    run.undo()
    assert (run.state, run.status().cancelled, "being undone" in run.status().reason) == ("FAILURE", False, True)
    shop.answer("A")
    for action in (lambda: run.rewind("A"), lambda: run.replan(chain(shop.fetch.s("B"))), run.redo):
        with pytest.raises(InvalidAction):
            action()
    shop.stuck = set()
    run.resolve("/undo/A", "reverse", happened=False)
    assert (run.state, shop.calls("reverse", "pay")) == ("UNDONE", ["reverse A"])
    run.redo()
    assert (run.get(), shop.names("pay")) == ("A", "A")


def test_a_resume_goes_on_undoing(lab, shop):
    tries = []
    flaky = lab.task(lambda task, result: tries.append(result) or 1 / (len(tries) - 1), name="flaky")
    shop.closed = {"C"}
    run = lab.start(
        *posts(shop, "A"), shop.fetch.si("B").set(ckpt_undo=flaky.s()), shop.pay.si("C"), undo_on_failure=True
    )
    assert (type(run.result), shop.calls("reverse")) == (ZeroDivisionError, [])
    shop.closed = set()
    run.resume()
    assert (run.state, tries, shop.calls("reverse", "pay")) == ("UNDONE", ["B", "B"], ["reverse A"])


def test_a_link_that_failed_after_its_effect_is_reversed_with_none(lab, shop):
    seen = []
    unpost = lab.task(lambda task, result: seen.append((result, task.ckpt.effects_of("half"))), name="unpost")

    @lab.task(ckpt_undo=unpost.s())
    def half(task):
        task.ckpt.effect("post", lambda key: "receipt")
        raise ValueError("then this")

    assert (lab.start(half.s(), undo_on_failure=True).state, seen) == ("UNDONE", [(None, {"post": "receipt"})])


@pytest.mark.parametrize(("point", "reversed_"), [("in_transaction", []), ("after_work", [{"post": "posted one"}])])
def test_it_first_settles_a_block_that_was_cut_short(lab, make_books, point, reversed_):
    books, seen = make_books("sqlite"), []
    unpost = lab.task(lambda task, _: seen.append(task.ckpt.effects_of()), name="unpost")

    @lab.task(ckpt_undo=unpost.s(), ckpt_max_crashes=1)
    def book(task):
        return task.ckpt.atomic("post", post, ("one",), using=books.engine)

    lab.crash_at(point, "post")
    run = lab.start(book.s())
    run.undo()
    assert (run.state, seen) == ("UNDONE", reversed_)


def test_members_that_a_rewind_dropped_are_reversed_too_and_only_once(lab, shop):
    names = ["A", "B"]
    second = {"A": "a", "B": "b"}
    shop.replacement = lambda: group(chain(shop.post.s(name), shop.post.si(second[name])) for name in names)
    run = lab.start(*posts(shop, "X"), shop.fan.s(), *posts(shop, "Y"))
    names.remove("B")
    run.rewind("fan")
    run.undo()
    assert shop.names("reverse") == "YbBaAX"
    run.redo()
    run.undo()
    assert shop.names("reverse") == "YbBaAX" + "YaAX"
    names.append("B")
    run.redo()
    assert shop.names("post").count("B") == 2


@pytest.mark.parametrize("was_done", [True, False])
def test_for_a_skipped_link_it_parks_and_asks(lab, shop, was_done):
    shop.closed = {"B"}
    run = lab.start(*posts(shop, "A"), shop.pay.si("B").set(ckpt_undo=shop.reverse.s()))
    run.skip("pay", value="B")
    run.undo()
    assert (run.state, "which was skipped" in run.status().reason, shop.calls("reverse")) == ("PARKED", True, [])
    assert (run.resume().changed, run.rerun(all=True).changed) == (False, False)
    assert "If there is nothing to reverse" in lab.cli("show", "run")
    run.rerun("/undo/pay") if was_done else run.skip("/undo/pay", value=None)
    assert (run.state, shop.names("reverse")) == ("UNDONE", "BA" if was_done else "A")


def test_a_redo_renews_the_key_of_a_reversed_link_alone(lab, shop):
    keys = []
    keyed = lab.task(lambda task, *_: keys.append(task.ckpt.key), name="keyed")
    run = lab.start(keyed.s().set(ckpt_undo=shop.report.s()), keyed.s())
    run.undo()
    run.redo()
    run.rewind("keyed")
    assert (keys[0] != keys[2] == keys[4], keys[1] == keys[3] == keys[5]) == (True, True)


@on_each_store
def test_undoing_a_parent_reverses_its_children_and_a_redo_starts_them_again(lab, shop):
    children = group(chain(*posts(shop, name + name.lower()), run_id=name) for name in "AB")
    run = lab.start(*posts(shop, "X"), children, *posts(shop, "Y"))
    run.undo()
    order = shop.names("reverse")
    assert (order[0], order[-1], [shop.run(name).state for name in ("run", "A", "B")]) == ("Y", "X", ["UNDONE"] * 3)
    run.redo()
    assert (run.get(), sorted(shop.names("post"))) == ("Y", sorted("XAaBbY" * 2))


def test_a_point_of_no_return_in_a_child_stops_its_parents_undo(lab, shop):
    shop.closed = {"B"}
    run = lab.start(shop.payout("A", run_id="child"), shop.pay.si("B"), undo_on_failure=True)
    assert (run.state, "link 'pay' of run 'child'" in run.status().reason) == ("PARKED", True)


def test_tolerated_children_that_reversed_themselves_are_redone_but_not_those_that_a_person_undid(lab, shop):
    shop.closed = {"A", "B"}
    members = [shop.payout(name, run_id=name, undo_on_failure=name == "A") for name in "ABC"]
    run = lab.start(chord(group(members).set(ckpt_tolerate=True), shop.report.s()))
    shop.run("B").undo()
    shop.closed = set()
    run.resume(tolerated=True)
    assert (run.get()[0], run.get()[1].error.startswith("RunUndone"), shop.names("pay")) == ("A", True, "CA")
    assert "it needs a redo() of its own" in run.get()[1].error


def test_a_plain_resume_of_the_parent_redoes_no_child(lab, shop):
    shop.closed = {"A"}
    run = lab.start(shop.payout("A", run_id="child", undo_on_failure=True), shop.report.s())
    shop.closed = set()
    run.resume()
    assert (type(run.result), shop.calls("pay")) == (RunUndone, [])
    shop.run("child").redo()
    run.resume()
    assert (run.get(), shop.names("pay")) == ("A", "A")


def test_of_two_operators_one_undoes_and_a_resume_worked_out_before_is_refused(lab, shop):
    shop.closed = {"A"}
    run = lab.start(shop.payout("A"))
    store, update_run = lab.engine.store, lab.engine.store.update_run

    def after_an_undo(*arguments):
        store.update_run = update_run
        run.undo()
        return update_run(*arguments)

    shop.closed, store.update_run = set(), after_an_undo
    with pytest.raises(InvalidAction, match="undone"):
        run.resume()
    assert shop.calls("reverse", "pay") == ["reverse A"]


@pytest.mark.parametrize("children", [False, True])
def test_each_link_is_reversed_once_and_in_order_wherever_a_process_dies(lab, request, children):
    shop = Shop(lab)

    @lab.task
    def reverse(task, name):
        def call(key):
            shop.keys.append(key)
            shop.log.append(f"reverse {name}")
            return name

        return task.ckpt.effect("reverse", call, lookup=lambda key: name if key in shop.keys else None)

    def make():
        shop.log.clear()
        links = [shop.fetch.si(name).set(ckpt_undo=reverse.s()) for name in "ABC"]
        links[1] = chain(links[1], run_id=f"child {next(numbers)}") if children else links[1]
        return chain(*links, lab.task(lambda *_: 1 / 0, name="fails").s(), undo_on_failure=True)

    numbers = iter(range(1000))
    sandbox = Sandbox(lab.app)
    request.addfinalizer(sandbox.close)
    for trial in sandbox.crash_points(make):
        assert (trial.state, shop.names("reverse")) == ("UNDONE", "CBA"), trial.crash_point


def test_a_bad_undo_is_refused_before_anything_runs(lab, shop):
    plain = lab.task(lambda task, result: None, name="plain", ckpt_enabled=False)
    bad = [
        (shop.reverse, "signature of one task"),
        (True, "signature of one task"),
        (chain(shop.reverse.s()), "signature of one task"),
        (shop.reverse.s("too many"), "receives the link's result first"),
        (plain.s(), "not checkpointed"),
    ]
    for undo, message in bad:
        with pytest.raises(InvalidChain, match=message):
            lab.start(shop.fetch.s("A").set(ckpt_undo=undo))
    with pytest.raises(InvalidSetting, match="ckpt_undo"):
        lab.task(lambda task: None, name="bad", ckpt_undo="reverse")
    assert shop.log == []


def test_a_run_that_only_has_a_childs_id_is_not_reversed(lab, shop):
    other = shop.payout("X").apply_async(run_id="child")
    run = lab.start(shop.post.si("P"), shop.payout("A", run_id="child"), undo_on_failure=True)
    assert (run.state, other.state, shop.names("reverse")) == ("UNDONE", "SUCCESS", "P")


@on_each_store
def test_a_redo_reaches_the_children_of_a_fan_out_that_it_runs_again(lab, shop):
    shop.replacement = lambda: group(chain(shop.payout(name, run_id=name), run_id=f"of {name}") for name in "AB")
    run = lab.start(shop.post.si("P"), shop.fan.s())
    run.undo()
    run.redo()
    assert (run.get(), sorted(shop.names("post")), sorted(shop.names("pay"))) == (["A", "B"], [*"AABBPP"], ["A", "B"])


def test_the_undo_of_a_link_that_replaced_itself_does_not_get_its_members_result(lab, shop):
    given = []
    back = lab.task(lambda task, result: given.append(result), name="back")
    shop.replacement = lambda: group(posts(shop, "AB"))
    lab.start(shop.fan.si().set(ckpt_undo=back.s()), shop.report.s()).undo()
    assert (given, sorted(shop.names("reverse"))) == ([None], ["A", "B"])


def test_a_redo_drops_the_links_that_an_undo_replaced_itself_with(lab, shop):
    shop.replacement = lambda: group(shop.fetch.si(name) for name in "XY")
    run = lab.start(shop.post.si("A").set(ckpt_undo=shop.fan.si()))
    run.undo()
    assert (run.state, sorted(shop.names("fetch"))) == ("UNDONE", ["X", "Y"])
    run.redo()
    assert (run.get(), shop.names("post"), shop.states()) == ("A", "AA", {"post": "SUCCESS"})


@pytest.mark.parametrize("in_a_fan_out", [False, True])
@pytest.mark.parametrize("was_reversed", [False, True])
def test_a_redo_asks_about_a_link_whose_undo_failed_and_was_skipped(lab, shop, in_a_fan_out, was_reversed):
    back = lab.task(lambda task, result: 1 / 0, name="back")
    parts = chain(shop.post.si("A").set(ckpt_undo=back.s()), shop.pay.s())
    shop.replacement, shop.closed, name = lambda: parts, {"A"}, "fan/post" if in_a_fan_out else "post"
    run = lab.start(*([*posts(shop, "X"), shop.fan.si()] if in_a_fan_out else [parts]), undo_on_failure=True)
    run.skip(f"/undo/{name}", value=None)
    shop.closed = set()
    run.redo()
    with pytest.raises(RunParked, match="its undo was skipped"):
        run.get()
    assert shop.calls("pay") == []
    run.rerun(name) if was_reversed else run.skip(name, value="A")
    assert (run.get(), shop.log.count("post A"), shop.names("pay")) == ("A", 1 + was_reversed, "A")


def test_a_skipped_link_with_no_undo_is_a_point_of_no_return_and_a_redo_asks_about_it(lab, shop):
    shop.closed = {"A", "B"}
    run = lab.start(shop.payout("A"), shop.pay.si("B"))
    run.skip("pay", value="A")
    assert "stays done: link 'pay'" in lab.cli("undo", "run", "--yes")
    shop.closed = set()
    run.redo()
    assert (run.state, shop.calls("pay")) == ("PARKED", [])
    run.skip("pay", value="A")
    assert (run.get(), shop.names("pay")) == ("B", "B")
