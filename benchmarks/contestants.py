"""What is compared. Each method does one timed piece of work, from its submission to its result."""

import json
import os
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import celery

import celery_ckpt
from benchmarks import apps
from benchmarks.apps import RESULT
from tests.support.process import LocalProcess
from tests.support.servers.sql import Postgres
from tests.support.site import ROOT
from tests.support.waiting import until

CONCURRENCY = 2


class OnCelery:
    """An app with a worker of its own."""

    def __init__(
        self, stack: ExitStack, folder: Path, name: str, conf: dict[str, Any], module: str = "benchmarks.apps"
    ) -> None:
        self.conf = conf | {"task_default_queue": name}
        self.tasks = apps.make(self.conf)
        self.checkpoints = "ckpt_store_url" in conf
        command = [sys.executable, "-m", "celery", "-A", module, "worker", "-n", name, "-c", CONCURRENCY]
        command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        environment = os.environ | {"BENCH_CONF": json.dumps(self.conf)}
        self.worker = LocalProcess(name, command, folder / f"{name}.log", cwd=ROOT, env=environment).start()
        stack.callback(self.worker.teardown)
        self._wait()

    def restart(self) -> None:
        self.worker.restart()
        self._wait()

    def _wait(self) -> None:
        until(lambda: self.tasks.app.control.ping([f"celery@{self.worker.name}"], 0.2))

    def chain(self, links: int, **options: Any) -> Any:
        kind = celery_ckpt.chain if self.checkpoints else celery.chain
        return kind([self.tasks.link.s() for _ in range(links)], **options)

    def run(self, chain: Any) -> None:
        assert chain.delay().get(timeout=600) == RESULT

    def at_once(self, chains: list[Any]) -> None:
        assert all(sent.get(timeout=600) == RESULT for sent in [chain.delay() for chain in chains])

    def lone_tasks(self, count: int) -> None:
        for _ in range(count):
            self.run(self.tasks.link.s())

    def group(self, members: int) -> None:
        kind = celery_ckpt.group if self.checkpoints else celery.group
        sent = kind([self.tasks.link.s() for _ in range(members)]).delay()
        # A stock `GroupResult.get()` sleeps for half a second on Redis, and its members' own do not.
        results = sent.get(timeout=600) if self.checkpoints else [one.get(timeout=600) for one in sent.results]
        assert results == [RESULT] * members

    def steps(self, count: int) -> None:
        self.run(celery_ckpt.chain(self.tasks.steps.s(count)))

    def failed_after(self, links: int) -> Any:
        run = (self.chain(links, fuse=True) | self.tasks.fail_once.s()).delay()
        assert isinstance(run.get(timeout=600, propagate=False), ValueError)
        return run

    def resume(self, run: Any) -> None:
        run.resume()
        assert run.get(timeout=600) == RESULT


class BareCommit:
    def __init__(self, server: Postgres) -> None:
        with server.connect(server.new_database()) as connection:
            connection.execute("CREATE TABLE results (id bigserial PRIMARY KEY, result text)")
            self.database = connection.info.dsn

    def steps(self, count: int) -> None:
        for _ in range(count):
            apps.bare_commit(self.database)


class Floors(OnCelery):
    """Stock tasks that make two bare commits each, which is the least that a durable link could cost."""

    def chain(self, links: int, **options: Any) -> Any:
        return celery.chain([self.tasks.commit_twice.s() for _ in range(links)])

    def hops(self, count: int) -> None:
        """Each task sends the next, so no message carries a chain."""
        last = self.tasks.app.AsyncResult(str(uuid.uuid4()))
        self.tasks.hop.delay(RESULT, count - 1, last.id)
        assert last.get(timeout=600) == RESULT


class Dbos:
    """In this process, as it is meant to be used."""

    def __init__(self, stack: ExitStack, server: Postgres) -> None:
        from dbos import DBOS

        url = server.new_store()["ckpt_store_url"]
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
        step = DBOS.step(name="step")(lambda: RESULT)
        workflow = DBOS.workflow(name="steps")(lambda count: [step() for _ in range(count)][-1])
        DBOS.launch()
        stack.callback(DBOS.destroy)
        self._start = lambda count: DBOS.start_workflow(workflow, count)

    def steps(self, count: int) -> None:
        assert self._start(count).get_result() == RESULT


class Absurd:
    """This process is its worker, and claims the task at once, so that no polling is timed."""

    def __init__(self, stack: ExitStack, server: Postgres) -> None:
        import absurd_sdk
        import absurdctl

        connection = stack.enter_context(server.connect(server.new_database()))
        connection.execute(absurdctl.BUNDLED_SCHEMA_SQL)
        self._app = absurd_sdk.Absurd(connection, queue_name=f"q{uuid.uuid4().hex[:8]}")
        self._app.create_queue()
        self._app.register_task("steps")(
            lambda count, context: [context.step(f"step {number}", lambda: RESULT) for number in range(count)][-1]
        )

    def steps(self, count: int) -> None:
        task = self._app.spawn("steps", count)
        self._app.work_batch()
        assert self._app.fetch_task_result(task["task_id"]).result == RESULT
