"""Speculative decoding by prompt lookup: drafts what followed an earlier match of the last tokens.

Completions often quote their documents, and verifying a draft costs little more than one token.
A draft token is accepted only if it is the token that was sampled, so the output is unchanged.
"""

from collections.abc import Sequence

from overlay_guard.engines.local.attention.metadata import MAX_IN_PLACE_TOKENS

MEMORY_BOUND_ROWS = 64
"""`Runner.memory_bound_rows` on hardware with fast matrix instructions."""
_SHORT_CONTEXT = 1000
"""While a step attends to fewer tokens than this, a rejected draft costs a tenth of the step."""


class NgramDrafter:
    """Drafts tokens for one sequence."""

    def __init__(self) -> None:
        self._text = ""
        """One character a token, for the speed of `str.rfind`."""

    def draft(
        self,
        token_ids: Sequence[int],
        num_sequences: int,
        memory_bound_rows: int = MEMORY_BOUND_ROWS,
    ) -> Sequence[int]:
        """Return a draft, which is longer for a longer match and for fewer `num_sequences`."""
        max_length = min(MAX_IN_PLACE_TOKENS, memory_bound_rows // num_sequences) - 1
        if max_length < 1:
            return []
        text = self._text = self._text + "".join(map(chr, token_ids[len(self._text) :]))
        is_cheap = (
            memory_bound_rows >= MEMORY_BOUND_ROWS and len(text) * num_sequences < _SHORT_CONTEXT
        )
        min_match = 2 + num_sequences // 4
        matched, end = 0, len(text) - 1
        for size in range(min_match, min(min_match + max_length, end) + 1):
            if (index := text.rfind(text[-size:], 0, end)) < 0:
                break
            matched, end = size, index + size
        length = (1 + matched - min_match) * (2 if is_cheap else 1)
        return token_ids[end : end + min(max_length, length)] if matched else []
