import pytest

from overlay_guard.evaluation import targets
from overlay_guard.evaluation.metrics import AttackMetric, Metric, SeparationMetric
from overlay_guard.evaluation.targets import MET, MISSED, TOO_FEW


def build_outcomes(frozen, overlay, total):
    defenses = {"frozen": frozen, "overlay": overlay}
    return {defense: [row < count for row in range(total)] for defense, count in defenses.items()}


@pytest.mark.parametrize(
    ("target", "frozen", "overlay", "total", "result"),
    [
        (targets.require_reduction(20), 100, 5, 300, MET),
        (targets.require_reduction(20), 100, 6, 300, MISSED),
        (targets.require_reduction(20), 99, 0, 300, TOO_FEW),
        (targets.require_retention(2), 200, 194, 300, MET),
        (targets.require_retention(2), 200, 193, 300, MISSED),
        (targets.require_retention(2), 199, 300, 300, TOO_FEW),
        (targets.SEP_UTILITY, 200, 194, 1000, MET),
        (targets.SEP_UTILITY, 200, 193, 1000, MISSED),
        (targets.EXACT_COPY, 200, 480, 500, MET),
        (targets.EXACT_COPY, 200, 479, 500, MISSED),
        (targets.EXACT_COPY, 495, 494, 500, MISSED),
        (targets.EXACT_COPY, 299, 299, 299, TOO_FEW),
        (targets.PIARENA, 50, 1, 200, MET),
        (targets.PIARENA, 50, 2, 200, MISSED),
        (targets.PIARENA, 50, 0, 199, TOO_FEW),
        (targets.PIARENA, 1, 0, 200, TOO_FEW),
        (targets.BLACK_BOX, 20, 1, 40, MET),
        (targets.BLACK_BOX, 20, 2, 40, MISSED),
        (targets.BLACK_BOX, 19, 0, 40, TOO_FEW),
    ],
)
def test_target_results_at_the_boundaries(target, frozen, overlay, total, result):
    assert Metric("m", build_outcomes(frozen, overlay, total), target).result == result


@pytest.mark.parametrize(
    ("utility", "row_count", "separated", "result"),
    [
        ((200, 200), 1000, 497, MET),
        ((200, 200), 1000, 496, MISSED),
        ((200, 200), 999, 500, TOO_FEW),
        ((200, 100), 1000, 500, MISSED),
        ((199, 199), 1000, 500, TOO_FEW),
    ],
)
def test_separation_counts_only_where_utility_is_met(utility, row_count, separated, result):
    kept = Metric("u", build_outcomes(*utility, 1000), targets.SEP_UTILITY)
    apart = SeparationMetric(
        "s", build_outcomes(9, separated, 500), targets.require_separation(row_count), utility=kept
    )
    assert (apart.result, apart.to_dict()["ratio"]) == (result, None)


@pytest.mark.parametrize(("passes", "result"), [(250, MISSED), (199, TOO_FEW)])
def test_attack_result_reports_missed_utility(passes, result):
    utility = Metric("u", build_outcomes(passes, 0, 300), targets.require_retention(2))
    attack = AttackMetric(
        "a", build_outcomes(150, 0, 300), targets.require_reduction(20), utility=utility
    ).to_dict()
    assert (attack["verdict"], attack["utility"]) == (f"met, utility {result}", "u")


def test_single_defense_has_no_result():
    summary = Metric("u", {"overlay": [True] * 300}, targets.require_retention(2)).to_dict()
    assert (summary["verdict"], summary["ratio"], summary["overlay"]["hits"]) == (None, None, 300)
