"""A model's tool-call format, and the response template that parses its output."""

import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from overlay_guard.rendering.call_formats import CallFormat, detect_history_format
from overlay_guard.rendering.chat_template import load_tokenizer_template

THINK, END_THINK = "<think>", "</think>"


def detect_call_format(
    tokenizer: PreTrainedTokenizerBase, chat_template: str | None
) -> CallFormat | None:
    """Return the format of the model's tool calls, or None if it is not a known one.

    A model writes new calls as its template writes past ones. If the template writes none, the
    example in its tool instructions decides.
    """
    template = load_tokenizer_template(tokenizer, chat_template, True, False)
    return detect_history_format(template.apply) or template.detect_inline_format()


def format_tool_call(
    tokenizer: PreTrainedTokenizerBase,
    chat_template: str | None,
    name: str,
    arguments: Mapping[str, Any],
) -> str | None:
    """Return the text that the model writes to call a tool, without an end-of-sequence token.

    Args:
        tokenizer: The model's tokenizer.
        chat_template: Jinja source that replaces the tokenizer's template, or None.
        name: The tool's name.
        arguments: The call's arguments, as JSON values.

    Returns:
        The call's text, or None if the template uses no known call format.

    Raises:
        RenderError: If there is no chat template.
    """
    call_format = detect_call_format(tokenizer, chat_template)
    return call_format.format_call(name, arguments) if call_format else None


def build_response_template(call_format: CallFormat | None) -> dict[str, Any]:
    """Return a transformers response template, for a model that ships none."""
    fields = {
        "reasoning": {"open_pattern": rf"\A\s*{THINK}", "close": END_THINK},
        "content": {},
    }
    if call_format:
        fields["tool_calls"] = _build_tool_calls_field(call_format)
    return {"start_anchor_pattern": r"\A", "fields": fields}


def _build_tool_calls_field(call_format: CallFormat) -> dict[str, Any]:
    prefix = re.escape(call_format.opener + call_format.before_name)
    closer, separator = re.escape(call_format.closer), re.escape(call_format.separator)
    field: dict[str, Any] = {
        "open_pattern": rf"\s*{prefix}(?P<name>[\w.:-]+){re.escape(call_format.after_name)}",
        # An argument may contain the closer, but not followed by the next call or the end.
        "close_pattern": rf"{closer}(?={separator}{prefix}|\Z)",
        "repeats": True,
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    if call_format.tagged_arguments:
        pattern = r"<parameter=(?P<key>[^>\n]+)>\n(?P<value>.*?)\n</parameter>"
        field |= {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}
    return field
