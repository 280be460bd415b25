"""Runs a page's Python samples in one namespace, and knows which of their statements have not run."""

import ast
import re
from datetime import timedelta
from pathlib import Path

from celery import Celery

from celery_ckpt import CheckpointTask, chain
from celery_ckpt.adapter.apps import overrides_for_all
from celery_ckpt.settings import IN_MEMORY
from tests.docs import manual

# Sections whose samples no walk runs, and why.
NOT_WALKED = {
    ("README.md", "quickstart"): "test_the_quickstart_on_a_real_worker runs it as a program",
}


def samples_of(page):
    found = manual.blocks(page)
    return [block for block in found if block.language == "python" and (page, block.section) not in NOT_WALKED]


def walk_name(page):
    return Path(page).stem.lower().replace("-", "_")


class Page:
    """A sample's names are its attributes. It starts with an app and the usual imports."""

    def __init__(self, name):
        self._name, self._samples, self._unreached, self._apps = name, [], set(), []
        app = Celery("bank", set_as_current=False)
        self._names = {"app": app, "chain": chain, "CheckpointTask": CheckpointTask, "timedelta": timedelta}
        self._names["_reach"] = self._reach
        self._confine()
        for block in samples_of(name):
            tree = ast.increment_lineno(ast.parse(block.text), block.line)
            self._samples.append((block, compile(self._marked(tree), manual.ROOT / name, "exec")))

    def __getattr__(self, name):
        return self._names[name]

    __getitem__ = __getattr__  # for a sample's `run`

    def run(self, words, /, **stand_ins):
        """Run the one sample that has these words."""
        found = [(block, code) for block, code in self._samples if words in block.text]
        assert len(found) == 1, f"{len(found)} samples of {self._name} have {words!r}"
        [(block, code)] = found
        # A task is named after its module, and samples use the same names for different tasks.
        self._names.update(stand_ins, __name__=re.sub(r"\W", "_", f"{self._name}_{block.line}"))
        exec(code, self._names)
        self._confine()

    def task(self, name, function):
        """A stand-in task."""

        def body(*args):
            return function(*args)

        self._names[name] = self.app.task(body, base=CheckpointTask, name=f"stand_in.{name}", shared=False, lazy=False)
        return self._names[name]

    def tests(self):
        return [function for name, function in self._names.items() if name.startswith("test_")]

    def assert_all_ran(self):
        assert not self._unreached, (
            f"The lines {sorted(self._unreached)} of {self._name} never ran. "
            "Run them in the page's walk, or list their section in NOT_WALKED with a reason."
        )

    def _marked(self, tree):
        """With a call of `_reach` before each statement."""
        for node in list(ast.walk(tree)):
            for field, statements in ast.iter_fields(node):
                if isinstance(statements, list) and statements and isinstance(statements[0], ast.stmt):
                    setattr(node, field, [part for one in statements for part in (self._mark(one), one)])
        return tree

    def _mark(self, statement):
        self._unreached.add(statement.lineno)
        [mark] = ast.parse(f"_reach({statement.lineno})").body
        return ast.increment_lineno(mark, statement.lineno - 1)

    def _reach(self, line):
        self._unreached.discard(line)
        self._confine()

    def _confine(self):
        """Whatever broker and store a sample names, nothing connects to them."""
        if self.app not in self._apps:
            self._apps.append(self.app)
            self.app.add_defaults({"task_always_eager": True})
            overrides_for_all["ckpt_store_url"] = IN_MEMORY
