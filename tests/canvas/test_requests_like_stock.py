"""Random canvases fire the same hooks and errbacks, and show the same requests, as on stock Celery.

Whatever is let pass here is a row of the table of differences in docs/moving.md.
"""

import itertools
import random
from collections import Counter, defaultdict
from functools import reduce
from operator import or_

import celery
import pytest

import celery_ckpt
from tests.support.selection import THOROUGH
from tests.support.waiting import TIMEOUT, until

SEEDS = range(300 if THOROUGH else 20)

pytestmark = pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")


class Canvas:
    """One seed's canvas, of stock tasks or of ours. At most one task fails."""

    def __init__(self, site, seed, side):
        self.dice, self.names = random.Random(seed), map("t{}".format, itertools.count())
        self.app, self.told, self.case = site.app, site.tasks.told, f"{side} {seed}"
        self.node, self.kit = (
            (site.tasks.stock_observed, celery) if side == "stock" else (site.tasks.observed, celery_ckpt)
        )
        self.failing = f"t{self.dice.randrange(8)}"
        self.has_replaced, self.after_replacement, self.bodies = False, set(), set()

    def task(self, *, may_replace=True):
        dice, name = self.dice, next(self.names)
        kwargs = {"name": name, "case": self.case, "does": dice.choice([None] * 6 + ["retry"])}
        if self.has_replaced:
            self.after_replacement.add(name)
        if name == self.failing:
            kwargs["does"] = "fail"
        elif may_replace and dice.random() < 0.15:
            kwargs["canvas"] = dice.choice([self.leaf, lambda: self.kit.chain(self.leaf(), self.leaf())])()
            self.has_replaced = True
        made = self.node.signature((), kwargs, immutable=dice.random() < 0.15)
        if dice.random() < 0.2 and "canvas" not in kwargs:
            made.set(headers={"label": name})
        return self.watched(made, name, 0.3)

    def leaf(self):
        return self.task(may_replace=False)

    def body(self):
        made = self.leaf()
        self.bodies.add(made.kwargs["name"])
        return made

    def watched(self, signature, name, chance):
        if self.dice.random() < chance:
            signature.link_error(self.told.s(name=name, case=self.case))
        return signature

    def members(self):
        kinds = [self.task] * 3 + [lambda: self.kit.chain(self.task(), self.task())]
        return [self.dice.choice(kinds)() for _ in range(self.dice.randint(2, 3))]

    def group(self):
        return self.kit.group(self.members())

    def chord(self):
        return self.kit.chord(self.members(), self.body())

    def parts(self):
        kinds = [lambda: [self.task()]] * 2 + [lambda: [self.group(), self.body()], lambda: [self.chord()]]
        return [self.task(), *(one for _ in range(self.dice.randint(1, 2)) for one in self.dice.choice(kinds)())]

    def send(self):
        kinds = [self.group, self.chord, lambda: self.kit.chain(self.parts()), lambda: reduce(or_, self.parts())]
        self.app.conf.task_allow_error_cb_on_chord_header = self.dice.random() < 0.4
        kind = self.dice.choice(kinds)
        self.has_one_root = kind not in (self.group, self.chord)
        return self.watched(kind(), "the canvas", 0.6).delay()


def outcome(sent):
    try:
        return sent.get(timeout=TIMEOUT)
    except celery.exceptions.TimeoutError:
        raise
    except Exception:
        return "failed"


def wait_until_quiet(site):
    """The one child takes messages in order, so after one that nothing has overtaken, nothing is left."""

    def is_quiet():
        before = len(site.out.effects())
        site.tasks.plain.delay(0).get(timeout=TIMEOUT)
        site.tasks.plain.delay(0).get(timeout=TIMEOUT)
        return len(site.out.effects()) == before

    until(is_quiet)


def story(effects, canvas):
    """What each task and errback of one canvas saw, with ids turned into names."""
    hooks, bodies = defaultdict(list), defaultdict(list)
    mine = [effect for effect in effects if effect["case"] == canvas.case]
    ran = [effect for effect in mine if effect.get("hook") == "body"]
    # Row: a replacement's last task takes the replaced task's id only on stock Celery.
    names = {effect["request"]["id"]: effect["who"] for effect in reversed(ran)}
    groups = {effect["who"]: effect["request"]["group"] for effect in ran}
    for effect in mine:
        hooks[effect["who"]] += [effect["hook"]] if effect["name"] == "hook" else []
    for effect in ran:
        request, name = dict(effect["request"]), effect["who"]
        parent, root = names.get(request.pop("parent_id")), names.get(request.pop("root_id"))
        del request["id"]
        request["group"] = bool(request["group"])
        if name in canvas.bodies:
            # Row: the parent is the member that finished last, or with us the last in order.
            parent = "a member" if groups[parent] else parent
            root = root if canvas.has_one_root else bool(root)
            del request["group"]
        # Row: `request.chord` and `request.group_index`.
        del request["chord"], request["group_index"]
        # Row: only on stock Celery do the tasks after a replacement count it.
        if name in canvas.after_replacement:
            del request["replaced_task_nesting"]
        bodies[name].append({"inputs": effect["inputs"], "parent": parent, "root": root, **request})
    told = Counter(effect["who"] for effect in mine if effect["name"] == "told")
    return {"hooks": {name: heard for name, heard in hooks.items() if heard}, "bodies": bodies, "told": told}


def test_hooks_errbacks_and_requests(make_site):
    site = make_site(ckpt_pipe_makes_run=True)
    site.worker()
    canvases = {seed: [Canvas(site, seed, side) for side in ("stock", "ours")] for seed in SEEDS}
    sent = {seed: [canvas.send() for canvas in both] for seed, both in canvases.items()}
    assert all(isinstance(ours, celery_ckpt.Run) for _, ours in sent.values())
    results = {seed: [outcome(one) for one in both] for seed, both in sent.items()}
    wait_until_quiet(site)
    effects = site.out.effects()
    for seed, both in canvases.items():
        stock, ours = (
            story(effects, canvas) | {"result": one} for canvas, one in zip(both, results[seed], strict=True)
        )
        assert ours == stock, f"seed {seed}"
    assert sum(stock == "failed" for stock, _ in results.values()) >= len(SEEDS) / 5
