"""Interleaved sampling, and comparison of the samples."""

import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median, quantiles
from typing import Any

type Sampler = Callable[[int], float]
"""Takes the round index, which is negative during warm-up, and returns one sample."""


def sample_interleaved(
    samplers: Mapping[str, Sampler],
    rounds: int,
    warm_up: int,
    alternate: bool,
    seconds: float = math.inf,
) -> dict[str, list[float]]:
    """Call each sampler once per round. With `alternate`, odd rounds run in reverse order.

    After the first round, a round is skipped if it would probably end after `seconds`.
    """
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    gc.collect()
    gc.freeze()  # Otherwise a collection scans all of torch during one variant's sample.
    try:
        for index in range(-warm_up, rounds):
            if index <= 0:
                start = time.monotonic()
            elif (time.monotonic() - start) * (index + 1) / index > seconds:
                break
            for name in list(samplers)[:: -1 if alternate and index % 2 else 1]:
                samples[name].append(samplers[name](index))
    finally:
        gc.unfreeze()
    return {name: values[warm_up:] for name, values in samples.items()}


def create_millisecond_sampler(
    call: Callable[[], object], clock: Callable[[], float] = time.perf_counter
) -> Sampler:
    """Return a sampler that times `call` in milliseconds."""

    def sample(_: int) -> float:
        start = clock()
        call()
        return (clock() - start) * 1000

    return sample


@dataclass(frozen=True)
class Comparison:
    """A variant against its best baseline: a speed-up if `speed_up`, and otherwise a cost ratio."""

    variant: str
    baselines: Sequence[str]
    target: float | None = None
    speed_up: bool = False


@dataclass(frozen=True)
class Case:
    """The samples of each variant on one workload, and the comparisons to report."""

    name: str
    unit: str
    """Higher is better for a rate, such as "tokens/s", and lower for any other unit."""
    samples: Mapping[str, Sequence[float]]
    comparisons: Sequence[Comparison]
    details: Mapping[str, str] = field(default_factory=dict)
    """An optional remark for each variant."""

    def to_dict(self) -> dict[str, Any]:
        variants = {
            name: {
                **compute_spread(values),
                "samples": list(values),
                "detail": self.details.get(name, ""),
            }
            for name, values in self.samples.items()
        }
        ratios = [self._compute_ratios(versus) for versus in self.comparisons]
        return {"name": self.name, "unit": self.unit, "arms": variants, "ratios": ratios}

    def _compute_ratios(self, versus: Comparison) -> dict[str, Any]:
        """Take ratios within each round, so that machine noise affects both sides."""
        is_rate = self.unit.endswith("/s")
        best = (max if is_rate else min)(versus.baselines, key=lambda b: median(self.samples[b]))
        pairs = zip(self.samples[versus.variant], self.samples[best], strict=True)
        ratio = compute_spread([a / b if is_rate == versus.speed_up else b / a for a, b in pairs])
        target, met = versus.target, None
        if target is not None:
            met = ratio["median"] >= target if versus.speed_up else ratio["median"] <= target
        names = {"arm": versus.variant, "baseline": best}
        return {**names, **ratio, "speed_up": versus.speed_up, "target": target, "met": met}


def compute_spread(values: Sequence[float]) -> dict[str, float]:
    """Return the median, with the quartiles of eight or more values, or else the range."""
    low, *_, high = quantiles(values) if len(values) >= 8 else (min(values), max(values))
    return {"median": median(values), "low": low, "high": high}
