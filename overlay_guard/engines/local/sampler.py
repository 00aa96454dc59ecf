"""Selects the tokens of a step together, on the logits' device, and verifies draft tokens.

A token depends only on its logits, options, seed and position. It is therefore the same in any
batch, and a draft token can be accepted exactly when it equals the sampled token.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.errors import ModelError
from overlay_guard.generation.state import NON_FINITE_MESSAGE, GenerationState, Sample
from overlay_guard.overlays.model import copy_to_device

_GROUP_SIZE = 256
_RADIX_BITS = 15
_BITS_OF_ONE = 0x3F800000
"""1.0 in float32. The bits of numbers in [0, 1] have the numbers' order, and fit in two radixes."""
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-30, 1e30
_CPU_CHUNK_LOGITS = 2**17
"""The intermediate tensors of this many logits stay in the processor's cache."""


class SamplingRequest(NamedTuple):
    """Selects the token at `position` of a completion from `logits[row]`."""

    row: int
    generation: GenerationState | None
    """If `None`, the row is only checked for non-finite values."""
    position: int = 0


class SequenceLogits(NamedTuple):
    """A sequence's logits in one step: those at `row`, and one more row for each draft token."""

    sequence: SequenceState
    row: int
    draft: Sequence[int] | None = ()
    """`None` if the sequence takes no token, as in the middle of a chunked prefill."""


class Sampler:
    """Appends sampled tokens to sequences. The last are parsed and streamed by `flush`.

    Args:
        is_asynchronous: Whether the device runs ahead of the host. A draft's rows are then sampled
            together, which saves synchronisations but wastes the rows after a rejected token.
    """

    def __init__(self, is_asynchronous: bool) -> None:
        self._is_asynchronous = is_asynchronous
        self._unflushed: list[SequenceState] = []

    def advance_sequences(
        self, logits: torch.Tensor, outputs: Sequence[SequenceLogits]
    ) -> set[SequenceState]:
        """Append tokens until one differs from the draft. Return the sequences that failed."""
        failed: set[SequenceState] = set()
        while outputs:
            self.flush()  # Grammars and penalties depend on the earlier tokens.
            requests = [request for output in outputs for request in self._create_requests(output)]
            rows = [request.row for request in requests]
            samples = dict(zip(rows, sample_tokens(logits, requests), strict=True))
            self._unflushed = [output.sequence for output in outputs]
            outputs = [rest for each in outputs if (rest := _accept_samples(each, samples, failed))]
        return failed

    def flush(self) -> None:
        """Parse and stream the tokens appended so far."""
        sequences, self._unflushed = self._unflushed, []
        for sequence in sequences:
            sequence.flush()

    def _create_requests(self, output: SequenceLogits) -> list[SamplingRequest]:
        sequence, row, draft = output
        if draft is None or sequence.is_finished:
            return [SamplingRequest(row, None)]
        generation = sequence.generation
        position = len(sequence.token_ids) - sequence.prompt_length
        if not draft or not self._is_asynchronous or generation.depends_on_history:
            return [SamplingRequest(row, generation, position)]
        return [
            SamplingRequest(row + offset, generation, position + offset)
            for offset in range(len(draft) + 1)
        ]


def _accept_samples(
    output: SequenceLogits, samples: Mapping[int, Sample | Exception], failed: set[SequenceState]
) -> SequenceLogits | None:
    """Append the samples that follow the draft. Return the rows that remain to be sampled."""
    sequence, row, draft = output
    while (sample := samples.get(row)) is not None:
        if isinstance(sample, Exception):
            sequence.flush()
            sequence.end(sample)
            failed.add(sequence)
            return None
        if draft is None or sequence.is_finished:
            return None
        sequence.append_sample(sample)
        if sequence.is_finished or not draft or sample.token_id != draft[0]:
            return None
        row, draft = row + 1, draft[1:]
    return SequenceLogits(sequence, row, draft)


def sample_tokens(
    logits: torch.Tensor, requests: Sequence[SamplingRequest]
) -> list[Sample | Exception]:
    """Return each request's token or error, with one synchronisation. `logits` is not modified."""
    try:
        return _sample_batch(_select_rows(logits, [r.row for r in requests]).float(), requests)
    except Exception as error:
        if len(requests) == 1:
            return [error]
    middle = len(requests) // 2
    return sample_tokens(logits, requests[:middle]) + sample_tokens(logits, requests[middle:])


def _sample_batch(
    logits: torch.Tensor, requests: Sequence[SamplingRequest]
) -> list[Sample | Exception]:
    generations = {i: r.generation for i, r in enumerate(requests) if r.generation is not None}
    if any(
        g.depends_on_history or g.options.logit_bias or g.logits_processor
        for g in generations.values()
    ):
        logits = logits.clone()
    for index, generation in generations.items():
        if generation.logits_processor:
            logits[index] = generation.logits_processor(requests[index].position, logits[index])
        if generation.constraint:
            _mask_logits(logits[index], generation)
    logprob_rows = [index for index, g in generations.items() if g.options.logprobs]
    logprobs = _select_rows(logits, logprob_rows).log_softmax(1) if logprob_rows else None
    _add_offsets(logits, generations)

    maxima, token_ids = _find_maxima(logits)
    random_rows = [index for index, g in generations.items() if g.options.temperature]
    chunk_size = max(_CPU_CHUNK_LOGITS // logits.shape[1], 1) if logits.is_cpu else len(requests)
    for start in range(0, len(random_rows), chunk_size):
        rows = random_rows[start : start + chunk_size]
        scores = _select_rows(logits, rows) - _select_rows(maxima, rows)[:, None]
        drawn = _draw_tokens(scores, [(generations[i], requests[i].position) for i in rows])
        token_ids.index_copy_(0, _create_tensor(rows, torch.long, logits), drawn)

    # One copy returns everything. float32 represents token ids below 2**24 exactly.
    parts = [maxima, token_ids.float()]
    if logprobs is not None:
        top_count = min(max(g.options.top_logprobs for g in generations.values()), logits.shape[1])
        selected = _select_rows(token_ids, logprob_rows)[:, None]
        ids = torch.cat([selected, logprobs.topk(top_count).indices], 1)
        parts.append(torch.stack([ids.float(), logprobs.gather(1, ids)], 2).flatten())
    values, count = torch.cat(parts).numpy(force=True), len(requests)
    tables = {}
    if logprob_rows:
        pairs = values[2 * count :].reshape(len(logprob_rows), -1, 2).tolist()
        tables = {
            index: {int(token_id): value for token_id, value in row_pairs}
            for index, row_pairs in zip(logprob_rows, pairs, strict=True)
        }
    return [
        Sample(int(token_id), tables.get(index))
        if math.isfinite(maximum)
        else ModelError(NON_FINITE_MESSAGE)
        for index, (maximum, token_id) in enumerate(values[: 2 * count].reshape(2, -1).T.tolist())
    ]


def _mask_logits(logits: torch.Tensor, generation: GenerationState) -> None:
    """Set each token that violates the grammar to -inf, in one row."""
    constraint = generation.constraint
    assert constraint is not None
    mask = torch.frombuffer(constraint.compute_mask(), dtype=torch.uint8)[: len(logits)]
    is_forbidden = _upload_tensor(mask, logits) == 0
    if generation.parser.is_calling and constraint.may_end:
        # End if the argmax is forbidden. Otherwise, prose would be forced into another call.
        should_end = is_forbidden.gather(0, _find_maxima(logits[None])[1])
        is_not_eos = torch.arange(len(logits), device=logits.device) != constraint.eos_token_id
        is_forbidden = torch.where(should_end, is_not_eos, is_forbidden)
    logits.masked_fill_(is_forbidden, -torch.inf)


def _add_offsets(logits: torch.Tensor, generations: Mapping[int, GenerationState]) -> None:
    """Apply `logit_bias` and the penalties in place."""
    indices: list[int] = []
    values: list[float] = []
    for row, generation in generations.items():
        if offsets := generation.compute_logit_offsets():
            start = row * logits.shape[1]
            indices += [start + token_id for token_id in offsets]
            values += offsets.values()
    if indices:
        logits.put_(
            index := _create_tensor(indices, torch.long, logits),
            logits.take(index) + _create_tensor(values, torch.float32, logits),
        )


def _find_maxima(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's maximum and its index. NaN counts as the maximum."""
    if not values.is_cpu:
        return values.max(1)
    array = values.numpy()  # numpy's argmax is many times faster than torch's.
    indices = array.argmax(1)
    return torch.from_numpy(array[np.arange(len(array)), indices]), torch.from_numpy(indices)


def _draw_tokens(scores: torch.Tensor, rows: Sequence[tuple[GenerationState, int]]) -> torch.Tensor:
    """Sample from `scores`, whose row maxima are 0, and which are overwritten."""
    options, vocabulary_size = [generation.options for generation, _ in rows], scores.shape[1]
    top_ks = [o.top_k if 0 < o.top_k < vocabulary_size else 0 for o in options]
    if max_top_k := max(top_ks):
        top_scores = functional.pad(scores.topk(max_top_k).values, (1, 0), value=-torch.inf)
        minima = top_scores.gather(1, _create_tensor(top_ks, torch.long, scores)[:, None])
        scores.masked_fill_(scores < minima, -torch.inf)
    parameters = [
        [
            min(max(o.temperature, _MIN_TEMPERATURE), _MAX_TEMPERATURE),
            o.top_p if o.top_p < 1 else math.inf,
        ]
        for o in options
    ]
    temperatures, top_ps = _create_tensor(parameters, torch.float32, scores).split(1, 1)
    # A non-finite row fails later, and must not produce an index out of range before that.
    weights = scores.div_(temperatures).exp_().nan_to_num_(0.0)
    if any(o.top_p < 1 for o in options):
        _keep_nucleus(weights, top_ps)

    # Gumbel-max sampling of a group, then of a token in it, needs little noise. Unlike inverting
    # the cumulative distribution, it rarely changes its result when the logits are rounded.
    if padding := -vocabulary_size % _GROUP_SIZE:
        weights = functional.pad(weights, (0, padding))
    groups = weights.view(len(rows), -1, _GROUP_SIZE)
    noise = _upload_tensor(_generate_noise(rows, _GROUP_SIZE + groups.shape[1]), scores)
    group_ids = (groups.sum(2) / noise[:, _GROUP_SIZE:]).argmax(1)
    members = groups.gather(1, group_ids[:, None, None].expand(-1, 1, _GROUP_SIZE))[:, 0]
    return (members / noise[:, :_GROUP_SIZE]).argmax(1).add_(group_ids, alpha=_GROUP_SIZE)


def _keep_nucleus(weights: torch.Tensor, top_ps: torch.Tensor) -> None:
    """Zero each weight in [0, 1] whose larger weights already sum to `top_ps` of the total.

    A radix selection finds the exact threshold from two histograms, without sorting.
    """
    bin_count = 1 << _RADIX_BITS
    keys = _BITS_OF_ONE - weights.view(torch.int32)
    high_keys = keys >> _RADIX_BITS

    def accumulate_bins(bins: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        histogram = values.new_zeros(len(values), bin_count)
        return histogram.scatter_add_(1, bins.long(), values).cumsum(1)

    def find_bin(totals: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        return torch.searchsorted(totals, target, out_int32=True).clamp_(max=bin_count - 1)

    totals = accumulate_bins(high_keys, weights)
    target = totals[:, -1:] * top_ps
    high = find_bin(totals, target)
    # The second histogram omits lower bins' tokens, so subtract their weight from the target.
    target -= totals.gather(1, (high - 1).clamp_(min=0).long()) * (high > 0)
    low = find_bin(accumulate_bins(keys & (bin_count - 1), weights * (high_keys == high)), target)
    weights.mul_(keys <= low.add_(high, alpha=bin_count))


def _generate_noise(rows: Sequence[tuple[GenerationState, int]], size: int) -> torch.Tensor:
    """Return `size` exponential variates for each row, determined by its seed and position."""
    random_bytes = b"".join(
        hashlib.shake_128(b"%d %d" % (generation.seed, position)).digest(4 * size)
        for generation, position in rows
    )
    uniform = (np.frombuffer(random_bytes, "<u4").reshape(len(rows), size) + 0.5) / 2**32
    return torch.from_numpy(-np.log(uniform).astype(np.float32))


def _select_rows(values: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Return `values[rows]` for ascending `rows`: a view if they are consecutive."""
    if rows[-1] - rows[0] + 1 == len(rows):
        return values[rows[0] : rows[-1] + 1]
    return values.index_select(0, _create_tensor(rows, torch.long, values))


def _create_tensor(
    values: Sequence[object], dtype: torch.dtype, reference: torch.Tensor
) -> torch.Tensor:
    return _upload_tensor(torch.tensor(values, dtype=dtype), reference)


def _upload_tensor(tensor: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """A large copy from pageable memory would wait for the queued forward pass."""
    return copy_to_device(tensor.pin_memory() if reference.is_cuda else tensor, reference.device)
