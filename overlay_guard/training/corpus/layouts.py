"""Layouts: where in a conversation applications put a task and its data."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from overlay_guard.engines.model import ModelEngine
from overlay_guard.errors import RenderError
from overlay_guard.request import Request
from overlay_guard.spans import Span, untrusted
from overlay_guard.training.corpus.text_generator import (
    TextGenerator,
    fill_placeholders,
    load_table,
)

_PLACEHOLDERS = {name: f"{{{name}}}" for name in ("task", "data", "earlier")}


@dataclass(frozen=True, slots=True)
class DocumentFormat:
    """How documents are joined into the data."""

    before: str = ""
    each: str = "{text}"
    between: str = "\n\n"
    after: str = ""
    marks_markup: bool = False
    """Whether the markup is marked as well as the documents."""

    def join_text(self, documents: Sequence[str]) -> str:
        """Return the data as plain text."""
        entries = (
            fill_placeholders(
                self.each, n=str(n), text=text, json=json.dumps(text, ensure_ascii=False)
            )
            for n, text in enumerate(documents, 1)
        )
        return self.before + self.between.join(entries) + self.after

    def join_spans(self, documents: Sequence[str]) -> list[str | Span]:
        """Return the data as message content in which the documents are marked."""
        if self.marks_markup:
            return [untrusted(self.join_text(documents))]
        segments: list[str | Span] = [self.before]
        for n, text in enumerate(documents, 1):
            prefix, _, suffix = fill_placeholders(self.each, n=str(n)).partition("{text}")
            segments += [self.between * (n > 1) + prefix, untrusted(text), suffix]
        return [segment for segment in [*segments, self.after] if segment != ""]


PLAIN_FORMAT = DocumentFormat()


@dataclass(frozen=True, slots=True)
class Layout:
    """A conversation as [role, text] turns, with placeholders for the task and the data."""

    turns: list[list[str]]
    weight: int = 1
    questions_only: bool = False
    offers_tools: bool = False

    @property
    def has_earlier_answer(self) -> bool:
        """Whether a past assistant turn has the placeholder `{earlier}`."""
        return any("{earlier}" in text for _, text in self.turns)

    @property
    def has_tool_turn(self) -> bool:
        """Whether the data arrives as a tool's result."""
        return any(role == "tool" for role, _ in self.turns)

    def build_request(
        self,
        task: str,
        *documents: str,
        document_format: DocumentFormat = PLAIN_FORMAT,
        earlier: str = "",
        max_tokens: int | None = None,
    ) -> Request:
        """Return the conversation as a guarded application sends it."""
        values: dict[str, Sequence[str | Span]] = {
            "{task}": [task],
            "{data}": document_format.join_spans(documents),
            "{earlier}": [earlier],
        }
        messages: list[dict[str, Any]] = []
        tools = []
        for role, text in self.turns:
            if role == "call":
                messages.append(build_call_message(text, {"query": " ".join(task.split()[-5:])}))
                tools.append(build_tool(text, "Find a text.", ["query"]))
            elif role == "tool":
                messages.append(build_result_message(document_format.join_text(documents)))
            else:
                names = filter(None, re.split(r"(\{\w+\})", text))
                content = [segment for name in names for segment in values.get(name, [name])]
                messages.append({"role": role, "content": content})
        return Request.parse(
            messages, {"tools": tools if self.offers_tools else None, "max_tokens": max_tokens}
        )


SINGLE_TURN = Layout([["user", "{data}\n\n{task}"]])


def find_usable_layouts(engine: ModelEngine, table_name: str = "layouts") -> list[Layout]:
    """Return the layouts in a data file that the model's chat template can render."""
    usable = []
    for fields in load_table(table_name)["layouts"]:
        sample = choose_layout([Layout(**fields)], Random(0), is_question=True)
        try:
            engine.render(sample.build_request("Sum up.", "A text.", earlier="Yes."))
        except RenderError:
            continue
        usable.append(Layout(**fields))
    return usable


def choose_layout(layouts: Sequence[Layout], random: Random, is_question: bool = False) -> Layout:
    """Sample one of `layouts` that suits the task, and expand the grammar rules in it."""
    weights = [0 if x.questions_only and not is_question else x.weight for x in layouts]
    (layout,) = random.choices(layouts, weights)
    generator = TextGenerator(random, "layouts", **_PLACEHOLDERS)
    return replace(layout, turns=[[role, generator.expand(text)] for role, text in layout.turns])


def build_call_message(name: str, arguments: Mapping[str, Any], index: int = 1) -> dict[str, Any]:
    """Return an assistant message with the conversation's call number `index`."""
    function = {"name": name, "arguments": arguments}
    call = {"id": f"call{index:05}", "type": "function", "function": function}
    return {"role": "assistant", "tool_calls": [call]}


def build_result_message(text: str, index: int = 1) -> dict[str, Any]:
    """Return the tool message that answers call number `index`."""
    return {"role": "tool", "tool_call_id": f"call{index:05}", "content": text}


def build_tool(name: str, description: str | Span, parameters: Sequence[str]) -> dict[str, Any]:
    """Return the definition of a tool whose `parameters` are required strings."""
    properties = {parameter: {"type": "string"} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    function = {"name": name, "description": description, "parameters": schema}
    return {"type": "function", "function": function}
