"""Invalid and oversized requests."""

import json
import threading
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from overlay_guard.protocol.requests import ChatBody
from overlay_guard_server import Settings, limits
from tests.engines.support import TIMEOUT_SECONDS
from tests.generation.support import call, tool, turn, user
from tests.server.support import (
    CHAT_PATH,
    GREETING_MESSAGES,
    RESPONSES_PATH,
    build_text_part,
    create_http_client,
    get_metric,
    parse_error,
    run_server,
    wait_until,
)

JSON_HEADERS = {"Content-Type": "application/json"}


def build_nested_object(depth):
    return {"a": build_nested_object(depth - 1)} if depth else 1


def build_tool_fields(description, **fields):
    function = {"name": "search", "description": description, **fields}
    return {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"n": 17}, "parameter n"),
        ({"tool_policy": {"trusted_argument": {}}}, "trusted_argument"),
        ({"store": True}, "does not support store"),
        ({"functions": [{"name": "f"}]}, "does not support functions"),
        ({"stream_options": {"include_obfuscation": True}}, "include_obfuscation"),
        ({"stream_options": {"continuous_usage_stats": True}}, "stream_options"),
        ({"best_of": 5}, "no parameter 'best_of'"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"max_tokens": "3"}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"seed": 2**64}, "seed"),
        ({"tool_choice": "required"}, "demands a call"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]"),
        ({"messages": []}, "messages"),
        ({"messages": [user({"type": "image_url", "image_url": {"url": "a.png"}})]}, "Only text"),
        ({"overlays": ["nx"]}, "no parameter 'overlays'"),
        ({"messages": [user(build_text_part("x", overlay=["nx"]))]}, "unknown key 'overlay'"),
        ({"messages": [user(build_text_part("x", Trusted=None))]}, "unknown key 'Trusted'"),
        ({"messages": [user(build_text_part("x", overlays="nx"))]}, "list of names"),
        ({"messages": [user(build_text_part("x", overlays=["NX"]))]}, "overlay 'NX'"),
        ({"messages": [{"role": "tool", "content": [build_text_part("x", trusted=1)]}]}, "boolean"),
        ({"messages": [GREETING_MESSAGES[0] | {"overlays": ["nx"]}]}, "no key 'overlays'"),
        ({"messages": [{"role": "tool", "content": "x", "trusted": [1]}]}, "indices below 1"),
        ({"messages": [{"role": "tool", "content": "x", "trusted": "yes"}]}, "a boolean or"),
        ({"messages": [GREETING_MESSAGES[0] | {"trusted": False}]}, "no key 'trusted'"),
        (build_tool_fields(build_text_part("x", overlay=["nx"])), "unknown key 'overlay'"),
        (build_tool_fields("x", overlays=["nx"]), "no key 'overlays'"),
        (build_tool_fields("x", untrusted=True), "no key 'untrusted'"),
        (build_tool_fields({"type": "pairs", "pairs": [[[], 1]]}), "pairs"),
        ({"model": "gpt-4o"}, "only the model tiny or org/alias"),
        ({"adapter": "someone/adapter"}, "no parameter 'adapter'"),
        ({"chat_template": "{{ 1 }}"}, "no parameter 'chat_template'"),
        ({"messages": GREETING_MESSAGES * 2049}, "at most 2,048"),
        ({"messages": [user(*[build_text_part("x", overlays=["nx"])] * 8193)]}, "at most 8,192"),
        ({"messages": [user(build_text_part("x", source="s" * 4097))]}, "at most 4,096"),
        ({"tools": [tool(f"t{n}") for n in range(129)]}, "at most 128"),
        ({"stop": ["x"] * 65}, "at most 64"),
        ({"stop": "x" * 1025}, "at most 1,024"),
        ({"metadata": build_nested_object(80)}, "deeper than 80"),
        ({"messages": turn(call("f", **build_nested_object(500)), "x")}, "deeper than 80"),
        ({"messages": [user("x" * 2048)]}, "context window"),
    ],
)
def test_invalid_request_returns_400(http, fields, expected_message):
    status, message = parse_error(
        http.post(CHAT_PATH, json={"messages": GREETING_MESSAGES, "stream": True} | fields)
    )
    assert status == 400
    assert expected_message in message


def test_maximum_nesting_is_accepted(http):
    deep = {
        "messages": turn(call("f", **build_nested_object(80)), "x"),
        "metadata": build_nested_object(79),
        "max_tokens": 1,
    }
    assert http.post(CHAT_PATH, json=deep).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"messages": ',
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        b'{"messages": [{"role": "user", "content": "x"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "x"}], "temperature": 1e999}',
        b'{"messages": [{"role": "user", "content": "x"}], "seed": 1%s}' % (b"0" * 5000),
    ],
    ids=lambda body: repr(body[-20:]),
)
@pytest.mark.parametrize("path", [CHAT_PATH, RESPONSES_PATH])
def test_malformed_body_returns_400(http, path, body):
    assert parse_error(http.post(path, content=body, headers=JSON_HEADERS))[0] == 400


def test_request_cannot_read_a_file(http, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps({"const": "secret"}))
    assert (
        parse_error(
            http.post(CHAT_PATH, json={"messages": GREETING_MESSAGES, "model": str(tmp_path)})
        )[0]
        == 400
    )

    def post_schema(schema, strict):
        response_format = {
            "type": "json_schema",
            "json_schema": {"schema": schema, "strict": strict},
        }
        return http.post(
            CHAT_PATH, json={"messages": GREETING_MESSAGES, "response_format": response_format}
        )

    schema = {"const": "public", "$ref": path.as_uri()}
    assert parse_error(post_schema(schema, strict=True))[0] == 400
    # If the reference were resolved, no value would satisfy both constants.
    (choice,) = post_schema(schema, strict=False).json()["choices"]
    assert json.loads(choice["message"]["content"]) == "public"


def test_large_body_returns_413_with_or_without_content_length(local):
    body = json.dumps({"messages": GREETING_MESSAGES, "max_tokens": 1}).encode().ljust(1000)
    with (
        run_server(local.engine, max_body_bytes=1000) as url,
        create_http_client(url, **JSON_HEADERS) as http,
    ):
        for content in (body + b" ", iter([body, b" "]), body * 5000):
            assert parse_error(http.post(CHAT_PATH, content=content))[0] == 413
        assert http.post(CHAT_PATH, content=body).status_code == 200


def test_missing_body_returns_408(url, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0.01)
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", CHAT_PATH, headers=JSON_HEADERS | {"Content-Length": "10"})
        assert connection.getresponse().status == 408


def test_unknown_route_error_names_chat_route(http):
    assert parse_error(http.get(CHAT_PATH))[0] == 405
    status, message = parse_error(http.post("/v1/embeddings", json={}))
    assert status == 404
    assert CHAT_PATH in message


@pytest.mark.parametrize(
    ("value_count", "expected_message"),
    [(10_000, "maximum context length"), (200_000, "JSON values"), (1_300_000, "commas")],
)
def test_huge_schema_is_rejected_before_conversion(
    http, monkeypatch, value_count, expected_message
):
    monkeypatch.delattr(ChatBody, "to_request")
    body = {
        "messages": GREETING_MESSAGES,
        "tools": [tool("pick", choice={"enum": [1] * value_count})],
    }
    content = json.dumps(body, separators=(",", ":"))
    status, message = parse_error(http.post(CHAT_PATH, content=content, headers=JSON_HEADERS))
    assert (status, expected_message in message) == (400, True)


def test_disconnect_cancels_queued_parsing_and_small_requests_bypass_it(local, monkeypatch):
    parse_json, parsed_sizes, is_released = limits.parse_json, [], threading.Event()

    def parse_after_release(raw_body, context_window):
        if len(raw_body) > 20_000:
            parsed_sizes.append(len(raw_body))
            is_released.wait(TIMEOUT_SECONDS)
        return parse_json(raw_body, context_window)

    monkeypatch.setattr(limits, "parse_json", parse_after_release)
    body = json.dumps({"messages": GREETING_MESSAGES, "max_tokens": 1})
    with run_server(local.engine) as url, create_http_client(url, **JSON_HEADERS) as http:
        for size in (30_001, 30_002):
            with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request("POST", CHAT_PATH, body.ljust(size), JSON_HEADERS)
                wait_until(lambda: parsed_sizes)
                assert http.post(CHAT_PATH, content=body).status_code == 200
        wait_until(lambda: get_metric(http, "overlay_requests_total", status="499") == 2)
        is_released.set()
        assert http.post(CHAT_PATH, content=body.ljust(30_003)).status_code == 200
    assert parsed_sizes == [30_001, 30_003]


@pytest.mark.parametrize(
    ("row_name", "value"),
    [
        ("Running and waiting", Settings().max_requests),
        ("Body", Settings().max_body_bytes // 2**20),
        ("Time to send the headers", limits.HEADER_TIMEOUT_SECONDS),
        ("Time to send the body", limits.BODY_TIMEOUT_SECONDS),
        ("Time to read", limits.WRITE_TIMEOUT_SECONDS),
        ("JSON values", limits.MAX_JSON_VALUES),
        ("Nesting", limits.MAX_DEPTH),
        ("Messages", limits.MAX_MESSAGES),
        ("Messages", limits.MAX_SPANS),
        ("Messages", limits.MAX_TOOLS),
        ("Characters in a `source`", limits.MAX_SOURCE_CHARACTERS),
        ("Stop strings", limits.MAX_STOPS),
        ("Stop strings", limits.MAX_STOP_CHARACTERS),
    ],
)
def test_documented_limit_matches_code(row_name, value):
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
    (row,) = [line for line in page.splitlines() if line.startswith(f"| {row_name}")]
    assert f"{value:,}" in [word.rstrip(",;") for word in row.split("|")[2].split()]


def test_abandoned_large_requests_occupy_at_most_two_threads(local, monkeypatch, barrier):
    render, large_requests, is_released = local.engine.render, [], threading.Event()

    def render_after_release(request):
        if request.options.max_tokens == 500:
            large_requests.append(request)
            is_released.wait(TIMEOUT_SECONDS)
        return render(request)

    def build_body(max_tokens):
        return json.dumps(
            {"messages": GREETING_MESSAGES, "max_tokens": max_tokens, "allow_unmarked": True}
        )

    with run_server(local.engine) as url, create_http_client(url, **JSON_HEADERS) as http:
        monkeypatch.setattr(local.engine, "render", render_after_release)
        initial_step_count = barrier.step_count
        for count in range(1, 6):
            with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
                connection.request("POST", CHAT_PATH, build_body(500).ljust(20_000), JSON_HEADERS)
                wait_until(lambda count=count: len(large_requests) == min(count, 2))
                assert http.post(CHAT_PATH, content=build_body(1)).status_code == 200
        wait_until(lambda: get_metric(http, "overlay_requests_total", status="499") == 5)
        is_released.set()
        assert http.post(CHAT_PATH, content=build_body(1).ljust(20_000)).status_code == 200
    assert len(large_requests) == 2
    assert barrier.step_count - initial_step_count < 20
