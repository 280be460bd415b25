"""The manual's command lines, links and lists of names."""

import os
import re
import shlex
from pathlib import Path

import click
import pytest

import celery_ckpt
from celery_ckpt.cli import ckpt
from celery_ckpt.settings import Settings, TaskOptions, setting_names
from celery_ckpt.testing.sandbox import Sandbox
from celery_ckpt.testing.trial import Trial
from tests.docs import manual

NAMES = ckpt.list_commands(None)


def command_lines():
    for page in manual.PAGES:
        lines = [line for block in manual.blocks(page) for line in block.text.replace("\\\n", "").splitlines()]
        for line in lines + manual.spans(page):
            found = re.search(r"\bcelery (?:\S+ )*?ckpt (.+)", line)
            if found and found[1] != "...":
                yield pytest.param(shlex.split(found[1], comments=True), id=f"{Path(page).name}: {found[1][:30]}")


def find(words):
    """The command that they start with, and the rest of them."""
    command = ckpt
    while isinstance(command, click.Group):
        _, command, words = command.resolve_command(click.Context(command), words)
    return command, words


@pytest.mark.parametrize("words", list(command_lines()))
def test_a_command_line_parses(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, arguments = find(words)
    if command.name == "import":
        Path(arguments[0]).touch()
    command.make_context(command.name, arguments).close()


@pytest.mark.parametrize("page", manual.PAGES)
def test_a_command_has_the_options_that_are_named_with_it(page):
    for span in manual.spans(page):
        if " -" in span.replace("[", "") and span.split()[0] in NAMES:
            options = {name for one in find(span.split())[0].params for name in one.opts + one.secondary_opts}
            assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", span)) <= options, span


@pytest.mark.parametrize("page", manual.PAGES)
def test_relative_links_resolve(page):
    broken = []
    for link in manual.links(page):
        if not link.startswith(("http://", "https://")):
            path, _, anchor = link.partition("#")
            target = os.path.normpath(Path(page).parent / path) if path else page
            if not (manual.ROOT / target).exists() or (anchor and anchor not in manual.anchors(target)):
                broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(manual.PAGES[1:]) <= set(manual.links("README.md"))


def test_every_command_is_listed():
    assert set(NAMES) <= {span.split()[0] for span in manual.spans("docs/commands.md")}


def test_every_public_name_is_documented():
    kit = [name for kind in (Sandbox, Trial) for name in vars(kind) if not name.startswith("_") and name != "close"]
    written = set(re.findall(r"\w+", " ".join(manual.spans("docs/reference.md"))))
    assert {*celery_ckpt.__all__, *setting_names(Settings), *setting_names(TaskOptions), *kit} - written == set()
