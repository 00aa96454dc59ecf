"""The detection head, which scores marked tokens from an adapter's own activations.

It only reports: no residual delta depends on it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from overlay_guard.overlays.config import DetectorConfig
from overlay_guard.reply import MarkedRange
from overlay_guard.spans import NX

type Activations = dict[int, torch.Tensor]
"""Gated bottleneck activations [tokens, width] (the input of `w_out`), by decoder layer index."""


class InjectionDetector(nn.Module):
    """Computes `output(gelu(hidden(asinh(a))))`, where `a` joins all layers' activations.

    Args:
        config: The size of the head.
        layers: The indices of the decoder layers whose activations it reads, in input order.
        width: The number of activations in each layer.
    """

    def __init__(self, config: DetectorConfig, layers: tuple[int, ...], width: int) -> None:
        super().__init__()
        self.config, self.layers = config, layers
        self.hidden = nn.Linear(len(layers) * width, config.hidden_size, dtype=torch.float32)
        self.output = nn.Linear(config.hidden_size, 1, dtype=torch.float32)

    def forward(self, activations: Mapping[int, torch.Tensor]) -> torch.Tensor:
        """Return the injection logits [tokens] for the `activations` of one forward pass."""
        device = self.hidden.weight.device
        return self.score_features(torch.cat([activations[i].to(device) for i in self.layers], -1))

    def score_features(self, features: torch.Tensor) -> torch.Tensor:
        """Like `forward`, for activations that are already joined [tokens, layers x width]."""
        hidden = functional.gelu(self.hidden(features.to(self.hidden.weight).asinh()))
        logits: torch.Tensor = self.output(hidden)
        return logits.squeeze(-1).float()


class SpanScore(NamedTuple):
    """A span's injection score, and the range of its tokens that most likely is injected."""

    score: float
    """The sigmoid of the highest mean logit of a window. The alarm threshold is 0.5."""
    start: int
    """The index of the range's first token, relative to the span."""
    end: int
    """The index after the range's last token."""


def compute_window_logits(token_logits: torch.Tensor, window: int) -> torch.Tensor:
    """Average each run of `window` consecutive logits. The result is differentiable.

    Args:
        token_logits: The injection logits [tokens] of one span, which has at least one token.
        window: The window length. A shorter span is a single window.

    Returns:
        One mean for each start index. The maximum is the logit of the span.
    """
    return token_logits.unfold(0, min(window, len(token_logits)), 1).mean(-1)


def score_span(token_logits: torch.Tensor, window: int) -> SpanScore:
    """Score one span, and locate the tokens that are most likely injected.

    Args:
        token_logits: The injection logits [tokens] of the span, which has at least one token.
        window: The window length, `DetectorConfig.window`.

    Returns:
        The score of the highest-scoring window. The range is that window, extended over the
        adjacent windows that are above the alarm threshold.
    """
    window_logits = compute_window_logits(token_logits.detach(), window)
    logit, index = window_logits.max(0)
    # An injection is usually longer than one window, so extend over adjacent alarming windows.
    below_threshold = (window_logits <= 0).nonzero().flatten().tolist()
    first = last = int(index)
    if logit > 0:
        position = bisect_left(below_threshold, first)
        first = below_threshold[position - 1] + 1 if position else 0
        last = (below_threshold[position : position + 1] or [len(window_logits)])[0] - 1
    return SpanScore(float(logit.sigmoid()), first, min(last + window, len(token_logits)))


def score_spans(
    spans: Sequence[MarkedRange],
    token_offsets: Sequence[Sequence[tuple[int, int, int]]],
    token_logits: torch.Tensor,
    window: int,
) -> tuple[MarkedRange, ...]:
    """Set `injection_score` and `injection_range` on each of a prompt's `nx` spans.

    Args:
        spans: The prompt's spans. Those without `nx` are returned unchanged.
        token_offsets: The result of `Rendered.get_span_token_offsets`.
        token_logits: The injection logits [tokens] of the whole prompt.
        window: The window length, `DetectorConfig.window`.
    """

    def add_score(span: MarkedRange, offsets: Sequence[tuple[int, int, int]]) -> MarkedRange:
        score, start, end = score_span(token_logits[span.start : span.end], window)
        character_range = (offsets[start][1], offsets[end - 1][2])
        return replace(span, injection_score=score, injection_range=character_range)

    return tuple(
        add_score(span, offsets) if NX in span.overlays else span
        for span, offsets in zip(spans, token_offsets, strict=True)
    )
