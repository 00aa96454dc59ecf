"""Allocates KV blocks, and shares those whose tokens, marks, scope and weights are all equal."""

import hashlib
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Sequence

import torch

from overlay_guard.engines.local.kv_cache import BLOCK_SIZE
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.overlays import OverlaidModel

RETAINED_TOKENS = 4096
"""Finished requests stay cached within this, plus the peak load and the longest sequence."""
_MIN_CAPACITY = 2048 // BLOCK_SIZE


class CacheSaltProvider:
    """Computes the salt that two sequences must share to share a cached prefix."""

    def __init__(self, overlaid: OverlaidModel) -> None:
        self._adapter, self._frozen = overlaid.adapter, list(overlaid.model.parameters())

    @torch.no_grad()
    def get_salt(self, scope: str) -> bytes:
        """Return the salt of `scope`. Modifying a weight changes it, which invalidates prefixes."""
        adapter = [*self._adapter.parameters(), *self._adapter.buffers()]
        versions = [
            (w._version, w.data_ptr()) for w in adapter + self._frozen if not w.is_inference()
        ]
        # Some optimizers write through `.data`, which does not increment `_version`.
        is_saved = self._adapter.config.weights_sha256
        checksums = [float(w.sum()) for w in adapter if w.requires_grad or not is_saved]
        return hashlib.sha256(ascii((scope, hash(tuple(versions)), checksums)).encode()).digest()


def compute_block_hash(parent: bytes, token_ids: Sequence[int], marks: Sequence[int]) -> bytes:
    """Return a full block's key. `parent` is the previous block's key, or the sequence's salt."""
    return hashlib.sha256(parent + array("q", [*token_ids, *marks]).tobytes()).digest()


class BlockManager:
    """Reference-counted block ids, with a prefix cache that evicts the least recently used.

    The lowest free id is allocated first, so the runner's cache grows only with the load.

    Args:
        capacity: The most blocks that may be in use at once.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self._max_capacity = capacity
        self._reference_counts: list[int] = []
        self._free_ids: list[int] = []
        """A heap of the blocks that hold nothing."""
        self._evictable_ids: OrderedDict[int, None] = OrderedDict()
        """The cached blocks that no sequence uses, least recently used first."""
        self._ids_by_hash: dict[bytes, int] = {}
        self._hashes_by_id: dict[int, bytes] = {}
        self._peak_blocks = self._max_sequence_blocks = 0

    @property
    def num_used_blocks(self) -> int:
        """The number of blocks that sequences refer to."""
        return len(self._reference_counts) - len(self._free_ids) - len(self._evictable_ids)

    @property
    def is_oversized(self) -> bool:
        """Whether the peak load used far more blocks than the longest sequence needs."""
        return self._peak_blocks > 2 * max(
            self._max_sequence_blocks, 2 * RETAINED_TOKENS // BLOCK_SIZE
        )

    def limit_growth(self, block_count: int) -> None:
        """Set `capacity` to the blocks used so far plus `block_count`, which may be negative."""
        size = max(len(self._reference_counts) + max(block_count, 0), _MIN_CAPACITY)
        self.capacity = min(size, self._max_capacity)

    def acquire_prefix(self, sequence: SequenceState) -> None:
        """Start `sequence` from its longest cached prefix, short of its last token."""
        for index in range((len(sequence.token_ids) - 1) // BLOCK_SIZE):
            block_hash = self._hash_block(sequence, index)
            if (block_id := self._ids_by_hash.get(block_hash)) is None:
                break
            self._evictable_ids.pop(block_id, None)
            self._reference_counts[block_id] += 1
            sequence.block_table.append(block_id)
            sequence.block_hashes.append(block_hash)
        sequence.num_computed_tokens = len(sequence.block_table) * BLOCK_SIZE
        if not sequence.has_started:
            sequence.generation.cached_tokens = sequence.num_computed_tokens
            sequence.has_started = True

    def try_allocate(self, sequence: SequenceState, length: int) -> bool:
        """Extend the block table to `length` tokens, or return False if that exceeds `capacity`."""
        block_table = sequence.block_table
        if length <= len(block_table) * BLOCK_SIZE:
            return True
        count = -(-length // BLOCK_SIZE) - len(block_table)
        if self.num_used_blocks + count > self.capacity:
            return False
        self._peak_blocks = max(self._peak_blocks, self.num_used_blocks + count)
        self._max_sequence_blocks = max(self._max_sequence_blocks, len(block_table) + count)
        block_table += [self._allocate_block() for _ in range(count)]
        return True

    def cache_full_blocks(self, sequence: SequenceState) -> None:
        """Let other sequences share the blocks that `sequence` has computed in full."""
        for index in range(len(sequence.block_hashes), sequence.num_computed_tokens // BLOCK_SIZE):
            sequence.block_hashes.append(self._hash_block(sequence, index))
            self._cache_block(sequence.block_table[index], sequence.block_hashes[index])

    def release_blocks(self, sequence: SequenceState) -> None:
        """Release the blocks of `sequence`, which then has no computed tokens."""
        # A prefix is useless without its first blocks, so those are evicted last.
        for index, block_id in reversed(list(enumerate(sequence.block_table))):
            if index < len(sequence.block_hashes):
                self._cache_block(block_id, sequence.block_hashes[index])
            self._reference_counts[block_id] -= 1
            if self._reference_counts[block_id]:
                continue
            if block_id in self._hashes_by_id:
                self._evictable_ids[block_id] = None
            else:
                heapq.heappush(self._free_ids, block_id)
        sequence.block_table, sequence.block_hashes, sequence.num_computed_tokens = [], [], 0

    def evict_unused_blocks(self) -> None:
        """Evict every cached block that no sequence uses."""
        while self._evictable_ids:
            self._evict_oldest_block()

    def _hash_block(self, sequence: SequenceState, index: int) -> bytes:
        tokens = slice(index * BLOCK_SIZE, (index + 1) * BLOCK_SIZE)
        parent = sequence.block_hashes[index - 1] if index else sequence.salt
        return compute_block_hash(parent, sequence.token_ids[tokens], sequence.marks[tokens])

    def _cache_block(self, block_id: int, block_hash: bytes) -> None:
        """Cache the block. If another has the same content, mark that one as recently used."""
        cached_id = self._ids_by_hash.setdefault(block_hash, block_id)
        self._hashes_by_id[cached_id] = block_hash
        if cached_id in self._evictable_ids:
            self._evictable_ids.move_to_end(cached_id)

    def _allocate_block(self) -> int:
        retained = self._peak_blocks + self._max_sequence_blocks + RETAINED_TOKENS // BLOCK_SIZE
        if not self._free_ids and len(self._reference_counts) >= min(retained, self.capacity):
            self._evict_oldest_block()
        if not self._free_ids:
            self._reference_counts.append(1)
            return len(self._reference_counts) - 1
        block_id = heapq.heappop(self._free_ids)
        self._reference_counts[block_id] = 1
        return block_id

    def _evict_oldest_block(self) -> None:
        block_id, _ = self._evictable_ids.popitem(last=False)
        del self._ids_by_hash[self._hashes_by_id.pop(block_id)]
        heapq.heappush(self._free_ids, block_id)
