"""Seeded random canvases, each of which can be built of stock tasks or of ours."""

import itertools
import random

import celery


def shape(seed):
    """A list of parts. A part is (kind, ...)."""
    dice, names = random.Random(seed), map("t{}".format, itertools.count())

    def task():
        return ("task", next(names), dice.random() < 0.15, [dice.randrange(9)] * (dice.random() < 0.2))

    def members(depth, sizes):
        return [part(depth + 1, ["task"] * 4 + ["chain", "chord", "replace"]) for _ in range(dice.choice(sizes))]

    def part(depth, kinds):
        kind = dice.choice(kinds) if depth < 3 else "task"
        if kind == "group":
            return ("group", members(depth, [0, 1, 2, 2, 3] if depth == 0 else [2, 3]))
        if kind == "chord":
            return ("chord", members(depth, [0, 1, 2, 3] if depth == 0 else [1, 2]), task())
        if kind == "chain":
            return ("chain", [task(), *[part(depth + 1, ["task", "group"]) for _ in range(dice.randrange(2))], task()])
        if kind == "replace":
            return ("replace", part(depth + 1, ["task", "chain", "group"] if depth == 0 else ["task", "chain"]))
        return task()

    parts = []
    for _ in range(dice.randint(1, 5)):
        # Stock Celery loses track of a group that directly follows another.
        grouped = parts and parts[-1][0] == "group"
        parts.append(part(0, ["task"] if grouped else ["task", "task", "group", "group", "chord", "chain", "replace"]))
    # Celery's answer for an empty group depends on its version and on how | folds: see the table of differences.
    empty = ("group", [])
    corner = parts == [empty] or (parts[0][0] == "group" and parts[2:3] == [empty])
    return shape(f"{seed}+") if corner or (celery.VERSION < (5, 7) and empty in parts) else parts


def build(part, node, become, case):
    def each(parts):
        return [build(inner, node, become, case) for inner in parts]

    kind = part[0]
    if kind == "task":
        _, name, immutable, args = part
        return node.signature(args, {"name": name, "case": case}, immutable=immutable)
    if kind == "replace":
        return become.s(canvas=each(part[1:])[0])
    if kind == "chord":
        return celery.chord(each(part[1]), each(part[2:])[0], app=node.app)
    return celery.group(each(part[1]), app=node.app) if kind == "group" else celery.chain(each(part[1]))
