"""A user's code under mypy and pyright, with celery-types and without."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.site import ROOT

SAMPLE = Path(__file__).with_name("user_code.py")
STUBS = ROOT / ".tools" / "celery-types"


def mypy(folder, environment):
    # Celery has no types of its own, so its users allow these.
    options = ["--strict", "--ignore-missing-imports", "--allow-untyped-decorators", "--follow-imports=silent"]
    cache = ROOT / ".mypy_cache" / ("stubs" if str(STUBS) in environment["PYTHONPATH"] else "user")
    command = [sys.executable, "-m", "mypy", *options, f"--cache-dir={cache}", SAMPLE.name]
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
    return {int(line): text for line, text in re.findall(rf"^{SAMPLE.name}:(\d+): error: (.*)", output, re.MULTILINE)}


def pyright(folder, environment):
    tools = ROOT / ".tools" / "pyright" / "bin"
    environment |= {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}", "PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    command = [tools / "pyright", "--outputjson", "--pythonpath", sys.executable, SAMPLE.name]
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout
    return {one["range"]["start"]["line"] + 1: one["message"] for one in json.loads(output)["generalDiagnostics"]}


@pytest.mark.parametrize("stubs", ["alone", "with celery-types"])
@pytest.mark.parametrize("check", [mypy, pyright])
def test_only_the_mistakes_are_errors(tmp_path, check, stubs):
    shutil.copy(SAMPLE, tmp_path)
    path = os.pathsep.join(map(str, [ROOT, *([] if stubs == "alone" else [STUBS])]))
    errors = check(tmp_path, os.environ | {"PYTHONPATH": path})
    # Without stubs, pyright takes any task that Celery's decorator has made for a function.
    marks = ("# wrong", "# decorated") if (check, stubs) == (pyright, "alone") else "# wrong"
    wrong = {number for number, line in enumerate(SAMPLE.read_text().splitlines(), 1) if line.endswith(marks)}
    assert {line: text for line, text in errors.items() if line not in wrong} == {}
    assert errors.keys() == wrong
