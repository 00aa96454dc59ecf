"""The state of one request inside the engine."""

from collections.abc import Callable, Sequence

import torch

from overlay_guard.engines.local.speculative import NgramDrafter
from overlay_guard.errors import OutOfMemoryError, is_out_of_memory
from overlay_guard.generation.state import GenerationState, Sample

Event = str | BaseException | None
"""The text of one token, then either a failure or `None` for the end."""


class SequenceState:
    """The tokens of one request, and the callback that receives its events.

    Args:
        generation: Parses the completion.
        salt: From `CacheSaltProvider`.
        on_event: Called from the worker thread.
        is_streaming: Whether `on_event` receives text, or only the final event.
    """

    def __init__(
        self,
        generation: GenerationState,
        salt: bytes,
        on_event: Callable[[Event], object],
        is_streaming: bool,
    ) -> None:
        self.generation = generation
        self.salt = salt
        """Only sequences with equal salts may share a cached prefix."""
        self.token_ids, self.marks = (
            list(generation.prompt.token_ids),
            list(generation.prompt.marks),
        )
        """The prompt, and the completion so far."""
        self.prompt_length = len(self.token_ids)
        self.max_length = self.prompt_length + generation.max_tokens
        self.num_computed_tokens = 0
        """How many of `token_ids` have their keys and values in `block_table`."""
        self.block_table: list[int] = []
        self.block_hashes: list[bytes] = []
        """The prefix cache's key for each computed full block."""
        self.drafter = NgramDrafter()
        self.draft: Sequence[int] = ()
        """The tokens that the next step verifies after `token_ids`."""
        self.has_started = self.was_requeued = False
        self.injection_logits: torch.Tensor | None = None
        """The detection head's logit for each prompt token, set when the prefill ends."""
        self.is_finished = False
        """Setting this cancels the sequence. It needs no lock, so a finalizer may do it."""
        self._on_event, self._is_streaming = on_event, is_streaming
        self._unparsed: list[Sample] = []

    @property
    def is_decoding(self) -> bool:
        """Whether the only uncomputed token is a generated one."""
        return self.num_computed_tokens + 1 == len(self.token_ids) > self.prompt_length

    def append_sample(self, sample: Sample) -> None:
        """Append a token. It is parsed by `flush`, or now if it is known to be the last."""
        self.token_ids.append(sample.token_id)
        self.marks.append(0)
        self._unparsed.append(sample)
        is_eos = sample.token_id in self.generation.eos_token_ids
        if is_eos or len(self.token_ids) == self.max_length:
            self.flush()

    def flush(self) -> None:
        """Parse and stream the appended tokens. An error fails only this sequence."""
        samples, self._unparsed = self._unparsed, []
        for sample in samples:
            if self.is_finished:
                return
            try:
                self.generation.append_token(*sample)
            except Exception as error:
                self.end(error)
                return
            if self._is_streaming:
                self._send_event(self.generation.release())
            if self.generation.finish_reason:
                self.end(None)

    def end(self, failure: BaseException | None) -> None:
        """Finish the sequence with `failure`, or successfully if that is `None`."""
        if not self.is_finished:
            self.is_finished = True
            self._send_event(failure and self._translate_error(failure))

    def _translate_error(self, failure: BaseException) -> BaseException:
        if isinstance(failure, OutOfMemoryError) or not is_out_of_memory(failure):
            return failure
        clear = OutOfMemoryError(
            f"There is no memory to run this request of {len(self.token_ids):,} tokens. "
            "Send shorter prompts, or fewer at once."
        )
        # The frames of the failed step would keep its tensors for as long as the error lives.
        clear.__cause__ = failure.with_traceback(None)
        return clear

    def _send_event(self, event: Event) -> None:
        try:
            self._on_event(event)
        except RuntimeError:  # The listener's event loop has been closed.
            self.is_finished = True
