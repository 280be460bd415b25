"""What the dashboard's pages cost with ten times the failed and waiting runs, and with ten times the members."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from benchmarks.reads import SERVERS, deploy
from benchmarks.timing import interleaved, seconds, table
from celery_ckpt import CheckpointTask, chain, chord
from celery_ckpt.dashboard import create_app
from celery_ckpt.ops.failures import failures
from celery_ckpt.ops.queries import Filter

RUNS, MEMBERS = (120, 1200), (500, 5000)
Pages = dict[str, Callable[[], None]]


def _night(stack: ExitStack, store: str) -> tuple[Any, Any, Callable[[str], None]]:
    """An app whose task pays, and then fails in one of two ways, waits or ends."""
    app = deploy(stack, store).app
    app.conf.task_always_eager = True

    @app.task(base=CheckpointTask, bind=True, name="pay", shared=False)
    def pay(self: Any, number: int, ending: int) -> Any:
        self.ckpt.effect("transfer", lambda key: number)
        if ending < 2:
            raise (TimeoutError, KeyError)[ending](f"account {number}")
        return self.ckpt.wait_for("approval", subject=number) if ending == 2 else number

    browser = create_app(app, authorize=lambda request: "bench", actions=True).test_client()

    def page(path: str) -> None:
        assert browser.get(path).status_code == 200

    return app, pay, page


def _of_runs(stack: ExitStack, store: str, size: int) -> Pages:
    app, pay, page = _night(stack, store)
    for number in range(size):
        chain(pay.si(number, 2 if number % 2 else int(number % 12 == 0))).apply_async(run_id=str(number))
    paths = {"the first page": "/", "failures": "/failures", "approvals": "/inbox"}
    paths["a cause's runs"] = f"/?error={failures(app, Filter())[0].cause}"
    return {what: partial(page, path) for what, path in paths.items()}


def _of_members(stack: ExitStack, store: str, size: int) -> Pages:
    _, pay, page = _night(stack, store)
    chord((pay.si(number, number % 10) for number in range(size)), pay.si(0, 3)).apply_async(run_id="wide")
    paths = {"the first page": "/", "failures": "/failures", "approvals": "/inbox", "the run": "/run?id=wide"}
    paths |= {"a link": "/link?id=wide&link=pay%234"}
    return {what: partial(page, path) for what, path in paths.items()}


def main() -> None:
    for title, make, sizes in (("runs", _of_runs, RUNS), ("members", _of_members, MEMBERS)):
        for store in SERVERS:
            with ExitStack() as stack:
                pages = {size: make(stack, store, size) for size in sizes}
                trials = {(what, n): partial(seconds, page) for n in sizes for what, page in pages[n].items()}
                found = interleaved(trials, 20, 3)
            times = {what: [found[what, n].median for n in sizes] for what in pages[sizes[0]]}
            rows = [[what, few, many, many / few] for what, (few, many) in times.items()]
            table(f"{store}: {sizes[0]:,} and {sizes[1]:,} {title}, median ms", ["", "Few", "Many", "Ratio"], rows)
