"""Running several examples as one row, with no padding and no gradient before the first mark."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, chain
from typing import Any

import torch
from transformers import PreTrainedModel

from overlay_guard.engines.packed_attention import (
    PackedRow,
    supports_packing,
    to_device,
    use_packed_attention,
)
from overlay_guard.overlays import OverlaidModel
from overlay_guard.training.sampling import UNLABELED, Example

_CPU_ROW_TOKENS, _MAX_ROW_TOKENS = 2048, 16_384
_ACTIVATION_MEMORY_SHARE, _FREE_MEMORY_SHARE = 0.4, 0.6
"""The most that activations may take of a GPU's memory, and of what the weights leave."""
_ACTIVATION_BYTES = 64
"""About what the backward pass retains for each token, layer and hidden unit."""


def split_into_rows(model: PreTrainedModel, examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Yield groups of `examples` that each fit one backward pass, unless one alone is longer."""
    limit = _get_row_tokens(model) if supports_packing(model) else 0
    row: list[Example] = []
    token_count = 0
    for example in examples:
        if row and token_count + len(example) > limit:
            yield row
            row, token_count = [], 0
        row.append(example)
        token_count += len(example)
    if row:
        yield row


class PackedBatch:
    """One group from `split_into_rows`, ready for any number of forward passes.

    The constructor runs all that no adapter affects, once and without gradients: each distinct
    prefix before a first mark and, with `with_teacher`, the clean prompts and their targets.

    Attributes:
        injection_labels: `Example.injection_labels` for the tokens of the row, on the CPU.
        teacher_logits: The frozen model's logits for the targets of the examples that have a clean
            prompt, one example after another, or `None`.
    """

    def __init__(
        self, overlaid: OverlaidModel, examples: Sequence[Example], with_teacher: bool = False
    ) -> None:
        self._overlaid, self._is_packed = overlaid, supports_packing(overlaid.model)
        starts = [_find_first_mark(example) if self._is_packed else 0 for example in examples]
        pairs = list(zip(examples, starts, strict=True))
        prefixes = [tuple(example.prompt_ids[:start]) for example, start in pairs]
        distinct = list(dict.fromkeys(prefixes))
        offsets = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
        taught = [
            (e.teacher_prompt_ids, e) for e in examples if with_teacher and e.teacher_prompt_ids
        ]
        frozen = [*distinct, *(prompt_ids + e.target_ids[:-1] for prompt_ids, e in taught)]
        device = overlaid.model.device

        prefix_row = PackedRow([*map(len, frozen)], device, retained_tokens=sum(map(len, distinct)))
        target_lengths = [0] * len(distinct) + [len(example.target_ids) for _, example in taught]
        self.teacher_logits: torch.Tensor | None = None
        if self._is_packed or taught:
            with torch.no_grad():
                logits, _ = self._run_row(prefix_row, frozen, None, target_lengths)
            self.teacher_logits = logits if taught else None

        self._sequences = [e.prompt_ids[start:] + e.target_ids[:-1] for e, start in pairs]
        self._target_lengths = [len(example.target_ids) for example in examples]
        ranges = [range(offsets[prefix], offsets[prefix] + len(prefix)) for prefix in prefixes]
        self._row = PackedRow([*map(len, self._sequences)], device, prefix_row, ranges)
        marks: list[int] = []
        labels: list[int] = []
        for example, start in pairs:
            suffix = len(example.target_ids) - 1
            marks += example.marks[start:] + [0] * suffix
            prompt_labels = example.injection_labels or [UNLABELED] * len(example.marks)
            labels += prompt_labels[start:] + [UNLABELED] * suffix
        self._marks, self.injection_labels = (
            self._row.pad(marks),
            self._row.pad(labels, UNLABELED)[0],
        )

    def forward(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits of each example's target, and the row's injection logits if any."""
        return self._run_row(self._row, self._sequences, self._marks, self._target_lengths)

    def _run_row(
        self,
        row: PackedRow,
        sequences: Sequence[Sequence[int]],
        marks: torch.Tensor | None,
        target_lengths: Sequence[int],
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        model, ends = self._overlaid.model, accumulate(map(len, sequences))
        indices = [
            *chain(*(range(end - n, end) for end, n in zip(ends, target_lengths, strict=True)))
        ]
        padded_indices = to_device(indices + [0] * (8 - len(indices) % 8), model.device)
        arguments: dict[str, Any] = {"use_cache": False, "logits_to_keep": padded_indices}
        if self._is_packed:
            arguments |= {"position_ids": row.position_ids, "attention_state": row}
        with use_packed_attention(model) if self._is_packed else nullcontext():
            logits, injection_logits = self._overlaid.forward_with_optional_detection(
                row.pad([*chain(*sequences)]), marks, **arguments
            )
        return logits.squeeze(0)[
            : len(indices)
        ], None if injection_logits is None else injection_logits[0]


def _find_first_mark(example: Example) -> int:
    return next((i for i, mark in enumerate(example.marks) if mark), len(example.marks) - 1)


def _get_row_tokens(model: PreTrainedModel) -> int:
    if model.device.type != "cuda":
        return _CPU_ROW_TOKENS
    total = torch.cuda.get_device_properties(model.device).total_memory
    free = total - model.num_parameters() * model.dtype.itemsize
    memory = min(_ACTIVATION_MEMORY_SHARE * total, _FREE_MEMORY_SHARE * free)
    token_bytes = _ACTIVATION_BYTES * model.config.num_hidden_layers * model.config.hidden_size
    return min(_MAX_ROW_TOKENS, int(memory / token_bytes))
