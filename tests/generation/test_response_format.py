import json

import pytest

from overlay_guard import untrusted
from overlay_guard.errors import InputError
from overlay_guard.testing import fake_guard
from tests.engines.support import (
    build_messages,
    collect_stream,
    create_scripted_guard,
    create_tiny_guard,
)
from tests.generation.models import build_model_tokenizer, format_calls, get_calls
from tests.generation.support import call, tool

HI = build_messages("Hi")
OBJECT = {"type": "json_object"}


def build_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_random_model_writes_compact_json_that_matches_the_schema():
    fields = {"ok": {"type": "boolean"}, "path": {"enum": ["é", "b"], "format": "path"}}
    response_format = build_format(
        {"type": "object", "properties": fields, "required": ["ok", "path"]}
    )
    guard = create_tiny_guard()
    for seed in range(4):
        reply = collect_stream(guard, HI, response_format=response_format, temperature=2, seed=seed)
        answer = json.loads(reply.text)
        assert (list(answer), reply.finish_reason) == (["ok", "path"], "stop")
        assert reply.text == json.dumps(answer, ensure_ascii=False)


def test_parts_of_a_schema_keep_each_others_keys():
    parts = [{"properties": {key: {"const": 1}}, "required": [key]} for key in "ab"]
    response_format = build_format({"type": "object", "allOf": parts})
    assert create_scripted_guard('{"a": 1, "b": 1}').chat(
        HI, response_format=response_format
    ).text == ('{"a": 1, "b": 1}')


def test_json_may_contain_any_text_and_ends_with_its_object():
    text = '{"a": ["<think>", "<tool_call>"]}'
    reply = collect_stream(create_scripted_guard(text + " Enjoy!"), HI, response_format=OBJECT)
    assert (reply.text, reply.finish_reason) == (text, "stop")


def test_json_that_is_truncated_finishes_with_length():
    reply = create_scripted_guard('{"a": 1}').chat(HI, response_format=OBJECT, max_tokens=4)
    assert (reply.text, reply.finish_reason) == ('{"a"', "length")


def test_reasoning_stays_out_of_the_json():
    guard = create_scripted_guard(
        '<think>\nHm.\n</think>\n\n{"a": 1}', build_model_tokenizer("Qwen3")
    )
    reply = collect_stream(guard, HI, response_format=OBJECT)
    assert (reply.reasoning, reply.text) == ("Hm.", '{"a": 1}')


def test_with_tools_the_completion_is_a_call_or_json():
    options = {"tools": [tool("ping")], "response_format": OBJECT}
    assert get_calls(
        create_scripted_guard(format_calls("SmolLM2", call("ping"))).chat(HI, **options)
    ) == [call("ping")]
    assert create_scripted_guard('{"a": 1}').chat(HI, **options).text == '{"a": 1}'


def test_text_is_the_default_format():
    assert create_scripted_guard(" Hi").chat(HI, response_format={"type": "text"}).text == " Hi"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "demands a call"),
        ({"tool_choice": "ping", "tools": [tool("ping")]}, "use 'auto', 'none'"),
        ({"tool_choice": {"type": "function"}}, "use 'auto', 'none'"),
        (
            {"tool_choice": {"type": "function", "function": {"name": "f"}}, "tools": [tool("g")]},
            "demands the tool 'f'",
        ),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "array"}}}]}, "an object"),
        ({"response_format": "json"}, "json_object"),
        ({"response_format": OBJECT | {"schema": {}}}, "json_object"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "'schema'"),
        ({"response_format": build_format({"title": untrusted("a")})}, "plain JSON"),
        ({"response_format": OBJECT, "stop": "}"}, "cut JSON short"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    guard = fake_guard()
    with pytest.raises(InputError, match=message):
        guard.chat(HI, **options)
    assert guard.requests == []
