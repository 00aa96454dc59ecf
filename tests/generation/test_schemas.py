"""Schemas that a grammar enforces only in part, and limits on the size of a request."""

import json
from contextlib import suppress
from unittest.mock import Mock

import pytest

from overlay_guard.errors import ContextLengthError, InputError, ModelError
from overlay_guard.generation import schemas
from overlay_guard.generation.validation import build_validator
from overlay_guard.rendering.encoders import HuggingFaceEncoder
from overlay_guard.request import Request
from tests.engines.support import build_messages, create_scripted_guard, create_tiny_guard
from tests.generation.models import build_model_tokenizer, format_calls, get_calls
from tests.generation.support import call, tool

HI = build_messages("Hi")
STRING = {"type": "string"}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
UNENFORCEABLE = {
    "lookahead": (STRING | {"pattern": "^(?=.*1).+$"}, "pattern", "a1", "ab"),
    "word_boundary": (STRING | {"pattern": r"\bto\b"}, "pattern", "go to", "goto"),
    "names": (
        {"type": "object", "propertyNames": {"maxLength": 1}},
        "propertyNames",
        {"a": 1},
        {"ab": 1},
    ),
    "not": (STRING | {"not": {"const": "a"}}, "not", "b", "a"),
    "one_of": ({"oneOf": [STRING, STRING | {"maxLength": 1}]}, "oneOf", "ab", "a"),
    "unique": (UNIQUE, "uniqueItems", [1, 2], [1, 1]),
}


def generate_call(model, definition, **arguments):
    """Return the engine's own reply, which a Guard would follow up if the call is withheld."""
    guard = create_scripted_guard(
        format_calls(model, call("edit", **arguments)), build_model_tokenizer(model)
    )
    return guard.engine.batch([Request.parse(HI, {"tools": [tool("ping"), definition]})])[0]


def build_format(schema, **fields):
    return {"type": "json_schema", "json_schema": {"name": "result", "schema": schema, **fields}}


@pytest.mark.parametrize("model", ["SmolLM2", "Qwen3.5-nothink"])
@pytest.mark.parametrize("case", UNENFORCEABLE)
def test_unenforceable_keyword_is_validated_after_generation(model, case):
    field, keyword, valid, invalid = UNENFORCEABLE[case]
    definition = tool("edit", ["value"], value=field)
    assert get_calls(generate_call(model, definition, value=valid)) == [call("edit", value=valid)]

    reply = generate_call(model, definition, value=invalid)
    assert (reply.tool_calls, reply.finish_reason) == ((), "stop")
    assert [each.withheld_reason for each in reply.withheld_calls] == ["invalid_arguments"]

    definition["function"]["strict"] = True
    with pytest.raises(InputError, match=rf"'edit' is strict.* properties\.value\.{keyword}\."):
        generate_call(model, definition, value=valid)


@pytest.mark.parametrize(
    "field",
    [
        {"type": "str"},
        {"enum": 3},
        {"$ref": "#/missing"},
        {"$ref": "other.json"},
        {"pattern": "("},
        7,
    ],
)
def test_malformed_keyword_leaves_the_others_enforced(field):
    definition = tool("edit", ["mode"], mode={"const": "on"}, note=field, ids=UNIQUE)
    reply = generate_call("SmolLM2", definition, mode="no", note="a", ids=[1, 2])
    assert get_calls(reply) == [call("edit", mode="on", note="a", ids=[1, 2])]
    assert generate_call("SmolLM2", definition, mode="on", ids=[1, 1]).withheld_calls


def test_tagged_format_accepts_combined_parameters():
    branches = [{"properties": {key: STRING}, "required": [key]} for key in "ab"]
    definition = {
        "type": "function",
        "function": {"name": "edit", "parameters": {"anyOf": branches}},
    }
    assert get_calls(generate_call("Qwen3.5-nothink", definition, b="x")) == [call("edit", b="x")]
    assert generate_call("Qwen3.5-nothink", definition).withheld_calls


def test_response_format_is_validated_after_generation():
    assert (
        create_scripted_guard("[1, 2]").chat(HI, response_format=build_format(UNIQUE)).text
        == "[1, 2]"
    )
    with pytest.raises(ModelError, match="violates the response_format schema at uniqueItems"):
        create_scripted_guard("[1, 1]").chat(HI, response_format=build_format(UNIQUE))
    with pytest.raises(InputError, match=r"is strict.* at uniqueItems"):
        create_scripted_guard("").chat(HI, response_format=build_format(UNIQUE, strict=True))


def build_doubling_schema(depth):
    levels = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {f"d{depth}": STRING}}


def build_nested_schema(depth):
    return {"items": build_nested_schema(depth - 1)} if depth else STRING


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": [0] * 60_000}, "more than 50,000 JSON values"),
        ({"enum": [0] * 5000}, "5,004 values in tools and response_format"),
        ({"oneOf": [{"const": n} for n in range(1001)]}, "1,001 entries in one 'oneOf'"),
        ({"properties": {"a" * 200_000: STRING}}, "characters"),
        (build_doubling_schema(19), r"subschemas through \$ref"),
        (build_nested_schema(70), "deeper than 64"),
    ],
)
def test_oversized_schema_is_rejected(schema, message):
    with pytest.raises(InputError, match=message):
        create_tiny_guard(max_position_embeddings=4096).chat(
            HI, response_format=build_format(schema)
        )


def build_anchor_schema(depth):
    levels = {
        f"d{n}": {"$anchor": f"d{n}", "anyOf": [{"$ref": f"#d{n + 1}"}] * 2} for n in range(depth)
    }
    return {"$ref": "#d0", "$defs": levels | {"last": STRING | {"$anchor": f"d{depth}"}}}


def build_recursive_schema(**keywords):
    return {"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2, **keywords}


DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


@pytest.mark.parametrize(
    ("schema", "depth"),
    [
        (build_anchor_schema(40), 0),
        (build_recursive_schema(), 40),
        (build_recursive_schema(**DRAFT_4), 40),
        (build_recursive_schema(anyOf=[{"type": "array", "items": {"$dynamicRef": "#"}}] * 2), 40),
    ],
)
def test_exponential_validation_ends_quickly(schema, depth):
    value = json.loads(f"{'[' * depth}1{']' * depth}")
    # The library memoises some recursion, and then reports the violation instead.
    with suppress(ModelError):
        assert build_validator(schema, [], "The schema")(value)


def test_validation_time_limit_names_the_schema():
    schema = build_anchor_schema(40)
    schema |= {"const": 1, "not": {"not": {"$ref": schema.pop("$ref")}}}
    with pytest.raises(ModelError, match=r"response_format schema took more than 0\.25 seconds"):
        create_scripted_guard("1").chat(HI, response_format=build_format(schema))


@pytest.mark.parametrize("dialect", [{}, DRAFT_4])
def test_references_are_still_validated(dialect):
    properties = {"enum": {"$ref": "#/definitions/ids"}, "next": {"$ref": "#"}}
    schema = dialect | {"properties": properties, "definitions": {"ids": UNIQUE}}
    find_violation = build_validator(schema, [], "The schema")
    assert find_violation({"next": {"enum": [1, 2]}}) is None
    expected = "properties.next.allOf.0.not" if dialect else "definitions.ids.uniqueItems"
    assert find_violation({"next": {"enum": [1, 1]}}) == expected


def test_unevaluated_keyword_requires_bounded_references():
    closed = {"unevaluatedProperties": False}
    schema = closed | {"$ref": "#/$defs/base", "$defs": {"base": {"properties": {"a": {}}}}}
    find_violation = build_validator(schema, [], "The schema")
    assert (find_violation({"a": 1}), find_violation({"b": 1})) == (None, "unevaluatedProperties")
    for unbounded in (build_anchor_schema(40), build_doubling_schema(14), {"$ref": "#"}):
        with pytest.raises(InputError, match="must be JSON Pointers"):
            build_validator(closed | unbounded, [], "The schema")


def test_equal_subschemas_are_compiled_once(monkeypatch):
    monkeypatch.setattr(schemas, "is_enforceable", spy := Mock(wraps=schemas.is_enforceable))
    fields = {f"p{n}": UNIQUE | {"description": f"List {n}."} for n in range(200)}
    assert len(schemas.relax_schema({"properties": fields}).removed_paths) == 200
    assert spy.call_count < 10


def test_tokenising_stops_soon_after_the_context_window(monkeypatch):
    lengths, encode = [], HuggingFaceEncoder.encode

    def record_length(self, text):
        lengths.append(len(text))
        return encode(self, text)

    guard = create_tiny_guard(max_position_embeddings=8192)
    monkeypatch.setattr(HuggingFaceEncoder, "encode", record_length)
    with pytest.raises(ContextLengthError, match=r"maximum context length is 8,192.*characters"):
        guard.chat(build_messages("中" * 100_000, marked=True))
    assert 0 < sum(lengths) <= 2 * 8192
