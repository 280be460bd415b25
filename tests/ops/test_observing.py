"""Signals, logs, metrics and traces."""

import logging

from opentelemetry import context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from celery_ckpt import MetricsCollector, signals
from celery_ckpt.store.sql import listings
from tests.support.kinds import on_each_store


def fails_then_crashes_then_works(lab):
    failures = [ValueError()]

    @lab.task
    def pay(self):
        logging.getLogger("theirs").warning("paying")
        if failures:
            lab.crash_at("after_body")
            raise failures.pop()

    lab.surviving(lab.start(pay.s()).resume)


def test_signals_follow_the_store_and_a_broken_receiver_harms_nothing(lab):
    heard = []

    def receiver(signal, sender, run_id, **details):
        heard.append((signal.name, details.get("action") or details.get("state")))
        raise ZeroDivisionError

    for name in signals.__all__:
        getattr(signals, name).connect(receiver, sender=lab.app)
    fails_then_crashes_then_works(lab)
    started = ("link_started", None)
    assert heard == [
        *(("run_submitted", None), started, ("link_finished", "failed"), ("run_state_changed", "FAILURE")),
        *(("run_acted_on", "resume"), ("run_state_changed", "STARTED"), started, ("link_finished", "crashed")),
        *(started, ("link_finished", "committed"), ("run_state_changed", "SUCCESS")),
    ]


def test_every_log_record_of_a_link_says_which_it_is(lab, caplog):
    fails_then_crashes_then_works(lab)
    logging.getLogger("theirs").warning("outside")
    found = [(record.ckpt_run, record.ckpt_link) for record in caplog.records if record.name == "theirs"]
    assert found == [("run", "pay")] * 3 + [(None, None)]


@on_each_store
def test_metrics_come_from_the_store(lab, runs, monkeypatch):
    fails_then_crashes_then_works(lab)
    monkeypatch.setattr(listings, "_FOLD_FROM", 1)
    lab.engine.store.backend.compact()
    registry = CollectorRegistry()
    registry.register(MetricsCollector(lab.app))

    def figure(name, **labels):
        labels |= dict.fromkeys(("namespace", "ckpt_namespace"), lab.engine.settings.namespace)
        return registry.get_sample_value(f"celery_ckpt_{name}", labels)

    assert [figure("runs", state=state) for state in ("SUCCESS", "FAILURE", "PARKED", "STARTED")] == [2, 2, 3, 0]
    assert [figure("recoveries_total", outcome=outcome) for outcome in ("requeued", "stopped")] == [1, 1]
    assert figure("oldest_stuck_run_seconds", state="FAILURE") > figure("oldest_stuck_run_seconds", state="PARKED") > 0
    assert figure("checkpoint_seconds", quantile="0.99") >= figure("checkpoint_seconds", quantile="0.5") > 0
    assert figure("store_restored") == 0
    assert "# TYPE celery_ckpt_checkpoint_seconds summary\n" in lab.cli("metrics")


@on_each_store
def test_one_trace_goes_on_across_a_resume(lab, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    sender = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01", "tracestate": f"one=1,two={'2' * 200}"}
    token = context.attach(propagate.extract(sender))
    try:
        fails_then_crashes_then_works(lab)
    finally:
        context.detach(token)
    assert {span.context.trace_state.to_header() for span in exporter.get_finished_spans()} == {sender["tracestate"]}
    submit, *attempts = exporter.get_finished_spans()
    assert {(span.context.trace_id, span.parent.span_id) for span in attempts} == {
        (submit.context.trace_id, submit.context.span_id)
    }
    assert [span.attributes.get("ckpt.outcome") for span in attempts] == ["failed", None, "committed"]
