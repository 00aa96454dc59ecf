"""Conversion of Haystack's messages, and their labels in `ChatMessage.meta`."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from haystack.dataclasses import ChatMessage, TextContent

from overlay_guard.errors import InputError, UnprotectedError
from overlay_guard.integrations.tagged_string import (
    LABELS_KEY,
    TAGGED_TYPES,
    TaggedString,
    decode_labels,
    encode_labels,
    get_parts,
    join_lines,
)
from overlay_guard.integrations.tagging import (
    CURRENT_RUN,
    build_call,
)
from overlay_guard.integrations.text_index import Parts, join_text
from overlay_guard.messages.conversation import ASSISTANT_SOURCE
from overlay_guard.spans import NX, Part, Span

_HOOK_META_KEYS = ("context_compaction", "structured_output_correction", "system_reminder")
"""The keys of user messages that an agent's hooks write. These can quote results or answers."""
_HOOK_INSTRUCTION = re.compile(
    r"(<system-reminder>\n[^<]*\n</system-reminder>)()()"
    r"|(Your previous reply could not be used: )(.*)(\n\nReply again with only JSON .*)",
    re.DOTALL,
)
"""The hook messages that are instructions. Only the second group of each can quote an answer."""


def replace_texts(message: ChatMessage, texts: Iterable[str], meta: dict[str, Any]) -> ChatMessage:
    """Return a copy of `message` with other `texts` and `meta`."""
    items = map(TextContent, texts)
    content = [next(items) if isinstance(item, TextContent) else item for item in message._content]
    return replace(message, _content=content, _meta=meta)


def store_labels(message: ChatMessage) -> ChatMessage:
    """Return `message` with plain texts, and with their tags in `meta` as JSON data."""
    if not any(isinstance(text, TAGGED_TYPES) for text in message.texts):
        return message
    labels = [get_parts(text) for text in message.texts]
    meta = message.meta | {LABELS_KEY: encode_labels(labels)}
    return replace_texts(message, map(join_text, labels), meta)


def restore_labels(message: ChatMessage) -> ChatMessage:
    """Invert `store_labels`. Invalid labels stay in `meta`, where the generator refuses them."""
    if LABELS_KEY in message.meta:
        with suppress(UnprotectedError):
            meta = dict(message.meta)
            labels = decode_labels(meta.pop(LABELS_KEY), message.texts)
            return replace_texts(message, (TaggedString(Span(parts)) for parts in labels), meta)
    return message


def _label_plain_text(
    text: str, message: ChatMessage, index: int, trusted_text: Collection[str]
) -> Parts:
    """Label a system or user text that no builder made."""
    run = CURRENT_RUN.get()
    if text in trusted_text:
        return (Part(text, trusted=True),)
    if source := next((key for key in _HOOK_META_KEYS if key in message.meta), None):
        if source != "context_compaction" and (match := _HOOK_INSTRUCTION.fullmatch(text)):
            prefix, quote, suffix = (group for group in match.groups() if group is not None)
            return (Part(prefix), Part(quote, (NX,), source), Part(suffix))
        return (Part(text, (NX,), source),)
    if run is None or text in run.trusted_texts:
        return (Part(text),)
    if text in run.marked_outputs:
        return (Part(text, (NX,), ASSISTANT_SOURCE),)
    raise UnprotectedError(
        f"messages[{index}], offset 0: a component, tool or hook wrote this {message.role.value} "
        "message as a plain string, which may contain documents. Write it as a template string, "
        "t'{context} {trusted(question)}', or, if it is fixed text, pass it in trusted_text."
    )


def convert_message(
    message: ChatMessage, index: int, trusted_text: Collection[str]
) -> dict[str, Any]:
    """Return `message` in the core's format, with a `Span` as its content.

    Raises:
        InputError: If `message` is not a `ChatMessage`, or contains an image or a file.
        UnprotectedError: If the origin of its text is unknown.
    """
    if not isinstance(message, ChatMessage):
        raise InputError(f"messages[{index}] must be a ChatMessage, not {type(message).__name__}.")
    role, result = message.role.value, message.tool_call_result
    texts, has_media = message.texts, bool(message.images or message.files)
    if result and isinstance(result.result, (str, *TAGGED_TYPES)):
        texts = [result.result]
    elif result:
        texts = [item.text for item in result.result if isinstance(item, TextContent)]
        has_media = len(texts) != len(result.result)
    if has_media:
        raise InputError(
            f"messages[{index}] contains an image or a file, and overlays mark only text. "
            "Convert it to text first."
        )
    if LABELS_KEY in message.meta and not result:
        labels = decode_labels(message.meta[LABELS_KEY], message.texts, f"messages[{index}]")
    else:
        labels = [
            _label_plain_text(text, message, index, trusted_text)
            if role in ("system", "user") and not isinstance(text, TAGGED_TYPES)
            else get_parts(text)
            for text in texts
        ]
    return {
        "role": role,
        "content": Span(join_lines(labels)),
        "reasoning_content": "\n".join(item.reasoning_text for item in message.reasonings),
        "tool_calls": [build_call(c.id, c.tool_name, c.arguments) for c in message.tool_calls],
        "tool_call_id": result.origin.id if result else None,
        "name": result.origin.tool_name if result else message.name,
    }
