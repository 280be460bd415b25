"""Installs a built wheel, and then a git URL, outside the checkout. Runs the README's quickstart on each."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parent.parent


def quickstart_blocks():
    section = (ROOT / "README.md").read_text().split("\n## Quickstart\n")[1].split("\n## ")[0]
    return re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL)


def run_quickstart(folder, environment):
    """A `python` block is a file, named in its first line. A `console` block is commands and their output."""
    options = {"cwd": folder, "env": environment, "shell": True, "text": True, "stderr": subprocess.STDOUT}
    log, worker = folder / "worker.log", None
    try:
        for language, text in quickstart_blocks():
            if language == "python":
                (folder / text.split()[1]).write_text(text)
                continue
            for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
                if " worker" in command:
                    worker = subprocess.Popen(command, stdout=log.open("w"), start_new_session=True, **options)
                    wait_until_ready(worker, log)
                    continue
                printed = subprocess.run(command, stdout=subprocess.PIPE, timeout=120, **options).stdout
                if printed != expected:
                    sys.exit(f"$ {command}\nprinted:\n{printed}\nThe README says:\n{expected}\n{log.read_text()}")
        if log.read_text().count("posting journals") != 1:
            sys.exit(f"The committed link did not run exactly once:\n{log.read_text()}")
    finally:
        if worker and worker.poll() is None:
            os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()


def wait_until_ready(worker, log):
    deadline = time.monotonic() + 60
    while " ready." not in log.read_text():
        if worker.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"The worker did not start:\n{log.read_text()}")
        time.sleep(0.1)


def check(requirement, venv, folder):
    folder.mkdir()
    subprocess.run([venv / "bin/pip", "install", "--quiet", requirement], check=True, cwd=folder)
    if not list(venv.glob("lib/*/site-packages/celery_ckpt/py.typed")):
        sys.exit(f"{requirement} has no py.typed")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CELERY_", "PYTHONPATH"))}
    environment["PATH"] = f"{venv / 'bin'}{os.pathsep}{environment['PATH']}"
    run_quickstart(folder, environment)
    print(f"The quickstart works with {requirement}")
    subprocess.run([venv / "bin/pip", "uninstall", "--quiet", "--yes", "celery_ckpt"], check=True, cwd=folder)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", scratch, ROOT], check=True)
        venv = Path(scratch) / "venv"
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        check(str(next(Path(scratch).glob("*.whl"))), venv, Path(scratch) / "from-wheel")
        check(f"git+{ROOT.as_uri()}", venv, Path(scratch) / "from-git")
