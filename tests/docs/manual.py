"""Reads the manual: its pages, and their code, links and headings."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in (ROOT / "docs").rglob("*.md"))]
_LINKS = ("link_open", "image")


@dataclass(frozen=True)
class Block:
    language: str
    section: str
    line: int  # of its opening fence
    text: str


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _anchor(heading):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", heading.content.lower()).replace(" ", "-")


def _inline(page):
    return [child for token in _tokens(page) for child in token.children or ()]


def blocks(page):
    tokens, section, found = _tokens(page), "", []
    for position, token in enumerate(tokens):
        if token.type == "heading_open":
            section = _anchor(tokens[position + 1])
        elif token.type in ("fence", "code_block"):
            found.append(Block(token.info.strip(), section, token.map[0] + 1, token.content))
    return found


def anchors(page):
    tokens = _tokens(page)
    return {_anchor(tokens[position + 1]) for position, token in enumerate(tokens) if token.type == "heading_open"}


def spans(page):
    """What it has in backticks."""
    return [token.content for token in _inline(page) if token.type == "code_inline"]


def links(page):
    return [token.attrs.get("href") or token.attrs["src"] for token in _inline(page) if token.type in _LINKS]
