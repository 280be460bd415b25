"""Groups, chords, maps and replacements inside a run."""

import tracemalloc
from collections import Counter

import pytest
from celery import chord, group

from celery_ckpt import chain
from tests.support.site import LEASE, link_of, result, stopped
from tests.support.waiting import holds, until


def test_siblings_of_a_failed_member_finish_and_a_resume_runs_only_the_rest(site, n):
    site.worker(concurrency=2)
    run = chain(n("a"), group(n("x", fail_until="fixed"), n("y", gate="go"), n("z")), n("end")).delay()
    until(lambda: link_of(run, "x").state == "FAILURE")
    assert run.state == "STARTED"
    site.out.set("go")
    assert str(stopped(run)) == "x failed"
    site.out.set("fixed")
    done = run.resume()
    assert (done.reuses, done.runs) == (("a", "y", "z"), ("x", "end"))
    assert result(run) == {"end": [[{"x": ["a"]}, {"y": ["a"]}, {"z": ["a"]}]]}
    assert Counter(site.out.names()) == {"a": 1, "x": 2, "y": 1, "z": 1, "end": 1}


@pytest.mark.no_resends
def test_a_member_delivered_again_while_a_sibling_runs_does_not_fire_the_body(site, n):
    run = chain(chord([n("x"), n("y", gate="go")], n("body"))).delay()
    with site.broker.client() as redis:
        first = redis.lindex("celery", -1)
        site.worker(concurrency=2)
        until(lambda: link_of(run, "x").state == "SUCCESS" and site.out.effects("y"))
        redis.lpush("celery", first, first)
    until(lambda: site.dropped() == 2)
    assert sorted(site.out.names()) == ["x", "y"]
    site.out.set("go")
    assert result(run) == {"body": [["x", "y"]]}
    assert len(site.out.effects("body")) == 1


def test_a_group_after_a_group_and_groups_in_groups(site, n):
    site.worker()
    run = chain(group(n("a"), group(n("b"), n("c"))), group(n("x"), n("y"))).delay()
    assert result(run) == [{"x": [["a", "b", "c"]]}, {"y": [["a", "b", "c"]]}]


def test_a_group_wider_than_one_batch_keeps_its_order(make_site):
    site = make_site("redis")
    site.worker(concurrency=2)
    assert result(chain(group(site.tasks.count.s(number) for number in range(350))).delay()) == list(range(1, 351))


def test_map_starmap_and_chunks_give_each_item_a_lasting_key(site):
    site.worker()
    keyed = site.tasks.keyed
    assert result(chain(keyed.starmap([(1, 2), (3, 4)]), site.tasks.show.s()).delay()) == "[3, 7]"
    assert result(chain(keyed.chunks([(1, 1), (2, 2), (3, 3)], 2)).delay()) == [[2, 4], [6]]
    site.out.set("kill child after_body map")
    assert result(chain(keyed.map([5, 6])).delay()) == [5, 6]
    keys = [effect["key"] for effect in site.out.effects("keyed")]
    assert keys[-4:-2] == keys[-2:]
    assert len(set(keys)) == 7


def test_a_replacement_resumes_in_its_middle_and_a_rewind_makes_it_anew(site, n):
    site.worker()
    fan_out = group(n("x"), n("y", fail_until="fixed"))
    run = chain(n("a"), site.tasks.become.s(canvas=fan_out), n("end")).delay()
    stopped(run)
    assert [link.name for link in run.status().links] == ["a", "become", "become/x", "become/y", "end"]
    site.out.set("fixed")
    assert run.resume().runs == ("become/y", "end")
    assert result(run) == {"end": [["x", "y"]]}
    assert Counter(site.out.names()) == {"a": 1, "become": 1, "x": 1, "y": 2, "end": 1}

    run.rewind("become")
    assert result(run) == {"end": [["x", "y"]]}
    assert Counter(site.out.names()) == {"a": 1, "become": 2, "x": 2, "y": 3, "end": 2}


def test_a_link_may_replace_itself_many_times(site):
    site.worker()
    assert result(chain(site.tasks.count_down.s(60), site.tasks.show.s()).delay()) == "'lift-off'"


def test_clearing_the_chain_ends_a_run_only_where_there_is_a_chain(site):
    site.worker()
    ending = site.tasks.work.s([], "x", do="end the chain")
    assert result(chain(chord([ending], site.tasks.show.s())).delay()) == "[['x']]"
    run = chain(group(ending | site.tasks.show.s(), site.tasks.work.s([], "y").set(countdown=1))).delay()
    assert result(run) == ["x"]
    holds(lambda: "y" not in site.out.names(), 1.5 * LEASE)


@pytest.mark.parametrize("joined_by", ["arguments", "operator"])
def test_six_chained_chords_of_ten_need_little_memory_to_submit(site, joined_by):
    chain(site.tasks.count.s(0)).delay()
    tracemalloc.start()
    chords = [chord([site.tasks.node.s(name="x") for _ in range(10)], site.tasks.node.s(name="y")) for _ in range(6)]
    steps = chain(chords) if joined_by == "arguments" else chain(chords[0]) | chords[1] | chain(chords[2:])
    run = steps.delay()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(run.status().links) == 66
    assert peak < 10_000_000
