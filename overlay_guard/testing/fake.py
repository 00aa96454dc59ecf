"""A guard with scripted replies, and assertions on what it received."""

from __future__ import annotations

import re
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import Any

from overlay_guard.audit import EventCallback
from overlay_guard.engines import Engine
from overlay_guard.errors import InputError
from overlay_guard.guard import Guard
from overlay_guard.messages import iterate_tool_parts
from overlay_guard.reply import Chunk, MarkedRange, Provenance, Reply, ToolCall, Usage
from overlay_guard.request import Request
from overlay_guard.spans import NX

type ScriptedReply = str | Mapping[str, Any] | list[Mapping[str, Any]] | Exception

TOOL_DEFINITION_ROLE = "tool_definition"

_WORD = re.compile(r"\s*\S+|\s+")


@dataclass(frozen=True, slots=True)
class SentPart:
    """A segment of text as a real model would have received it, default marks included."""

    role: str
    text: str
    overlays: tuple[str, ...]
    source: str | None


class RecordingEngine(Engine):
    """Records each request, and passes it to `engine`."""

    def __init__(self, engine: Engine) -> None:
        self.requests: list[list[SentPart]] = []
        self.tools: list[list[SentPart]] = []
        self.model_name, self.server = engine.model_name, engine.server
        self._engine, self._lock = engine, threading.Lock()

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        message_parts = [
            SentPart(message.role, part.text, part.overlays, part.source)
            for message in request.messages
            for part in message.parts()
        ]
        tool_parts = [
            SentPart(TOOL_DEFINITION_ROLE, part.text, part.overlays, part.source)
            for part in iterate_tool_parts(request.tools)
        ]
        with self._lock:
            self.requests.append(message_parts)
            self.tools.append(tool_parts)
        yield from self._engine.stream(request)


class ScriptedEngine(Engine):
    """Returns `replies` in a cycle, and counts words as tokens."""

    def __init__(self, replies: Iterable[ScriptedReply]) -> None:
        self._replies = enumerate(
            cycle([replies] if isinstance(replies, str | Mapping) else replies), start=1
        )
        self._lock = threading.Lock()

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        with self._lock:
            number, scripted = next(self._replies, (0, None))
        if scripted is None:
            raise InputError("fake_guard has no replies. Pass at least one.")
        if isinstance(scripted, Exception):
            raise scripted
        calls: Sequence[object]
        if isinstance(scripted, str):
            text, calls = scripted, []
        else:
            text, calls = "", scripted if isinstance(scripted, list) else [scripted]
        tool_calls = tuple(_parse_call(c, f"call_{number}_{i}") for i, c in enumerate(calls))
        words = _WORD.findall(text)
        yield from map(Chunk, words)
        prompt_tokens, provenance = _count_words(request)
        usage = Usage(prompt_tokens, len(words) + len(calls))
        yield Chunk(
            "", Reply(text, "tool_calls" if calls else "stop", usage, provenance, tool_calls)
        )


def _parse_call(scripted: object, call_id: str) -> ToolCall:
    match scripted:  # "args" is LangChain's key for the arguments.
        case {"name": str(name), **rest} if rest.keys() <= {"arguments", "args", "id", "type"}:
            if isinstance(arguments := rest.get("arguments", rest.get("args", {})), Mapping):
                return ToolCall(str(rest.get("id", call_id)), name, dict(arguments))
    raise InputError(
        "A reply of fake_guard is a string, an exception, or calls like "
        "{'name': 'search', 'arguments': {'query': 'x'}}. For JSON, use json.dumps."
    )


def _count_words(request: Request) -> tuple[int, Provenance]:
    position, spans = 0, []
    for part in request.parts():
        start, position = position, position + len(part.text.split())
        if part.overlays and position > start:
            spans.append(MarkedRange(part.source, part.overlays, start, position))
    return position, Provenance("fake", sum(s.end - s.start for s in spans), tuple(spans))


class FakeGuard(Guard):
    """A `Guard` that records its requests. Create one with `fake_guard`.

    Attributes:
        requests: For each request, the parts of its messages.
        tools: For each request, the parts of its tool definitions.
    """

    def __init__(
        self, replies: Iterable[ScriptedReply] | Engine, on_event: EventCallback | None = None
    ) -> None:
        engine = RecordingEngine(
            replies if isinstance(replies, Engine) else ScriptedEngine(replies)
        )
        super().__init__(engine, on_event)
        self.requests, self.tools = engine.requests, engine.tools


def fake_guard(
    replies: Iterable[ScriptedReply] = ("OK",), *, on_event: EventCallback | None = None
) -> FakeGuard:
    """Create a guard that returns `replies` in order, and restarts after the last.

    Args:
        replies: Each is text, a tool call such as `{"name": "search", "arguments": {"q": "x"}}`, a
            list of tool calls, or an exception to raise. The follow-up to a withheld call consumes
            a reply too.
        on_event: Called with each audit event.

    Returns:
        A guard that needs no model, and screens tool calls like any other.
    """
    return FakeGuard(replies, on_event)


def assert_marked(guard: FakeGuard, text: str, overlay: str = NX) -> None:
    """Assert that `guard` received `text`, and that every occurrence has `overlay`.

    Raises:
        AssertionError: If `text` was never sent, or any of it was sent without the overlay.
        InputError: If `guard` is not from `fake_guard`, or `text` is blank.
    """
    for location, part in _require_occurrences(guard, text):
        if overlay not in part.overlays:
            raise AssertionError(f"{text!r:.80} was sent without {overlay!r}, in {location}.")


def assert_trusted(guard: FakeGuard, text: str) -> None:
    """Assert that `guard` received `text`, and that no occurrence has the `nx` overlay.

    Raises:
        AssertionError: If `text` was never sent, or any of it was marked as untrusted.
        InputError: If `guard` is not from `fake_guard`, or `text` is blank.
    """
    for location, part in _require_occurrences(guard, text):
        if NX in part.overlays:
            raise AssertionError(
                f"{text!r:.80} was marked with the source {part.source!r}, in {location}."
            )


def _require_occurrences(guard: FakeGuard, text: str) -> list[tuple[str, SentPart]]:
    if not isinstance(guard, FakeGuard):
        raise InputError(f"guard must come from fake_guard, got {type(guard).__name__}.")
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"text must be a string that is not blank, got {text!r:.80}.")
    if not (occurrences := list(find_occurrences(guard, re.compile(re.escape(text))))):
        raise AssertionError(f"{text!r:.80} is in none of the {len(guard.requests)} requests.")
    return occurrences


def find_occurrences(guard: FakeGuard, pattern: re.Pattern[str]) -> Iterator[tuple[str, SentPart]]:
    """Yield the location and the part for each recorded part that overlaps a match of `pattern`."""
    for index, (messages, tools) in enumerate(zip(guard.requests, guard.tools, strict=True)):
        for role, group in groupby([*tools, *messages], key=lambda part: part.role):
            for part in _find_overlapping_parts(list(group), pattern):
                yield f"the {role} text of request {index}", part


def _find_overlapping_parts(
    parts: Sequence[SentPart], pattern: re.Pattern[str]
) -> Iterator[SentPart]:
    """Whitespace is ignored, because frameworks trim it or move it out of a span."""
    text = "".join(part.text for part in parts)
    owners = [index for index, part in enumerate(parts) for _ in part.text]
    offsets = (i for match in pattern.finditer(text) for i in range(*match.span()))
    yield from (
        parts[i] for i in dict.fromkeys(owners[i] for i in offsets if not text[i].isspace())
    )
