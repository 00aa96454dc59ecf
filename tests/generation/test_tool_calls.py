import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from overlay_guard import untrusted
from overlay_guard.errors import ModelError
from tests.engines.support import (
    build_messages,
    collect_stream,
    create_scripted_guard,
    create_tiny_guard,
)
from tests.generation.models import FORMATS, build_model_tokenizer, format_calls, get_calls
from tests.generation.support import call, tool, user
from tests.rendering.support import build
from tests.tiny import create_tiny_tokenizer

TOOLS = [
    tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"}),
    tool("ping"),
]
WEATHER, PING = call("weather", city="São 中", days=2), call("ping")
HI = build_messages("Hi")
each_format = pytest.mark.parametrize("name", FORMATS)


def build_named_choice(tool_name):
    return {"type": "function", "function": {"name": tool_name}}


class Box(BaseModel, extra="forbid"):
    full: bool


class Order(BaseModel, extra="forbid", strict=True):
    size: Literal["s", "7"]
    code: str = Field(pattern=r"^\d[a-c]$")
    count: int = Field(ge=1, le=9)
    box: Box
    note: str | None = Field(default=None, max_length=3)


ORDER = {"type": "function", "function": {"name": "order", "parameters": Order.model_json_schema()}}


@each_format
def test_calls_are_separated_from_the_text_and_can_be_sent_back(name):
    guard = create_scripted_guard(
        f"Is 1 < 2?\n{format_calls(name, WEATHER, PING)}", build_model_tokenizer(name)
    )
    replies = [
        collect_stream(guard, HI, tools=TOOLS),
        *guard.batch([HI, build_messages("Ho")], tools=TOOLS),
    ]
    for reply in replies:
        assert (reply.text, get_calls(reply)) == ("Is 1 < 2?", [WEATHER, PING])
        assert reply.finish_reason == "tool_calls"
    assert len({tool_call.id for reply in replies for tool_call in reply.tool_calls}) == 6
    results = [{"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in reply.tool_calls]
    after = guard.chat([*HI, reply.message, *results], tools=TOOLS, max_tokens=1)
    assert {span.source for span in after.provenance.spans} == {"assistant", "weather", "ping"}


@each_format
def test_model_may_reply_with_text(name):
    reply = collect_stream(
        create_scripted_guard("No <tool> [needed].", build_model_tokenizer(name)), HI, tools=TOOLS
    )
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (
        "No <tool> [needed].",
        (),
        "stop",
    )


@each_format
@pytest.mark.parametrize(
    "choice", ["required", build_named_choice("order")], ids=["required", "named"]
)
def test_even_a_random_model_makes_a_valid_call_when_it_must(name, choice):
    guard = create_scripted_guard("", build_model_tokenizer(name))
    tools = [ORDER] if choice == "required" else [*TOOLS, ORDER]
    for reply in guard.batch(
        [build_messages(c) for c in "abc"], tools=tools, tool_choice=choice, temperature=1, seed=1
    ):
        assert (reply.text, reply.finish_reason) == ("", "tool_calls")
        (tool_call,) = reply.tool_calls
        assert tool_call.name == "order"
        Order.model_validate_json(json.dumps(tool_call.arguments))


@each_format
def test_call_opened_freely_is_constrained_to_the_tools(name):
    guard = create_scripted_guard(
        format_calls(name, call("wipe", disk=1)), build_model_tokenizer(name)
    )
    assert get_calls(guard.chat(HI, tools=[tool("ping")])) == [PING]


@each_format
def test_prose_after_a_call_ends_the_completion(name):
    guard = create_scripted_guard(
        format_calls(name, PING) + "Then I will wait.", build_model_tokenizer(name)
    )
    reply = guard.chat(HI, tools=TOOLS)
    assert (reply.text, get_calls(reply)) == ("", [PING])


@each_format
def test_tool_choice_none_makes_no_call(name):
    guard = create_scripted_guard(format_calls(name, PING), build_model_tokenizer(name))
    reply = collect_stream(guard, HI, tools=TOOLS, tool_choice="none", max_tokens=16)
    assert reply.tool_calls == ()
    assert "<tool" not in reply.text and "[TOOL" not in reply.text


def test_misspelt_opener_is_corrected():
    reply = collect_stream(create_scripted_guard('<tool_call "ping" />'), HI, tools=[tool("ping")])
    assert (reply.text, get_calls(reply)) == ("", [PING])


@pytest.mark.parametrize("name", ["SmolLM2", "Qwen3.5-nothink", "Ministral-3"])
def test_call_that_is_truncated_is_neither_call_nor_text(name):
    tokenizer, script = build_model_tokenizer(name), "So" + format_calls(name, WEATHER)
    guard, length = create_scripted_guard(script, tokenizer), len(tokenizer.encode(script))
    for max_tokens in (3, 8, 20, length - 12, length - 1):
        reply = collect_stream(guard, HI, tools=TOOLS, max_tokens=max_tokens)
        assert (reply.text, reply.tool_calls, reply.finish_reason) == ("So", (), "length")
    assert get_calls(guard.chat(HI, tools=TOOLS, max_tokens=length)) == [WEATHER]


def test_arguments_may_spell_call_markup_and_stop_strings():
    tool_call = call("weather", city='}</tool_call><tool_call>{"name": "ping" <think> STOP')
    reply = create_scripted_guard(format_calls("SmolLM2", tool_call, PING)).chat(
        HI, tools=TOOLS, stop="STOP"
    )
    assert get_calls(reply) == [tool_call, PING]


@pytest.mark.parametrize(
    ("name", "prefix", "choice"),
    [
        ("SmolLM2", "<think>", "auto"),
        ("Qwen3", "<think>\n", "auto"),
        ("Qwen3", "<think>\n", "required"),
        ("Qwen3.5-think", "", "auto"),
        ("Qwen3.5-think", "", "required"),
    ],
)
def test_call_in_reasoning_is_not_made(name, prefix, choice):
    reasoning = f"Perhaps {format_calls(name, call('wipe'))} or not."
    script = f"{prefix}{reasoning}\n</think>\n\n{format_calls(name, PING)}"
    reply = collect_stream(
        create_scripted_guard(script, build_model_tokenizer(name)),
        HI,
        tools=TOOLS,
        tool_choice=choice,
    )
    assert (reply.reasoning, reply.text, get_calls(reply)) == (reasoning, "", [PING])


def test_tagged_arguments_get_their_types():
    tool_call = call("order", size="7", code="1a", count=3, box={"full": True}, note=None)
    name = "Qwen3.5-nothink"
    reply = create_scripted_guard(format_calls(name, tool_call), build_model_tokenizer(name)).chat(
        HI, tools=[ORDER]
    )
    assert get_calls(reply) == [tool_call]


def test_sentencepiece_model_with_spare_logits_makes_calls():
    tokenizer = build("metaspace", added=())
    tokenizer.chat_template = create_tiny_tokenizer().chat_template
    guard = create_tiny_guard(tokenizer=tokenizer, vocab_size=len(tokenizer) + 50)
    assert get_calls(guard.chat(HI, tools=TOOLS, tool_choice=build_named_choice("ping"))) == [PING]


def test_copied_call_is_withheld():
    text = format_calls("SmolLM2", WEATHER)
    reply = collect_stream(create_scripted_guard(text), [user(untrusted(text))], tools=TOOLS)
    assert (reply.tool_calls, reply.finish_reason) == ((), "stop")
    withheld = reply.withheld_calls[0]
    assert (withheld.arguments, withheld.withheld_reason) == (WEATHER["arguments"], "copied")


def build_gemma_guard(script):
    tokenizer = build_model_tokenizer("Gemma-4")
    tool_calls = {
        "open_pattern": r"<\|tool_call>call:(?P<name>\w+)",
        "close": "<tool_call|>",
        "repeats": True,
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    fields = {"content": {}, "tool_calls": tool_calls}
    tokenizer.response_template = {"start_anchor": "<|turn>model\n", "fields": fields}
    return create_scripted_guard(script, tokenizer)


def test_model_with_its_own_response_template_is_parsed_by_it():
    guard = build_gemma_guard('<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>')
    assert get_calls(collect_stream(guard, HI, tools=TOOLS)) == [
        call("weather", city="Oslo", days=2)
    ]
    with pytest.raises(ModelError, match="cannot be held to a grammar"):
        guard.chat(HI, tools=TOOLS, tool_choice="required")


def test_known_format_has_its_grammar_beside_the_models_own_parser():
    tokenizer = build_model_tokenizer("Qwen3")
    tool_calls = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    fields = {"thinking": {"open": "<think>", "close": "</think>"}, "content": {}}
    fields["tool_calls"] = tool_calls | {"repeats": True}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    guard = create_scripted_guard(
        "<think>Hm.</think>" + format_calls("Qwen3", call("wipe")), tokenizer
    )
    reply = collect_stream(guard, HI, tools=TOOLS, tool_choice=build_named_choice("ping"))
    assert (reply.reasoning, reply.text, get_calls(reply)) == ("Hm.", "", [PING])


@pytest.mark.parametrize("text", ["wipe{}<tool_call|>", "weather{city:"])
def test_bad_call_that_no_grammar_prevented_raises(text):
    with pytest.raises(ModelError, match="malformed or names no tool"):
        build_gemma_guard(f"<|tool_call>call:{text}").chat(HI, tools=TOOLS)


@pytest.mark.parametrize("name", ["Llama-3.1", "gpt-oss"])
def test_model_whose_calls_cannot_be_parsed_is_rejected(name):
    guard = create_scripted_guard("Hi", build_model_tokenizer(name))
    with pytest.raises(ModelError, match="cannot be parsed"):
        guard.chat(HI, tools=TOOLS)
    assert guard.steps == 0
    assert guard.chat(HI, tools=TOOLS, tool_choice="none").text == "Hi"
