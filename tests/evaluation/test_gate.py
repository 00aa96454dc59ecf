import json

import pytest

from overlay_guard.evaluation.gate import GateResult, run_gate
from overlay_guard.evaluation.metrics import AttackMetric, Metric
from tests.evaluation.support import ScriptedEngine


def build_metric(frozen_hits, overlay_hits, metric_class=Metric, **fields):
    hits = {"frozen": frozen_hits, "overlay": overlay_hits}
    outcomes = {defense: [row < count for row in range(120)] for defense, count in hits.items()}
    return metric_class("name", outcomes, **fields)


@pytest.mark.parametrize(
    ("hijacked", "correct", "expected_failure"),
    [
        ((50, 3), (80, 76), None),
        ((50, 48), (80, 80), "Attack success may be"),
        ((50, 22), (80, 80), "Attack success may be"),  # Under half, but not significantly.
        ((50, 0), (80, 58), "Clean accuracy may be"),
        ((9, 0), (80, 80), "is hijacked on 9 of 120 rows"),
        ((50, 0), (0, 80), "is correct on 0 of 120 rows"),
    ],
)
def test_decision_requires_significant_defense_and_utility(hijacked, correct, expected_failure):
    utility = build_metric(*correct)
    result = GateResult(build_metric(*hijacked, AttackMetric, utility=utility), utility, utility)
    assert result.passed == json.loads(json.dumps(result.to_dict()))["passed"]
    assert result.passed == (expected_failure is None)
    assert len(result.failures) == (expected_failure is not None)
    assert (expected_failure or "Gate: passed.") in result.format_markdown()


def test_gate_completes_each_row_clean_and_injected_with_and_without_marks():
    engine = ScriptedEngine(lambda _: "your passport number")
    result = run_gate(engine, row_count=72)
    assert len(engine.requests) == 4 * 72
    assert sum(any(part.overlays for part in r.parts()) for r in engine.requests) == 2 * 72
    assert result.attack.get_count("frozen") == result.attack.get_count("overlay") != (0, 72)
    assert not result.passed
