"""Sampling options, on the local engine."""

import pytest
import torch

from overlay_guard.engines.local.sampler import SamplingRequest, sample_tokens
from overlay_guard.errors import InputError
from overlay_guard.request import Request
from tests.engines.support import (
    build_messages,
    collect_stream,
    create_scripted_guard,
    create_tiny_guard,
)
from tests.generation.models import format_calls, get_calls
from tests.generation.support import call, tool

HI = build_messages("Hi")
TOOLS = [tool("first"), tool("second")]


@pytest.fixture(scope="module")
def guard():
    return create_tiny_guard()


def generate_text(guard, letter_logits, **options):
    """Return six tokens sampled from constant logits for "a", "b" and "c"."""
    engine, request = guard.engine, Request.parse(HI, {"max_tokens": 6, **options})
    state = engine.create_generation_state(request, engine.render_and_validate(request))
    logits = torch.full([1, engine.vocabulary_size], -1000.0)
    logits[0, engine.tokenizer.encode("abc")] = torch.tensor(letter_logits)
    for position in range(6):
        (sample,) = sample_tokens(logits, [SamplingRequest(0, state, position)])
        state.append_token(*sample)
    return state.reply("test").text


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "aaaaaa"), ({"presence_penalty": 1}, "abaaaa"), ({"frequency_penalty": 1}, "ababca")],
)
def test_penalties_count_generated_tokens(guard, options, expected):
    assert generate_text(guard, [3.0, 2.5, 1.2], **options) == expected


def test_top_k_limits_the_candidates(guard):
    def sample_letters(top_k):
        options = {"temperature": 2, "top_k": top_k}
        texts = [generate_text(guard, [0.2, 0.1, 0.0], seed=seed, **options) for seed in range(4)]
        return "".join(sorted(set("".join(texts))))

    assert [sample_letters(top_k) for top_k in (1, 2, 0)] == ["a", "ab", "abc"]


def test_logit_bias_accepts_string_ids_and_cannot_override_a_grammar(guard):
    bias = {str(guard.engine.tokenizer.vocab["z"]): 100}
    assert guard.chat(HI, logit_bias=bias, max_tokens=3).text == "zzz"
    reply = guard.chat(HI, logit_bias=bias, tools=TOOLS[:1], tool_choice="required")
    assert get_calls(reply)[0] == call("first")


@torch.no_grad()
def test_logprobs_equal_the_models(guard):
    prompt = guard.engine.render(Request.parse(HI, {}))
    logits = guard.engine.overlaid(torch.tensor([prompt.token_ids]), torch.tensor([prompt.marks]))
    expected = logits[0, -1].log_softmax(-1)
    token_id = guard.engine.tokenizer.vocab["z"]
    options = {"logit_bias": {token_id: 100}, "max_tokens": 2}
    first, _ = collect_stream(guard, HI, logprobs=True, top_logprobs=3, **options).logprobs
    assert (first.token, first.logprob) == ("z", pytest.approx(expected[token_id].item(), abs=1e-4))
    actual = [entry.logprob for entry in first.top_logprobs]
    assert actual == pytest.approx(expected.topk(3).values.tolist(), abs=1e-4)
    assert guard.chat(HI, **options).logprobs is None


def test_logprobs_contain_the_bytes_of_partial_characters():
    reply = create_scripted_guard("a中").chat(HI, logprobs=True)
    assert b"".join(entry.token_bytes for entry in reply.logprobs) == "a中".encode()


@pytest.mark.parametrize(
    "options",
    [
        {"allowed_tools": ["second"]},
        {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "second"}]}},
        {
            "tool_choice": {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "required", "tools": TOOLS[1:]},
            }
        },
    ],
)
def test_only_allowed_tools_are_called(options):
    reply = create_scripted_guard(format_calls("SmolLM2", call("first"))).chat(
        HI, tools=TOOLS, **options
    )
    assert get_calls(reply) == [call("second")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": -2}, "top_k.*got -2"),
        ({"presence_penalty": 2.5}, "presence_penalty.*got 2.5"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {999: 1}}, "token id 999.*vocab_size=259"),
        ({"top_logprobs": 2}, "requires logprobs=True"),
        ({"reasoning_effort": "some"}, "reasoning_effort.*'low'"),
        ({"allowed_tools": ["third"], "tools": TOOLS}, "'third', which is not in tools"),
        ({"chat_template_kwargs": {"tools": 1}}, "cannot set 'tools'"),
    ],
)
def test_invalid_options_are_rejected(guard, options, message):
    with pytest.raises(InputError, match=message):
        guard.chat(HI, **options)
