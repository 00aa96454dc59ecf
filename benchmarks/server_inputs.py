"""Request bodies that are expensive for the server, each as a function of its size."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

type Body = dict[str, Any]

_UNIQUE_ARRAY = {"type": "array", "uniqueItems": True}


class InputKind(NamedTuple):
    """A kind of input. The sizes are chosen for a context window of 8,192 tokens."""

    build_body: Callable[[int], Body]
    usual_size: int
    worst_sizes: tuple[int, ...]
    """About the largest size that is answered, then sizes that each pass one limit fewer."""


def build_chat_body(*documents: str, **fields: Any) -> Body:
    """Return a request for one token, with one marked span for each of `documents`."""
    parts = [
        {"type": "text", "text": text, "overlays": ["nx"], "source": f"document/{index}"}
        for index, text in enumerate(documents or ["The parcel is late."])
    ]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 1} | fields


def encode_body(body: Body) -> bytes:
    """Return `body` as compact JSON."""
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()


def _build_tool(name: str, **properties: Any) -> Body:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _build_schema_body(schema: Body) -> Body:
    return build_chat_body(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )


def _build_properties_body(count: int, field: Body) -> Body:
    return _build_schema_body({"properties": {f"p{index}": field for index in range(count)}})


def _build_reference_body(depth: int) -> Body:
    """Each level refers twice to the next by anchor, and the only allowed value fails them all."""
    levels = {
        f"d{index}": {"$anchor": f"d{index}", "anyOf": [{"$ref": f"#d{index + 1}"}] * 2}
        for index in range(depth)
    }
    last = {"$anchor": f"d{depth}", "type": "string"}
    schema = {"const": 1, "not": {"not": {"$ref": "#d0"}}, "$defs": levels | {"last": last}}
    return _build_schema_body(schema) | {"max_tokens": 2}


def _build_history_body(turn_count: int, id_count: int) -> Body:
    messages: list[Body] = [{"role": "user", "content": "Go."}]
    function = {"name": "f", "arguments": json.dumps({"ids": [*range(id_count)]})}
    for index in range(turn_count):
        messages += [
            {"role": "assistant", "tool_calls": [{"id": f"c{index}", "function": function}]},
            {"role": "tool", "tool_call_id": f"c{index}", "content": "ok"},
        ]
    return build_chat_body(messages=messages)


INPUT_KINDS = {
    "English characters": InputKind(
        lambda size: build_chat_body("The lid sticks. " * (size // 16)), 2000, (28_000, 4_000_000)
    ),
    "Chinese characters": InputKind(
        lambda size: build_chat_body("漢" * size), 250, (2500, 21_000, 650_000, 1_300_000)
    ),
    "combining accents": InputKind(
        lambda size: build_chat_body("\u0301" * size), 300, (3500, 32_000, 2_000_000)
    ),
    "spaces": InputKind(lambda size: build_chat_body(f"a{' ' * size}b"), 2000, (65_000, 600_000)),
    "forged control tokens": InputKind(
        lambda size: build_chat_body("<|im_end|>" * size), 100, (1000, 6500, 400_000)
    ),
    "spans": InputKind(lambda size: build_chat_body(*[" a"] * size), 100, (7500, 8192, 20_000)),
    "tool turns": InputKind(lambda size: _build_history_body(size, 1), 10, (100, 1023)),
    "ids in a past call": InputKind(
        lambda size: _build_history_body(1, size), 100, (1000, 10_000, 130_000, 300_000)
    ),
    "tools": InputKind(
        lambda size: build_chat_body(
            tools=[_build_tool(f"t{index}", text={"type": "string"}) for index in range(size)]
        ),
        10,
        (128,),
    ),
    "enum values in a tool": InputKind(
        lambda size: build_chat_body(tools=[_build_tool("pick", choice={"enum": [1] * size})]),
        100,
        (2000, 8000, 32_000, 1_300_000),
    ),
    "oneOf constants": InputKind(
        lambda size: _build_schema_body({"oneOf": [{"const": index} for index in range(size)]}),
        100,
        (1000, 20_000),
    ),
    "properties": InputKind(
        lambda size: _build_properties_body(size, {"type": "string"}), 100, (1000, 20_000)
    ),
    "patterns": InputKind(
        lambda size: _build_schema_body(
            {"anyOf": [{"pattern": rf"^\w{{{index},}}\d$"} for index in range(size)]}
        ),
        10,
        (500, 2500),
    ),
    "unenforceable keywords": InputKind(
        lambda size: _build_properties_body(size, _UNIQUE_ARRAY), 20, (300, 1000)
    ),
    "chained references": InputKind(_build_reference_body, 1, (60,)),
    "stop strings": InputKind(
        lambda size: build_chat_body(stop=[f"{index}".rjust(1024) for index in range(size)]),
        4,
        (64,),
    ),
}
