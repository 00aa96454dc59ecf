"""Continuous batching: requests join and leave between steps, and share cached prefixes."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from overlay_guard.engines.local.attention.metadata import MAX_IN_PLACE_TOKENS
from overlay_guard.engines.local.interfaces import Runner
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, KVCacheFullError, ScheduledTokens
from overlay_guard.engines.local.memory import read_memory_headroom
from overlay_guard.engines.local.sampler import Sampler, SequenceLogits
from overlay_guard.engines.local.scheduler import Scheduler
from overlay_guard.engines.local.sequence import SequenceState

_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 512, 2048
"""The most tokens in one step. A longer prompt is chunked, while other requests decode."""
_CPU_DOUBLING_LENGTH = 2048
"""About the context length at which attention doubles the cost of a token in a small model."""
_RESERVED_BYTES = 300 * 10**6
"""Under a memory limit, the KV cache leaves this much for activations and incoming requests."""

_Batch = Sequence[tuple[SequenceState, int]]
"""Sequences, and the number of tokens that each computes."""


class ContinuousBatcher:
    """The `Batcher` for models that attend over KV blocks."""

    def __init__(self, runner: Runner, context_window: int) -> None:
        self._runner, self._context_window = runner, context_window
        self._block_bytes = _estimate_block_bytes(runner)
        self.clear()

    def clear(self) -> None:
        self._scheduler = Scheduler(self._runner.max_running_tokens, self._context_window)
        self._sampler = Sampler(is_asynchronous=not self._runner.is_on_cpu)
        self._kv_cache = self._runner.create_kv_cache()

    def add(self, sequence: SequenceState) -> None:
        self._scheduler.add(sequence)

    def step(self) -> None:
        self._scheduler.remove_finished()
        # Adjacent sequences with similar shapes are attended together.
        batch = sorted(
            self._schedule_step().items(),
            key=lambda item: (item[1] > MAX_IN_PLACE_TOKENS, item[0].num_computed_tokens),
        )
        # Between two decoding steps on a GPU, the first one's tokens are parsed and streamed while
        # the device runs the second. Launching a prefill would delay them for too long.
        should_overlap = not self._runner.is_on_cpu and all(each.is_decoding for each, _ in batch)
        if not should_overlap:
            self._sampler.flush()
        if batch:
            self._run_batch(batch)
        if not should_overlap:
            self._sampler.flush()

    def release_memory(self) -> None:
        self._sampler.flush()
        self._scheduler.remove_finished()
        if self._scheduler.block_manager.is_oversized:
            self.clear()

    def _schedule_step(self) -> dict[SequenceState, int]:
        if not self._runner.is_on_cpu:
            return self._scheduler.schedule(_GPU_STEP_TOKENS)
        if (headroom := read_memory_headroom()) is not None:
            block_count = (headroom - _RESERVED_BYTES) // self._block_bytes
            self._scheduler.block_manager.limit_growth(block_count)
        if self._count_sequences() == 1:
            # Short steps limit a single request's activations. With many, the KV cache dominates.
            return self._scheduler.schedule(_CPU_STEP_TOKENS // 2)
        return self._scheduler.schedule(_CPU_STEP_TOKENS, _CPU_DOUBLING_LENGTH)

    def _count_sequences(self) -> int:
        return len(self._scheduler.running) + len(self._scheduler.waiting)

    def _run_batch(self, batch: _Batch) -> None:
        """A failed pass changes no scheduler state, so bisect until one request is isolated."""
        try:
            logits, outputs = self._compute_logits(batch)
        except Exception as error:
            if len(batch) == 1:
                self._handle_failure(batch[0][0], error)
                return
        else:
            self._record_progress(batch, self._sampler.advance_sequences(logits, outputs))
            return
        self._run_batch(batch[: len(batch) // 2])
        self._run_batch(batch[len(batch) // 2 :])

    def _handle_failure(self, sequence: SequenceState, error: Exception) -> None:
        """If KV blocks run out, evict unused prefixes and retry; then fail the longest request."""
        self._sampler.flush()
        sequences = self._scheduler.running + self._scheduler.waiting
        is_longest = len(sequence.token_ids) == max(len(other.token_ids) for other in sequences)
        if isinstance(error, KVCacheFullError) and not (sequence.was_requeued and is_longest):
            sequence.was_requeued = True
            self._scheduler.requeue(sequence)
        else:
            sequence.end(error)

    def _compute_logits(self, batch: _Batch) -> tuple[torch.Tensor, list[SequenceLogits]]:
        runs: list[ScheduledTokens] = []
        outputs: list[SequenceLogits] = []
        token_ids: list[int] = []
        marks: list[int] = []
        output_indices: list[int] = []
        for sequence, count in batch:
            start = sequence.num_computed_tokens
            end = start + count
            token_ids += sequence.token_ids[start:end]
            marks += sequence.marks[start:end]
            draft_length = end - len(sequence.token_ids)
            draft = sequence.draft[:draft_length] if draft_length >= 0 else None
            outputs.append(SequenceLogits(sequence, len(output_indices), draft))
            output_indices.append(len(token_ids) - 1)
            if draft:
                output_indices += range(len(token_ids), len(token_ids) + len(draft))
                token_ids += draft
                marks += [0] * len(draft)
            if start < sequence.prompt_length:
                runs += self._split_prompt(sequence, start, end)
            else:
                runs.append(ScheduledTokens(sequence.block_table, start, count))
        logits = self._runner(self._kv_cache, runs, token_ids, marks, output_indices)
        if self._runner.has_detector:
            for sequence, _, draft in outputs:
                if sequence.injection_logits is None and draft is not None:
                    sequence.injection_logits = self._kv_cache.read_injection_logits(
                        sequence.block_table, sequence.prompt_length
                    )
        return logits, outputs

    def _split_prompt(self, sequence: SequenceState, start: int, end: int) -> list[ScheduledTokens]:
        """Split off a prompt's last block, as happens when the rest comes from the cache.

        A repeated request then rounds as it did the first time, and gets the same completion.
        """
        last_block_start = (sequence.prompt_length - 1) // BLOCK_SIZE * BLOCK_SIZE
        should_split = self._runner.is_on_cpu and start < last_block_start < end
        boundaries = [start, last_block_start, end] if should_split else [start, end]
        return [
            ScheduledTokens(sequence.block_table, first, last - first, is_prompt=True)
            for first, last in pairwise(boundaries)
        ]

    def _record_progress(self, batch: _Batch, failed: set[SequenceState]) -> None:
        sequence_count = self._count_sequences()
        # On a GPU, runs of unequal lengths would each need their own kernel launches.
        should_draft = self._runner.is_on_cpu or sequence_count == 1
        for sequence, count in batch:
            if sequence in failed:  # Its blocks may contain NaN, so they must not be shared.
                continue
            self._scheduler.record_progress(sequence, count)
            if should_draft and sequence.is_decoding and not sequence.is_finished:
                draft = sequence.drafter.draft(
                    sequence.token_ids, sequence_count, self._runner.memory_bound_rows
                )
                sequence.draft = draft[: sequence.max_length - len(sequence.token_ids) - 1]


def _estimate_block_bytes(runner: Runner) -> int:
    """Return the size of one KV block of all layers."""
    config = runner.original.model.config.get_text_config()
    head_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return int(
        BLOCK_SIZE * config.num_hidden_layers * 2 * head_count * head_size * runner.kv_itemsize
    )
