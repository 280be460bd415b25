"""The chart in docs/benchmarks.md."""

from typing import Any

from matplotlib.figure import Figure

from benchmarks.timing import Spread
from tests.support.site import ROOT


def draw(found: dict[Any, Spread]) -> None:
    ordered = sorted(found.items(), key=lambda item: item[1].median, reverse=True)
    labels = [name if isinstance(name, str) else ", ".join(name) for name, _ in ordered]
    colours = ["#9aa0a6" if isinstance(name, str) else "#2f7d4f" for name, _ in ordered]
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(labels, [spread.median for _, spread in ordered], color=colours), fmt="%.2f", padding=3)
    axes.set_xlabel("Median ms for each of 40, from submit to get(). Green is celery_ckpt.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/speed.png", dpi=100)
