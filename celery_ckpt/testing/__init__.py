"""A pytest plugin that runs the real engine in the test's process. Every pytest start imports this."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from celery_ckpt.testing.sandbox import Sandbox

_SANDBOX = pytest.StashKey["Sandbox"]()


@pytest.fixture
def ckpt_app() -> Any:
    """The Celery app under test: by default, the current one. Override it to name another."""
    from celery import current_app

    return current_app


@pytest.fixture
def ckpt_sandbox(request: pytest.FixtureRequest, ckpt_app: Any) -> Iterator["Sandbox"]:
    """Runs chains with a store in memory and no broker, and interrupts them."""
    from celery_ckpt.testing.sandbox import Sandbox

    sandbox = request.node.stash[_SANDBOX] = Sandbox(ckpt_app)
    yield sandbox
    sandbox.close()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    sandbox = item.stash.get(_SANDBOX, None)
    if report.failed and sandbox and sandbox.crash_point and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("crash point", sandbox.crash_point)
        report.longrepr.reprcrash.message = f"[crash {sandbox.crash_point}] {report.longrepr.reprcrash.message}"
