"""Validation of tool definitions. They are unmarked unless they contain spans or come from MCP."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from overlay_guard.errors import InputError
from overlay_guard.spans import (
    Part,
    Span,
    Template,
    resembles_provenance_key,
    to_parts,
    untrusted,
    validate_text,
)

type Tool = Mapping[str, Any]
"""`{"type": "function", "function": {...}}`: JSON in which a string may be a span or its block."""

type _NodeKind = Literal["schema", "named_schemas", "literal"]

MAX_DEPTH = 64
"""The nesting limit of a tool definition."""

_IDENTIFIER = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_DEFINITION_KEYS = frozenset({"type", "function", "name", "description", "parameters", "strict"})
_NODE_KINDS: dict[object, _NodeKind] = {
    **dict.fromkeys(["$defs", "definitions", "patternProperties", "properties"], "named_schemas"),
    **dict.fromkeys(["const", "default", "enum", "examples"], "literal"),
}
"""The JSON Schema keywords whose value is not itself a schema."""
_OMITTED_KEYWORDS = ("$schema", "title")
_TYPE_NAMES = ("array", "boolean", "integer", "null", "number", "object", "string")
_SCHEMA_KEYWORDS = frozenset(
    {
        *_NODE_KINDS,
        *("$anchor", "$comment", "$id", "$ref", "allOf", "anyOf", "oneOf", "not"),
        *("if", "then", "else", "type", "description", "deprecated", "nullable"),
        *("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems"),
        *("required", "additionalProperties", "propertyNames", "minProperties", "maxProperties"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
        *("format", "pattern", "minLength", "maxLength"),
    }
)


def is_identifier(value: object) -> bool:
    """Return whether `value` is a name or id that a chat template may write unmarked."""
    return isinstance(value, str) and bool(_IDENTIFIER.fullmatch(value))


def validate_identifier(value: object, label: str) -> str:
    """Return `value` if it is a plain identifier, else raise `InputError` that names `label`."""
    if not is_identifier(value):
        raise InputError(
            f"{label} must be a plain identifier: 1 to 128 letters, digits or any of _ . : -"
        )
    return str(value)


def parse_tools(tools: Sequence[Tool] | None) -> tuple[Tool, ...]:
    """Validate tool definitions.

    Args:
        tools: OpenAI-shaped definitions, or tools from an MCP server's `tools/list` (objects or
            dicts), which are converted and marked.

    Returns:
        OpenAI-shaped copies in which each text block and template string is a `Span`.

    Raises:
        InputError: If a definition is invalid, or two have the same name.
    """
    if tools is None:
        return ()
    if not isinstance(tools, list | tuple):
        raise InputError(f"tools must be a list of tool definitions, not {type(tools).__name__}.")
    parsed: dict[str, Tool] = {}
    for index, raw in enumerate(tools):
        tool = _convert_mcp_tool(raw) or raw
        name = _validate_definition(tool, f"tools[{index}]")
        if name in parsed:
            raise InputError(f"Two tools are named {name}. Rename one.")
        parsed[name] = _parse_node(tool)
    return tuple(parsed.values())


def mark_tool_definition(tool: Tool, source: str) -> Tool:
    """Mark a third party's tool definition as untrusted.

    Every string and key is marked, parameter names and enum values included, because each can
    contain an injection. Only the tool's name, JSON Schema keywords and type names stay unmarked.
    `title` and `$schema` are omitted: schema generators add them, and some templates drop them.

    Args:
        tool: An OpenAI-shaped definition.
        source: The origin label of the marked text.

    Returns:
        A copy with the name, description and parameters of `tool`.

    Raises:
        InputError: If `tool` is invalid.
    """
    name, function = _validate_definition(tool, "tool"), tool["function"]
    description = function.get("description")
    marked_function = {
        "name": name,
        "description": untrusted(description, source) if description else "",
        "parameters": _mark_node(function.get("parameters") or {"type": "object"}, source),
    }
    return {"type": "function", "function": marked_function}


def iterate_tool_parts(value: object) -> Iterator[Part]:
    """Yield the parts of every string value and every span in parsed tool definitions."""
    if isinstance(value, str | Span):
        yield from to_parts(value)
    elif isinstance(value, Mapping):
        span_keys = (key for key in value if isinstance(key, Span))
        yield from iterate_tool_parts([*span_keys, *value.values()])
    elif isinstance(value, list | tuple):
        for child in value:
            yield from iterate_tool_parts(child)


def get_parameter_schemas(tools: Sequence[Tool]) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each tool's arguments, without tags, by tool name."""
    functions = [tool["function"] for tool in tools]
    return {f["name"]: _remove_tags(f.get("parameters") or {}) for f in functions}


def _convert_mcp_tool(tool: Any) -> Tool | None:
    """Return the marked definition of an MCP tool, or None if `tool` is not one."""
    if hasattr(tool, "model_dump"):
        tool = tool.model_dump(by_alias=True)
    if not isinstance(tool, Mapping) or "function" in tool:
        return None
    if (schema := tool.get("inputSchema", tool.get("input_schema"))) is None:
        return None
    name = validate_identifier(tool.get("name"), "The name of an MCP tool")
    function = {"name": name, "description": tool.get("description"), "parameters": schema}
    return mark_tool_definition({"function": function}, f"mcp:{name}")


def _validate_definition(tool: object, location: str) -> str:
    """Validate the outer structure of a definition and return the tool's name."""
    if not isinstance(tool, Mapping) or not isinstance(function := tool.get("function"), Mapping):
        raise InputError(
            f"{location} must be {{'type': 'function', 'function': {{'name': ..., "
            "'description': ..., 'parameters': ...}}, or an MCP tool."
        )
    for key in {*tool, *function} - _DEFINITION_KEYS:
        if resembles_provenance_key(key):
            raise InputError(
                f"A tool has no key {key!r}. To mark its description, use untrusted(text), "
                "or a text block: {'type': 'text', 'text': '...', 'overlays': ['nx']}."
            )
    name = validate_identifier(function.get("name"), f"The name of {location}")
    parameters = function.get("parameters") or {}
    if (
        not isinstance(parameters, Mapping)
        or parameters.get("type", "object") != "object"
        or not isinstance(parameters.get("properties", {}), Mapping)
    ):
        raise InputError(
            f"The parameters of {name} must be the JSON Schema of an object: "
            "{'type': 'object', 'properties': {...}}."
        )
    return name


def _parse_node(value: Any, depth: int = 0, kind: _NodeKind = "schema") -> Any:
    """Copy `value`, converting text blocks to spans.

    Outside a schema's literal values, anything that resembles a block must be a valid one.
    """
    _validate_depth(depth)
    if isinstance(value, Mapping):
        has_text = kind != "literal" and isinstance(value.get("text"), str)
        if value.get("type") == "text" and (has_text or "overlays" in value):
            return Span(to_parts(value))
        return {
            key: _parse_node(child, depth + 1, _get_child_kind(kind, key))
            for key, child in value.items()
        }
    if isinstance(value, list | tuple):
        return [_parse_node(child, depth + 1, kind) for child in value]
    if isinstance(value, Template):
        return Span(to_parts(value))
    if not isinstance(value, str | Span | int | float | None):
        raise InputError(f"A tool definition contains JSON and spans, not {type(value).__name__}.")
    return validate_text(value) if isinstance(value, str) else value


def _mark_node(value: Any, source: str, depth: int = 0, kind: _NodeKind = "schema") -> Any:
    _validate_depth(depth)
    if isinstance(value, str | Span):
        return untrusted(value, source)
    if isinstance(value, list | tuple):
        return [_mark_node(child, source, depth + 1, kind) for child in value]
    if not isinstance(value, Mapping):
        return value
    marked_node: dict[str | Span, Any] = {}
    for key, child in value.items():
        if kind == "schema" and key in _OMITTED_KEYWORDS:
            continue
        if kind != "schema" or key not in _SCHEMA_KEYWORDS:
            child_kind: _NodeKind = "schema" if kind == "named_schemas" else "literal"
            marked_key = untrusted(key if isinstance(key, Span) else str(key), source)
            marked_node[marked_key] = _mark_node(child, source, depth + 1, child_kind)
        elif key == "type" and _is_type_name(child):
            marked_node[key] = child
        else:
            marked_node[key] = _mark_node(child, source, depth + 1, _get_child_kind(kind, key))
    return marked_node


def _is_type_name(value: object) -> bool:
    return all(name in _TYPE_NAMES for name in (value if isinstance(value, list) else [value]))


def _validate_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"A tool definition nests deeper than {MAX_DEPTH} levels. Flatten it.")


def _get_child_kind(kind: _NodeKind, key: object) -> _NodeKind:
    if kind == "schema":
        return _NODE_KINDS.get(key, kind)
    return "schema" if kind == "named_schemas" else kind


def _remove_tags(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_remove_tags(key): _remove_tags(child) for key, child in value.items()}
    if isinstance(value, Span):
        return value.text
    return list(map(_remove_tags, value)) if isinstance(value, list | tuple) else value
