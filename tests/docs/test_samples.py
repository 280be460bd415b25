"""Every statement of every Python sample runs against the real library."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from celery import _state, current_app

from celery_ckpt.adapter.apps import overrides_for_all
from tests.docs import app_walks, manual, walks
from tests.docs.samples import NOT_WALKED, Page, samples_of, walk_name

UNDER_DJANGO = ("docs/how-to/dashboard.md", "docs/how-to/django.md")
LANGUAGES = {"python", "sh", "console", "sql", "text", "json", "yaml"}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(manual.ROOT))
    # A sample's tasks are shared, and would join every later test's app.
    monkeypatch.setattr(_state, "_on_app_finalizers", set(_state._on_app_finalizers))
    before = current_app._get_current_object()
    yield
    before.set_current()
    overrides_for_all.clear()


@pytest.mark.parametrize("name", [name for name in manual.PAGES if samples_of(name)])
def test_the_samples_of(name):
    if name in UNDER_DJANGO:
        subprocess.run([sys.executable, "-m", "tests.docs.django_walks", name], check=True)
        return
    walk = (vars(walks) | vars(app_walks)).get(walk_name(name))
    assert walk, f"{name} has samples. Add {walk_name(name)}(page) to tests/docs/walks.py."
    walk(page := Page(name))
    page.assert_all_ran()


def test_a_task_body_that_never_ran_is_found():
    page = Page("docs/how-to/boundaries.md")
    page.run("def settle")
    with pytest.raises(AssertionError, match="never ran"):
        page.assert_all_ran()


def test_no_sample_hides_under_another_language():
    others = [(page, b.line) for page in manual.PAGES for b in manual.blocks(page) if b.language not in LANGUAGES]
    assert others == []


def test_each_section_that_is_left_out_still_has_a_sample():
    found = {(page, b.section) for page in manual.PAGES for b in manual.blocks(page) if b.language == "python"}
    assert NOT_WALKED.keys() <= found


def test_the_quickstart_on_a_real_worker(tmp_path):
    run_quickstart = runpy.run_path(str(manual.ROOT / ".ci" / "check_installs.py"))["run_quickstart"]
    run_quickstart(tmp_path, os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"})
