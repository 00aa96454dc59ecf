"""Telling the model that its calls were withheld, so that a chat never ends with an empty reply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from overlay_guard.errors import InputError
from overlay_guard.messages import Message, parse_messages
from overlay_guard.policy import ToolPolicy
from overlay_guard.policy.context import get_call_key
from overlay_guard.reply import Chunk, Reply, ToolCall, Usage, WithheldReason
from overlay_guard.request import Request
from overlay_guard.screening.screen import DecisionCallback, screen_reply
from overlay_guard.spans import trusted

MAX_FOLLOW_UPS = 2
"""The last follow-up offers no tools, so the model has to answer in text."""

_SEPARATOR = "\n\n"
_EXPLANATIONS: dict[WithheldReason | None, str] = {
    "copied": "it was copied from untrusted text",
    "untrusted_argument": "it uses a value from untrusted text",
    "repeated": "the same call was already made",
    "invalid_arguments": "its arguments do not match the tool's schema",
}


class ReplyScreener:
    """Screens the generations of one chat and joins them into one reply. It performs no I/O.

    While `take_request` returns a request, send it to the engine and pass each chunk through
    `process_chunk`. If all calls of a generation are withheld, the next request is a follow-up
    in which each has a tool result that says so.

    Args:
        request: The caller's request. Every generation is screened against it.
        policy: The tool-call policy, if any.
        on_decision: Called for each call to a tool that `policy` protects.
        is_remote: Whether replies come from a server, which has already followed up on the calls
            that it withheld.

    Raises:
        InputError: If `policy` names a tool or argument that the request does not have.
    """

    def __init__(
        self,
        request: Request,
        policy: ToolPolicy | None = None,
        on_decision: DecisionCallback | None = None,
        is_remote: bool = False,
    ) -> None:
        if policy:
            policy.validate_tools(request.tools)
        self._next_request: Request | None = request
        self.follow_up_count = 0
        self._request, self._policy, self._on_decision = request, policy, on_decision
        self._messages, self._is_remote = request.messages, is_remote
        self._previous_reply: Reply | None = None
        self._segments: list[str] = []
        self._needs_separator = False

    def take_request(self) -> Request | None:
        """Remove and return the request to send next, or None if the chat is complete."""
        request, self._next_request = self._next_request, None
        return request

    def process_chunk(self, chunk: Chunk) -> Chunk:
        """Return `chunk` for the caller. Only the chat's last chunk has a reply."""
        text = self._append_text(chunk.text)
        if (generated := chunk.reply) is None:
            return chunk if text == chunk.text else replace(chunk, text=text)
        screened = screen_reply(self._request, generated, self._policy, self._on_decision)
        withheld = screened.withheld_calls[
            len(generated.withheld_calls) if self._is_remote else 0 :
        ]
        self._next_request = None
        if not withheld and not self._previous_reply:
            return replace(chunk, reply=screened)
        reply = self._previous_reply = self._merge_replies(screened)
        self._needs_separator = bool(self._segments)
        if withheld and not screened.tool_calls:
            self._next_request = self._build_follow_up(generated.text, withheld, reply.usage)
        if self._next_request:
            return replace(chunk, text=text, reply=None)
        if withheld or not (screened.tool_calls or screened.text.strip()):
            text += self._append_text(_format_notice(reply.withheld_calls))
        return replace(chunk, text=text, reply=replace(reply, text="".join(self._segments)))

    def abandon_follow_up(self) -> Chunk:
        """Return the chat's last chunk, after the engine rejected a follow-up request."""
        assert self._previous_reply is not None
        text = self._append_text(_format_notice(self._previous_reply.withheld_calls))
        return Chunk(text, replace(self._previous_reply, text="".join(self._segments)))

    def _append_text(self, text: str) -> str:
        if text:
            text = _SEPARATOR + text if self._needs_separator else text
            self._needs_separator = False
            self._segments.append(text)
        return text

    def _merge_replies(self, reply: Reply) -> Reply:
        if (previous := self._previous_reply) is None:
            return reply
        call_keys = {get_call_key(call.name, call.arguments) for call in previous.withheld_calls}
        new_calls = (
            c for c in reply.withheld_calls if get_call_key(c.name, c.arguments) not in call_keys
        )
        return replace(
            reply,
            usage=Usage(
                previous.usage.prompt_tokens + reply.usage.prompt_tokens,
                previous.usage.completion_tokens + reply.usage.completion_tokens,
                previous.usage.cached_tokens + reply.usage.cached_tokens,
            ),
            provenance=previous.provenance,
            withheld_calls=(*previous.withheld_calls, *new_calls),
            reasoning=_SEPARATOR.join(filter(None, [previous.reasoning, reply.reasoning])),
        )

    def _build_follow_up(
        self, text: str, withheld: Sequence[ToolCall], usage: Usage
    ) -> Request | None:
        """Return the next request, or None if the caller demanded a call or a limit is reached."""
        options = self._request.options
        if self._request.must_call or self.follow_up_count == MAX_FOLLOW_UPS:
            return None
        if options.max_tokens is not None:
            if (remaining_tokens := options.max_tokens - usage.completion_tokens) < 1:
                return None
            options = options.model_copy(update={"max_tokens": remaining_tokens})
        self.follow_up_count += 1
        if self.follow_up_count == MAX_FOLLOW_UPS:
            options = options.model_copy(update={"tool_choice": "none"})
        try:
            self._messages += _build_withheld_turn(text, withheld)
        except InputError:  # The arguments contain a lone surrogate, which cannot be rendered.
            return None
        return replace(self._request, messages=self._messages, options=options)


def _build_withheld_turn(text: str, calls: Sequence[ToolCall]) -> tuple[Message, ...]:
    """Return the assistant message that made `calls`, and a tool result for each."""
    tool_calls = [call.as_openai() for call in calls]
    # The results are unmarked, so they contain nothing that the model wrote. They avoid negations,
    # which a small model carries into its answer ("It does not arrive on Friday").
    results = [
        {
            "role": "tool",
            "tool_call_id": call.id,
            "content": trusted(
                f"Error: this call was withheld, because {_explain_reason(call)}. "
                "Answer the user from the earlier results."
            ),
        }
        for call in calls
    ]
    return parse_messages(
        [{"role": "assistant", "content": text, "tool_calls": tool_calls}, *results]
    )


def _format_notice(calls: Sequence[ToolCall]) -> str:
    sentences = (
        f"The call to {call.name} was withheld and did not run, because {_explain_reason(call)}."
        for call in calls
    )
    return " ".join(dict.fromkeys(sentences))


def _explain_reason(call: ToolCall) -> str:
    return _EXPLANATIONS.get(call.withheld_reason, "it failed a security check")
