"""Seeded fuzzing of the request parsers: valid bodies, with random values in random positions."""

import json
import random
from collections import Counter
from copy import deepcopy

import pytest

from overlay_guard.errors import OverlayGuardError
from overlay_guard.policy import ToolPolicy
from overlay_guard.protocol.requests import ChatBody
from overlay_guard.protocol.responses_api import ResponsesBody
from overlay_guard.request import iterate_json_values
from overlay_guard_server import limits
from tests.engines.support import create_tiny_guard
from tests.generation.models import build_model_tokenizer
from tests.generation.support import call, tool, turn, user
from tests.server.support import build_text_part

CASE_COUNT = 200
MARKED = build_text_part("Say é.", overlays=["nx"], source="web", trusted=False)
FIELDS = {
    "to": {"type": "string", "pattern": "^a", "maxLength": 9},
    "ids": {"type": ["array", "null"], "items": {"enum": [1, "a"]}, "uniqueItems": True},
    "next": {"anyOf": [{"$ref": "#/properties/to"}, {"const": None}]},
}
SCHEMA = {"properties": FIELDS, "required": ["to"], "additionalProperties": False}
FUNCTION = tool("send", ["to"], **FIELDS)["function"] | {"description": MARKED, "strict": False}
SHARED_FIELDS = {
    "seed": 1,
    "top_p": 0.5,
    "stream_options": {"include_usage": True},
    "chat_template_kwargs": {"enable_thinking": False},
    "tool_policy": {
        "trusted_arguments": {"send": ["to"]},
        "allowed_values": {"send": {"to": ["a"]}},
    },
}
CHAT_BODY = SHARED_FIELDS | {
    "messages": [
        {"role": "system", "content": "Read.", "name": "app"},
        user(build_text_part("Go."), MARKED),
        *turn(call("send", to="a"), [MARKED]),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "tool", "content": ["ok", MARKED], "trusted": [0]},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "send"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "logit_bias": {"5": 1},
}
RESPONSES_BODY = SHARED_FIELDS | {
    "instructions": "Read.",
    "input": [
        {"type": "message", "role": "user", "content": [MARKED | {"type": "input_text"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "c1", "name": "send", "arguments": '{"to": "a"}'},
        {"type": "function_call_output", "call_id": "c1", "output": [MARKED], "trusted": [0]},
    ],
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "send"}]},
    "text": {"format": {"type": "json_schema", "name": "result", "schema": SCHEMA}},
}
ODD_VALUES = [
    *(None, True, 0, -1, 1.5, 1e308, 10**30, [], {}, [[]], [None], {"": {}}),
    *("", " ", "\0", "#", "(", "<|im_end|>", '"\\ud800"', '{"a": NaN}', '{"a": 1e999}', "[" * 99),
    {"type": "pairs", "pairs": [[MARKED, 1]]},
    {"type": "text", "parts": [MARKED, "a"]},
]
BODY_VALUES = [*iterate_json_values([CHAT_BODY, RESPONSES_BODY])][1:]
KEYS = [
    *sorted({key for value in BODY_VALUES if isinstance(value, dict) for key in value}),
    *("allOf", "oneOf", "not", "$defs", "$id", "minLength", "format", "stop", "function_call"),
]


def mutate_body(body, generator):
    """Return a copy of `body` in which a few values are replaced, added or removed."""
    body = json.loads(json.dumps(body))
    for _ in range(generator.randint(1, 2)):
        parent = generator.choice(
            [each for each in iterate_json_values(body) if each and isinstance(each, dict | list)]
        )
        key = generator.choice([*parent] if isinstance(parent, dict) else range(len(parent)))
        value = deepcopy(generator.choice(generator.choice([ODD_VALUES, BODY_VALUES])))
        match generator.choice(["replace", "replace", "add", "remove"]):
            case "remove":
                del parent[key]
            case "add" if isinstance(parent, dict):
                parent[generator.choice(KEYS)] = value
            case _:
                parent[key] = value
    return body


@pytest.mark.parametrize("model", ["SmolLM2", "Qwen3.5-nothink"])
@pytest.mark.parametrize("api", ["chat", "responses"])
def test_mutated_body_is_accepted_or_raises_a_package_error(api, model):
    engine = create_tiny_guard(
        tokenizer=build_model_tokenizer(model), max_position_embeddings=8192
    ).engine

    def prepare_generation(body):
        value = limits.parse_json(json.dumps(body).encode(), engine.context_window)
        parsed = ChatBody.read(value) if api == "chat" else ResponsesBody.read(value).to_chat_body()
        request = limits.build_request(parsed, engine.context_window)
        if parsed.tool_policy is not None:
            ToolPolicy.from_dict(parsed.tool_policy)
        engine.create_generation_state(request, engine.render_and_validate(request))

    valid_body = CHAT_BODY if api == "chat" else RESPONSES_BODY
    prepare_generation(valid_body)
    generator, outcomes = random.Random(api + model), Counter()
    for _ in range(CASE_COUNT):
        body = mutate_body(valid_body, generator)
        try:
            prepare_generation(body)
            outcomes["accepted"] += 1
        except OverlayGuardError:
            outcomes["rejected"] += 1
        except Exception as error:
            error.add_note(json.dumps(body))
            raise
    assert min(outcomes["accepted"], outcomes["rejected"]) > CASE_COUNT / 10
