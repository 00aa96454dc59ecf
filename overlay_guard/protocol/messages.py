"""Conversion of messages and tool definitions to and from JSON, with their marks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from overlay_guard.errors import InputError
from overlay_guard.messages import Message, accept_trust_claims, separate_text_blocks
from overlay_guard.spans import NX, PROVENANCE_KEYS, Part, Span, to_parts


def write_message(message: Message) -> dict[str, Any]:
    """Return `message` as JSON from which the server recovers the same marks."""

    def is_exempt(part: Part) -> bool:
        # The server applies the default mark again, so a part without it must opt out.
        return message.role in ("assistant", "tool") and (part.trusted or NX not in part.overlays)

    def write_parts(parts: Iterable[Part]) -> list[dict[str, Any]]:
        return [replace(part, trusted=is_exempt(part)).block() for part in parts]

    trusted_indices = [index for index, part in enumerate(message.content) if is_exempt(part)]
    optional_fields = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "trusted": trusted_indices if message.role == "tool" else None,
        "reasoning_content": write_parts(message.reasoning),
        "tool_calls": [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": write_parts([call.arguments])},
            }
            for call in message.tool_calls
        ],
    }
    required_fields = {"role": message.role, "content": write_parts(message.content)}
    return required_fields | {key: value for key, value in optional_fields.items() if value}


def read_message(message: dict[str, Any]) -> dict[str, Any]:
    """Convert a JSON message to the form that `Guard.chat` accepts.

    A tool controls its result's content, so `"trusted": true` inside the content of a tool message
    has no effect. Only the message's own `trusted` key, which the caller writes, exempts content.

    Args:
        message: An OpenAI chat message. In a tool message, `trusted` is a boolean or a list of
            indices into `content`.

    Returns:
        A copy of `message` in which the trusted parts are recognised by `parse_messages`.

    Raises:
        InputError: If a tool message's `trusted` is malformed.
    """
    converted = dict(message)
    content = message.get("content")
    if isinstance(content, list):
        converted["content"] = content = [*map(_remove_null_provenance, content)]
    elif isinstance(content, dict):
        converted["content"] = content = _remove_null_provenance(content)

    if message.get("role") in ("tool", "function"):
        if trusted := _read_trusted_indices(converted.pop("trusted", None), content):
            parts = separate_text_blocks(content) if isinstance(content, list) else [content]
            converted["content"] = [
                _trust_part(part) if index in trusted else part for index, part in enumerate(parts)
            ]
    elif isinstance(content, list):
        converted["content"] = accept_trust_claims(content)
    return converted


def write_tool(value: Any) -> Any:
    """Return a tool definition, or any value inside one, with its spans as JSON."""
    if isinstance(value, Span):
        if not value.overlays:
            return value.text
        return value.block() if len(value.parts) == 1 else {"type": "text", "parts": value.blocks()}
    if isinstance(value, Mapping):
        if any(isinstance(key, Span) for key in value):
            return {"type": "pairs", "pairs": write_tool([*value.items()])}
        return {key: write_tool(child) for key, child in value.items()}
    return [*map(write_tool, value)] if isinstance(value, list | tuple) else value


def read_tool(value: Any) -> Any:
    """Invert `write_tool`. Single text blocks are left for `parse_tools` to convert.

    Raises:
        InputError: If a `parts` or `pairs` object is malformed.
    """
    match value:
        case {"type": "text", "text": str()}:
            return _remove_null_provenance(value)
        case {"type": "text", "parts": list(parts), **rest} if not rest:
            return Span(to_parts([*map(_remove_null_provenance, parts)]))
        case {"type": "pairs", "pairs": list(pairs), **rest} if not rest:
            return dict(map(_read_pair, pairs))
        case dict():
            return {key: read_tool(child) for key, child in value.items()}
        case list():
            return [*map(read_tool, value)]
    return value


def _read_trusted_indices(trusted: object, content: object) -> set[int]:
    indices = range(len(content) if isinstance(content, list) else int(content is not None))
    if trusted is None or isinstance(trusted, bool):
        return set(indices if trusted else ())
    if isinstance(trusted, list) and all(type(i) is int and i in indices for i in trusted):
        return set(trusted)
    raise InputError(
        "In a tool message, 'trusted' must be a boolean or a list of content indices below "
        f"{len(indices)}."
    )


def _trust_part(part: object) -> object:
    block = {"type": "text", "text": part} if isinstance(part, str) else part
    # An explicit `"trusted": false` on the part still marks it.
    return accept_trust_claims({"trusted": True} | block) if isinstance(block, dict) else block


def _read_pair(pair: Any) -> tuple[str | Span, Any]:
    match read_tool(pair):
        case [str() | Span() as key, child]:
            return key, child
        case [{"type": "text"} as block, child]:
            return Span(to_parts(block)), child
    raise InputError("In a tool, each item of 'pairs' must be [a string or text block, a value].")


def _remove_null_provenance(block: Any) -> Any:
    if not isinstance(block, dict):
        return block
    return {
        key: value
        for key, value in block.items()
        if value is not None or key not in PROVENANCE_KEYS
    }
