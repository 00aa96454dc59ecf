"""Labels for the output of LangChain's prompt templates, computed while they are formatted."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from string import Formatter
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage

from overlay_guard.integrations.langchain.app_text import split_format_string
from overlay_guard.integrations.langchain.messages import read_tagged_value
from overlay_guard.integrations.langchain.run_context import (
    DOCUMENT_KEYS,
    VALUE_SOURCE,
    TrustRegistry,
    UnknownPart,
    find_run,
    iterate_values,
)
from overlay_guard.integrations.langchain.trust_rules import (
    label_tags,
    label_text,
    label_value,
)
from overlay_guard.integrations.text_index import Parts, apply_tags, join_text
from overlay_guard.spans import NX, Part

_FORMATTER = Formatter()


def instrument_formatter(format_template: Callable[..., str], syntax: str) -> Callable[..., str]:
    """Wrap the function that formats templates of one `syntax`, such as "f-string"."""

    @wraps(format_template)
    def format_and_label(template: str, /, **values: Any) -> str:
        node = find_run()
        if node is None or (registry := node.registry) is None:
            return format_template(template, **values)
        tags = {
            name: label_tags(registry, parts, node.tool_depth > 0)
            for name, value in values.items()
            if (parts := read_tagged_value(value)) is not None
        }
        values |= {name: join_text(parts) for name, parts in tags.items()}
        text = format_template(template, **values)
        label_output = _label_by_position if syntax == "f-string" else _label_by_search
        parts = label_output(registry, template, values, tags, text)
        if join_text(parts) == text:
            registry.add_rendered(text, parts)
        return text

    return format_and_label


def _label_by_position(
    registry: TrustRegistry,
    template: str,
    values: Mapping[str, Any],
    tags: Mapping[str, Parts],
    text: str,
) -> Parts:
    template_labels = registry.get_app_label(template)
    is_trusted = template_labels is not None and all(part.trusted for part in template_labels)
    if template_labels and not is_trusted:  # The app pasted a document into the template.
        for part in template_labels:
            for literal in split_format_string(part.text) if part.trusted else ():
                registry.add_label((replace(part, text=literal),))
            if type(part) is Part and not part.trusted:
                registry.external.add(part)
    parts: list[Part] = []
    literal = ""
    for fragment, field, format_spec, conversion in [*_FORMATTER.parse(template), ("", "", "", "")]:
        literal += fragment
        if field is None:  # An escaped brace, or the end of the template.
            continue
        if is_trusted:
            parts.append(Part(literal, trusted=True))
        elif template_labels and isinstance(template_labels[0], UnknownPart):
            parts.append(replace(template_labels[0], text=literal))
        else:
            parts += label_text(registry, literal)
        literal = ""
        if field:
            value, name = _FORMATTER.get_field(field, (), values)
            labels = _label_variable(registry, name, value, tags.get(field))
            if format_spec or conversion:
                formatted = format(_FORMATTER.convert_field(value, conversion), format_spec or "")
                labels = _relabel_text(labels, formatted)
            parts += labels
    return tuple(part for part in parts if part.text)


def _label_by_search(
    registry: TrustRegistry,
    template: str,
    values: Mapping[str, Any],
    tags: Mapping[str, Parts],
    text: str,
) -> Parts:
    """Label the output of a mustache or jinja2 template, whose logic may transform values."""
    for name, value in values.items():
        if name not in template:
            continue
        for item in iterate_values([value, *value] if isinstance(value, dict) else value):
            if isinstance(item, str):
                labels = _label_variable(registry, name, item, tags.get(name))
                if all(type(part) is Part and NX in part.overlays for part in labels):
                    for part in labels:
                        registry.external.add(part)
                else:
                    registry.add_label(labels)
    return label_text(registry, text)


def _label_variable(registry: TrustRegistry, name: str, value: object, tags: Parts | None) -> Parts:
    text = format(value)
    if isinstance(value, int | float | None):
        return (Part(text, source=VALUE_SOURCE, trusted=True),)
    if name in DOCUMENT_KEYS or (not value and name not in registry.trusted_inputs):
        for enclosing in registry.iterate_lineage():
            enclosing.has_protected = True  # Even if the value is empty in this run.
    if not text:
        return ()
    if tags is not None:
        segments = [
            (tag,) if tag.trusted or NX in tag.overlays else label_value(registry, name, tag.text)
            for tag in tags
        ]
        return apply_tags(tuple(part for parts in segments for part in parts), tags)
    if isinstance(value, str) or text in registry.labels or name in DOCUMENT_KEYS:
        return label_value(registry, name, text)
    items = list(iterate_values(value))
    if not value or any(isinstance(item, Document | BaseMessage) for item in items):
        return registry.external.mark(text, name)
    strings = [item for item in items if isinstance(item, str)]
    labels = tuple(part for item in strings for part in label_value(registry, name, item))
    if (isinstance(value, list | tuple) and labels) or any(part.overlays for part in labels):
        return _relabel_text(labels, text)
    return label_value(registry, name, text)


def _relabel_text(labels: Parts, text: str) -> Parts:
    """Give `text`, a transformation of the labelled text, the least trusted of the labels."""
    if not labels or join_text(labels) == text:
        return labels or (Part(text, trusted=True),)
    weakest = max(
        labels, key=lambda p: (isinstance(p, UnknownPart), len(p.overlays), bool(p.source))
    )
    overlays = tuple(sorted({name for part in labels for name in part.overlays}))
    return (replace(weakest, text=text, overlays=overlays),)
