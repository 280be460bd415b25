"""The deployments, and the steps that each way of sending must reach, once each."""

from typing import NamedTuple


class Setup(NamedTuple):
    sentry: bool  # it changes `request.headers` to a copy of its own, where the tenant is looked for first
    task_cls: bool  # or `base=` on each task
    traces_main_process: bool  # or OpenTelemetry starts in each pool child
    keys: tuple[str, ...]


SETUPS = {
    "with-sentry": Setup(sentry=True, task_cls=True, traces_main_process=True, keys=("k" * 32,)),
    "without-sentry": Setup(sentry=False, task_cls=False, traces_main_process=False, keys=()),
}
TENANTS = ("north", "south")

_ERRBACKS = ("called errback", "sent errback")
_CALLBACKS = ("callback", "plain callback")
_FAMILY = ("parent", "child", "plain child")
STEPS = {
    "chain": ("first", "last"),
    "group": ("left", "right", "last"),
    "retry": ("first", "first try", "retried", "last"),
    "kill": ("first", "killed", "recovered", "last"),
    "sleep": ("first", "asleep", "awake", "last"),
    "resume": ("first", "failed", "resumed", "last"),
    "replace": ("first", "replaced", "left", "right", "last"),
    "starmap": ("first", "item 0", "item 1", "last"),
    "chunks": ("first", "item 0", "item 1", "last"),
    "callbacks": ("first", "last", *_CALLBACKS),
    "errbacks": ("first", "failed", *_ERRBACKS),
    "crash limit": ("first", "killed", *_ERRBACKS),
    "children": ("first", *_FAMILY, "last"),
    "atomic": ("first", "block", "after the block", "last"),
    "fused": ("first", "second", "last"),
    "fused resume": ("first", "failed", "resumed", "last"),
    "fused children": ("first", *_FAMILY, "last"),
    "lone": ("only",),
    "lone retry": ("first try", "retried"),
    "lone kill": ("killed", "recovered"),
    "lone sleep": ("asleep", "awake"),
    "lone resume": ("failed", "resumed", *_CALLBACKS),
    "lone replace": ("replaced", "left", "right"),
    "lone errbacks": ("failed", *_ERRBACKS),
    "lone crash limit": ("killed", *_ERRBACKS),
    "lone children": _FAMILY,
    "stock chain": ("first", "asleep", "awake", "last"),
}


def request_name(tenant, way):
    return f"{tenant}:{way.replace(' ', '-')}"


def steps_of(tenant):
    return sorted((request_name(tenant, way), step) for way, steps in STEPS.items() for step in steps)
