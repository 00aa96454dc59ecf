"""The interfaces of batchers, of model runners and of their KV caches."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from overlay_guard.engines.local.kv_cache import ScheduledTokens
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.overlays import OverlaidModel


class BlockStorage(Protocol):
    """A runner's KV cache. Block ids are dense from 0, and the lowest free id is used first."""

    def read_injection_logits(self, block_table: Sequence[int], length: int) -> torch.Tensor:
        """Return the detection head's logits for the first `length` tokens, on the CPU."""


class Runner(Protocol):
    """Runs one step of continuous batching."""

    original: OverlaidModel
    """The plain model and adapter that this runner reproduces."""
    has_detector: bool
    is_on_cpu: bool
    max_running_tokens: int
    """New requests wait while the running ones have more cached tokens than this."""
    kv_itemsize: int
    """The most bytes that the cache uses for one feature of a key or value."""
    memory_bound_rows: int
    """Above this many tokens, a step is compute-bound, and drafts are no longer nearly free."""

    def create_kv_cache(self) -> BlockStorage:
        """Return an empty cache. The previous one is no longer used."""

    def __call__(
        self,
        kv_cache: Any,
        runs: Sequence[ScheduledTokens],
        token_ids: Sequence[int],
        marks: Sequence[int],
        output_indices: Sequence[int],
    ) -> torch.Tensor:
        """Add the concatenated tokens of `runs` to `kv_cache`, which `create_kv_cache` returned.

        Returns:
            The logits at `output_indices`, on the runner's device, in any floating-point dtype.
            The caller does not modify them, and does not read them after the next call.

        Raises:
            KVCacheFullError: If there is no memory for a block.
        """


class Batcher(Protocol):
    """Runs sequences together. Only the worker thread calls it."""

    def add(self, sequence: SequenceState) -> None: ...

    def step(self) -> None:
        """Remove the finished sequences, and run one forward pass for some of the others."""

    def release_memory(self) -> None:
        """Free the memory that only a heavy load needs. Called when the engine becomes idle."""

    def clear(self) -> None:
        """Remove every sequence and every cached prefix."""
