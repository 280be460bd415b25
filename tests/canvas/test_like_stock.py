"""Random canvases give the same result, and the same inputs to every task, as on stock Celery."""

import json
from collections import Counter

import celery

from celery_ckpt import chain
from tests.canvas.shapes import build, shape
from tests.support.selection import THOROUGH
from tests.support.waiting import TIMEOUT

SEEDS = range(60 if THOROUGH else 12)


def parts(tasks, seed, label):
    node, become = (tasks.stock_node, tasks.stock_become) if label == "stock" else (tasks.node, tasks.become)
    return [build(part, node, become, f"{label} {seed}") for part in shape(seed)]


def inputs(out, label):
    """For each seed, every distinct (task, inputs) that was seen."""
    seen = {seed: set() for seed in SEEDS}
    for effect in out.effects():
        if (effect.get("case") or "").startswith(label):
            seen[int(effect["case"].split()[1])].add((effect["name"], json.dumps(effect["inputs"])))
    return seen


def test_the_same_on_workers_in_eager_mode_and_under_crashes_and_copies(make_site):
    site = make_site("postgres", ckpt_max_crashes=10)
    site.worker(concurrency=3)
    sent = [celery.chain(parts(site.tasks, seed, "stock")).delay() for seed in SEEDS]
    expected = [outcome.get(timeout=TIMEOUT) for outcome in sent]
    expected_inputs = inputs(site.out, "stock")

    assert [chain(parts(site.tasks, seed, "eager"), app=site.app).apply().get() for seed in SEEDS] == expected
    assert inputs(site.out, "eager") == expected_inputs

    for label in ("calm", "chaos"):
        site.out.set(label)
        chains = {seed: chain(parts(site.tasks, seed, label), app=site.app, fuse=seed % 3 == 0) for seed in SEEDS}
        runs = [made.apply_async(run_id=f"{label} {seed}") for seed, made in chains.items()]
        assert [run.get(timeout=200) for run in runs] == expected
        assert inputs(site.out, label) == expected_inputs
        for run in runs:
            bodies = Counter(effect["name"] for effect in site.out.effects() if effect.get("case") == run.id)
            uncommitted = [
                kill for kill in site.out.effects("killed") if (kill["run"], kill["point"]) == (run.id, "after_body")
            ]
            assert bodies.total() == len(bodies) + len(uncommitted)
    assert len({kill["point"] for kill in site.out.effects("killed")}) >= 4
    assert site.workers[0].logs().count("dropped a message") > len(SEEDS) / 2
