"""Seeded fuzzing of the tool-call parsers: valid output, with tokens changed at random."""

import json
import random
from collections import Counter

import pytest

from overlay_guard.errors import OverlayGuardError
from overlay_guard.protocol.chat_completions import ChatCompletionWriter
from overlay_guard.request import Request
from tests.engines.support import build_messages, create_tiny_guard
from tests.generation.models import FORMATS, build_model_tokenizer, format_calls, get_calls
from tests.generation.support import call, tool

CASE_COUNT = 100
TOOLS = [tool("send", ["to"], to={"type": "string"}, ids={"type": "array", "uniqueItems": True})]
CALLS = [call("send", to="é", ids=[1, {"a": 2.5}]), call("send", to="b")]
FRAGMENTS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "[TOOL_CALLS]", "[ARGS]", "<|im_end|>"),
    *("<parameter=to>\n", "\n</parameter>\n", "</function>", '"', "\\", "{", "]", ",", "\0"),
    *("\\ud800", "NaN", "e999", "9" * 50, "[" * 50, "null", '"name": 1'),
]


@pytest.mark.parametrize("model", FORMATS)
def test_mutated_output_gives_a_reply_or_a_package_error(model):
    tokenizer = build_model_tokenizer(model)
    engine = create_tiny_guard(tokenizer=tokenizer, max_position_embeddings=8192).engine
    request = Request.parse(build_messages("Hi"), {"tools": TOOLS})
    prompt = engine.render_and_validate(request)

    def parse_output(token_ids, is_constrained):
        """Without the grammar, the parser also gets what a model of unknown format could write."""
        state = engine.create_generation_state(request, prompt)
        if not is_constrained:
            state.constraint = None
        for token_id in [*token_ids, tokenizer.eos_token_id]:
            is_allowed = not is_constrained or state.constraint.allows_token(token_id)
            if is_allowed and not state.finish_reason:
                state.append_token(token_id)
        return state.reply("adapter")

    valid_ids = tokenizer.encode(format_calls(model, *CALLS), add_special_tokens=False)
    assert get_calls(parse_output(valid_ids, True)) == CALLS
    generator, outcomes = random.Random(model), Counter()
    for index in range(CASE_COUNT):
        token_ids = list(valid_ids)
        for _ in range(generator.randint(1, 3)):
            fragment = tokenizer.encode(generator.choice(FRAGMENTS), add_special_tokens=False)
            start = generator.randrange(len(token_ids) + 1)
            token_ids[start : start + generator.choice([0, 0, 1, 5, 500])] = generator.choice(
                [fragment, fragment, [], [generator.randrange(len(tokenizer))]]
            )
        try:
            reply = parse_output(token_ids, is_constrained=index % 2)
        except OverlayGuardError:
            outcomes["error"] += 1
            continue
        assert {each.name for each in reply.tool_calls} <= {"send"}
        response = ChatCompletionWriter("id", model, 1, False).write_response([reply])
        assert json.dumps(response, ensure_ascii=False, allow_nan=False).encode()
        outcomes["calls" if reply.tool_calls else "text"] += 1
    assert outcomes["calls"]
    assert outcomes["error"] + outcomes["text"]
