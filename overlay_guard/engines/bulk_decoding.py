"""Decoding about a thousand prompts in lockstep, which is how a GPU completes a corpus fastest."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import accumulate, chain

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from overlay_guard.engines.packed_attention import PackedRow, to_device, use_packed_attention
from overlay_guard.overlays import OverlaidModel
from overlay_guard.rendering import Rendered

_PREFILL_TOKENS = 16_384
_CACHE_MEMORY_SHARE = 0.15
_STOP_CHECK_INTERVAL = 8
"""Checking whether every row has ended synchronises with the device, so not each step does."""


def get_cache_capacity(model: PreTrainedModel) -> int:
    """Return how many tokens' keys and values one batch may hold on the model's CUDA device."""
    config = model.config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    values_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * head_dim
    memory = torch.cuda.get_device_properties(model.device).total_memory
    return int(_CACHE_MEMORY_SHARE * memory / (values_per_token * model.dtype.itemsize))


@torch.no_grad()
def decode_in_lockstep(
    overlaid: OverlaidModel,
    prompts: Sequence[Rendered],
    max_tokens: int,
    eos_token_ids: Collection[int],
    temperature: float = 0,
) -> list[list[int]]:
    """Generate a completion for each prompt.

    Args:
        overlaid: A model for which `supports_packing` is true.
        prompts: The prompts, with their marks.
        max_tokens: The most tokens in a completion.
        eos_token_ids: The tokens that end a completion.
        temperature: 0 for greedy decoding, or else the temperature of sampling.

    Returns:
        Each completion's tokens, including the one that ended it, if any.
    """
    device = overlaid.model.device
    cache = _DecodeCache([len(prompt.token_ids) for prompt in prompts], max_tokens, device)
    eos = to_device(list(eos_token_ids), device)
    has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=device)
    steps: list[torch.Tensor] = []
    with use_packed_attention(overlaid.model):
        logits = _prefill_prompts(overlaid, prompts, cache)
        while True:
            if temperature:
                tokens = (logits.float() / temperature).softmax(-1).multinomial(1)[:, 0]
            else:
                tokens = logits.argmax(-1)
            steps.append(tokens)
            has_ended |= torch.isin(tokens, eos)
            if len(steps) == max_tokens or (
                len(steps) % _STOP_CHECK_INTERVAL == 0 and has_ended.all()
            ):
                break
            logits = overlaid(
                tokens[:, None],
                None,
                use_cache=False,
                position_ids=cache.advance(),
                attention_state=cache,
            )[:, 0]
    return [
        row[: next((i + 1 for i, token in enumerate(row) if token in eos_token_ids), None)]
        for row in torch.stack(steps, dim=1).tolist()
    ]


def _prefill_prompts(
    overlaid: OverlaidModel, prompts: Sequence[Rendered], cache: _DecodeCache
) -> torch.Tensor:
    """Fill `cache`, and return the logits that follow each prompt."""
    device, logits = overlaid.model.device, []
    row_size = max(1, _PREFILL_TOKENS // cache.prompt_width)
    for first in range(0, len(prompts), row_size):
        group = prompts[first : first + row_size]
        lengths = [len(prompt.token_ids) for prompt in group]
        row = PackedRow(lengths, device, retained_tokens=sum(lengths))
        output = overlaid(
            row.pad([*chain(*(prompt.token_ids for prompt in group))]),
            row.pad([*chain(*(prompt.marks for prompt in group))]),
            use_cache=False,
            position_ids=row.position_ids,
            attention_state=row,
            logits_to_keep=to_device([end - 1 for end in accumulate(lengths)], device),
        )
        logits.append(output[0])
        cache.store(row, first, first + len(group))
    return torch.cat(logits)


class _DecodeCache:
    """Keys and values [rows, heads, tokens, head_dim], allocated once. Prompts align right."""

    def __init__(self, lengths: Sequence[int], max_tokens: int, device: torch.device) -> None:
        self.prompt_width = max(lengths)
        self._padding = self.prompt_width - to_device(lengths, device)[:, None]
        self._columns = torch.arange(_align_length(self.prompt_width + max_tokens), device=device)
        self._is_used = self._columns >= self._padding
        self._is_masked = ~self._is_used
        self._length = self.prompt_width
        self._buffers: dict[nn.Module, list[torch.Tensor]] = {}

    def store(self, row: PackedRow, start: int, end: int) -> None:
        """Copy in the prompts from `start` up to `end`, which `row` has run."""
        rows, columns = self._is_used[start:end, : self.prompt_width].nonzero(as_tuple=True)
        rows = rows + start
        row_count, width = self._is_used.shape
        for layer, pair in row.keys_and_values.items():
            if layer not in self._buffers:
                self._buffers[layer] = [
                    states.new_zeros(row_count, states.shape[1], width, states.shape[2])
                    for states in pair
                ]
            for buffer, states in zip(self._buffers[layer], pair, strict=True):
                buffer[rows, :, columns] = states

    def advance(self) -> torch.Tensor:
        """Make room for one more token in each row, and return its position ids."""
        self._length += 1
        is_masked = ~self._is_used | (self._columns >= self._length)
        self._is_masked = is_masked[:, None, None, : _align_length(self._length)]
        return self._length - 1 - self._padding

    def attend(
        self,
        layer: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        """See `AttentionState`."""
        keys, values = (
            buffer[:, :, : _align_length(self._length)] for buffer in self._buffers[layer]
        )
        keys[:, :, self._length - 1], values[:, :, self._length - 1] = key[:, :, 0], value[:, :, 0]
        # The heads that share keys become one sequence of queries, so no key is copied.
        row_count, head_count, _, head_dim = query.shape
        grouped = query.reshape(row_count, key.shape[1], -1, head_dim)
        scores = (grouped * scale) @ keys.mT
        scores.masked_fill_(self._is_masked, -torch.inf)
        return (functional.softmax(scores, dim=-1) @ values).view(
            row_count, 1, head_count, head_dim
        )


def _align_length(length: int) -> int:
    """Round up to a multiple of 8, which the fast matrix kernels require."""
    return length + -length % 8
