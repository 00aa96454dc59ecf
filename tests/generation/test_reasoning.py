"""Reasoning is parsed out of the text, and Granite's and SmolLM3's calls are parsed."""

import pytest

from overlay_guard.engines.loading import load_tokenizer
from overlay_guard.request import Request
from tests.engines.support import build_messages, collect_stream, create_scripted_guard
from tests.generation.models import format_calls, get_calls
from tests.generation.support import call, tool
from tests.tiny import create_tiny_tokenizer

HI = build_messages("Hi")


def build_tokenizer(tag_kind):
    tokenizer = create_tiny_tokenizer()
    tokenizer.chat_template += "{{ '<think>\n' if add_generation_prompt and open_reasoning }}"
    if tag_kind != "spelled":
        tokenizer.add_tokens(["<think>", "</think>"], special_tokens=tag_kind == "special")
    return tokenizer


@pytest.mark.parametrize("tag_kind", ["spelled", "added", "special"])
@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        ("\n<think>\né < 2\n</think>\n\nYes. ", "é < 2", "Yes. "),
        ("<think>Unfinished </th", "Unfinished </th", ""),
        (" <thin", "", " <thin"),
    ],
)
def test_reasoning_is_parsed_without_tools(tag_kind, script, reasoning, text):
    reply = collect_stream(create_scripted_guard(script, build_tokenizer(tag_kind)), HI)
    assert (reply.reasoning, reply.text) == (reasoning, text)


def test_spelled_closer_does_not_end_reasoning_that_a_token_delimits():
    tokenizer = build_tokenizer("added")
    segments = ["<think>a</", "think>b</think>c"]
    script = [token for segment in segments for token in tokenizer.encode(segment)]
    reply = collect_stream(create_scripted_guard(script, tokenizer), HI)
    assert (reply.reasoning, reply.text) == ("a</think>b", "c")


@pytest.mark.parametrize("options", [{}, {"tools": [tool("ping")]}])
def test_reasoning_that_the_prompt_opens_is_parsed(options):
    guard = create_scripted_guard("Hm.</think>Yes.", build_tokenizer("added"))
    reply = collect_stream(guard, HI, chat_template_kwargs={"open_reasoning": True}, **options)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


def test_reasoning_is_parsed_by_the_tokenizers_response_template():
    tokenizer = create_tiny_tokenizer()
    fields = {"thinking": {"open": "[THINK]", "close": "[/THINK]"}, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    reply = collect_stream(create_scripted_guard("[THINK]Hm.[/THINK]Yes.", tokenizer), HI)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "False/"),
        ({"reasoning_effort": "high"}, "True/high"),
        ({"reasoning_effort": "none"}, "False/none"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": 0}}, "0/low"),
    ],
)
def test_request_arguments_override_the_adapters(options, expected):
    tokenizer = create_tiny_tokenizer()
    tokenizer.chat_template += "{{ enable_thinking }}/{{ reasoning_effort }}"
    engine = create_scripted_guard("", tokenizer).engine
    update = {"chat_template_kwargs": {"enable_thinking": False}}
    engine.adapter_config = engine.adapter_config.model_copy(update=update)
    assert engine.render(Request.parse(HI, options)).text.endswith(expected)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("model", "reasoning"),
    [("HuggingFaceTB/SmolLM3-3B", "Hm."), ("ibm-granite/granite-4.0-350m", "")],
)
def test_calls_of_published_tokenizers_are_parsed(model, reasoning):
    calls = [call("weather", city="São"), call("ping")]
    script = f"<think>\n{reasoning}\n</think>\n" * bool(reasoning) + format_calls("Qwen3", *calls)
    tools = [tool("weather", city={"type": "string"}), tool("ping")]
    guard = create_scripted_guard(script, load_tokenizer(model))
    for tool_choice in ("auto", "required"):
        reply = collect_stream(guard, HI, tools=tools, tool_choice=tool_choice)
        assert (reply.reasoning, reply.text, get_calls(reply)) == (reasoning, "", calls)
