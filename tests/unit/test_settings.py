import subprocess
import sys
import traceback
from datetime import timedelta
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_ckpt import CheckpointTask, InvalidSetting, chain
from celery_ckpt.adapter.apps import engine_of, settings_of


def nothing():
    pass


def app_with(**conf):
    app = Celery(set_as_current=False)
    app.conf.update({"ckpt_store_url": "sqlite:///never-opened.db", **conf})
    return app


def test_defaults_and_durations():
    settings = settings_of(app_with(ckpt_resend_after=timedelta(minutes=1)))
    assert (settings.lease, settings.sweep_interval, settings.resend_after) == (30, 2, 60)
    assert (settings.max_crashes, settings.max_result_size, settings.namespace) == (3, 64 << 20, "default")


def test_settings_under_djangos_prefix():
    app = Celery(set_as_current=False)
    source = SimpleNamespace(CELERY_CKPT_STORE_URL="sqlite:///x.db", CELERY_CKPT_LEASE="5")
    app.config_from_object(source, namespace="CELERY")
    assert settings_of(app).lease == 5
    source.CELERY_CKPT_LEESE = 1
    with pytest.raises(InvalidSetting, match="Did you mean 'ckpt_lease'"):
        settings_of(app)


@pytest.mark.parametrize(
    ("conf", "error", "message"),
    [
        ({"ckpt_store_url": None}, InvalidSetting, "ckpt_store_url is not set.*sqlite:///"),
        ({"ckpt_store_uri": "x"}, InvalidSetting, "Did you mean 'ckpt_store_url'"),
        ({"CKPT_LEASE": 5}, InvalidSetting, "Did you mean 'ckpt_lease'"),
        ({"ckpt_lease": 0}, InvalidSetting, "0 for ckpt_lease.*greater than 0"),
        ({"ckpt_lease": "soon"}, InvalidSetting, "'soon' for ckpt_lease"),
        ({"ckpt_lease": True}, InvalidSetting, "ckpt_lease"),
        ({"ckpt_sweep_interval": float("nan")}, InvalidSetting, "ckpt_sweep_interval"),
        ({"ckpt_max_crashes": 0}, InvalidSetting, "ckpt_max_crashes"),
        ({"ckpt_store_url": "sqlite://"}, InvalidSetting, "memory"),
        ({"ckpt_store_url": "me:hunter2@host"}, InvalidSetting, "ckpt_store_url"),
        ({"ckpt_store_url": "postgresql://me:a@hunter2@host/db"}, InvalidSetting, "percent-encoded"),
        ({"ckpt_store_url": "postgresql+nothing://me:hunter2@host/db"}, InvalidSetting, "ckpt_store_url"),
        ({"ckpt_store_url": "postgresql+pg8000://me:hunter2@host/db"}, InvalidSetting, "pip install"),
        ({"ckpt_store_url": ["postgresql://me:hunter2@host/db"]}, InvalidSetting, "ckpt_store_url"),
        ({"ckpt_store_options": {"pool_sise": 1}}, InvalidSetting, "pool_sise"),
        ({"ckpt_store_url": "postgresql://me:p@ss/hunter2@host/db"}, InvalidSetting, "percent-encoded"),
        ({"ckpt_store_url": "mysql+mysqldb://me:hunter2@host/db"}, InvalidSetting, "`mysql` extra"),
        ({"ckpt_store_options": {"schema": "mine"}}, InvalidSetting, "for PostgreSQL"),
        ({"ckpt_store_url": "redis://:hunter2/x@host"}, InvalidSetting, "percent-encoded"),
        ({"ckpt_store_url": "redis://:1#hunter2@host"}, InvalidSetting, "percent-encoded"),
        ({"ckpt_store_url": "redis://:hunter2@host/runs"}, InvalidSetting, "not a Redis URL"),
        ({"ckpt_store_url": "redis://:hunter2@host?timeot=1"}, InvalidSetting, "timeot"),
        ({"ckpt_store_url": "redis://host?decode_responses=1"}, InvalidSetting, "decode"),
        ({"ckpt_store_url": "sentinel://:hunter2@host"}, InvalidSetting, "master_name"),
        ({"ckpt_store_url": "redis+cluster://:hunter2@host/2"}, InvalidSetting, "only database 0"),
        ({"ckpt_store_url": "postgresql://me:p@hunter2?x@host/db"}, InvalidSetting, "percent-encoded"),
        ({"ckpt_store_options": {"isolation_level": "AUTOCOMMIT"}}, InvalidSetting, "its own transactions"),
        ({"ckpt_store_url": "mysql://host/db?autocommit=1"}, InvalidSetting, "its own transactions"),
        ({"ckpt_namespace": "a}b"}, InvalidSetting, "ckpt_namespace"),
        ({"ckpt_encryption_keys": ["hunter2"]}, InvalidSetting, "ckpt_encryption_keys"),
    ],
)
def test_a_bad_setting_says_what_to_do_and_shows_no_secret(conf, error, message):
    with pytest.raises(error, match=message) as raised:
        engine_of(app_with(**conf))
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ckpt_on_crush": "park"}, InvalidSetting, "task 'pay'. Did you mean 'ckpt_on_crash'"),
        ({"ckpt_on_crash": "ignore"}, InvalidSetting, "'retry' or 'park'"),
        ({"ckpt_max_crashes": -1}, InvalidSetting, "ckpt_max_crashes"),
        ({"ckpt_ttl": -1}, InvalidSetting, "ckpt_ttl"),
        ({"ckpt_ttl": 1, "ckpt_atomic": "default"}, InvalidSetting, "may not have ckpt_atomic"),
        ({"ckpt_version": 2, "ckpt_migrations": {2: str}}, InvalidSetting, "below ckpt_version"),
        ({"ckpt_inputs": "path"}, InvalidSetting, "ckpt_inputs"),
    ],
)
def test_a_bad_task_option(options, error, message):
    with pytest.raises(error, match=message):
        app_with().task(base=CheckpointTask, name="pay", shared=False, lazy=False, **options)(nothing)


def test_task_cls_checkpoints_the_apps_tasks_and_not_celerys_own(tmp_path):
    app = Celery(task_cls=CheckpointTask, broker="memory://", set_as_current=False)
    app.conf.ckpt_store_url = f"sqlite:///{tmp_path / 'ckpt.db'}"
    mine = app.task(name="mine", shared=False)(nothing)
    assert chain(mine.s()).delay().state == "STARTED"
    assert app.tasks["celery.accumulate"].apply((1,), {"index": 0}).get() == 1


def test_celerys_reports_hide_the_store_url():
    app = app_with(ckpt_store_url="postgresql://me:hunter2@host/db", ckpt_store_options={"password": "hunter2"})
    assert "ckpt_store_url" in app.conf.humanize()
    assert "hunter2" not in app.conf.humanize()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_class_based_task_with_no_name_switches_recovery_on(enabled, monkeypatch):
    # Tasks that other tests have defined as shared would switch it on too.
    monkeypatch.setattr("celery._state._on_app_finalizers", set())

    class Pay(CheckpointTask):
        ckpt_enabled = enabled

    app = app_with()
    app.register_task(Pay())
    assert bool(app.steps["worker"]) == enabled


def test_the_command_line_plugin_imports_nothing_heavy():
    code = "import sys, celery_ckpt.cli; print([m for m in ('sqlalchemy', 'pydantic', 'alembic') if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
