"""Run-length encoded marks in a vLLM request's `extra_args`, and in its block hashes."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXTENSION_KEY = "overlay_guard"
"""Our entry in a request's `extra_args` and in the engine's `additional_config`."""

type Runs = Sequence[Sequence[int]]
"""`(start, end, mark)` for each range of tokens with the same mark, in order. No mark is 0."""


def encode_runs(marks: Sequence[int]) -> Runs:
    """Run-length encode `marks`, omitting unmarked tokens."""
    runs, start = [], 0
    for mark, group in groupby(marks):
        end = start + len(list(group))
        if mark:
            runs.append((start, end, mark))
        start = end
    return runs


def get_runs(sampling_params: Any) -> Runs:
    """Return a request's runs. vLLM's warm-up requests have none."""
    runs: Runs = (getattr(sampling_params, "extra_args", None) or {}).get(EXTENSION_KEY, ())
    return runs


def decode_marks(runs: Runs, start: int, end: int) -> NDArray[np.int32] | None:
    """Return the marks of tokens `start` up to `end`, or None if they are all 0."""
    first = bisect_right(runs, start, key=lambda run: run[1])
    last = bisect_right(runs, end - 1, key=lambda run: run[0])
    if first >= last:
        return None
    marks = np.zeros(end - start, np.int32)
    for run_start, run_end, mark in runs[first:last]:
        marks[max(run_start - start, 0) : run_end - start] = mark
    return marks


class MarkedHasher:
    """Wraps one request's block hasher, which returns the hashes of the blocks not yet hashed.

    A block's hash depends on the adapter and on every mark up to the block's end. Blocks before
    the first mark keep vLLM's hash, so they are shared with unmarked requests.
    """

    def __init__(
        self, plain_hasher: Callable[[Any], list[bytes]], runs: Runs, adapter: str, block_size: int
    ) -> None:
        self._plain_hasher, self._runs = plain_hasher, runs
        self._adapter, self._block_size = adapter.encode(), block_size
        self._plain_hashes: list[bytes] = []
        self._mark_digests: list[bytes] = []
        """For each block, the marks so far. It is empty before the first."""

    def __call__(self, request: Any) -> list[bytes]:
        hashes = request.block_hashes
        del self._plain_hashes[len(hashes) :], self._mark_digests[len(hashes) :]  # vLLM may rewind.
        # vLLM chains each hash to the last. It receives its own chain, so that a block has one
        # hash whether it came with the prompt or was generated later.
        request.block_hashes = self._plain_hashes
        try:
            plain_hashes = self._plain_hasher(request)
        finally:
            request.block_hashes = hashes
        return [self._compute_next_hash(plain) for plain in plain_hashes]

    def _compute_next_hash(self, plain: bytes) -> bytes:
        start = len(self._plain_hashes) * self._block_size
        digest = self._mark_digests[-1] if self._mark_digests else b""
        marks = decode_marks(self._runs, start, start + self._block_size)
        if marks is not None:
            earlier = digest or self._adapter
            digest = hashlib.sha256(earlier + start.to_bytes(8) + marks.tobytes()).digest()
        self._plain_hashes.append(plain)
        self._mark_digests.append(digest)
        return hashlib.sha256(plain + digest).digest()[: len(plain)] if digest else plain
