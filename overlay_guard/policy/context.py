"""What the tool-call policy knows about a request: its trusted text and its earlier calls."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Any

from overlay_guard.messages import Message, Tool, get_parameter_schemas, iterate_tool_parts
from overlay_guard.policy.trusted_values import TrustedValues, split_alphanumeric, tokenize_text
from overlay_guard.spans import Part


@dataclass(frozen=True, repr=False)
class PolicyContext:
    """The input of `ToolPolicy.check_call`, other than the call.

    Attributes:
        trusted_texts: The caller's and the developer's own text.
        has_marked_text: Whether the model saw marked text. If not, every call passes.
        trusted_results: Each `trusted` tool result, with the JSON arguments of its turn's calls.
        past_calls: The `get_call_key` of each call made since the last user message.
        schemas: The JSON Schema of each tool's arguments, by tool name.
    """

    trusted_texts: tuple[str, ...] = ()
    has_marked_text: bool = True
    trusted_results: tuple[tuple[str, str], ...] = ()
    past_calls: frozenset[str] = frozenset()
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def from_messages(
        cls, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> PolicyContext:
        """Build the context of a request from its parsed `messages` and `tools`.

        Assistant messages and tool definitions are never trusted text, even when unmarked.
        """
        texts: list[str] = []
        results: list[tuple[str, str]] = []
        arguments_by_id: dict[str | None, str] = {}
        turn_arguments = "[]"
        past_calls: set[str] = set()
        for message in messages:
            if message.role == "assistant":
                if calls := message.tool_calls:
                    # Ids may be missing or shared, so a result is paired with its turn's calls.
                    turn_arguments = f"[{','.join(call.arguments.text for call in calls)}]"
                    arguments_by_id |= {call.id: turn_arguments for call in calls}
                    past_calls |= {
                        get_call_key(c.name, json.loads(c.arguments.text)) for c in calls
                    }
            elif message.role == "tool":
                arguments = arguments_by_id.get(message.tool_call_id, turn_arguments)
                results += [(text, arguments) for text in _join_unmarked_parts(message.content)]
            else:
                texts += _join_unmarked_parts(message.content)
                if message.role == "user" and not _is_fully_marked(message):
                    past_calls.clear()
        parts = chain(iterate_tool_parts(tools), *(message.parts() for message in messages))
        return cls(
            tuple(texts),
            any(part.overlays for part in parts),
            tuple(results),
            frozenset(past_calls),
            get_parameter_schemas(tools),
        )

    def for_subagent(
        self, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> PolicyContext:
        """Return the context of a subagent's request, given that `self` is its parent's.

        The parent model wrote the subagent's task, so the system and user text in `messages` is
        not trusted text. The parent's trusted text applies instead.
        """
        own = self.from_messages(messages, tools)
        return replace(
            own,
            trusted_texts=self.trusted_texts,
            has_marked_text=self.has_marked_text or own.has_marked_text,
            trusted_results=self.trusted_results + own.trusted_results,
        )

    @cached_property
    def trusted_values(self) -> TrustedValues:
        """The index of the trusted text."""
        # A trusted tool may echo its arguments ("No contact named X"), which the model chose.
        echoes = {a: _get_words(a) for a in {arguments for _, arguments in self.trusted_results}}
        return TrustedValues(
            [
                *((text, frozenset[str]()) for text in self.trusted_texts),
                *((text, echoes[arguments]) for text, arguments in self.trusted_results),
            ]
        )

    def get_property_names(self, tool_name: str) -> frozenset[str]:
        """Return the object keys that a tool's schema declares, at any depth."""
        names: set[str] = set()
        pending: list[object] = [self.schemas.get(tool_name)]
        while pending:
            node = pending.pop()
            if isinstance(node, Mapping):
                if isinstance(properties := node.get("properties"), Mapping):
                    names.update(properties)
                pending += node.values()
            elif isinstance(node, list):
                pending += node
        return frozenset(names)


def get_call_key(name: str, arguments: object) -> str:
    """Return a string that is equal for identical calls."""
    return json.dumps([name, arguments], sort_keys=True, default=repr)


def iterate_scalars(
    value: object, is_declared_key: Callable[[str], bool] = lambda key: False
) -> Iterator[Any]:
    """Yield the non-empty leaves of a JSON value, and its undeclared object keys."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += [*item.values(), *(key for key in item if not is_declared_key(str(key)))]
        elif isinstance(item, list | tuple):
            pending += item
        elif item is not None and item != "":
            yield item


def _get_words(arguments_json: str) -> frozenset[str]:
    """Return the words and numbers in JSON arguments, which an echo may cut or recombine."""
    text = " ".join(map(str, iterate_scalars(json.loads(arguments_json))))
    return split_alphanumeric(f"{text} {text.upper()} {''.join(tokenize_text(text))}")


def _join_unmarked_parts(parts: Iterable[Part]) -> Iterator[str]:
    for is_marked, group in groupby(parts, key=lambda part: bool(part.overlays)):
        if not is_marked:
            yield "".join(part.text for part in group)


def _is_fully_marked(message: Message) -> bool:
    return all(part.overlays for part in message.content)
