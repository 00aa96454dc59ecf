"""Wrappers that make LlamaIndex's templates and messages retain the position of each value.

A template's literal text is trusted, and each value is marked unless it is known to be trusted.
The resulting text is unchanged, so other models in the process are not affected.
"""

import json
import re
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from string.templatelib import Template
from traceback import walk_stack
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock
from llama_index.core.prompts import (
    BasePromptTemplate,
    ChatPromptTemplate,
    PromptTemplate,
    RichPromptTemplate,
)
from llama_index.core.prompts.utils import SafeFormatter

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.tagged_string import (
    LABELS_KEY,
    STORES_LABELS,
    TAGGED_TYPES,
    TaggedString,
    decode_labels,
    encode_labels,
    get_parts,
    has_marks,
    join_lines,
    mark_string,
)
from overlay_guard.integrations.tagging import (
    CURRENT_RUN,
    UNLOCATED_SOURCE,
    get_queries,
    is_called_by_app,
    wrap_method,
)
from overlay_guard.integrations.text_index import Parts, join_text
from overlay_guard.spans import NX, Part, Span

PACKAGE = "llama_index"

_FIELD = re.compile(r"\{([^{}]+)\}")
_NONCE = f"x{secrets.token_hex(8)}x"
_PLACEHOLDER = re.compile(rf"{_NONCE}(\d+){_NONCE}")
_TEMPLATE_FACTORIES = ("__init__", "call_wrapper", "from_messages", "partial_format")


def instrument_templates() -> None:
    """Install this module's wrappers."""
    wrap_method(TextBlock, "__init__", _initialize_block)
    wrap_method(ChatMessage, "__init__", _initialize_message)
    wrap_method(ChatMessage, "_recursive_serialization", _serialize_fields)
    wrap_method(SafeFormatter, "format", _format_fields)
    wrap_method(BasePromptTemplate, "__init__", _initialize_template)
    for template_class in (PromptTemplate, ChatPromptTemplate, RichPromptTemplate):
        wrap_method(template_class, "partial_format", _format_partially)
    wrap_method(RichPromptTemplate, "format", _format_rich_template)
    wrap_method(RichPromptTemplate, "format_messages", _format_rich_template)
    content: Any = ChatMessage.content

    def get_content(message: ChatMessage) -> str | None:
        texts = [block.text for block in get_text_blocks(message)]
        if any(text and isinstance(text, TaggedString) for text in texts):
            return TaggedString(Span(join_lines(map(get_parts, texts))))
        return content.fget(message)  # type: ignore[no-any-return]

    ChatMessage.content = content.getter(get_content)  # type: ignore[method-assign]


def get_text_blocks(message: ChatMessage) -> list[TextBlock]:
    return [block for block in message.blocks if isinstance(block, TextBlock)]


def _initialize_block(initialize: Callable[..., None], block: TextBlock, /, **fields: Any) -> None:
    if not isinstance(fields.get("text"), TAGGED_TYPES):
        return initialize(block, **fields)
    if not isinstance(fields["text"], str):
        STORES_LABELS.set()
    text = TaggedString(fields["text"])
    initialize(block, **fields | {"text": text})
    vars(block)["text"] = text  # Validation copies a subclass of str to a plain str.
    return None


def _initialize_message(
    initialize: Callable[..., None], message: ChatMessage, /, content: Any = None, **fields: Any
) -> None:
    if isinstance(content, Span | Template):
        content = [TextBlock(text=content)]  # type: ignore[arg-type]
    initialize(message, content, **fields)
    if LABELS_KEY not in message.additional_kwargs:  # Pydantic also calls `__init__` to load JSON.
        return
    STORES_LABELS.set()
    with suppress(UnprotectedError):  # The labels then stay, and OverlayLLM refuses them.
        for block, parts in zip(get_text_blocks(message), load_labels(message), strict=True):
            block.text = TaggedString(Span(parts))
        del message.additional_kwargs[LABELS_KEY]


def _serialize_fields(serialize: Callable[..., Any], message: ChatMessage, value: Any) -> Any:
    """Add the labels to the serialized `additional_kwargs`, as a string, which any store keeps."""
    result = serialize(message, value)
    if value is message.additional_kwargs and STORES_LABELS.is_set():
        texts = [block.text for block in get_text_blocks(message)]
        has_trusted_role = message.role in ("system", "developer", "user")
        if has_trusted_role and any(map(has_marks, texts)) and not _is_copying_message():
            result[LABELS_KEY] = json.dumps(encode_labels([get_parts(text) for text in texts]))
    return result


def _is_copying_message() -> bool:
    """LlamaIndex also serializes a message to format, split or merge it, with other blocks."""
    frames = islice(walk_stack(sys._getframe()), 8)
    return any(f.f_code.co_qualname.startswith("BaseRecursiveContentBlock.") for f, _ in frames)


def load_labels(message: ChatMessage, location: str = "A message") -> list[Parts]:
    """Return the stored parts of each text block.

    Raises:
        UnprotectedError: If the labels are invalid, or the text has changed.
    """
    stored = None
    with suppress(TypeError, ValueError):
        stored = json.loads(message.additional_kwargs[LABELS_KEY])
    return decode_labels(stored, [block.text for block in get_text_blocks(message)], location)


def _is_trusted(value: object) -> bool:
    if not isinstance(value, str):
        return isinstance(value, int | float)
    run = CURRENT_RUN.get()
    return value in (run.trusted_texts if run else get_queries())


def _label_value(value: object, text: str, name: str) -> Parts:
    return (Part(text),) if _is_trusted(value) else (Part(text, (NX,), name),)


def _format_fields(_: object, formatter: SafeFormatter, format_string: str) -> TaggedString:
    """Replace `SafeFormatter.format`, through which all but Jinja templates are formatted."""
    parts: list[Part] = []
    for literal in get_parts(format_string):
        end = 0
        for match in _FIELD.finditer(literal.text):
            if (name := match[1]) not in formatter.format_dict:
                continue
            parts.append(replace(literal, text=literal.text[end : match.start()]))
            value, end = formatter.format_dict[name], match.end()
            if isinstance(value, TAGGED_TYPES):
                labels = get_parts(value)
            else:
                labels = _label_value(value, formatter._replace_match(match), name)
            if literal.overlays:  # Marked text must not be able to request trusted text.
                labels = tuple(p.with_overlays(literal.overlays, literal.source) for p in labels)
            parts += labels
        parts.append(replace(literal, text=literal.text[end:]) if end else literal)
    return TaggedString(Span(part for part in parts if part.text))


def _tag_partials(values: Mapping[str, Any], is_from_app: bool) -> dict[str, Any]:
    """Tag trusted values now, because a streamed response formats them after the run has ended."""
    is_fixed = is_from_app and CURRENT_RUN.get() is None
    return {
        name: TaggedString(value)
        if isinstance(value, TAGGED_TYPES)
        or (isinstance(value, str) and (is_fixed or _is_trusted(value)))
        else value
        for name, value in values.items()
    }


def _initialize_template(
    initialize: Callable[..., None], template: BasePromptTemplate, /, **fields: Any
) -> None:
    is_from_app = is_called_by_app(PACKAGE, _TEMPLATE_FACTORIES)
    partials = _tag_partials(fields.get("kwargs") or {}, is_from_app)
    initialize(template, **fields | {"kwargs": partials} if partials else fields)
    template.kwargs.update({k: v for k, v in partials.items() if isinstance(v, TaggedString)})


def _format_partially(
    partial_format: Callable[..., Any], template: BasePromptTemplate, /, **values: Any
) -> Any:
    is_from_app = is_called_by_app(PACKAGE, _TEMPLATE_FACTORIES)
    return partial_format(template, **_tag_partials(values, is_from_app))


def _format_rich_template(
    format_template: Callable[..., Any],
    template: RichPromptTemplate,
    /,
    llm: object = None,
    messages_to_prompt: object = None,
    **values: Any,
) -> Any:
    """Format a Jinja template twice, the second time with placeholders that locate the values."""
    options = {"messages_to_prompt": messages_to_prompt} if messages_to_prompt else {}
    values = template._map_all_vars(template.kwargs | _tag_partials(values, is_from_app=False))
    bare = template.model_copy(
        update={"kwargs": {}, "function_mappings": None, "template_var_mappings": None}
    )
    result = format_template(bare, llm, **options, **values)
    labels: list[Parts] = []

    def insert_placeholders(value: Any, name: str) -> Any:
        if type(value) in (list, tuple):
            return [insert_placeholders(item, name) for item in value]
        if type(value) is dict and all(str(key).isidentifier() for key in value):
            return {key: insert_placeholders(item, name) for key, item in value.items()}
        if isinstance(value, ChatMessage):
            return value.model_copy(update={"blocks": insert_placeholders(value.blocks, name)})
        if isinstance(value, TextBlock):
            return TextBlock(text=insert_placeholders(value.text, name))
        is_tagged = isinstance(value, TaggedString)
        parts = value.parts if is_tagged else _label_value(value, str(value), name)
        if not value or not any(part.overlays for part in parts):
            return value
        labels.append(parts)
        return f"{_NONCE}{len(labels) - 1}{_NONCE}"

    try:
        placeholders = {name: insert_placeholders(value, name) for name, value in values.items()}
        outline = format_template(bare, llm, **options, **placeholders)
    except Exception:  # The template inspects a value. It is then refused, but only by OverlayLLM.
        outline = []
    if isinstance(result, str):
        return _substitute_placeholders(result, str(outline), labels)
    outline_blocks = _iterate_blocks(outline)
    for block in _iterate_blocks(result):
        outline_text = next(outline_blocks, TextBlock(text="")).text
        block.text = _substitute_placeholders(block.text, outline_text, labels)
    return result


def _iterate_blocks(messages: list[ChatMessage]) -> Iterator[TextBlock]:
    return (block for message in messages for block in get_text_blocks(message))


def _substitute_placeholders(text: str, outline: str, labels: list[Parts]) -> TaggedString:
    """Tag `text` like `outline` with its values inserted. They may differ only in whitespace."""
    expected: list[Part] = []
    for index, segment in enumerate(_PLACEHOLDER.split(outline)):
        expected += labels[int(segment)] if index % 2 else [Part(segment)]
    if (expected_text := join_text(expected)) == text:
        return TaggedString(Span(expected))
    if "".join(expected_text.split()) != "".join(text.split()):
        return mark_string(text, UNLOCATED_SOURCE)
    parts, start = [], 0
    for part in expected:
        count = len("".join(part.text.split()))
        match = re.compile(rf"(?:\s*+\S){{{count}}}\s*").match(text, start)
        assert match
        parts.append(replace(part, text=match[0]))
        start = match.end()
    return TaggedString(Span(parts))
