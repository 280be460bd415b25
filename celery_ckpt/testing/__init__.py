"""Provides the pytest fixtures that run the real engine in a test's process. Every pytest start imports this."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, cast

import pytest

if TYPE_CHECKING:
    from _pytest._code.code import ExceptionRepr
    from celery import Celery
    from pluggy import Result

    from celery_ckpt.testing.sandbox import Sandbox

_SANDBOX = pytest.StashKey["Sandbox"]()


@pytest.fixture
def ckpt_app() -> "Celery":
    """Give the Celery app under test, which by default is the current one. Override this to name another."""
    from celery import current_app

    return current_app


@pytest.fixture
def ckpt_sandbox(request: pytest.FixtureRequest, ckpt_app: "Celery") -> Iterator["Sandbox"]:
    """Give a `Sandbox`, which runs chains with a store in memory and no broker, and interrupts them."""
    from celery_ckpt.testing.sandbox import Sandbox

    sandbox = request.node.stash[_SANDBOX] = Sandbox(ckpt_app)
    yield sandbox
    sandbox.close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, "Result[pytest.TestReport]", None]:
    """Name the crash point in the report of a test that has failed in a trial."""
    report = (yield).get_result()
    sandbox = item.stash.get(_SANDBOX, None)
    if report.failed and sandbox and sandbox.crash_point and hasattr(report.longrepr, "addsection"):
        failure = cast("ExceptionRepr", report.longrepr)
        failure.addsection("crash point", sandbox.crash_point)
        if failure.reprcrash:
            failure.reprcrash.message = f"[crash {sandbox.crash_point}] {failure.reprcrash.message}"
