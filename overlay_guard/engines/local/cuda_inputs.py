"""The KV cache of the CUDA runner, and the integers that describe one step to its kernels."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, KVCacheFullError, ScheduledTokens
from overlay_guard.overlays.model import copy_to_device

_MIN_BLOCKS = 64
_MAX_UNUSED_BYTES = 2**29
"""torch retains freed memory, where a larger cache does not fit and no other process can use it."""


class CudaKVCache:
    """Each layer's keys and values, indexed [slot, key or value, head, feature].

    A token's slot is `block_id * BLOCK_SIZE + position % BLOCK_SIZE`. The cache grows on demand,
    one layer at a time, so it needs little more memory than its tokens do.

    Args:
        layer_count: The number of layers.
        slot_size: The number of elements that one token has in one layer.
        reference: Any tensor with the model's device and dtype.
    """

    def __init__(self, layer_count: int, slot_size: int, reference: torch.Tensor) -> None:
        self._tensors = [reference.new_empty(0, slot_size) for _ in range(layer_count)]
        self._tensors.append(reference.new_empty(0, dtype=torch.float32))  # The injection logits.
        self._block_count = 0

    def get_addresses(self) -> list[int]:
        """Return each layer's device address, which is valid until the next `reserve_blocks`."""
        return [layer.data_ptr() for layer in self._tensors[:-1]]

    def reserve_blocks(self, block_count: int) -> None:
        """Grow to at least `block_count` blocks, preserving the contents.

        Raises:
            KVCacheFullError: If the blocks cannot be allocated.
        """
        if block_count <= self._block_count:
            return
        capacity = max(block_count + block_count // 2, _MIN_BLOCKS)
        previous_bytes = sum(tensor.nbytes for tensor in self._tensors)
        try:
            for index, current in enumerate(self._tensors):
                # After a failure, some layers are already large enough.
                if len(current) < block_count * BLOCK_SIZE:
                    resized = current.new_empty(capacity * BLOCK_SIZE, *current.shape[1:])
                    resized[: len(current)] = current
                    self._tensors[index] = resized
        except torch.OutOfMemoryError as error:
            raise KVCacheFullError.from_block_count(block_count) from error
        self._block_count = min(map(len, self._tensors)) // BLOCK_SIZE
        if previous_bytes > _MAX_UNUSED_BYTES:
            torch.cuda.empty_cache()

    def write_injection_logits(self, slots: torch.Tensor, logits: torch.Tensor) -> None:
        """Store the detection head's `logits`, so that a cached prefix retains them."""
        self._tensors[-1].index_copy_(0, slots, logits)

    def read_injection_logits(self, block_table: Sequence[int], length: int) -> torch.Tensor:
        """Return the logits of a sequence's first `length` tokens. Only marked ones are valid."""
        blocks = self._tensors[-1].view(-1, BLOCK_SIZE)
        block_ids = torch.tensor(block_table[: (length - 1) // BLOCK_SIZE + 1])
        return blocks[copy_to_device(block_ids, blocks.device)].cpu().flatten()[:length]


class StepInputs(NamedTuple):
    """Views of one int64 buffer on the device."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    """Where each token is cached, or -1 for padding."""
    marks: torch.Tensor
    output_indices: torch.Tensor
    tiles: torch.Tensor
    """Four integers for each range of one sequence's tokens that is attended together: its first
    row, its token count, its first position, and its sequence's offset in `block_tables`."""
    cache_addresses: torch.Tensor
    block_tables: torch.Tensor
    is_decoding: bool
    """Whether this is a graph's step: one token in each tile, no marks, and every row an output."""


@dataclass(frozen=True, slots=True)
class PackedStep:
    """The tensors of `StepInputs` in one host buffer, so that one copy transfers them."""

    buffer: torch.Tensor
    ranges: Sequence[slice]
    is_decoding: bool

    @classmethod
    def from_runs(
        cls,
        kv_cache: CudaKVCache,
        runs: Sequence[ScheduledTokens],
        token_ids: Sequence[int],
        marks: Sequence[int] = (),
        output_indices: Sequence[int] = (),
        tile_tokens: int = 1,
        graph_rows: int | None = None,
    ) -> PackedStep:
        """Reserve the blocks of `runs` in `kv_cache`, and describe the step.

        With `graph_rows`, the step is padded to that many tokens. All tensors but the last then
        have the same range in every step, as a graph requires.

        Raises:
            KVCacheFullError: If the blocks cannot be allocated.
        """
        positions: list[int] = []
        slots: list[int] = []
        tiles: list[int] = []
        block_tables: list[int] = []
        for run in runs:
            start, end, table = run.start, run.start + run.length, run.block_table
            for first in range(start, end, tile_tokens):
                row = len(positions) + first - start
                tiles += (row, min(tile_tokens, end - first), first, len(block_tables))
            positions += range(start, end)
            for index in range(start // BLOCK_SIZE, (end - 1) // BLOCK_SIZE + 1):
                first, offset = index * BLOCK_SIZE, (table[index] - index) * BLOCK_SIZE
                slots += range(offset + max(start, first), offset + min(end, first + BLOCK_SIZE))
            block_tables += table[: (end - 1) // BLOCK_SIZE + 1]
        kv_cache.reserve_blocks(max(block_tables, default=-1) + 1)
        padding = range(len(token_ids), graph_rows or 0)
        for row in padding:
            tiles += (row, 1, -1, 0)  # At position -1, a query has no keys.
        zeros = [0] * len(padding)
        sections = (
            *([*token_ids, *zeros], positions + zeros, slots + [-1] * len(padding)),
            *(marks, output_indices, tiles, kv_cache.get_addresses(), block_tables),
        )
        values, ranges = array("q"), []
        for section in sections:
            ranges.append(slice(len(values), len(values) + len(section)))
            values.fromlist([*section, *[0] * (len(section) % 2)])  # 16-byte alignment.
        return cls(torch.frombuffer(values, dtype=torch.int64), ranges, graph_rows is not None)

    def create_views(self, device_buffer: torch.Tensor) -> StepInputs:
        """Return the inputs as views of `device_buffer`, which starts with a copy of `buffer`."""
        views = [device_buffer[section] for section in self.ranges[:-1]]
        return StepInputs._make([*views, device_buffer[self.ranges[-1].start :], self.is_decoding])
