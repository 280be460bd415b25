"""The architecture page names real code, and its state table is the code's."""

import pkgutil
import re

from celery_ckpt.model.states import MOVES
from tests.docs import manual

PAGE = "docs/architecture.md"
SOURCE = manual.ROOT / "celery_ckpt"


def test_every_function_and_file_that_it_names_exists():
    spans = manual.spans(PAGE)
    files = [span for span in spans if span.endswith(".py")]
    names = [span for span in spans if "." in span and span not in files and (SOURCE / span.split(".")[0]).is_dir()]
    assert "engine.attempt.claim" in names
    for name in names:
        pkgutil.resolve_name(f"celery_ckpt.{name}")
    assert [file for file in files if not ((SOURCE / file).exists() or (manual.ROOT / file).exists())] == []


def test_its_state_table_has_the_legal_moves():
    rows = re.findall(r"^\| ([A-Z]+) \|.*\|(.*)\|$", (manual.ROOT / PAGE).read_text(), re.MULTILINE)
    listed = {state: set(re.findall(r"\b[A-Z]{6,}\b", moves)) for state, moves in rows}
    assert listed == {state: set(moves) for state, moves in MOVES.items()}
