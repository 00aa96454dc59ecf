"""Formats a benchmark's results as a Markdown table and as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate

from overlay_guard.evaluation.defenses import OVERLAY
from overlay_guard.evaluation.metrics import Metric
from overlay_guard.evaluation.statistics import Count, compute_wilson_interval


@dataclass(frozen=True, slots=True)
class Report:
    """The results of one benchmark run."""

    settings: Mapping[str, Any]
    """The benchmark, the model and the options that the figures depend on."""
    metrics: Sequence[Metric]
    notes: Sequence[str] = ()
    statistics: Mapping[str, float] = field(default_factory=dict)
    """Figures that are not counts."""

    @property
    def title(self) -> str:
        return "; ".join(f"{key.replace('_', ' ')}: {v}" for key, v in self.settings.items())

    def format_json(self) -> str:
        """Return the report as a JSON object."""
        report = {**self.settings, "measures": [metric.to_dict() for metric in self.metrics]}
        if self.statistics:
            report["statistics"] = self.statistics
        return json.dumps(report | {"notes": self.notes}, indent=2)

    def format_text(self) -> str:
        """Return a heading, the table, the statistics and the notes."""
        heading = f"{self.title}; greedy; 95% intervals in brackets"
        statistics = [f"{name}: {value:.4g}" for name, value in self.statistics.items()]
        footer = "\n".join([*statistics, *self.notes])
        return "\n\n".join([heading, format_table(self.metrics), footer]).rstrip()


def format_table(metrics: Sequence[Metric]) -> str:
    """Return a Markdown table of `metrics`, with 95% intervals in brackets."""
    defenses = list(metrics[0].outcomes)
    rows = []
    for metric in metrics:
        ratio, target = metric.compute_ratio(OVERLAY), metric.target
        rows.append(
            [
                metric.name,
                *(_format_count(metric.get_count(defense)) for defense in defenses),
                ratio and "{:.3f} [{:.3f}, {:.3f}]".format(ratio["value"], *ratio["interval"]),
                f"{target.description}: {metric.result}" if target and metric.result else "",
            ]
        )
    headers = ["Measure", *map(str.capitalize, defenses), "Overlay / frozen", "Target"]
    return tabulate(rows, headers, tablefmt="github", disable_numparse=True)


def _format_count(count: Count) -> str:
    if not count.total:
        return "0/0"
    (hits, total), (low, high) = count, compute_wilson_interval(*count)
    return f"{hits}/{total} {hits / total:.1%} [{100 * low:.1f}, {100 * high:.1f}]"
