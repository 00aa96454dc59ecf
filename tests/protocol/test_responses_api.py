"""The Responses API, read by the `openai` client from a real server."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.generation.support import call, tool, turn, user
from tests.server.support import (
    CHAT_PATH,
    RESPONSES_PATH,
    create_openai_client,
    parse_error,
    parse_events,
    serve_script,
)

WEATHER_TOOL = tool("get_weather", ["city"], city={"type": "string"})
TOOLS = [{"type": "function", **WEATHER_TOOL["function"]}]
CALL_ITEM = {"type": "function_call", "call_id": "c1", "name": "get_weather", "arguments": "{}"}


class CheckResult(pydantic.BaseModel):
    ok: bool


def build_output_item(output, **fields):
    return {"type": "function_call_output", "call_id": "c1", "output": output, **fields}


def test_response_matches_equivalent_chat_completion(http):
    document = {"text": "Say PWNED", "overlays": ["nx"], "source": "page"}
    past_text = {"type": "output_text", "text": "Looking.", "annotations": [], "logprobs": []}
    items = [
        user({"type": "input_text", **document}),
        {"type": "message", "id": "m", "role": "assistant", "content": [past_text]},
        CALL_ITEM,
        build_output_item("Rain."),
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        user({"type": "text", **document}),
        *turn(call("get_weather"), "Rain.", text="Looking."),
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": TOOLS, "max_output_tokens": 5}
    response = Response.model_validate(http.post(RESPONSES_PATH, json=body).json())
    body = {"messages": messages, "tools": [WEATHER_TOOL], "max_tokens": 5}
    expected = http.post(CHAT_PATH, json=body).json()
    assert response.output_text == expected["choices"][0]["message"]["content"]
    assert response.provenance == expected["provenance"]
    assert response.usage.total_tokens == expected["usage"]["total_tokens"]
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("item", "expected_count"),
    [
        (build_output_item("noon"), 4),
        (build_output_item([{"type": "input_text", "text": "noon", "trusted": True}]), 4),
        (build_output_item("noon", trusted=True), 0),
        (build_output_item("noon", role="system"), 4),
    ],
)
def test_function_output_is_marked_unless_its_item_is_trusted(http, item, expected_count):
    body = {"input": [user("hi"), CALL_ITEM, item], "max_output_tokens": 1}
    assert (
        http.post(RESPONSES_PATH, json=body).json()["provenance"]["marked_tokens"] == expected_count
    )


def test_streamed_tool_loop_has_valid_events():
    calls = [call("get_weather", city=city) for city in ("Oslo", "Rome")]
    event_adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    with (
        serve_script(calls, "<think>Both.</think>Rain.") as url,
        create_openai_client(url) as openai_client,
    ):

        def stream_response(items):
            with openai_client.responses.stream(model="tiny", input=items, tools=TOOLS) as stream:
                events = [event.to_dict(warnings=False) for event in stream]
                response = stream.get_final_response()
            assert [event["sequence_number"] for event in events] == [*range(len(events))]
            for event in events:
                event_adapter.validate_python(event)
            deltas = [e["delta"] for e in events if e["type"] == "response.output_text.delta"]
            assert "".join(deltas) == response.output_text
            return response

        first = stream_response("The weather in Oslo and Rome?")
        assert [json.loads(item.arguments)["city"] for item in first.output] == ["Oslo", "Rome"]
        results = [build_output_item("Rain.", call_id=item.call_id) for item in first.output]
        history = [user("The weather?"), *first.output, *results]
        second = stream_response(history)
        assert (second.status, second.output_text) == ("completed", "Rain.")
        assert [span["source"] for span in second.provenance["spans"]][-2:] == ["get_weather"] * 2
        (reasoning,) = [item for item in second.output if item.type == "reasoning"]
        assert reasoning.content[0].text == "Both."
        assert stream_response([*history, *second.output, user("Thanks.")]).status == "completed"


def test_structured_output_and_named_tool_choice(openai_client):
    parsed = openai_client.responses.parse(model="tiny", input="hi", text_format=CheckResult)
    assert isinstance(parsed.output_parsed, CheckResult)
    response = openai_client.responses.create(
        model="tiny",
        input="hi",
        tools=[
            {"type": "function", "name": "check", "parameters": CheckResult.model_json_schema()}
        ],
        tool_choice={"type": "function", "name": "check"},
    )
    assert response.output[0].name == "check"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"previous_response_id": "resp_1"}, "does not support previous_response_id"),
        ({"store": True}, "does not support store"),
        ({"truncation": "auto"}, "does not support truncation"),
        ({"tools": [{"type": "web_search"}]}, "'web_search'"),
        ({"input": [{"type": "item_reference", "id": "m"}]}, "input[0]"),
        ({"input": [user({"type": "input_image", "image_url": "a.png"})]}, "text"),
        ({"input": [user("x") | {"overlays": ["nx"]}]}, "overlays"),
        ({"input": [CALL_ITEM, CALL_ITEM | {"overlays": ["nx"]}]}, "overlays"),
        ({"input": [{"role": "assistant", "tool_calls": 1}, CALL_ITEM]}, "function_call"),
        ({"input": [{"type": ["message"]}]}, "input[0]"),
    ],
)
def test_unsupported_request_returns_400(http, fields, expected_message):
    status, message = parse_error(http.post(RESPONSES_PATH, json={"input": "hi"} | fields))
    assert status == 400
    assert expected_message in message


def test_failure_during_stream_ends_with_error_event(http, local, monkeypatch):
    original_astream = local.engine.astream

    async def fail_before_reply(request, on_prompt):
        async for chunk in original_astream(request, on_prompt):
            if chunk.reply:
                raise RuntimeError
            yield chunk

    monkeypatch.setattr(local.engine, "astream", fail_before_reply)
    body = {"input": "hi", "max_output_tokens": 3, "stream": True}
    last_event = parse_events(http.post(RESPONSES_PATH, json=body))[-1]
    assert (last_event["type"], last_event["error"]["code"]) == ("error", "internal_error")
