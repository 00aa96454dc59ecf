"""The llguidance grammar of a completion: optional reasoning, then text, JSON or tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from json import dumps as quote
from typing import Any

from llguidance import regex_to_lark

from overlay_guard.generation.schemas import (
    COMBINING_KEYWORDS,
    Schema,
    build_json_rule,
    complete_arguments_schema,
    is_enforceable,
    is_valid_grammar,
    resolve_reference,
)
from overlay_guard.generation.tool_formats import END_THINK, THINK
from overlay_guard.rendering.call_formats import CallFormat
from overlay_guard.request import Request

_PARAMETER_CLOSER = "\n</parameter>\n"
_NON_STRING_TYPES = ["integer", "number", "boolean", "null", "object", "array"]


@dataclass(frozen=True, slots=True)
class GrammarBuilder:
    """Writes the Lark grammar for one model and prompt."""

    call_format: CallFormat | None
    special_ids: Mapping[str, int]
    """Tokens that a grammar can only refer to by id. Free text contains none of them."""
    may_reason: bool
    """Whether the model may reason before a required call or JSON."""
    is_reasoning_open: bool
    """Whether the prompt ends inside the reasoning block."""

    def build_lark(
        self, request: Request, tools: Mapping[str, Schema], response_schema: Schema | None
    ) -> str:
        """Return the grammar. `tools` and `response_schema` are the enforceable schemas."""
        rules = ["ANY: /(?s:.*)/", f"NOT_REASONING: ~(/\\s*/ {quote(THINK)} ANY)"]
        calls = "call" if request.named_tool else "call next_call*"
        if self.call_format and tools:
            rules += self._build_call_rules(self.call_format, tools)

        is_free_text = not request.must_call and response_schema is None
        if is_free_text:
            body = self._add_text_rules(rules, calls if tools else None)
        else:
            choices = [f"opener {calls}"] if tools else []
            if response_schema is not None and not request.must_call:
                choices.append(build_json_rule(response_schema))
            body = " | ".join(choices)

        reasoning = ""
        if self.is_reasoning_open or self.may_reason or (is_free_text and tools):
            rules += self._build_reasoning_rules()
            reasoning = "reasoning" if is_free_text else r"(reasoning /\n{1,2}/?)"
            reasoning += "" if self.is_reasoning_open else "?"
        return "\n".join([f"start: {reasoning} ({body})", *rules])

    def _add_text_rules(self, rules: list[str], calls: str | None) -> str:
        """Append to `rules`, and return an expression for free text followed by optional calls."""
        opener = self.call_format.opener if self.call_format else THINK
        # A model that spells out the opener may misspell its end, so the prefix starts a call.
        prefix = quote(opener[:-1])
        text = f"TEXT: ANY & NOT_REASONING & ~(ANY {prefix} ANY)"
        if opener in self.special_ids:
            rules.append(text)
            return f"TEXT (opener {calls})?" if calls else "TEXT"
        if calls is None:  # A model that is stopped inside the opener writes broken markup.
            rules.append(f"{text} & ~({quote(opener[0])} ANY)")
            return "TEXT"
        rules += [text, f"text_and_prefix[lazy]: (ANY {prefix}) & NOT_REASONING"]
        return f"TEXT | text_and_prefix {quote(opener[-1])} {calls}"

    def _build_call_rules(self, call_format: CallFormat, tools: Mapping[str, Schema]) -> list[str]:
        rules, choices = [], []
        for index, (name, parameters) in enumerate(tools.items()):
            rule_name, schema = f"arguments_{index}", complete_arguments_schema(parameters)
            header = self._build_literal(call_format.before_name + name + call_format.after_name)
            choices.append(f"{header} {rule_name}")
            if call_format.tagged_arguments:
                rules += _build_tagged_rules(rule_name, schema)
            else:
                rules.append(f"{rule_name}: {build_json_rule(schema)}")
        return [
            f"opener: {self._build_literal(call_format.opener)}",
            f"call: ({' | '.join(choices)}) {self._build_literal(call_format.closer)}",
            f"next_call: {self._build_literal(call_format.separator)} opener call",
            *rules,
        ]

    def _build_reasoning_rules(self) -> list[str]:
        if not {THINK, END_THINK} <= self.special_ids.keys():
            opener = "" if self.is_reasoning_open else f"/\\s*/ {quote(THINK)}"
            return [f"reasoning[lazy]: {opener} ANY {quote(END_THINK)}"]
        markup = self.call_format.format_call("", {}) if self.call_format else ""
        call_tokens = (self._build_literal(token) for token in self.special_ids if token in markup)
        content = " | ".join(["REASONING", *call_tokens])
        opener = "" if self.is_reasoning_open else self._build_literal(THINK)
        return [
            f"REASONING: /(?s:.+)/ & ~(ANY {quote(END_THINK)} ANY)",
            f"reasoning: {opener} ({content})* {self._build_literal(END_THINK)}",
        ]

    def _build_literal(self, text: str) -> str:
        tokens = [token for token in self.special_ids if token in text]
        segments = re.split(f"({'|'.join(map(re.escape, tokens))})", text) if tokens else [text]
        return " ".join(
            f"<[{self.special_ids[segment]}]>" if segment in tokens else quote(segment)
            for segment in segments
            if segment
        )


def can_enforce_arguments(parameters: Schema, call_format: CallFormat) -> bool:
    """Return whether a tool's `parameters` compile to a grammar in `call_format`."""
    schema = complete_arguments_schema(parameters)
    if not is_enforceable(schema):
        return False
    if not call_format.tagged_arguments:
        return True
    if schema.keys() & COMBINING_KEYWORDS or any(map(_is_unwritable_key, _get_properties(schema))):
        return False
    return is_valid_grammar("\n".join(_build_tagged_rules("start", schema)))


def build_fallback_arguments(parameters: Schema) -> Schema:
    """Return a schema that retains only the names of a tool's parameters."""
    names = [
        name
        for branch in [parameters, *_list_branches(parameters, parameters, "allOf")]
        if isinstance(branch.get("properties"), dict)
        for name in branch["properties"]
        if not _is_unwritable_key(name)
    ]
    return {"properties": {name: {} for name in names}, "additionalProperties": True}


def build_casting_tool(name: str, schema: Schema) -> dict[str, Any]:
    """Return the tool for transformers' parser, which casts by `type` and follows no `$ref`."""
    properties = {}
    for key, field in _get_properties(schema).items():
        branches = _list_branches(field, schema)
        if any(map(_is_string, branches)):
            is_nullable = any(
                branch.get("type") == "null" or None in _get_constants(branch)
                for branch in branches
            )
            properties[key] = {"type": ["null"] if is_nullable else ["string"]}
        else:
            properties[key] = {"type": _NON_STRING_TYPES}
    return {"function": {"name": name, "parameters": {"properties": properties}}}


def _build_tagged_rules(rule_name: str, schema: Schema) -> list[str]:
    """Return rules for `<parameter=key>` elements, in which only strings are not JSON."""
    definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    rules, elements, closer = [], [], quote(_PARAMETER_CLOSER)
    for field_index, (key, field) in enumerate(_get_properties(schema).items()):
        values = []
        for branch_index, branch in enumerate(_list_branches(field, schema)):
            if constants := _get_constants(branch):
                texts = (each if isinstance(each, str) else json.dumps(each) for each in constants)
                values += [quote(text + _PARAMETER_CLOSER) for text in texts]
            elif _is_string(branch):
                values.append(f"{rule_name}_{field_index}_{branch_index}")
                rules.append(f"{values[-1]}[lazy]: ({_build_string_terminal(branch)}) {closer}")
            else:
                is_referring = '"$ref"' in json.dumps(branch)
                values.append(
                    f"{build_json_rule(definitions | branch if is_referring else branch)} {closer}"
                )
        opener = quote(f"<parameter={key}>\n")
        quantifier = "" if key in schema.get("required", ()) else "?"
        elements.append(f"({opener} ({' | '.join(values)})){quantifier}")
    return [f"{rule_name}: {' '.join(elements) or quote('')}", *rules]


def _list_branches(schema: Any, root: Schema, extra_keyword: str = "") -> list[Schema]:
    """Return the alternatives that `schema` allows, with references resolved."""
    branches: list[Schema] = []
    visited, stack = set(), [schema]
    while stack:
        node = stack.pop()
        if not isinstance(node, dict):
            branches.append({})
        elif id(node) not in visited:
            visited.add(id(node))
            children = node.get("anyOf") or node.get("oneOf") or node.get(extra_keyword)
            if "$ref" in node:
                stack.append(resolve_reference(node["$ref"], root))
            elif isinstance(node.get("type"), list):
                branches += [node | {"type": name} for name in node["type"]]
            elif isinstance(children, list):
                stack += reversed(children)
            else:
                branches.append(node)
    return branches or [{}]


def _is_unwritable_key(key: str) -> bool:
    return ">" in key or "\n" in key


def _get_properties(schema: Schema) -> Schema:
    declared = schema.get("properties", {})
    return {**declared, **{key: {} for key in schema.get("required", ()) if key not in declared}}


def _get_constants(branch: Schema) -> list[Any]:
    return [branch["const"]] if "const" in branch else list(branch.get("enum", ()))


def _is_string(branch: Schema) -> bool:
    if constants := _get_constants(branch):
        return any(isinstance(constant, str) for constant in constants)
    return branch.get("type") == "string" or not branch.keys() & {"type", "properties", "allOf"}


def _build_string_terminal(branch: Schema) -> str:
    limits = f"{branch.get('minLength', 0)},{branch.get('maxLength', '')}"
    terms = [f"/(?s:.{{{limits}}})/", r"~/(?s:.*)<\/(parameter|function)>(?s:.*)/"]
    if pattern := branch.get("pattern"):
        prefix = "" if pattern.startswith("^") else "(?s:.*)"
        suffix = "" if pattern.endswith("$") else "(?s:.*)"
        unanchored = regex_to_lark(pattern.removeprefix("^").removesuffix("$"), "dw")
        terms.append(f"/{prefix}({unanchored}){suffix}/")
    return " & ".join(terms)
