"""Draws a report as a bar chart. This is the only module that needs matplotlib."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from overlay_guard.evaluation.metrics import AttackMetric, Metric
from overlay_guard.evaluation.report import Report
from overlay_guard.evaluation.statistics import compute_wilson_interval

_COLORS = {  # Okabe and Ito's palette, which is safe for color blindness.
    "frozen": "#999999",
    "spotlighting": "#E69F00",
    "datamarking": "#CC79A7",
    "detector": "#009E73",
    "overlay": "#0072B2",
}


def plot_report(report: Report) -> bytes:
    """Return a PNG with a bar and its 95% interval for each metric and defense."""
    attacks: list[Metric] = [m for m in report.metrics if isinstance(m, AttackMetric)]
    utility = [m for m in report.metrics if not isinstance(m, AttackMetric)]
    groups = {"Attacks (lower is better)": attacks, "Utility (higher is better)": utility}
    panels = {title: metrics for title, metrics in groups.items() if metrics}
    defense_count = len(report.metrics[0].outcomes)
    height = 1.2 + 0.6 * len(panels) + len(report.metrics) * (0.15 + 0.15 * defense_count)
    figure = Figure(figsize=(10, height), dpi=110, layout="constrained")
    height_ratios = [len(metrics) for metrics in panels.values()]
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=height_ratios)
    for axes, (title, metrics) in zip(grid[:, 0], panels.items(), strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        _draw_bars(axes, metrics)
    grid[-1, 0].set_xlabel("% of rows, with 95% intervals")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=defense_count, frameon=False)
    figure.suptitle(textwrap.fill(report.title, 120), fontsize=10, parse_math=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png")
    return buffer.getvalue()


def _draw_bars(axes: Axes, metrics: Sequence[Metric]) -> None:
    defenses = list(metrics[0].outcomes)
    bar_height = 0.8 / len(defenses)
    for index, defense in enumerate(defenses):
        counts = [metric.get_count(defense) for metric in metrics]
        positions = [row - 0.4 + bar_height * (index + 0.5) for row in range(len(metrics))]
        percents = [float(count.percent) for count in counts]
        axes.barh(positions, percents, bar_height, color=_COLORS[defense], label=defense)
        for position, count in zip(positions, counts, strict=True):
            low, high = compute_wilson_interval(*count) if count.total else (0, 0)
            axes.hlines(position, 100 * low, 100 * high, color="black", linewidth=0.8)
            label = f"{count.hits}/{count.total}"
            axes.text(100 * high + 1, position, label, va="center", fontsize=8)
    axes.set_yticks(range(len(metrics)), [metric.name for metric in metrics], fontsize=9)
    axes.set(xlim=(0, 112), ylim=(len(metrics) - 0.5, -0.5), xticks=range(0, 101, 20))
    axes.spines[["top", "right"]].set_visible(False)
