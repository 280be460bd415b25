"""An app with the add-ons. Importing it patches Celery for the whole process, so pytest's own must not."""

import os
import signal

import sentry_sdk
import structlog
from celery.signals import worker_process_init
from django_structlog.celery.steps import DjangoStructLogInitStep
from opentelemetry import trace
from opentelemetry.instrumentation.celery import CeleryInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from sentry_sdk.integrations.celery import CeleryIntegration
from sentry_sdk.transport import Transport
from tenant_schemas_celery.app import CeleryApp
from tenant_schemas_celery.task import TenantTask

from celery_ckpt import CheckpointTask
from celery_ckpt.engine import faults
from tests.addons.ways import SETUPS
from tests.support.destination import Destination

setup = SETUPS[os.environ["TEST_SETUP"]]
out = Destination(os.environ["TEST_FOLDER"])


class TenantCheckpointTask(CheckpointTask, TenantTask):
    pass


class Nowhere(Transport):
    def capture_envelope(self, envelope):
        pass


def start_opentelemetry(**_):
    trace.set_tracer_provider(TracerProvider())
    CeleryInstrumentor().instrument()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def strike(point, run_id, link, boundary):
    if out.take(f"kill {point} {boundary}"):
        die()


app = CeleryApp("ledger", **({"task_cls": f"{__name__}:TenantCheckpointTask"} if setup.task_cls else {}))
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
app.steps["worker"].add(DjangoStructLogInitStep)
faults.hooks.append(strike)

structlog.configure(
    processors=[structlog.contextvars.merge_contextvars, structlog.processors.KeyValueRenderer()],
    logger_factory=structlog.stdlib.LoggerFactory(),
)
if setup.traces_main_process:
    start_opentelemetry()
else:
    worker_process_init.connect(start_opentelemetry)
if setup.sentry:
    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=Nowhere,
        spotlight=False,
        traces_sample_rate=1.0,
        integrations=[CeleryIntegration()],
        auto_enabling_integrations=False,
    )
