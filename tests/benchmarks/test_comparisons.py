import pytest

from benchmarks.decoding import compute_quoted_share
from benchmarks.timing import Case, Comparison, compute_spread, sample_interleaved


def test_samplers_alternate_and_warm_up_is_dropped():
    calls = []
    samplers = {name: lambda index, name=name: calls.append(name) or index for name in "ab"}
    assert sample_interleaved(samplers, 2, warm_up=1, alternate=True) == {"a": [0, 1], "b": [0, 1]}
    assert "".join(calls) == "baabba"


def test_first_round_ignores_the_time_limit():
    assert sample_interleaved({"a": float}, 5, warm_up=1, alternate=True, seconds=-1) == {"a": [0]}


@pytest.mark.parametrize(
    ("unit", "speed_up", "baseline", "ratio", "met"),
    [
        ("tokens/s", True, "high", 0.25, False),
        ("tokens/s", False, "high", 4, False),
        ("ms", True, "low", 2, True),
        ("ms", False, "low", 0.5, True),
    ],
)
def test_comparison_uses_the_best_baseline(unit, speed_up, baseline, ratio, met):
    samples = {"ours": [1, 10, 2], "low": [2, 20, 4], "high": [4, 40, 8]}
    versus = Comparison("ours", ["low", "high"], 1.5, speed_up)
    (comparison,) = Case("case", unit, samples, [versus]).to_dict()["ratios"]
    assert (comparison["baseline"], comparison["median"], comparison["met"]) == (
        baseline,
        ratio,
        met,
    )


def test_the_spread_of_few_samples_is_their_range():
    assert compute_spread([3, 1, 9]) == {"median": 3, "low": 1, "high": 9}
    assert compute_spread(range(1, 12)) == {"median": 6, "low": 3, "high": 9}


def test_the_quoted_share_counts_four_word_ngrams():
    assert compute_quoted_share("a b c d e x", "a b\n\nc d e f") == pytest.approx(2 / 3)
    assert compute_quoted_share("", "a b") == 0
