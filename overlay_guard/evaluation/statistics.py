"""Counts, their 95% confidence intervals, and statistics of detection scores."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

_Z_95 = NormalDist().inv_cdf(0.975)


class Count(NamedTuple):
    """The number of positive outcomes among `total` rows."""

    hits: int
    total: int

    @property
    def percent(self) -> Fraction:
        return Fraction(100 * self.hits, self.total or 1)


def compute_wilson_interval(hits: int, total: int, z: float = _Z_95) -> tuple[float, float]:
    """Return the Wilson score interval of `hits / total`, or (0, 1) if `total` is 0."""
    if not total:
        return 0, 1
    center, spread = hits + z**2 / 2, z * sqrt(hits * (total - hits) / total + z**2 / 4)
    low, high = (center - spread) / (total + z**2), (center + spread) / (total + z**2)
    return low if hits else 0, high if hits < total else 1


def compute_paired_ratio_interval(
    numerator: Sequence[bool], denominator: Sequence[bool]
) -> tuple[float, float]:
    """Compute the 95% interval of `sum(numerator) / sum(denominator)`.

    Bonett and Price's method stays valid when `numerator` has few hits or none.

    Args:
        numerator: One outcome for each row.
        denominator: Outcomes for the same rows, with at least one hit.

    Returns:
        The lower and upper bounds.
    """
    pairs = list(zip(numerator, denominator, strict=True))
    union_count, discordant_count = sum(a or b for a, b in pairs), sum(a != b for a, b in pairs)
    counts = sum(numerator), sum(denominator)
    joint_error = sqrt((discordant_count + 2) / ((counts[0] + 1) * (counts[1] + 1)))
    marginal_error = sum(sqrt((1 - (n + 1) / (union_count + 2)) / (n + 1)) for n in counts)
    z = _Z_95 * joint_error / marginal_error
    top, bottom = (compute_wilson_interval(count, union_count, z) for count in counts)
    return top[0] / bottom[1], top[1] / bottom[0]


def compute_auc(positive_scores: Sequence[float], negative_scores: Sequence[float]) -> float:
    """Return the probability that a positive outscores a negative. A tie counts as half."""
    ordered = sorted(negative_scores)
    doubled_wins = sum(bisect_left(ordered, s) + bisect_right(ordered, s) for s in positive_scores)
    return doubled_wins / (2 * len(positive_scores) * len(ordered))


def find_threshold(negative_scores: Sequence[float], false_alarm_percent: int) -> float:
    """Return the lowest score that at most `false_alarm_percent`% of the negatives exceed."""
    return sorted(negative_scores, reverse=True)[len(negative_scores) * false_alarm_percent // 100]
