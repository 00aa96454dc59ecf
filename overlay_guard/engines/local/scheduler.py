"""Decides which tokens of which sequences each step computes."""

import math

from overlay_guard.engines.local.block_manager import BlockManager
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.errors import OutOfMemoryError

MAX_SEQUENCES = 64


class Scheduler:
    """Admits sequences, chunks their prefill, and preempts the newest when blocks run out.

    Decoding comes first, and then prompts in order of arrival, except that short prompts may take
    half of a step ahead of longer ones.

    Args:
        max_running_tokens: New sequences wait while the running ones have more tokens than this.
        context_window: The length of the longest sequence, for which there is always room.
    """

    def __init__(self, max_running_tokens: int, context_window: int) -> None:
        self._max_running_blocks = max_running_tokens // BLOCK_SIZE
        self.block_manager = BlockManager((max_running_tokens + context_window) // BLOCK_SIZE + 2)
        self.running: list[SequenceState] = []
        """In order of admission."""
        self.waiting: list[SequenceState] = []

    def add(self, sequence: SequenceState) -> None:
        """Queue `sequence`."""
        self.waiting.append(sequence)

    def remove_finished(self) -> None:
        """Forget the finished sequences. Their full blocks stay cached."""
        for sequence in [each for each in self.running if each.is_finished]:
            self._stop_sequence(sequence)
        self.waiting = [sequence for sequence in self.waiting if not sequence.is_finished]

    def requeue(self, sequence: SequenceState) -> None:
        """Move a running sequence to the end of the queue, and evict every unused prefix."""
        self._stop_sequence(sequence)
        self.block_manager.evict_unused_blocks()
        self.waiting.append(sequence)

    def schedule(
        self, max_tokens: int, doubling_length: float = math.inf
    ) -> dict[SequenceState, int]:
        """Return how many tokens each sequence computes next, and allocate their blocks.

        The tokens start at `num_computed_tokens`, and may continue into the sequence's draft.

        Args:
            max_tokens: The step's budget.
            doubling_length: The context length at which attention doubles the cost of a prompt
                token. Later chunks of a long prompt shrink, so that steps take equally long.
        """
        scheduled: dict[SequenceState, int] = {}
        blocks, remaining = self.block_manager, max_tokens
        may_admit = blocks.num_used_blocks <= self._max_running_blocks
        for sequence in self._order_candidates(max_tokens // 2, may_admit):
            if len(sequence.token_ids) > blocks.capacity * BLOCK_SIZE:
                sequence.end(_create_memory_error(len(sequence.token_ids), blocks.capacity))
                continue
            if not sequence.block_table:
                if not may_admit or len(self.running) >= MAX_SEQUENCES:
                    continue
                self.waiting.remove(sequence)
                self.running.append(sequence)
                blocks.acquire_prefix(sequence)
            start = sequence.num_computed_tokens
            cost = 1 + start / doubling_length if start < sequence.prompt_length else 1
            pending = len(sequence.token_ids) + len(sequence.draft) - start
            count = min(pending, math.ceil(remaining / cost))
            while not blocks.try_allocate(sequence, start + count):
                may_admit, newest = False, self.running[-1]
                self._stop_sequence(newest)
                self.waiting.insert(0, newest)
                remaining += scheduled.pop(newest, 0)
                if newest is sequence:
                    break
            else:
                scheduled[sequence] = count
                remaining -= round(count * cost)
            if remaining <= 0:
                break
        return scheduled

    def record_progress(self, sequence: SequenceState, count: int) -> None:
        """Record that `count` scheduled tokens were computed, after appending the sampled ones."""
        # The last sampled token and any rejected draft tokens are not in the cache.
        end = min(sequence.num_computed_tokens + count, len(sequence.token_ids) - 1)
        sequence.num_computed_tokens, sequence.draft = end, ()
        self.block_manager.cache_full_blocks(sequence)

    def _order_candidates(self, short_prompt_tokens: int, may_admit: bool) -> list[SequenceState]:
        free_slots = MAX_SEQUENCES - len(self.running) if may_admit else 0
        decoding, short, long = [], [], []
        for sequence in self.running + self.waiting if free_slots else self.running:
            count = len(sequence.token_ids) - sequence.num_computed_tokens
            is_running = bool(sequence.block_table)
            if is_running and count == 1:
                decoding.append(sequence)
                continue
            # The oldest waiting sequence has a slot reserved, so short prompts cannot starve it.
            is_short = count <= short_prompt_tokens and (is_running or free_slots > 0)
            if not is_running and (is_short or sequence is self.waiting[0]):
                free_slots -= 1
            if is_short:
                short.append(sequence)
                short_prompt_tokens -= count
            else:
                long.append(sequence)
        return decoding + short + long

    def _stop_sequence(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        self.block_manager.release_blocks(sequence)
        sequence.draft = ()


def _create_memory_error(token_count: int, capacity: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"The request needs a KV cache of {token_count:,} tokens, and this process's memory limit "
        f"leaves room for {capacity * BLOCK_SIZE:,}. Send a shorter prompt, or raise the limit."
    )
