"""Incremental parsers from generated tokens to text, reasoning and tool calls."""

import json
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

from tokenizers import Tokenizer
from transformers.utils.chat_parsing import ResponseParser

from overlay_guard.errors import ModelError
from overlay_guard.generation.tool_formats import END_THINK, THINK
from overlay_guard.reply import ToolCall

_REPLACEMENT_CHARACTER = "\ufffd"


class TextParser:
    """Decodes every token as text. `tokenizers.DecodeStream` would raise on invalid bytes."""

    calls: tuple[ToolCall, ...] = ()
    reasoning = ""
    is_calling = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        """The tokens that were decoded last. They decide whether the next begins with a space."""
        self._pending: list[int] = []

    def parse_token(self, token_id: int) -> str:
        """Return the text that this token completes."""
        self._pending.append(token_id)
        text = self._decode_pending()
        if not text or text.endswith(_REPLACEMENT_CHARACTER):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush_text(self, is_complete: bool) -> str:
        """Return the remaining text. `is_complete` is False if `max_tokens` truncated it."""
        return self._decode_pending()

    def _decode_pending(self) -> str:
        prefix = self._tokenizer.decode(self._context)
        text: str = self._tokenizer.decode(self._context + self._pending)
        if text.startswith(prefix):
            return text[len(prefix) :]
        return str(self._tokenizer.decode(self._pending))


class ReasoningParser(TextParser):
    """Separates a leading `<think>` block from the text. All other output is left unchanged."""

    def __init__(self, tokenizer: Tokenizer, is_reasoning_open: bool) -> None:
        """`is_reasoning_open` says whether the prompt has opened the block."""
        super().__init__(tokenizer)
        self._opener, self._closer = THINK, END_THINK
        self._delimiters: dict[int | None, str] = {}
        opener_id, closer_id = tokenizer.token_to_id(THINK), tokenizer.token_to_id(END_THINK)
        if opener_id is not None and closer_id is not None:
            # Only the token ids delimit: a tag that the model quotes from a document is text.
            # Decoded text never contains a surrogate.
            self._opener, self._closer = "\ud800", "\ud801"
            self._delimiters = {opener_id: self._opener, closer_id: self._closer}
        self._phase = "reasoning" if is_reasoning_open else "start"
        self._buffer = ""

    def parse_token(self, token_id: int) -> str:
        delimiter = self._delimiters.get(token_id)
        if (self._phase, delimiter) in (("start", self._opener), ("reasoning", self._closer)):
            text, self._context, self._pending = self._decode_pending(), [], []
            if self._phase == "reasoning" or not text:
                return self._split_text(f"{text}{delimiter}")
            return self._split_text(text + super().parse_token(token_id))
        return self._split_text(super().parse_token(token_id))

    def flush_text(self, is_complete: bool) -> str:
        text = self._split_text(super().flush_text(is_complete))
        if self._phase == "reasoning":
            self.reasoning += self._buffer
            return ""
        return text + self._buffer

    def _split_text(self, text: str) -> str:
        text, self._buffer = self._buffer + text, ""
        if self._phase == "start":
            stripped = text.lstrip()
            if stripped.startswith(self._opener):
                self._phase, text = "reasoning", stripped.removeprefix(self._opener)
            elif self._opener.startswith(stripped):
                self._buffer, text = text, ""
            else:
                self._phase = "text"
        if self._phase == "reasoning":
            reasoning, closer, text = text.partition(self._closer)
            if closer:
                self._phase = "separator"
            else:  # The end may be the start of the closer.
                size = len(self._closer)
                reasoning, self._buffer = reasoning[:-size], reasoning[-size:]
            self.reasoning += reasoning
        if self._phase == "separator" and (text := text.lstrip()):
            self._phase = "text"
        return text


class TemplateParser:
    """Splits the completion into text, reasoning and calls with transformers' response parser."""

    def __init__(self, parser: ResponseParser, tool_names: Collection[str]) -> None:
        self._parser, self._tool_names = parser, tool_names
        self.calls: tuple[ToolCall, ...] = ()
        self.reasoning = ""
        self.is_calling = False
        self._has_text = False

    def parse_token(self, token_id: int) -> str:
        with _convert_parse_errors():
            return self._handle_events(self._parser.feed([token_id]))

    def flush_text(self, is_complete: bool) -> str:
        """Return the remaining text, unless the completion was truncated, perhaps inside a call."""
        if not is_complete:
            return ""
        with _convert_parse_errors():
            return self._handle_events(self._parser.finalize()[1])

    def _handle_events(self, events: list[dict[str, Any]]) -> str:
        text = ""
        for event in events:
            if event["field"] == "tool_calls":
                self.is_calling = True
                if event["type"] == "region_close":
                    value = event["value"]
                    self.calls += (
                        *map(self._convert_call, value if isinstance(value, list) else [value]),
                    )
            elif event["field"] == "content":
                text += event.get("text", "")
            else:
                self.reasoning += event.get("text", "")
        text = text if self._has_text else text.lstrip()
        self._has_text |= bool(text)
        return text

    def _convert_call(self, parsed: dict[str, Any]) -> ToolCall:
        function = parsed.get("function", parsed)
        name, arguments = function["name"], function.get("arguments", {})
        if name not in self._tool_names or not isinstance(arguments, dict):
            raise ValueError("not a call to one of the tools")
        json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        # Nine letters and digits, as Mistral's templates demand.
        return ToolCall(secrets.token_hex(5)[:9], name, arguments)


type OutputParser = TextParser | TemplateParser


@contextmanager
def _convert_parse_errors() -> Iterator[None]:
    try:
        yield
    except Exception:  # tokenizers raises bare exceptions, whose messages quote the output.
        raise ModelError(
            "The model wrote a tool call that is malformed or names no tool in tools. "
            "Retry, or use a model whose calls can be constrained by a grammar."
        ) from None
