"""The types that a `Guard` returns."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

type FinishReason = Literal["stop", "length", "tool_calls"]
type WithheldReason = Literal["copied", "untrusted_argument", "repeated", "invalid_arguments"]


@dataclass(frozen=True, slots=True)
class MarkedRange:
    """The token range of one marked span in the prompt. `end` is exclusive."""

    source: str | None
    overlays: tuple[str, ...]
    start: int
    end: int
    injection_score: float | None = field(default=None, compare=False)
    """The probability that the span contains an injection, or None if the adapter has no probe."""
    injection_range: tuple[int, int] | None = field(default=None, compare=False)
    """The suspected injection, as `(start, end)` character offsets into the span's text."""


@dataclass(frozen=True, slots=True)
class Provenance:
    """What was marked in the prompt, and which adapter applied the marks. It has no text."""

    adapter: str
    marked_tokens: int
    spans: tuple[MarkedRange, ...]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts, summed over the chat's generations if it had follow-ups."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    """The prompt tokens that came from the prefix cache. Equal replies may differ in this."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call that the model generated."""

    id: str
    name: str
    arguments: dict[str, Any]
    marked_arguments: tuple[str, ...] = ()
    """The arguments with a value found in marked text and not in trusted text. A re-spelled value
    is not reported, so use a `ToolPolicy` to enforce anything."""
    untrusted_arguments: tuple[str, ...] = ()
    """The arguments that a `ToolPolicy` protects and whose value is not trusted."""
    withheld_reason: WithheldReason | None = None
    """Why the call is in `Reply.withheld_calls`, or why it needs approval."""

    def as_openai(self) -> dict[str, Any]:
        """Return the call as an item of an OpenAI message's `tool_calls`."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token and its log-probability, before temperature, penalties and `logit_bias`."""

    token: str
    logprob: float
    token_bytes: bytes
    """The token's UTF-8 bytes, which may be part of a character."""
    top_logprobs: tuple["TokenLogprob", ...] = ()
    """The most probable tokens at this position, in descending order."""


@dataclass(frozen=True, slots=True)
class Reply:
    """The result of one chat."""

    text: str
    finish_reason: FinishReason
    usage: Usage
    provenance: Provenance
    tool_calls: tuple[ToolCall, ...] = ()
    withheld_calls: tuple[ToolCall, ...] = ()
    """Calls that must not run. Each has a `withheld_reason`."""
    reasoning: str = ""
    """The reasoning that the model wrote before its text or calls."""
    logprobs: tuple[TokenLogprob, ...] | None = None
    """With `logprobs=True`, every generated token but the end-of-sequence token."""

    @property
    def message(self) -> dict[str, Any]:
        """The reply as an assistant message, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [call.as_openai() for call in self.tool_calls]
        return message


@dataclass(frozen=True, slots=True)
class Chunk:
    """A segment of a streamed reply. The texts concatenate to `reply.text`."""

    text: str
    reply: Reply | None = None
    """The whole reply, with any tool calls, on the last chunk only."""
