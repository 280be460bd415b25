"""Celery's task events, which Flower and other monitors read."""

from contextlib import contextmanager, suppress

import pytest

from tests.support.site import link_of, result, stopped
from tests.support.waiting import until


@contextmanager
def monitor(app):
    """Gives a function that returns the events so far."""
    events = []
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):

            def heard():
                with suppress(TimeoutError):
                    listening.drain_events(timeout=0.02)
                return events

            # Redis keeps no event for a monitor that has not subscribed yet.
            with app.events.default_dispatcher() as dispatcher:
                until(lambda: dispatcher.send("test-subscribed") or heard())
            yield heard


@pytest.mark.no_resends
def test_a_monitor_sees_each_attempt_once_with_its_real_arguments(site):
    site.worker("--task-events")
    with monitor(site.app) as heard:

        def told(kind, *fields):
            return [tuple(event[field] for field in fields) for event in heard() if event["type"] == f"task-{kind}"]

        run = site.chain("ab", b={"fail_until": "fixed"}).delay()
        stopped(run)
        a, failed = (link_of(run, name).task_id for name in "ab")
        site.out.set("fixed")
        run.resume()
        assert result(run) == ["a", "b"]
        b = link_of(run, "b").task_id
        until(lambda: (len(told("started")), len(told("failed")), len(told("succeeded"))) == (3, 1, 2))

        assert told("received", "uuid", "args") == [(a, "[[], 'a']"), (failed, "[['a'], 'b']"), (b, "[['a'], 'b']")]
        assert told("failed", "uuid") == [(failed,)]
        assert told("succeeded", "uuid", "result") == [(a, "['a']"), (b, "['a', 'b']")]
