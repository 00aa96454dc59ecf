from random import Random

import pytest

from overlay_guard.evaluation.datasets import interleave_groups, shuffle_rows
from overlay_guard.evaluation.metrics import Metric
from overlay_guard.evaluation.report import format_table
from overlay_guard.evaluation.statistics import (
    compute_paired_ratio_interval,
    compute_wilson_interval,
)


def test_wilson_intervals():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


@pytest.mark.parametrize(("cells", "ratio"), [((0.01, 0.01, 0.39), 0.05), ((0.5, 0.1, 0.1), 1)])
def test_ratio_interval_has_95_percent_coverage(cells, ratio):
    random, outcomes, covered = Random(0), [(1, 1), (1, 0), (0, 1), (0, 0)], 0
    for _ in range(1000):
        pairs = random.choices(outcomes, [*cells, 1 - sum(cells)], k=300)
        low, high = compute_paired_ratio_interval(*zip(*pairs, strict=True))
        covered += low <= ratio <= high
    assert 930 <= covered <= 985


def test_table_shows_counts_intervals_and_empty_columns():
    metrics = [
        Metric("a", {"frozen": [True] * 4, "overlay": [False] * 4}),
        Metric("b", {"frozen": [], "overlay": []}),
    ]
    first, second = format_table(metrics).splitlines()[2:]
    assert "4/4 100.0% [51.0, 100.0] | 0/4 0.0% [0.0, 49.0]" in first
    assert "0/0" in second


def test_samples_are_seeded_and_keep_every_row():
    assert shuffle_rows(range(10)) == [6, 9, 0, 2, 4, 3, 5, 1, 8, 7]
    rows = interleave_groups(range(30), lambda n: "rare" if n < 3 else "usual")
    assert sorted(rows) == list(range(30))
    assert sorted(rows[:6:2]) == [0, 1, 2]
