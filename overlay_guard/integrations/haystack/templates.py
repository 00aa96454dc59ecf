"""Locating the values in a rendered Jinja template.

A copy of the template, with delimiters around each literal and expression, is rendered too. The
delimiters contain a random nonce, so no value can forge one. The builder's own text is not changed.
"""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from jinja2 import Environment, Template, nodes

from overlay_guard.integrations.tagged_string import (
    TaggedString,
    get_parts,
    has_marks,
)
from overlay_guard.integrations.tagging import (
    UNLOCATED_SOURCE,
)
from overlay_guard.integrations.text_index import Parts, join_text
from overlay_guard.spans import NX, Part, Span

_NONCE = f"x{secrets.token_hex(8)}x"
_END = f"{_NONCE}{_NONCE}"
_DELIMITER = re.compile(rf"{_NONCE}(\d*){_NONCE}")
_FALLBACK_SOURCE = "template"


@dataclass(frozen=True, slots=True)
class _Output:
    """One literal or expression of a template."""

    literal: str | None
    names: tuple[str, ...] = ()
    """The variables that the expression reads."""
    reads_only_inputs: bool = False
    """Whether the template assigns none of `names`."""


@lru_cache(maxsize=256)
def _compile_delimited(
    environment: Environment, source: str, first_index: int
) -> tuple[Template, list[_Output]]:
    tree, outputs = environment.parse(source), list[_Output]()
    assigned = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}
    for output in list(tree.find_all(nodes.Output)):
        children: list[nodes.Expr] = []
        for child in output.nodes:
            literal = child.data if isinstance(child, nodes.TemplateData) else None
            # Between and inside message tags, Haystack parses these as JSON.
            if (literal and literal.isspace()) or (
                isinstance(child, nodes.Filter) and child.name == "templatize_part"
            ):
                children.append(child)
                continue
            start = nodes.TemplateData(f"{_NONCE}{first_index + len(outputs)}{_NONCE}")
            children += [start, child, nodes.TemplateData(_END)]
            names = tuple(node.name for node in nodes.Output([child]).find_all(nodes.Name))
            outputs.append(_Output(literal, names, assigned.isdisjoint(names)))
        output.nodes = children
    tree.set_lineno(1).set_environment(environment)
    return environment.from_string(tree), outputs


class TemplateLabeler:
    """Labels the output of one builder call.

    Args:
        environment: The builder's Jinja environment.
        variables: The template's variables.
        trusted_texts: The strings that are the caller's own text.
        sources: The source of each document, by its content.
    """

    def __init__(
        self,
        environment: Environment,
        variables: Mapping[str, Any],
        trusted_texts: set[str],
        sources: Mapping[str, str],
    ) -> None:
        self._environment, self._variables = environment, variables
        self._trusted_texts, self._sources = trusted_texts, sources
        self._outputs: list[_Output] = []

    def from_string(self, source: str) -> Template:
        """Like `Environment.from_string`, but return the copy with delimiters."""
        template, outputs = _compile_delimited(self._environment, source, len(self._outputs))
        self._outputs += outputs
        return template

    def label_text(self, text: str, delimited: str) -> Parts | None:
        """Return the parts of `text`, or None if no literal or expression contributed to it."""
        if _NONCE not in delimited:
            return None if text == delimited else (Part(text, (NX,), UNLOCATED_SOURCE),)
        parts = self._parse_delimited(delimited)
        if len(join_text(parts)) != len(text):  # A message tag strips its content.
            parts = list(get_parts(TaggedString(Span(parts)).strip()))
        labeled, offset = [], 0
        for part in parts:
            if not text.startswith(part.text, offset):
                if not part.overlays:
                    break
                # A value such as the current time may differ between the two renderings.
                part = replace(part, text=text[offset : offset + len(part.text)])
            labeled.append(part)
            offset += len(part.text)
        else:
            if offset == len(text):
                return tuple(labeled)
        return (Part(text, (NX,), UNLOCATED_SOURCE),)

    def _parse_delimited(self, delimited: str) -> list[Part]:
        parts: list[Part] = []
        stack: list[_Output] = []  # Outputs nest when an expression calls a macro.
        for index, segment in enumerate(_DELIMITER.split(delimited)):
            if index % 2 == 0:
                parts += self._label_segment(segment, stack[-1] if stack else None)
            elif segment:
                stack.append(self._outputs[int(segment)])
            elif stack:
                stack.pop()
        return parts

    def _label_segment(self, text: str, output: _Output | None) -> Parts:
        if not text or text.isspace():
            return (Part(text),) if text else ()
        if output is None:
            return (Part(text, (NX,), _FALLBACK_SOURCE),)
        if output.literal is not None:
            is_intact = text.strip() == output.literal.strip()
            return (Part(text) if is_intact else Part(text, (NX,), UNLOCATED_SOURCE),)
        values = [self._variables.get(name) for name in output.names]
        for value in values:
            if isinstance(value, TaggedString) and value == text:
                return value.parts
        if output.reads_only_inputs and all(map(self._is_trusted, values)):
            return (Part(text),)
        source = self._sources.get(text)
        if source is None and text in self._trusted_texts:  # As in `{{ messages[-1].text }}`.
            return (Part(text),)
        return (Part(text, (NX,), source or next(iter(output.names), _FALLBACK_SOURCE)),)

    def _is_trusted(self, value: object) -> bool:
        if isinstance(value, TaggedString):
            return not has_marks(value)
        if isinstance(value, str):
            return value in self._trusted_texts
        return isinstance(value, int | float | None)
