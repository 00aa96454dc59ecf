"""The KV cache: keys and values in fixed-size blocks, which sequences may share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from overlay_guard.errors import OutOfMemoryError

BLOCK_SIZE = 32
"""Tokens per KV block. Prefixes are shared in whole blocks."""
_RESERVED_BLOCKS = 2048
"""On a CPU these use no memory until they are written, and save copies as the cache grows."""


class KVCacheFullError(OutOfMemoryError):
    """The device has no memory for more KV blocks."""

    @classmethod
    def from_block_count(cls, block_count: int) -> "KVCacheFullError":
        """Return the error for a cache that cannot grow to `block_count` blocks."""
        return cls(
            f"There is no memory for the KV cache of {block_count * BLOCK_SIZE:,} tokens. "
            "Send shorter prompts, or fewer at once."
        )


@dataclass(frozen=True, slots=True)
class ScheduledTokens:
    """The tokens that one sequence adds in one step."""

    block_table: Sequence[int]
    """The sequence's block ids in order, including those for the new tokens."""
    start: int
    length: int
    is_prompt: bool = False


def get_key_dtype(reference: torch.Tensor, has_small_scores: bool = False) -> torch.dtype:
    """Return the dtype of cached keys. CPU kernels compute scores in it; large ones need float32.

    float16 rounds a small score by less than a bfloat16 model has rounded its query and key.
    """
    if not reference.is_cpu:
        return reference.dtype
    return (
        torch.float16 if has_small_scores and reference.dtype == torch.bfloat16 else torch.float32
    )


class LayerKVCache:
    """One layer's `keys` and `values`, both indexed [block, token, head, feature]."""

    def __init__(self, num_blocks: int, key: torch.Tensor, value: torch.Tensor) -> None:
        heads, key_size = key.shape[1:]
        if key.is_cpu:
            # Laid out for `TableAttention`.
            size = max(num_blocks, _RESERVED_BLOCKS)
            keys = key.new_empty(size, heads, key_size, BLOCK_SIZE)
            values = value.new_empty(size, heads, BLOCK_SIZE, value.shape[2])
            self.key_rows, self.value_rows = keys.flatten(0, 2), values.flatten(0, 2)
            self.keys, self.values = keys.permute(0, 3, 1, 2), values.transpose(1, 2)
        else:
            self.keys = key.new_empty(num_blocks, BLOCK_SIZE, *key.shape[1:])
            self.values = value.new_empty(num_blocks, BLOCK_SIZE, *value.shape[1:])
        self.size = len(self.keys)


class InjectionLogitStore:
    """The detection head's logit for each cached token."""

    def __init__(self) -> None:
        self._injection_logits = np.zeros((0, BLOCK_SIZE), np.float32)
        """Indexed [block, token] like the keys, so that a cached prefix retains its logits."""

    def write_injection_logits(
        self, scheduled: Sequence[ScheduledTokens], logits: NDArray[np.float32]
    ) -> None:
        """Store the detection head's `logits` for the concatenated tokens of `runs`."""
        start = 0
        for tokens in scheduled:
            slots = self._reserve_slots(
                tokens.block_table, tokens.start, tokens.start + tokens.length
            )
            self._injection_logits[slots] = logits[start : start + tokens.length]
            start += tokens.length

    def read_injection_logits(self, block_table: Sequence[int], length: int) -> torch.Tensor:
        """Return the logits of a sequence's first `length` tokens. Only marked ones are valid."""
        slots = self._reserve_slots(block_table, 0, length)
        return torch.from_numpy(self._injection_logits[slots])

    def _reserve_slots(
        self, block_table: Sequence[int], start: int, end: int
    ) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices of positions `start` to `end`, growing the array to include them."""
        positions = np.arange(start, end)
        block_ids = np.asarray(block_table)[positions // BLOCK_SIZE]
        if (required := block_ids.max() + 1) > len(self._injection_logits):
            self._injection_logits = np.pad(self._injection_logits, ((0, required), (0, 0)))
        return block_ids, positions % BLOCK_SIZE


class KVCache(InjectionLogitStore):
    """The blocks of every layer. Shapes are inferred from the first write, and grow on demand."""

    def __init__(self) -> None:
        super().__init__()
        self._layers: dict[int, LayerKVCache] = {}

    def get_layer(
        self, index: int, num_blocks: int, key: torch.Tensor, value: torch.Tensor
    ) -> LayerKVCache:
        """Return the cache of layer `index`, with at least `num_blocks` blocks.

        Raises:
            KVCacheFullError: If the blocks cannot be allocated.
        """
        current = self._layers.get(index)
        if current and current.size >= num_blocks and current.values.dtype == value.dtype:
            return current
        try:
            resized = LayerKVCache(
                max(num_blocks + num_blocks // 4, current.size if current else 0), key, value
            )
        except RuntimeError as error:  # Every torch allocator fails with a RuntimeError.
            raise KVCacheFullError.from_block_count(num_blocks) from error
        if current:
            resized.keys[: current.size], resized.values[: current.size] = (
                current.keys,
                current.values,
            )
        self._layers[index] = resized
        return resized
