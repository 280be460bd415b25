"""Checks that this process's code and settings could resume every unfinished run."""

import inspect
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from urllib.parse import urlsplit

from celery_ckpt.adapter import compat
from celery_ckpt.adapter.apps import contexts_of, engine_of
from celery_ckpt.adapter.catalog import checked_options, limits_of
from celery_ckpt.adapter.options import LinkOptions
from celery_ckpt.adapter.protocols import App, Arguments, Canvas
from celery_ckpt.engine import relay
from celery_ckpt.engine.core import Engine
from celery_ckpt.engine.members import load_members
from celery_ckpt.engine.submit import refuse_other_plan
from celery_ckpt.errors import RunConflict, RunDamaged, StoreUnavailable, UnknownRun, UnreadableValue
from celery_ckpt.model.commands import WholeRun
from celery_ckpt.model.graph import last_of, tasks_of
from celery_ckpt.model.pending import PENDING_TABLE, PendingRun, PendingTable
from celery_ckpt.model.records import Link, RunRecord
from celery_ckpt.ops import restores
from celery_ckpt.ops.queries import STUCK_AFTER, UNFINISHED, Filter, each_run
from celery_ckpt.payload.codec import headers_of
from celery_ckpt.planner.compile import MAPS
from celery_ckpt.planner.links import is_checkpointed
from celery_ckpt.planner.shapes import task_names
from celery_ckpt.settings import Settings
from celery_ckpt.store.backend import Hazard, newer_release_advice

# How many of the newest runs are searched for stock canvases, and how many pending ones are checked.
_RECENT = 500


@dataclass(frozen=True)
class Finding:
    """A problem or a warning, and the run and link that it is about."""

    message: str
    run: str | None = None
    link: str | None = None


@dataclass
class Report:
    """What `celery ckpt check` found."""

    runs: int = 0
    oldest_resumable_seconds: float | None = None
    restored_at: datetime | None = None
    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)


def check_runs(app: App) -> Report:
    """Check the settings, the store's durability, and each unfinished run's tasks and stored values."""
    app.loader.import_default_modules()
    engine, report = engine_of(app), Report()
    for task in filter(is_checkpointed, app.tasks.values()):
        checked_options(task)
    limits_of(app)
    if engine.codec.blobs:
        engine.codec.blobs.check_bucket()
        report.warnings += map(Finding, engine.codec.blobs.known_bugs())
    for hazard in [*engine.store.backend.hazards(), *setting_hazards(app, engine.settings)]:
        (report.problems if hazard.certain else report.warnings).append(Finding(hazard.text))
    report.restored_at = restores.restored_at(app)
    if report.restored_at:
        marked = f"The store is marked as restored since {report.restored_at.isoformat(timespec='seconds')}."
        report.warnings.append(Finding(f"{marked} {restores.EXPLANATION} `db restored --clear` lifts the mark."))
    report.warnings += _stock_canvases(engine)
    for table in engine.databases.pending_tables():
        _check_pending(engine, table, report)
    now, on_workers = engine.store.backend.now(), engine.store.tasks()
    for run in each_run(engine, Filter(states=UNFINISHED)):
        if run.needs_newer_release:
            report.problems.append(Finding(newer_release_advice(run), run.id))
        elif not (run.damage and run.cancelled):
            _check_run(app, engine, run, report, now, on_workers)
    return report


def _stock_canvases(engine: Engine) -> list[Finding]:
    """Warn of each task that has lately run as a lone task inside a stock chain, group or chord."""
    found: dict[str, Finding] = {}
    pipe = "" if engine.settings.pipe_makes_run else " For `|`, set ckpt_pipe_makes_run = True."
    for run in islice(each_run(engine, Filter()), _RECENT):
        with suppress(UnknownRun, RunDamaged, UnreadableValue):
            for link in engine.store.read(run.id, [run.last_link]).links if run.delivery else ():
                options = LinkOptions.decode(link.plan.options, engine.codec)
                if options.followed or "group_id" in options.given:
                    message = (
                        f"{link.plan.task} ran in a stock {'chain' if options.followed else 'group or chord'}, which "
                        f"is no run and cannot be resumed as one. Import chain, group and chord from celery_ckpt.{pipe}"
                    )
                    found.setdefault(link.plan.task, Finding(message, run.id, link.name))
    return list(found.values())


def _check_pending(engine: Engine, table: PendingTable, report: Report) -> None:
    """Report a named database that cannot be read, and its pending runs that cannot start or that nobody starts."""
    try:
        rows = table.rows(relay.namespace_of(engine), _RECENT)
    except StoreUnavailable as error:
        report.problems.append(Finding(str(error)))
        return
    late = []
    for row in rows:
        try:
            pending = PendingRun.decode(row.data)
            if engine.store.backend.records([pending.submission.run_id]):
                if not relay.has_had_its_effect(engine, pending):
                    refuse_other_plan(engine, pending.submission)
            elif time.time() - pending.written_at > STUCK_AFTER * engine.settings.resend_after:
                late.append(pending.submission.run_id)
        except (UnreadableValue, RunConflict, RunDamaged, UnknownRun) as error:
            advice = f"When its work is seen to, run there: DELETE FROM {PENDING_TABLE} WHERE id = {row.id!r}"
            message = f"A run that has committed in {table.name!r} cannot start: {error} {advice}"
            report.problems.append(Finding(message, error.run_id))
    if late:
        message = f"No worker has started {len(late):,} runs that {table.name!r} holds. Give workers ckpt_databases."
        report.warnings.append(Finding(message, late[0]))


def _check_run(
    app: App, engine: Engine, run: RunRecord, report: Report, now: float, on_workers: Collection[str]
) -> None:
    try:
        whole = engine.store.read_whole(run.id)
    except UnknownRun:
        return
    except RunDamaged as error:
        report.runs += 1
        report.problems.append(Finding(str(error).removeprefix(f"run {run.id!r}: "), run.id))
        return
    report.runs += 1
    for name, what, task, was_ours in _unknown_callbacks(app, engine, whole):
        if was_ours:
            message = f"Its {what} {task} is unknown, so it would be dropped. Keep it, or replan the run."
            report.problems.append(Finding(message, run.id, name))
        elif task not in on_workers:
            message = f"No worker of this store knows its {what} {task}. Unless another service does, it is dropped."
            report.warnings.append(Finding(message, run.id, name))
    if found := [Finding(message, run.id, link) for link, message in dict.fromkeys(_problems(app, engine, whole))]:
        report.problems += found
        return
    report.warnings += [
        Finding(f"Its task {link.plan.task} is unknown, so no migration would reach its result.", run.id, link.name)
        for link in tasks_of(whole.links)
        if link.plan.kind == "checkpointed" and link.plan.task not in app.tasks
    ]
    made = [link.finished_at for link in whole.links if link.committed and link.finished_at]
    if times := [*made, *(boundary.at for boundary in whole.boundaries)]:
        report.oldest_resumable_seconds = max(report.oldest_resumable_seconds or 0.0, now - min(times))


def _problems(app: App, engine: Engine, whole: WholeRun) -> Iterator[tuple[str, str]]:
    values: dict[tuple[str, str], Arguments] = {}
    stored: list[tuple[tuple[str, str], str, bytes]] = [(key, key[1], data) for key, data in whole.values.items()]
    stored += [((one.link, ""), f"value {one.name!r}", one.data) for one in whole.boundaries if one.data]
    try:
        contexts_of(engine).decode(whole.record.context)
    except UnreadableValue as error:
        yield whole.links[0].name, f"Its sender's context cannot be read: {error}"
    by_name = {link.name: link for link in whole.links}
    for link in whole.links if whole.record.ended_by is None and whole.record.undo is None else ():
        if (
            link.state == "PENDING"
            and not link.is_bypassed
            and link.plan.after
            and all(last_of(by_name, n).committed for n in link.plan.after)
        ):
            yield link.name, "It waits for links that have all committed, as after a bad repair. Rewind to one of them."
    for link in tasks_of(whole.links):
        if link.committed and not (link.replaced_by or link.result.dropped or (link.name, "result") in whole.values):
            yield link.name, "Its result is missing. Rewind to it."
        try:
            engine.codec.records.decode(link.retry_options or link.plan.options)
        except UnreadableValue as error:
            yield link.name, f"Its options cannot be read: {error}"
    for key, what, data in stored:
        try:
            if what == "members":
                load_members(data)
            elif what in ("call", "retry", "retry keywords"):
                values[key] = engine.codec.decode(data)
            else:
                engine.codec.decode(data)
        except UnreadableValue as error:
            yield key[0], f"Its {what} cannot be read: {error}"
    for link in tasks_of(whole.links):
        if link.state != "SUCCESS" or link.result.fingerprint or link.result.renewable:
            retry, call = (
                values.get((link.name, "retry")),
                values.get((link.name, "retry keywords")) or values.get((link.name, "call")),
            )
            results = 0 if retry or link.plan.immutable else len(link.plan.after)
            if problem := _task_problem(app, link, retry or call, results):
                yield link.name, problem

        elif link.plan.kind == "checkpointed" and link.plan.task not in app.tasks and _has_schema(whole, link):
            yield (
                link.name,
                f"Its result has a model or a version, and its task {link.plan.task} is unknown. Keep the name.",
            )


def _unknown_callbacks(app: App, engine: Engine, whole: WholeRun) -> Iterator[tuple[str, str, str, bool]]:
    """Yield each callback or errback that may still fire, and that this app lacks.

    Each is its link, which of the two it is, its task, and whether the run's sender is known to have had that.
    """
    watching: list[tuple[str, str, list[Canvas], list[str] | None]] = []
    notified = {notice.subject for notice in whole.record.notices}
    for link in whole.links:
        with suppress(UnreadableValue):  # reported apart
            options = LinkOptions.of(link, engine.codec)
            if not link.committed or link.name in notified:
                by_name = options.by_name if whole.record.format > 1 else None
                watching.append((link.name, "callback", options.callbacks, by_name))
                watching.append((link.name, "errback", options.errbacks + options.shared_errbacks, by_name))
            watching.append((link.name, "undo", [options.undo] if options.undo else [], None))
    for name in whole.record.continuations:
        with suppress(UnreadableValue):
            fields = engine.codec.decode(whole.values.get((name, "continuation"), b""))
            watching += [
                (whole.links[0].name, what, fields.get(f"{what}s") or [], None) for what in ("callback", "errback")
            ]
    seen = set()
    for link_name, what, signatures, by_name in watching:
        for task in (name for signature in signatures for name in task_names(signature)):
            if task not in app.tasks and task not in seen:
                seen.add(task)
                yield link_name, what, task, by_name is not None and task not in by_name


def _has_schema(whole: WholeRun, link: Link) -> bool:
    headers = headers_of(whole.values.get((link.name, "result"), b""))
    return any("fields" in header or header.get("version", 1) > 1 for header in headers)


def _task_problem(app: App, link: Link, call: Arguments | None, results: int) -> str | None:
    name = call[0][0] if call and link.plan.task in MAPS.values() else link.plan.task
    task = app.tasks.get(name)
    if task is None:
        # One that was sent by name belongs to another service.
        return None if link.plan.kind == "by name" else f"Its task {name} is unknown. Keep it, or replan the run."
    if link.plan.kind == "checkpointed" and name == link.plan.task and not is_checkpointed(task):
        return f"Its task {name} is no longer checkpointed. Keep it so until its runs have ended."
    if call and name == link.plan.task:
        try:
            inspect.signature(task.run).bind(*[None] * results, *call[0], **call[1])
        except TypeError as error:
            return f"Its arguments no longer fit {name}: {error}. Give new parameters defaults, and keep old ones."
    return None


def setting_hazards(app: App, settings: Settings) -> Iterator[Hazard]:
    """Yield the Celery settings under which runs can be lost or held up."""
    conf = app.conf
    broker = str(conf.broker_url or "amqp://")
    late = sorted(name for name, task in app.tasks.items() if is_checkpointed(task) and task.acks_late)
    if late and broker.startswith(("amqp", "pyamqp")):
        yield Hazard(
            f"RabbitMQ stops a worker whose late-acked link outlasts consumer_timeout. Unset acks_late on {late[0]}."
        )
    if _redis_database(broker) is not None and _redis_database(broker) == _redis_database(settings.store_url):
        yield Hazard("The store shares the broker's Redis database, so flushing that deletes every run. Use another.")
    if broker.startswith("memory://"):
        yield Hazard("The broker is in one process's memory, so no worker gets its messages. Set broker_url.")
    if conf.task_always_eager:
        yield Hazard("task_always_eager is set, so nothing recovers a run that crashes. Turn it off.")
    if conf.worker_pool in ("solo", "gevent", "eventlet") and settings.lease < 10:
        yield Hazard(f"Under the {conf.worker_pool} pool a body can hold up heartbeats. Raise ckpt_lease.")
    if compat.spawns_children(app) and not all(isinstance(one, str) for one in settings.databases.values()):
        yield Hazard("A spawned pool child cannot be given an engine. Name it in ckpt_databases as 'shop.db:engine'.")
    if settings.encryption_keys and "pickle" in "".join(conf.accept_content):
        yield Hazard("accept_content allows pickle, so whoever can write to the store can run code, keys or no keys.")


def _redis_database(url: str) -> tuple[str, int, str] | None:
    try:
        parts = urlsplit(url)
        place = (parts.hostname or "localhost", parts.port or 6379, parts.path.strip("/") or "0")
    except ValueError:
        return None
    return place if parts.scheme in ("redis", "rediss") else None
