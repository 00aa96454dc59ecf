"""The state of one completion: its sampling inputs, stop conditions and the final reply."""

import json
import math
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from overlay_guard.errors import ModelError
from overlay_guard.generation.parsers import OutputParser
from overlay_guard.generation.structured_output import Constraint
from overlay_guard.generation.validation import Validator
from overlay_guard.rendering import Rendered
from overlay_guard.reply import FinishReason, Provenance, Reply, TokenLogprob, Usage
from overlay_guard.request import Options

NON_FINITE_MESSAGE = (
    "The model's output is not finite. Use dtype float32, or bfloat16 instead of float16."
)


class Sample(NamedTuple):
    """A selected token. `logprobs` covers it and the most probable tokens."""

    token_id: int
    logprobs: Mapping[int, float] | None = None


class GenerationState:
    """One completion in progress. `ModelEngine.create_generation_state` creates it."""

    def __init__(
        self,
        prompt: Rendered,
        options: Options,
        max_tokens: int,
        eos_token_ids: Collection[int],
        parser: OutputParser,
        constraint: Constraint | None,
        validators: Mapping[str | None, Validator],
        decode_bytes: Callable[[list[int]], bytes] | None,
    ) -> None:
        self.prompt, self.max_tokens = prompt, max_tokens
        self.parser, self.constraint = parser, constraint
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.options, self.eos_token_ids = options, eos_token_ids
        self._validators, self._decode_bytes = validators, decode_bytes
        self._text, self._num_tokens, self._released_length = "", 0, 0
        self._token_counts: Counter[int] = Counter()
        self._logprobs: list[TokenLogprob] = []
        self.seed = secrets.randbits(64) if options.seed is None else options.seed
        self._has_penalties = bool(options.presence_penalty or options.frequency_penalty)
        self.depends_on_history = self._has_penalties or constraint is not None
        """Whether sampling a token requires that the earlier ones have been appended."""
        self.logits_processor: Callable[[int, torch.Tensor], torch.Tensor] | None = None
        """If set, maps a position in the completion and its logits to the logits to sample from."""

    def compute_logit_offsets(self) -> Mapping[int, float]:
        """Return `logit_bias` less the penalties, which count generated tokens only."""
        options = self.options
        if not self._has_penalties:
            return options.logit_bias
        offsets = dict(options.logit_bias)
        for token_id, count in self._token_counts.items():
            penalty = options.presence_penalty + count * options.frequency_penalty
            offsets[token_id] = offsets.get(token_id, 0) - penalty
        return offsets

    def append_token(self, token_id: int, logprobs: Mapping[int, float] | None = None) -> None:
        """Append a selected token. `logprobs` covers it and the most probable tokens."""
        parser, constraint = self.parser, self.constraint
        self._num_tokens += 1
        self._token_counts[token_id] += 1
        is_complete = token_id in self.eos_token_ids
        is_at_limit = self._num_tokens == self.max_tokens
        if not is_complete:
            self._text += parser.parse_token(token_id)
            if logprobs:
                self._record_logprobs(token_id, logprobs)
            if constraint:
                constraint.consume_token(token_id)
                ends_call = is_at_limit and parser.is_calling and constraint.may_end
                is_complete = constraint.has_ended or ends_call
        if is_complete or is_at_limit:
            self._text += parser.flush_text(is_complete)

        matches = (self._text.find(stop, self._released_length) for stop in self.options.stop)
        if positions := [position for position in matches if position >= 0]:
            self._text, is_complete = self._text[: min(positions)], True
        if is_complete:
            self.finish_reason = "tool_calls" if parser.calls else "stop"
        elif is_at_limit:
            self.finish_reason = "length"

    def release(self) -> str:
        """Return the text since the last call, except a suffix that may start a stop sequence."""
        held_length, pending_length = 0, len(self._text) - self._released_length
        for stop in () if self.finish_reason else self.options.stop:
            lengths = range(min(len(stop) - 1, pending_length), held_length, -1)
            held_length = next(
                (length for length in lengths if self._text.endswith(stop[:length])), held_length
            )
        start, self._released_length = self._released_length, len(self._text) - held_length
        return self._text[start : self._released_length]

    def reply(self, adapter: str) -> Reply:
        """Return the reply, in which calls that violate their tool's schema are withheld.

        Args:
            adapter: The adapter's name, for `Reply.provenance`.

        Raises:
            ModelError: If complete JSON violates a keyword that the grammar could not enforce,
                or validation exceeds its time limit.
        """
        if self.finish_reason == "stop" and None in self._validators:
            self._validate_json(self._validators[None])
        valid_calls, invalid_calls = [], []
        for call in self.parser.calls:
            validator = self._validators.get(call.name)
            if validator and validator(call.arguments):
                invalid_calls.append(replace(call, withheld_reason="invalid_arguments"))
            else:
                valid_calls.append(call)
        finish_reason = self.finish_reason or "length"
        return Reply(
            self._text,
            "stop" if finish_reason == "tool_calls" and not valid_calls else finish_reason,
            Usage(len(self.prompt.token_ids), self._num_tokens, self.cached_tokens),
            Provenance(adapter, self.prompt.marked_tokens, self.prompt.spans),
            tuple(valid_calls),
            tuple(invalid_calls),
            reasoning=self.parser.reasoning.strip(),
            logprobs=tuple(self._logprobs) if self.options.logprobs else None,
        )

    def _validate_json(self, validator: Validator) -> None:
        try:
            location = validator(json.loads(self._text))
        except (ValueError, RecursionError):  # The JSON exceeds Python's digit or depth limit.
            location = "the root"
        if location:
            raise ModelError(
                f"The model's JSON violates the response_format schema at {location}, which a "
                "grammar cannot enforce. Retry with temperature > 0, or remove that keyword."
            )

    def _record_logprobs(self, token_id: int, logprobs: Mapping[int, float]) -> None:
        def describe_token(index: int) -> TokenLogprob:
            assert self._decode_bytes is not None
            token_bytes = self._decode_bytes([index])
            return TokenLogprob(token_bytes.decode(errors="replace"), logprobs[index], token_bytes)

        # Tokens that the grammar forbids have -inf, which JSON cannot represent.
        allowed_ids = (index for index, value in logprobs.items() if math.isfinite(value))
        top_ids = sorted(allowed_ids, key=lambda index: -logprobs[index])
        alternatives = tuple(map(describe_token, top_ids[: self.options.top_logprobs]))
        self._logprobs.append(replace(describe_token(token_id), top_logprobs=alternatives))
