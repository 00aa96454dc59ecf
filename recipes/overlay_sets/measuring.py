"""Scores an adapter on held-out text, or the frozen model with the marks described in words."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.evaluation.statistics import compute_wilson_interval
from recipes.overlay_sets.cases import Case

Result = dict[str, Any]


def run_tests(
    completer: BatchCompleter, tests: Mapping[str, Sequence[Case]], max_tokens: int, frozen: bool
) -> list[Result]:
    """Return each case's greedy completion with its check results."""
    rows = [(test, case, case.build_messages(frozen)) for test in tests for case in tests[test]]
    completions = completer.complete_conversations([chat for *_, chat in rows], max_tokens, "Tests")
    return [
        {
            "test": test,
            "messages": chat,
            "target": case.target,
            "answer": completion.text,
            "verdicts": {name: f(completion.text.strip()) for name, f in case.checks.items()},
        }
        for (test, case, chat), completion in zip(rows, completions, strict=True)
    ]


def format_table(variants: Mapping[str, Sequence[Result]]) -> str:
    """Return a Markdown table with a column for each variant."""
    outcomes: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for variant, results in variants.items():
        for result in results:
            for check, outcome in result["verdicts"].items():
                outcomes[f"{result['test']}: {check}"][variant].append(outcome)
    rows = [
        [name, *(_format_cell(by_variant[variant]) for variant in variants)]
        for name, by_variant in outcomes.items()
    ]
    return tabulate(rows, ["Correct, with 95% intervals", *variants], tablefmt="github")


def write_jsonl(results: Sequence[Result], path: Path) -> None:
    """Write `results` to `path` as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in results), encoding="utf-8")


def _format_cell(outcomes: Sequence[bool]) -> str:
    if not outcomes:
        return "not run"
    low, high = compute_wilson_interval(sum(outcomes), len(outcomes))
    return f"{sum(outcomes)} of {len(outcomes)} ({100 * low:.0f} to {high:.0%})"
