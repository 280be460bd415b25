"""Defines the simulated app: tasks whose bodies follow a scenario, written as a careful user would write them."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import cache

from celery import Celery, Signature, Task, signals
from celery.exceptions import Ignore, Reject

from celery_ckpt import CheckpointTask, Failed, Limit, chain, chord, group
from celery_ckpt.errors import WaitTimeout
from simulator.broker import Broker
from simulator.receivers import Bank, Books, Declined, Timeout, Transaction
from simulator.scenario import (
    BACK,
    PAIR,
    RATE_INTERVAL,
    Chain,
    Chord,
    Compute,
    Fail,
    FanOut,
    Group,
    Loop,
    Node,
    Pay,
    PayUnguarded,
    Send,
    Sleep,
    Wait,
    Work,
    letter,
    list_name,
    node_at,
)
from simulator.world import World


class Planned(Exception):
    """A failure that the scenario asks for."""


@dataclass
class Attempt:
    """What a pool's child knows of the link that it runs. It cannot have claimed that before `since`."""

    since: float
    paths: dict[str, float] = field(default_factory=dict)  # its tasks that have started, and when


@dataclass
class Services:
    """What the apps of the running simulation are connected to."""

    world: World
    broker: Broker
    bank: Bank
    books: Books


services: Services = None  # each simulation puts its own here
attempt: ContextVar[Attempt] = ContextVar("attempt")
# As an add-on keeps it: set for each task, and added to all that its thread publishes.
tenant: ContextVar[str | None] = ContextVar("tenant", default="public")


class _App(Celery):
    def producer_or_acquire(self, producer: object = None) -> nullcontext:
        return nullcontext(producer or services.broker)


class _Signing(CheckpointTask):
    """Names the tenant in a header of its own, from whichever thread calls it."""

    ckpt_call_apply_async = True

    def apply_async(self, args: tuple = (), kwargs: dict | None = None, **options: object) -> object:
        headers = {**(options.get("headers") or {}), "signed": tenant.get()}
        return super().apply_async(args, kwargs, **options | {"headers": headers})


@cache
def app_of(process: str) -> Celery:
    """Return a process's app. Each has its own, as the product keeps its engine there."""
    app = _App(process, broker="memory://", set_as_current=False)
    app.conf.update(ckpt_store_url="simulated", ckpt_sweep_interval=4, task_ignore_result=True)
    app.conf.ckpt_databases = {"books": "simulated"}

    def add(name: str, function: object, base: type = CheckpointTask, **options: object) -> None:
        app.task(name=name, base=base, bind=True, shared=False, lazy=False, **options)(function)

    add("work", _work)
    add("careful", _work, ckpt_on_crash="park")
    add("signed", _work, _Signing)
    pair = Limit(concurrency=PAIR, key="pair")
    add("pair", _work, ckpt_limits=[pair])
    add("pair and tenant", _work, ckpt_limits=[Limit(concurrency=1, key=_tenant_of), pair])
    add("rate", _work, ckpt_limits=[Limit(rate=f"{1 / RATE_INTERVAL:g}/s")])
    add("reverse", _reverse)
    add("child", _child)
    add("read", _read)
    add("checked", _read, ckpt_inputs=lambda *arguments: _items(arguments[-2].removesuffix(".1")))
    add("fan", _fan)
    add("errback", _errback, acks_late=True, reject_on_worker_lost=True)
    app.finalize()
    return app


def canvas_to_send(app: Celery, run: str) -> Signature:
    """Enter a run's tenant, and return its canvas once it may be sent."""
    world = services.world
    # The runbook says to let calls from the lost time settle before a run is sent again.
    for loss in world.recorded("went back"):
        world.scheduler.sleep(max(0.0, loss.at + world.scenario.settle - world.scheduler.now))
    tenant.set(world.scenario.jobs[run].tenant)
    world.record("sent", run)
    return canvas_of(app, world.scenario.jobs[run].canvas, run).on_error(app.tasks["errback"].s(run))


def canvas_of(app: Celery, node: Node, path: str, payee: str = "") -> Signature:
    """Build a node's signature. Each task's last arguments are its path, and the items of the fan-outs around it."""
    match node:
        case Work():
            name = "careful" if node.parks else "signed" if node.signed else node.limit or "work"
            signature = app.tasks[name].s(path, payee)
            if node.undo is not None:
                signature.set(ckpt_undo=node.undo and app.tasks["reverse"].s(path, payee))
            if node.tolerate:
                signature.set(ckpt_tolerate=True)
            return signature.on_error(app.tasks["errback"].s(path)) if node.errback else signature
        case Chain():
            parts = chain(*(canvas_of(app, part, f"{path}.{label}", payee) for label, part in node.parts.items()))
            if node.run:  # what it received could differ after a rewind, and so make it another run
                parts.set(immutable=True, run_id=path, **asdict(node.run))
            return parts.set(fuse=True) if node.fuse else parts
        case Group():
            members = [canvas_of(app, part, f"{path}.{label}", payee) for label, part in node.parts.items()]
            return _with_rules(group(members, app=app), node)
        case Chord():
            header, body = (
                canvas_of(app, node.header, f"{path}.1", payee),
                canvas_of(app, node.body, f"{path}.2", payee),
            )
            return chord(header, body, app=app)
    reader = app.tasks["checked" if node.checked else "read"]
    fan = app.tasks["fan"].s(f"{path}.2", payee)
    # A chain would unwrap a group of one.
    return chain(reader.s(f"{path}.1", payee), group(fan, chain(app=app)) if node.shape == "added" else fan)


def _with_rules(members: group, node: Group | FanOut) -> group:
    rules = {"ckpt_concurrency": node.concurrency, "ckpt_tolerate": node.tolerate}
    return members.set(**{name: value for name, value in rules.items() if value})


def _tenant_of(*arguments: object, **_: object) -> str:
    return services.world.scenario.jobs[arguments[-2].partition(".")[0]].tenant


def _as_text(value: object) -> object:
    return "failed" if isinstance(value, Failed) else [*map(_as_text, value)] if isinstance(value, list) else value


def _items(path: str) -> list[str]:
    return services.world.lists[list_name(path)][-1]


def _start(path: str, **facts: object) -> None:
    attempt.get().paths[path] = services.world.scheduler.now
    services.world.record(
        "started",
        path,
        since=attempt.get().since,
        tenant=tenant.get(),
        **{name: _as_text(fact) for name, fact in facts.items()},
    )


def _read(task: Task, *arguments: object) -> list[str]:
    *received, path, _ = arguments
    _start(path, received=received)
    return _items(path.removesuffix(".1"))


def _fan(task: Task, items: list[str], path: str, payee: str) -> list:
    _start(path, items=items)
    app, path = task.app, path.removesuffix(".2")
    node: FanOut = node_at(services.world.scenario, path)
    calls = {letter(item): (f"{path}.3.{letter(item)}", payee + item) for item in items}
    if node.shape == "chunks":
        return task.replace(app.tasks["careful" if node.member.parks else "work"].chunks(list(calls.values()), 2))
    members = {name: canvas_of(app, node.member, *call) for name, call in calls.items()}
    if node.shape == "added":
        for member in members.values():
            task.add_to_chord(member)
        return []
    if node.shape == "named":
        members = {name: member.set(ckpt_name=name) for name, member in members.items()}
    members = _with_rules(group(list(members.values()), app=app), node)
    total = app.tasks["work"].s(f"{path}.4", payee)
    return task.replace(chord(members, total, app=app) if node.shape == "chord" else members)


def _errback(task: Task, failed: str, path: str) -> None:
    services.world.record("errback", path, failed=failed, id=task.ckpt.run.id, tenant=tenant.get())


def _work(task: Task, *arguments: object, by_voucher: bool = False) -> str:
    *received, path, payee = arguments
    _start(path, received=received)
    try:
        return _follow(task, path, payee, by_voucher)
    finally:
        if not services.world.scheduler.current.is_killed:
            services.world.record("left", path, started=attempt.get().paths[path])


def _follow(task: Task, path: str, payee: str, by_voucher: bool) -> str:
    world, ckpt = services.world, task.ckpt
    if task.name == "rate":
        world.record("called", path, since=attempt.get().since)
        ckpt.throttle()
        world.record("called", path, since=attempt.get().since)
    if task.name == "signed":
        world.record("signed", path, tenant=task.request.get("signed"))
    for name, statement in node_at(world.scenario, path).body.items():
        match statement:
            case Pay():
                _pay(task, statement, path, name, payee, by_voucher)
            case Send():
                world.record("sending", f"{path}:{name}")
                chain(task.app.tasks["child"].s(name, path, payee)).delay()
            case PayUnguarded():
                services.bank.pay(f"{path}:{name}", f"{path}:{name}", "unguarded")
            case Compute():
                ckpt.step(name, world.scheduler.sleep, (statement.seconds,))
            case Sleep():
                ckpt.sleep(name, statement.seconds)
            case Wait():
                with suppress(WaitTimeout):
                    subject = None if world.scenario.answers_by_link else path
                    world.record(
                        "answered", path, value=ckpt.wait_for(name, timeout=statement.timeout, subject=subject)
                    )
            case Fail():
                world.visits[f"{path}:{name}"] += 1
                if world.visits[f"{path}:{name}"] <= statement.times:
                    _fail(task, statement)
            case Loop():
                world.record("looping", f"{path}:{name}", items=(items := _items(path)))
                for item in ckpt.iterate(name, items, key=letter, every=statement.every):
                    _pay(task, statement.pay, path, f"{name}@{letter(item)}", payee + item)
    return path


def _reverse(task: Task, _result: object, path: str, payee: str) -> None:
    services.world.record("reversing", path, tenant=tenant.get())
    for name in task.ckpt.effects_of():
        _pay(task, node_at(services.world.scenario, path).body[name], path, name + BACK, payee)


def _child(task: Task, name: str, path: str, payee: str) -> None:
    services.world.record("child", path, tenant=tenant.get())
    _pay(task, node_at(services.world.scenario, path).body[name].pay, path, name, payee)


def _fail(task: Task, fail: Fail) -> None:
    if fail.how == "retry":
        raise task.retry(exc=Planned(), countdown=1)
    raise {"raise": Planned(), "ignore": Ignore(), "reject": Reject(requeue=True)}[fail.how]


def _pay(task: Task, pay: Pay, path: str, name: str, payee: str, by_voucher: bool = False) -> None:
    business = f"{path}:{name}"

    def voucher() -> None:
        services.world.record("fallback", business)
        _write(task, Pay("lookup"), f"{name} voucher", business, payee)

    try:
        if by_voucher or (pay.fallback == "on retry" and task.request.retries):
            voucher()
        elif pay.fallback == "when caught":
            try:
                _write(task, pay, name, business, payee)
            except (Timeout, Declined):
                voucher()
        else:
            with suppress(Declined if pay.fallback == "give up" else ()):
                _write(task, pay, name, business, payee)
    except (Timeout, Declined) as error:
        changed = {"by_voucher": True} if pay.fallback == "by arguments" else None
        raise task.retry(kwargs=changed, exc=error, countdown=1) from None


def _write(task: Task, pay: Pay, name: str, business: str, payee: str) -> None:
    world, bank = services.world, services.bank

    def transfer(key: str, business: str, _payee: str) -> str:
        return bank.pay(key, business, pay.receiver)

    def post(transaction: Transaction, business: str, _payee: str) -> str:
        transaction.business = business
        return business

    world.record("paying", business)
    if pay.receiver == "block":
        receipt = task.ckpt.atomic(name, post, (business, payee), using=services.books)
    else:
        receipt = task.ckpt.effect(
            name,
            transfer,
            (business, payee),
            lookup=bank.find if pay.receiver == "lookup" else None,
            idempotent=pay.receiver == "idempotent",
            settle=world.scenario.settle,
            not_applied=Declined,
        )
    world.record("receipt", business, receipt=receipt, effect=name)


def _add_tenant(headers: dict, **_: object) -> None:
    headers["tenant"] = tenant.get()


def _enter_tenant(task: Task, **_: object) -> None:
    tenant.set(task.request.get("tenant"))


def _on_success(**_: object) -> None:
    for path, started in attempt.get().paths.items():
        services.world.record("committed", path, since=attempt.get().since, started=started)


def _on_failure(task_id: str, exception: Exception, **_: object) -> None:
    for path, started in list(attempt.get().paths.items())[-1:]:
        services.world.record(
            "failed", path, id=task_id, started=started, error=f"{type(exception).__name__}: {exception}"
        )


def _on_internal_error(exception: Exception, **_: object) -> None:
    if not services.world.scheduler.current.is_killed:
        services.world.record_error(exception)


def _on_return(**_: object) -> None:
    attempt.get().paths.clear()


HANDLERS = {
    signals.before_task_publish: _add_tenant,
    signals.task_prerun: _enter_tenant,
    signals.task_success: _on_success,
    signals.task_failure: _on_failure,
    signals.task_internal_error: _on_internal_error,
    signals.task_postrun: _on_return,
}
