"""Unmarked requests, request slots, connection timeouts and the audit log."""

import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection

import httpx
import pytest

from overlay_guard import Chunk, Guard
from overlay_guard.errors import (
    InputError,
    ServerError,
)
from overlay_guard.protocol.connection import ALLOW_UNMARKED_HEADER
from overlay_guard_server import Server, Settings, audit_log, limits
from tests.engines.support import TIMEOUT_SECONDS
from tests.generation.support import tool, user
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


def test_streamed_request_is_rendered_once(http, local, monkeypatch):
    render, rendered = local.engine.render, []
    monkeypatch.setattr(local.engine, "render", lambda r: rendered.append(r) or render(r))
    http.post(
        CHAT_PATH, json={"messages": GREETING_MESSAGES, "max_tokens": 1, "stream": True}
    ).raise_for_status()
    assert len(rendered) == 1


@pytest.mark.parametrize(
    ("fields", "expected_status"),
    [
        ({}, 400),
        ({"stream": True}, 400),
        ({"allow_unmarked": False}, 400),
        (
            {
                "messages": [
                    *GREETING_MESSAGES,
                    {"role": "assistant", "content": ""},
                    *GREETING_MESSAGES,
                ]
            },
            400,
        ),
        ({"tools": [tool("read")], "tool_choice": "none"}, 400),
        ({"allow_unmarked": True}, 200),
        ({"tools": [tool("read")]}, 200),
        ({"messages": [user(build_text_part("x", overlays=["nx"]))]}, 200),
        ({"messages": [user("Documents:", build_text_part("", overlays=["nx"]))]}, 200),
        (
            {
                "messages": [
                    *GREETING_MESSAGES,
                    {"role": "tool", "content": "noon", "trusted": True},
                ]
            },
            200,
        ),
    ],
)
def test_unmarked_request_is_rejected_unless_declared(http, fields, expected_status):
    body = {"messages": GREETING_MESSAGES, "max_tokens": 1} | fields
    response = http.post(CHAT_PATH, json=body, headers={ALLOW_UNMARKED_HEADER: "false"})
    assert response.status_code == expected_status
    if expected_status == 400:
        error = response.json()["error"]
        assert error["code"] == "unprotected_request"
        assert all(remedy in error["message"] for remedy in ("overlays", "--allow-unmarked"))


@pytest.mark.parametrize(("allow_unmarked", "expected_status"), [(False, 400), (True, 200)])
def test_operator_may_allow_unmarked_requests(local, allow_unmarked, expected_status):
    with (
        run_server(local.engine, allow_unmarked=allow_unmarked) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=TIMEOUT_SECONDS) as http,
    ):
        chat = http.post(CHAT_PATH, json={"messages": GREETING_MESSAGES, "max_tokens": 1})
        response = http.post(RESPONSES_PATH, json={"input": "hi", "max_output_tokens": 1})
        assert chat.status_code == response.status_code == expected_status
        assert http.post("/v1/render", json={"messages": GREETING_MESSAGES}).status_code == 200


def test_one_key_cannot_take_the_slots_of_another(local, barrier):
    def post_chat(key, choice_count):
        with create_http_client(url, Authorization=f"Bearer {key}") as http:
            return http.post(
                CHAT_PATH, json={"messages": GREETING_MESSAGES, "max_tokens": 1, "n": choice_count}
            )

    with (
        run_server(local.engine, api_keys=("a", "b"), max_requests=4) as url,
        create_http_client(url, Authorization="Bearer a") as http,
        ThreadPoolExecutor() as pool,
    ):
        assert parse_error(post_chat("a", 4)) == (400, "n must be <= 3, got 4.")
        barrier.block_after(0)
        first = pool.submit(post_chat, "a", 3)
        wait_until(lambda: get_metric(http, "overlay_requests_in_flight") == 3)
        assert post_chat("a", 1).status_code == post_chat("b", 2).status_code == 429
        second = pool.submit(post_chat, "b", 1)
        wait_until(lambda: get_metric(http, "overlay_requests_in_flight") == 4)
        barrier.release()
        assert first.result().status_code == second.result().status_code == 200


def test_max_requests_per_key_is_enforced(local):
    with run_server(local.engine, max_requests_per_key=1) as url, create_http_client(url) as http:
        assert (
            parse_error(http.post(CHAT_PATH, json={"messages": GREETING_MESSAGES, "n": 2}))[0]
            == 400
        )
    with pytest.raises(InputError, match="max_requests_per_key must be >= 1, got 0"):
        Settings(max_requests_per_key=0)


def open_socket(url):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.settimeout(TIMEOUT_SECONDS)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    return connection


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("data", [b"G", b"POST /v1/render HTTP/1.1\r\nHost: local"])
def test_incomplete_headers_time_out(url, monkeypatch, data, is_reused):
    with closing(
        HTTPConnection(url.removeprefix("http://"), timeout=TIMEOUT_SECONDS)
    ) as connection:
        if is_reused:
            connection.request("GET", "/health")
            connection.getresponse().read()
        monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.05)
        with suppress(ConnectionError):
            connection.send(data)
            assert connection.sock.recv(1) == b""


def test_header_timeout_does_not_apply_to_running_request(url, barrier, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.5)
    barrier.block_after(0)
    with Guard.remote(url) as guard, ThreadPoolExecutor() as pool:
        reply = pool.submit(guard.chat, GREETING_MESSAGES, max_tokens=1)
        barrier.wait_until_blocked()
        with open_socket(url) as idle_connection:
            assert idle_connection.recv(1) == b""
        barrier.release()
        assert reply.result().usage.completion_tokens == 1


def test_unread_stream_times_out_and_releases_its_slot(local, monkeypatch):
    async def stream_forever(request, on_prompt):
        on_prompt(local.engine.render(request))
        while True:
            yield Chunk("x" * 2**16)

    monkeypatch.setattr(limits, "WRITE_TIMEOUT_SECONDS", 0.05)
    body = json.dumps({"messages": GREETING_MESSAGES, "stream": True, "allow_unmarked": True})
    with run_server(local.engine) as url, create_http_client(url) as http:
        monkeypatch.setattr(local.engine, "astream", stream_forever)
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.sock = open_socket(url)
            connection.request("POST", CHAT_PATH, body, {"Content-Type": "application/json"})
            wait_until(lambda: get_metric(http, "overlay_requests_total", status="499") == 1)
            assert get_metric(http, "overlay_requests_in_flight") == 0


def test_audit_log_has_one_json_line_per_event_and_no_text(local, tmp_path):
    path = tmp_path / "audit.jsonl"
    document = build_text_part("private text", overlays=["nx"], source="shop/1\n")
    with (
        run_server(local.engine, api_keys=("a", "b"), audit_log=str(path)) as url,
        create_http_client(url, Authorization="Bearer b") as http,
    ):
        completion = http.post(
            CHAT_PATH, json={"messages": [user(document)], "max_tokens": 1}
        ).json()
        http.post(CHAT_PATH, json={"messages": [user("private text" * 300)]})
        http.post(
            CHAT_PATH,
            json={"messages": GREETING_MESSAGES},
            headers={ALLOW_UNMARKED_HEADER: "false"},
        )
        http.post(
            CHAT_PATH,
            json={"messages": GREETING_MESSAGES},
            headers={"Authorization": "Bearer private"},
        )
    events = [*map(json.loads, path.read_text().splitlines())]
    assert [(event["type"], event["key_index"]) for event in events] == [
        ("request", 1),
        ("refusal", 1),
        ("refusal", 1),
        ("refusal", None),
    ]
    assert completion["id"] == f"chatcmpl-{events[0]['request_id']}"
    assert "shop/1" in json.dumps(events[0])
    assert "private" not in path.read_text()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="This platform has no named pipes.")
def test_blocked_audit_log_drops_and_counts_events_and_requests_continue(
    local, tmp_path, monkeypatch
):
    monkeypatch.setattr(audit_log, "MAX_PENDING_EVENTS", 2)
    os.mkfifo(path := tmp_path / "audit.pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:  # Fill the pipe, so that the first event's write blocks.
            os.write(writer, b"\n" * 4096)
    os.close(writer)
    os.set_blocking(reader, True)
    with os.fdopen(reader) as pipe, ThreadPoolExecutor() as pool:
        with run_server(local.engine, audit_log=str(path)) as url, create_http_client(url) as http:
            for _ in range(6):
                assert (
                    http.post(
                        CHAT_PATH, json={"messages": GREETING_MESSAGES, "max_tokens": 1}
                    ).status_code
                    == 200
                )
            dropped_count = get_metric(http, "overlay_dropped_audit_events_total")
            output = pool.submit(pipe.read)
        events = [json.loads(line) for line in output.result().splitlines() if line]
    assert (dropped_count, [event["type"] for event in events]) == (3, ["request"] * 3)


def test_unwritable_audit_log_fails_at_start_up(tmp_path):
    with pytest.raises(ServerError, match="Cannot open audit_log"):
        Server(Settings(port=0, audit_log=str(tmp_path)))
