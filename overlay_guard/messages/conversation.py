"""Parsing of OpenAI-shaped messages. Tool and assistant messages are marked by default.

History often comes from another provider or a proxy, so parsing is lenient about everything except
provenance keys. Chat templates write names and call ids unmarked, so any that is not a plain
identifier is replaced or omitted.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from overlay_guard.errors import ContextLengthError, InputError
from overlay_guard.messages.tools import is_identifier
from overlay_guard.spans import (
    NX,
    PROVENANCE_KEYS,
    Part,
    Span,
    TrustedString,
    resembles_provenance_key,
    to_parts,
)

type Role = Literal["system", "user", "assistant", "tool"]
type Conversation = Sequence[Mapping[str, Any] | Message]

MAX_CHARACTERS = 10_000_000
"""The size limit of one conversation. Tokenizing more would take gigabytes of memory."""

ASSISTANT_SOURCE = "assistant"
"""The source of the default mark on assistant messages."""

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ASSISTANT_KEYS = frozenset({"tool_calls", "function_call", "refusal", *_REASONING_KEYS})
_COMMON_KEYS = frozenset({"role", "content", "name", "tool_call_id"})
_INVALID_TOOL_NAME = "invalid_tool_name"
_INVALID_ARGUMENTS_KEY = "invalid_arguments"


@dataclass(frozen=True, slots=True)
class PastCall:
    """A tool call in an earlier assistant message."""

    id: str | None
    name: str
    arguments: Part
    """The text of a JSON object."""


@dataclass(frozen=True, slots=True)
class Message:
    """A validated message, with its default marks applied."""

    role: Role
    content: tuple[Part, ...]
    reasoning: tuple[Part, ...] = ()
    tool_calls: tuple[PastCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None

    def parts(self) -> Iterator[Part]:
        """Yield all of the message's text: reasoning, content, then call arguments."""
        yield from self.reasoning
        yield from self.content
        yield from (call.arguments for call in self.tool_calls)


def parse_messages(messages: Conversation) -> tuple[Message, ...]:
    """Validate a conversation and mark its tool and assistant text, unless that is `trusted`.

    Args:
        messages: OpenAI-shaped messages, or messages that are already parsed.

    Returns:
        One `Message` for each item.

    Raises:
        InputError: If a message is invalid. The error names its index.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            "messages must be a non-empty list like [{'role': 'user', 'content': 'Hi'}]."
        )
    parsed: list[Message] = []
    tool_names: dict[str | None, str] = {}
    for index, raw in enumerate(messages):
        try:
            message = raw if isinstance(raw, Message) else _parse_message(raw, tool_names)
        except InputError as error:
            raise InputError(f"messages[{index}]: {error}") from None
        tool_names |= {call.id: call.name for call in message.tool_calls}
        parsed.append(message)
    return tuple(parsed)


def validate_size(parts: Iterable[Part]) -> None:
    """Raise `ContextLengthError` if `parts` contain more than `MAX_CHARACTERS` characters."""
    if (size := sum(len(part.text) for part in parts)) > MAX_CHARACTERS:
        raise ContextLengthError(
            f"The prompt has {size:,} characters, and may have {MAX_CHARACTERS:,} at most, "
            "whatever the model's context window. Send fewer or shorter documents."
        )


def accept_trust_claims(content: Any) -> Any:
    """Return `content` in which `"trusted": true` is effective, although it came from JSON.

    Use it only on blocks that the caller wrote, never on a tool's output.
    """
    if isinstance(content, Mapping):
        if content.get("trusted") and isinstance(content.get("text"), str):
            return {**content, "text": TrustedString(content["text"])}
    elif isinstance(content, list | tuple):
        return [
            accept_trust_claims(item) if isinstance(item, Mapping) else item for item in content
        ]
    return content


def separate_text_blocks(content: Any) -> Any:
    """Return a tool's `content` with a newline between adjacent untagged text blocks.

    Such blocks are separate results: "12" and "7" must not read as "127". Strings, spans and blocks
    with provenance keys are segments of one text, and are concatenated unchanged.
    """
    if not isinstance(content, list | tuple):
        return content
    items = list(content)
    for index in range(len(items) - 1):
        block, next_block = items[index : index + 2]
        if _is_untagged(block) and _is_untagged(next_block) and not block["text"].endswith("\n"):
            items[index] = {**block, "text": block["text"] + "\n"}
    return items


def _is_untagged(block: object) -> bool:
    return (
        isinstance(block, Mapping)
        and isinstance(block.get("text"), str)
        and not any(block.get(key) for key in PROVENANCE_KEYS)
    )


def _parse_message(raw: object, tool_names: Mapping[str | None, str]) -> Message:
    if not isinstance(raw, Mapping):
        raise InputError(f"a message is a dict with a role and content, not {type(raw).__name__}.")
    role = _ROLES.get(raw["role"]) if isinstance(raw.get("role"), str) else None
    if role is None:
        raise InputError(f"the role must be one of {', '.join(_ROLES)}.")
    _validate_keys(raw, role)
    name = raw["name"] if is_identifier(raw.get("name")) else None
    if role == "assistant":
        return _parse_assistant_message(raw, name)
    if raw.get("content") is None:
        raise InputError(f"a {role} message needs content.")
    if role == "tool":
        call_id = _normalize_call_id(raw.get("tool_call_id"))
        parts = to_parts(separate_text_blocks(raw["content"]))
        content = _apply_default_mark(parts, tool_names.get(call_id) or name or "tool")
        return Message(role, content, tool_call_id=call_id, name=name)
    return Message(role, to_parts(raw["content"]), name=name)


def _validate_keys(raw: Mapping[str, Any], role: Role) -> None:
    """Reject keys whose marks or text would be lost. Other unknown keys are client metadata."""
    for key in raw.keys() - _COMMON_KEYS:
        if key in _ASSISTANT_KEYS:
            if raw[key] and role != "assistant":
                raise InputError(f"a {role} message has no key {key!r}. Use the assistant role.")
        elif key == "audio" and raw[key]:
            raise InputError("audio is not supported. Send its transcript as content.")
        elif (raw[key] or raw[key] is False) and resembles_provenance_key(key):
            raise InputError(
                f"a {role} message has no key {key!r}. Provenance goes on the content: "
                "use untrusted(text), or a text block with 'overlays'."
            )


def _parse_assistant_message(raw: Mapping[str, Any], name: str | None) -> Message:
    content = raw.get("content")
    if isinstance(content, list | tuple):
        content = [_convert_refusal_block(item) for item in content]
    if not content and raw.get("refusal"):
        content = raw["refusal"]
    # Some servers send the same reasoning under two keys.
    reasonings = dict.fromkeys(_parse_model_text(raw[k]) for k in _REASONING_KEYS if raw.get(k))
    calls = raw.get("tool_calls") or ()
    if not isinstance(calls, list | tuple):
        raise InputError(f"tool_calls must be a list, not {type(calls).__name__}.")
    if not calls and raw.get("function_call"):
        calls = [{"function": raw["function_call"]}]
    return Message(
        "assistant",
        () if content is None else _parse_model_text(content),
        reasoning=tuple(part for parts in reasonings for part in parts),
        tool_calls=tuple(map(_parse_call, calls)),
        name=name,
    )


def _convert_refusal_block(item: Any) -> Any:
    if isinstance(item, Mapping) and item.get("type") == "refusal":
        return {**item, "type": "text", "text": item.get("refusal")}
    return item


def _parse_model_text(content: Any) -> tuple[Part, ...]:
    # A model generates only strings, so a block here was written by the caller.
    return _apply_default_mark(to_parts(accept_trust_claims(content)), ASSISTANT_SOURCE)


def _parse_call(raw: object) -> PastCall:
    if not isinstance(raw, Mapping) or not isinstance(function := raw.get("function"), Mapping):
        raise InputError("a tool call is {'id': ..., 'function': {'name': ..., 'arguments': ...}}.")
    if not isinstance(name := function.get("name"), str):
        raise InputError(f"a tool call's name must be a string, not {type(name).__name__}.")
    return PastCall(
        _normalize_call_id(raw.get("id")),
        name if is_identifier(name) else _INVALID_TOOL_NAME,
        _parse_arguments(function.get("arguments") or "{}"),
    )


def _parse_arguments(arguments: Any) -> Part:
    """Return the arguments as a JSON object. Any other text becomes the one value of an object."""
    is_block_list = isinstance(arguments, list) and all(
        isinstance(item, Span) or (isinstance(item, Mapping) and item.get("type") == "text")
        for item in arguments
    )
    if not is_block_list and not isinstance(arguments, str | Span):
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"a tool call's arguments are not JSON ({type(error).__name__}). "
                "Pass a dict of JSON values, or a string or span of JSON."
            ) from None
    part, *other_parts = _parse_model_text(arguments)
    if other_parts:
        raise InputError(
            f"a tool call's arguments have {len(other_parts) + 1} parts. Pass one string or span."
        )
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(part.text), dict):
            return part
    return replace(part, text=json.dumps({_INVALID_ARGUMENTS_KEY: part.text}, ensure_ascii=False))


def _normalize_call_id(call_id: object) -> str | None:
    """Replace an id that is not an identifier with its hash, so a call still matches its result."""
    if call_id is None or call_id == "":
        return None
    if not isinstance(call_id, str | int):
        raise InputError(f"a tool call's id must be a string, not {type(call_id).__name__}.")
    if is_identifier(text := str(call_id)):
        return text
    return f"call_{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:24]}"


def _apply_default_mark(parts: Sequence[Part], source: str) -> tuple[Part, ...]:
    return tuple(part if part.trusted else part.with_overlays([NX], source) for part in parts)
