"""Padded batches, for models that cannot attend over KV blocks, such as recurrent hybrids."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from overlay_guard.engines.local.sampler import Sampler, SequenceLogits
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.overlays import OverlaidModel

_SPARE_TOKENS = 32
_MAX_SNAPSHOTS = 4


class _AppendingLayer(DynamicLayer):
    """`DynamicLayer` copies its whole history for each token; in a batch that is 40% of a step."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffer: torch.Tensor | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not start or key_states.shape != value_states.shape:
            return super().update(key_states, value_states, *args, **kwargs)
        buffer = self._buffer
        if buffer is None or buffer.shape[-2] < end:
            rows, heads, _, size = key_states.shape
            buffer = self._buffer = key_states.new_empty(2, rows, heads, end + _SPARE_TOKENS, size)
            assert self.keys is not None and self.values is not None
            buffer[0, :, :, :start], buffer[1, :, :, :start] = self.keys, self.values
        buffer[0, :, :, start:end], buffer[1, :, :, start:end] = key_states, value_states
        self.keys, self.values = buffer[0, :, :, :end], buffer[1, :, :, :end]
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        if self._buffer is None:
            super().reorder_cache(beam_idx)
        else:
            end = self.get_seq_length()
            self._buffer = self._buffer.index_select(1, beam_idx.to(self._buffer.device))
            self.keys, self.values = self._buffer[:, :, :, :end]


def create_cache(model: PreTrainedModel) -> DynamicCache:
    """Return an empty cache for one batch."""
    cache = DynamicCache(config=model.config)
    cache.layers = [_AppendingLayer() if type(x) is DynamicLayer else x for x in cache.layers]
    return cache


_Prefix = tuple[bytes, tuple[int, ...], tuple[int, ...]]


class _Snapshot(NamedTuple):
    """The model's state after the first `length` tokens of a prompt."""

    cache: DynamicCache
    length: int = 0
    injection_logits: torch.Tensor = torch.zeros(0)
    """One for each of those tokens, if the adapter has a detection head."""


class SnapshotCache:
    """The states after recent prompts. A recurrent state cannot be truncated, only reused whole."""

    def __init__(self) -> None:
        self._snapshots: dict[_Prefix, _Snapshot] = {}

    def find(self, sequence: SequenceState) -> _Snapshot | None:
        """Return a copy of the longest snapshot that is a prefix of `sequence`."""
        if not (prefixes := self._find_prefixes(sequence, sequence.prompt_length - 1)):
            return None
        longest = max(prefixes, key=lambda prefix: len(prefix[1]))
        self._snapshots[longest] = self._snapshots.pop(longest)
        return copy.deepcopy(self._snapshots[longest])

    def save(self, sequence: SequenceState, snapshot: _Snapshot) -> None:
        """Store a copy, replacing the conversation's earlier turns or else the oldest snapshot."""
        for prefix in (
            self._find_prefixes(sequence, snapshot.length)
            or list(self._snapshots)[: 1 - _MAX_SNAPSHOTS]
        ):
            del self._snapshots[prefix]
        self._snapshots[_get_prefix(sequence, snapshot.length)] = copy.deepcopy(snapshot)

    def _find_prefixes(self, sequence: SequenceState, longest: int) -> list[_Prefix]:
        return [p for p in self._snapshots if p == _get_prefix(sequence, min(len(p[1]), longest))]


def _get_prefix(sequence: SequenceState, length: int) -> _Prefix:
    return sequence.salt, tuple(sequence.token_ids[:length]), tuple(sequence.marks[:length])


_MAX_BATCH_TOKENS = 32_768
"""The most that the running batches' caches may grow to, padding included."""
_FINISHED_FRACTION = 0.125
"""Removing finished rows copies the cache, so it waits until they are this fraction of a batch."""
_SUFFIX_TOKENS = 16
"""A snapshot omits the prompt's end, which a template may render differently in the next turn."""


class StaticBatcher:
    """Groups waiting requests into padded batches, and steps through those round-robin."""

    def __init__(self, overlaid: OverlaidModel, reuses_prefixes: bool) -> None:
        self._overlaid, self._reuses_prefixes = overlaid, reuses_prefixes
        self.clear()

    def clear(self) -> None:
        self._new_sequences: list[SequenceState] = []
        self._waiting: deque[list[SequenceState]] = deque()
        self._running: deque[tuple[list[SequenceState], Iterator[bool]]] = deque()
        self._snapshots = SnapshotCache()

    def add(self, sequence: SequenceState) -> None:
        self._new_sequences.append(sequence)

    def step(self) -> None:
        self.release_memory()
        while self._waiting and self._has_capacity(self._waiting[0]):
            if sequences := [
                sequence for sequence in self._waiting.popleft() if not sequence.is_finished
            ]:
                self._running.append((sequences, self._decode_sequences(sequences)))
        if not self._running:
            return
        sequences, steps = self._running.popleft()
        try:
            if next(steps, False):
                self._running.append((sequences, steps))
        except Exception as error:
            if len(sequences) == 1:
                sequences[0].end(error)
            else:  # Bisect until the failing request is isolated. Generated tokens are retained.
                self._waiting.extendleft(
                    [sequences[len(sequences) // 2 :], sequences[: len(sequences) // 2]]
                )

    def release_memory(self) -> None:
        self._running = deque(batch for batch in self._running if _has_unfinished(batch[0]))
        self._waiting = deque(
            filter(_has_unfinished, [*self._waiting, *_group_by_length(self._new_sequences)])
        )
        self._new_sequences = []

    def _has_capacity(self, sequences: list[SequenceState]) -> bool:
        used_tokens = sum(_count_padded_tokens(running) for running, _ in self._running)
        return not used_tokens or used_tokens + _count_padded_tokens(sequences) <= _MAX_BATCH_TOKENS

    def _decode_sequences(self, sequences: Sequence[SequenceState]) -> Iterator[bool]:
        """Advance every sequence by one token, yield, and repeat until all are finished."""
        device, sampler = self._overlaid.model.device, Sampler(is_asynchronous=False)
        cache, start, prefix_logits = self._prefill_prefix(sequences)
        token_ids = _pad_left([sequence.token_ids[start:] for sequence in sequences])
        marks: torch.Tensor | None = _pad_left([sequence.marks[start:] for sequence in sequences])
        attention = _pad_left([[1] * len(sequence.marks) for sequence in sequences]).to(device)
        positions = (attention.cumsum(1) - 1).clamp(min=0)[:, start:]
        while True:
            logits, injection_logits = self._compute_logits(
                token_ids, marks, cache, attention_mask=attention, position_ids=positions
            )
            if injection_logits is not None:
                for sequence, row in zip(sequences, injection_logits, strict=True):
                    unpadded = row[start - len(sequence.token_ids) :]
                    sequence.injection_logits = torch.cat([prefix_logits, unpadded])
            outputs = [SequenceLogits(sequence, row) for row, sequence in enumerate(sequences)]
            sampler.advance_sequences(logits, outputs)
            sampler.flush()
            yield True
            token_ids = torch.tensor([sequence.token_ids[-1:] for sequence in sequences])
            active = [index for index, sequence in enumerate(sequences) if not sequence.is_finished]
            if not active:
                return
            if len(active) <= len(sequences) * (1 - _FINISHED_FRACTION):
                cache.reorder_cache(cast(torch.LongTensor, torch.tensor(active, device=device)))
                sequences = [sequences[index] for index in active]
                token_ids, attention, positions = (
                    token_ids[active],
                    attention[active],
                    positions[active],
                )
            marks = None
            attention = torch.nn.functional.pad(attention, (0, 1), value=1)
            # A finished row retains its position, so that it stays inside the context window.
            advanced = torch.tensor(
                [[not sequence.is_finished] for sequence in sequences], device=device
            )
            positions = positions[:, -1:] + advanced

    def _prefill_prefix(self, sequences: Sequence[SequenceState]) -> _Snapshot:
        """Return the state to start from. Only a batch of one reuses and saves snapshots."""
        model, sequence = self._overlaid.model, sequences[0]
        end = sequence.prompt_length - _SUFFIX_TOKENS
        if len(sequences) > 1 or end < _SUFFIX_TOKENS or not self._reuses_prefixes:
            return _Snapshot(create_cache(model))
        snapshot = self._snapshots.find(sequence) or _Snapshot(create_cache(model))
        cache, start, prefix_logits = snapshot
        sequence.generation.cached_tokens = start
        if start < end:
            token_ids, marks = (
                _pad_left([sequence.token_ids[start:end]]),
                _pad_left([sequence.marks[start:end]]),
            )
            positions = torch.arange(start, end, device=model.device)[None]
            _, injection_logits = self._compute_logits(
                token_ids, marks, cache, position_ids=positions
            )
            if injection_logits is not None:
                prefix_logits = torch.cat([prefix_logits, injection_logits[0]])
            snapshot = _Snapshot(cache, end, prefix_logits)
            self._snapshots.save(sequence, snapshot)
        return snapshot

    def _compute_logits(
        self,
        token_ids: torch.Tensor,
        marks: torch.Tensor | None,
        cache: DynamicCache,
        **inputs: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each row's next-token logits, and any injection logits [batch, tokens]."""
        # An index, not a count: a count leaves a strided view, for which torch copies the whole
        # output matrix once for each row.
        last = torch.tensor([token_ids.shape[1] - 1], device=self._overlaid.model.device)
        logits, injection_logits = self._overlaid.forward_with_optional_detection(
            token_ids, marks, cache=cache, use_cache=True, logits_to_keep=last, **inputs
        )
        on_cpu = None if injection_logits is None else injection_logits.cpu()
        return logits[:, 0], on_cpu


def _group_by_length(sequences: Sequence[SequenceState]) -> Iterator[list[SequenceState]]:
    """Split into batches within `_MAX_BATCH_TOKENS` that need little padding."""
    group: list[SequenceState] = []
    for sequence in sorted(sequences, key=lambda sequence: len(sequence.token_ids)):
        if group and (
            _count_padded_tokens([*group, sequence]) > _MAX_BATCH_TOKENS
            or len(sequence.token_ids) > 1.25 * len(group[0].token_ids) + 32
        ):
            yield group
            group = []
        group.append(sequence)
    if group:
        yield group


def _has_unfinished(sequences: Sequence[SequenceState]) -> bool:
    return not all(sequence.is_finished for sequence in sequences)


def _count_padded_tokens(sequences: Sequence[SequenceState]) -> int:
    return len(sequences) * max(sequence.max_length for sequence in sequences)


def _pad_left(rows: Sequence[Sequence[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side="left")
