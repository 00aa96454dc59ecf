"""Results as JSON and Markdown. A row that is run again replaces its earlier result."""

import json
import os
import platform
from collections.abc import Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from benchmarks.bench import BenchmarkSession
from overlay_guard.utils.atomic_write import write_atomically

_PACKAGES = ("overlay-guard", "torch", "transformers", "tokenizers", "langchain-core")
_INSTRUCTION_SETS = ("avx2", "avx512_f", "avx512_bf16", "amx_bf16", "neon")
_COLUMNS = ("Case", "Arm", "Median (spread)", "Rounds", "Against its baseline", "Target")


def describe_environment(bench: BenchmarkSession) -> dict[str, str]:
    """Return the hardware, model and library versions of the run."""
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    sets = [name for name in _INSTRUCTION_SETS if torch.cpu.get_capabilities().get(name)]
    hardware = f"{', '.join([cpu, *sets])}, {torch.get_num_threads()} threads"
    hardware += f", {os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') / 2**30:.0f} GiB"
    if torch.cuda.is_available():
        hardware += f", {torch.cuda.get_device_name()}"
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in _PACKAGES)]
    model = f"{bench.settings.model} in {bench.dtype} on {bench.device}"
    return {"Hardware": hardware, "Model": model, "Versions": ", ".join(versions)}


class Report:
    """The results in `directory`, as results.json and results.md."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._path = directory / "results.json"
        self._rows = json.loads(self._path.read_bytes()) if self._path.exists() else {}

    def start_row(self, name: str, title: str, environment: dict[str, str]) -> dict[str, Any]:
        row = {"title": title, "environment": environment, "cases": [], "notes": ["Unfinished."]}
        self._rows[name] = row
        return row

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self._rows, indent=1).encode())
        write_atomically(self._path.with_suffix(".md"), self.format_markdown(self._rows).encode())

    def format_markdown(self, names: Iterable[str]) -> str:
        blocks, shown = [], None
        for name in names:
            row = self._rows[name]
            if row["environment"] != shown:
                shown = row["environment"]
                blocks.append("\n".join(f"- {key}: {value}" for key, value in shown.items()))
            blocks.append(f"### {row['title']}")
            if row["cases"]:
                blocks.append(format_cases(row["cases"]))
            blocks += row["notes"]
        return "\n\n".join(blocks) + "\n"


def format_cases(cases: Iterable[dict[str, Any]]) -> str:
    """Return one Markdown table of the results of `Case.to_dict`."""
    lines = [line for case in cases for line in _format_case_rows(case)]
    return tabulate(lines, _COLUMNS, tablefmt="github", disable_numparse=True)


def _format_case_rows(case: dict[str, Any]) -> Iterator[list[str]]:
    for index, (name, arm) in enumerate(case["arms"].items()):
        ratios = [ratio for ratio in case["ratios"] if ratio["arm"] == name]
        yield [
            "" if index else case["name"],
            f"{name} ({arm['detail']})" if arm["detail"] else name,
            _format_figure(arm, f" {case['unit']}"),
            str(len(arm["samples"])),
            "<br>".join(map(_format_ratio, ratios)),
            "<br>".join(map(_format_target, ratios)),
        ]


def _format_ratio(ratio: dict[str, Any]) -> str:
    relation = "as fast as" if ratio["speed_up"] else "the cost of"
    return f"{_format_figure(ratio, 'x')} {relation} {ratio['baseline']}"


def _format_target(ratio: dict[str, Any]) -> str:
    if ratio["target"] is None:
        return ""
    bound = "≥" if ratio["speed_up"] else "≤"
    return f"{bound} {ratio['target']:g}x: {'met' if ratio['met'] else '**missed**'}"


def _format_figure(spread: dict[str, Any], unit: str) -> str:
    """Three digits, or four in a ratio so near 1 that the fourth decides a target."""
    size = spread["median"]
    near_one = unit == "x" and 0.95 < size < 1.05
    decimals = 3 if size < 1 or near_one else 2 if size < 10 else 1 if size < 100 else 0
    middle, low, high = (f"{spread[key]:,.{decimals}f}" for key in ("median", "low", "high"))
    return f"{middle}{unit}" + (f" ({low} to {high})" if low != high else "")
