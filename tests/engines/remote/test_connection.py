"""Timeouts, retries and configuration, on recorded responses of a real server with faults added."""

import asyncio
import json
import os
import time
from email.utils import formatdate
from types import SimpleNamespace

import httpx
import pytest
import respx

from overlay_guard import Guard, untrusted
from overlay_guard.errors import (
    InputError,
    ServerError,
    UnprotectedError,
)
from overlay_guard.protocol.connection import KEY_VARIABLE, URL_VARIABLE
from overlay_guard.protocol.requests import write_request
from overlay_guard.request import Request
from tests.engines.support import run_in_fork
from tests.generation.support import user
from tests.server.support import (
    CHAT_PATH,
    GREETING_MESSAGES,
    parse_events,
)

BASE_URL = "http://overlay.test"
MARKED_MESSAGES = [user("Read: ", untrusted("one"), " and ", untrusted("two"))]


def encode_event(data):
    return f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"


@pytest.fixture(scope="module")
def recording(http):
    body = write_request(Request.parse(MARKED_MESSAGES, {"max_tokens": 3}), None, stream=True)
    stream = http.post(CHAT_PATH, content=body, headers={"Content-Type": "application/json"})
    return http.get("/v1/models").json(), stream


@pytest.fixture
def router(recording):
    listing, stream = recording
    with respx.mock(base_url=f"{BASE_URL}/v1", assert_all_called=False) as router:
        router.get("/models", name="models").respond(json=listing)
        router.post("/chat/completions", name="chat").respond(text=stream.text)
        yield router


@pytest.fixture
def retry_delays(monkeypatch):
    recorded_calls, module = [], "overlay_guard.engines.remote.connection"

    async def record_delay(seconds):
        recorded_calls.append(seconds)

    monkeypatch.setattr(
        f"{module}.time", SimpleNamespace(sleep=recorded_calls.append, time=time.time)
    )
    monkeypatch.setattr(f"{module}.asyncio", SimpleNamespace(sleep=record_delay))
    return recorded_calls


@pytest.fixture(params=["sync", "async"])
def stream_text(request, router, retry_delays):
    """Return a function that streams a reply. Its `received_text` survives a failure."""

    async def read_async():
        async for chunk in guard.astream(MARKED_MESSAGES):
            read.received_text += chunk.text

    def read():
        read.received_text = ""
        if request.param == "async":
            asyncio.run(read_async())
        else:
            for chunk in guard.stream(MARKED_MESSAGES):
                read.received_text += chunk.text
        return read.received_text

    with Guard.remote(BASE_URL) as guard:
        yield read


def test_model_listing_is_cached(stream_text, router):
    assert len(stream_text()) == len(stream_text()) == 3
    assert (router["models"].call_count, router["chat"].call_count) == (1, 2)


@pytest.mark.parametrize(
    "listing",
    [
        httpx.Response(200, json={"data": [{"id": "gpt", "object": "model"}]}),
        httpx.Response(200, json={"data": []}),
        httpx.Response(200, text="<html>"),
        httpx.Response(404),
    ],
)
def test_nothing_is_sent_to_server_without_overlays(stream_text, router, listing):
    router["models"].return_value = listing
    with pytest.raises(UnprotectedError, match="no model with overlays"):
        stream_text()
    assert not router["chat"].called


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda _: None,
        lambda provenance: provenance | {"marked_tokens": 0},
        lambda provenance: provenance | {"spans": provenance["spans"][:1]},
        lambda provenance: (
            provenance | {"spans": [s | {"overlays": ["red"]} for s in provenance["spans"]]}
        ),
        lambda provenance: (
            provenance | {"spans": [s | {"end": s["start"]} for s in provenance["spans"]]}
        ),
    ],
)
def test_no_text_is_returned_until_provenance_is_verified(stream_text, router, recording, corrupt):
    first, *rest = parse_events(recording[1])
    first["provenance"] = corrupt(first["provenance"])
    router["chat"].respond(text="".join(map(encode_event, [first, *rest])))
    for attempt in (1, 2):
        with pytest.raises(UnprotectedError, match="does not confirm the marks"):
            stream_text()
        assert (stream_text.received_text, router["models"].call_count) == ("", attempt)


def test_truncated_stream_raises_and_is_not_retried(stream_text, router, recording):
    text = recording[1].text
    offsets = [
        0,
        *(
            start + step
            for start in range(len(text))
            for step in (0, 9)
            if text[start:][:5] == "data:"
        ),
    ]
    for offset in offsets:
        router["chat"].respond(text=text[:offset])
        with pytest.raises(ServerError, match="incomplete"):
            stream_text()
    assert router["chat"].call_count == len(offsets) > 10


class FailingStream(httpx.SyncByteStream, httpx.AsyncByteStream):
    def __init__(self, prefix, error):
        self.prefix, self.error = prefix, error

    def __iter__(self):
        yield self.prefix
        raise self.error

    async def __aiter__(self):
        for segment in self:
            yield segment


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [(httpx.ReadError(""), "was lost"), (httpx.ReadTimeout(""), "timed out")],
)
def test_connection_lost_during_stream_is_not_retried(
    stream_text, router, recording, error, expected_message
):
    prefix = "".join(map(encode_event, parse_events(recording[1])[:2])).encode()
    router["chat"].side_effect = lambda _: httpx.Response(200, stream=FailingStream(prefix, error))
    with pytest.raises(ServerError, match=expected_message):
        stream_text()
    assert (len(stream_text.received_text), router["chat"].call_count) == (1, 1)


def test_error_event_is_raised(stream_text, router, recording):
    failed = [*parse_events(recording[1])[:2], {"error": {"message": "out of memory"}}]
    router["chat"].respond(text="".join(map(encode_event, failed)))
    with pytest.raises(ServerError, match="out of memory"):
        stream_text()


def test_retries_wait_for_retry_after(stream_text, router, recording, retry_delays):
    router["chat"].side_effect = [
        httpx.Response(429, headers={"Retry-After": "7"}),
        httpx.Response(503, headers={"Retry-After": formatdate(time.time() + 50, usegmt=True)}),
        httpx.Response(502, headers={"Retry-After": "soon"}),
        httpx.Response(200, text=recording[1].text),
    ]
    assert len(stream_text()) == 3
    assert retry_delays[0] == 7
    assert 8 < retry_delays[1] <= 50
    assert 1.5 <= retry_delays[2] <= 2


@pytest.mark.parametrize(
    ("failure", "attempts", "expected_message"),
    [
        (httpx.Response(429, json={"error": {"message": "busy"}}), 4, "429: busy"),
        (httpx.ConnectError("refused"), 4, "Cannot reach.*overlay-guard serve"),
        (httpx.Response(429, headers={"Retry-After": "3600"}), 1, "429"),
        (httpx.Response(500, text="<html>"), 1, "500"),
        (httpx.Response(307, headers={"Location": "http://elsewhere.test/"}), 1, "307"),
        (httpx.ReadTimeout(""), 1, "timed out"),
    ],
)
def test_retries_are_bounded(stream_text, router, failure, attempts, expected_message):
    router["chat"].side_effect = [failure] * 5
    with pytest.raises(ServerError, match=expected_message):
        stream_text()
    assert router["chat"].call_count == attempts


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_base_url_may_end_in_v1(router, suffix):
    with Guard.remote(BASE_URL + suffix, timeout=5) as guard:
        assert len(guard.chat(MARKED_MESSAGES).text) == 3
    assert router["chat"].calls.last.request.extensions["timeout"]["read"] == 5


def test_default_timeouts(router):
    with Guard.remote(BASE_URL) as guard:
        guard.chat(MARKED_MESSAGES)
    timeouts = router["chat"].calls.last.request.extensions["timeout"]
    assert (timeouts["connect"], timeouts["write"], timeouts["read"]) == (4, 15, 15)


@pytest.mark.parametrize("address", ["localhost:8000", "ftp://a.test", "http://", None])
def test_malformed_base_url_is_rejected(address, monkeypatch):
    monkeypatch.delenv(URL_VARIABLE, raising=False)
    with pytest.raises(InputError, match=r"base_url.*must be a URL"):
        Guard.remote(address)


@pytest.mark.parametrize("option", ["timeout", "max_silence", "concurrency"])
def test_zero_limit_is_rejected(url, option):
    with pytest.raises(InputError, match=f"{option} must be > 0"):
        Guard.remote(url, **{option: 0})


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
def test_forked_process_opens_its_own_connection(url):
    def get_local_port():
        with guard.engine._connection.open("models") as response:
            address = response.extensions["network_stream"].get_extra_info("client_addr")
            response.read()
            return address[1]

    with Guard.remote(url) as guard:
        reply, parent_port = guard.chat(GREETING_MESSAGES, max_tokens=3), get_local_port()
        child_port, child_reply = run_in_fork(
            lambda: (get_local_port(), guard.chat(GREETING_MESSAGES, max_tokens=3))
        )
        assert (child_reply, get_local_port()) == (reply, parent_port)
        assert child_port != parent_port


def test_url_and_key_default_to_environment_variables(router, monkeypatch):
    monkeypatch.setenv(URL_VARIABLE, BASE_URL)
    monkeypatch.setenv(KEY_VARIABLE, "first second")
    for api_key, expected in [(None, "Bearer first"), ("explicit", "Bearer explicit"), ("", None)]:
        with Guard.remote(api_key=api_key) as guard:
            guard.chat(MARKED_MESSAGES)
        assert router["chat"].calls.last.request.headers.get("authorization") == expected


async def test_extra_headers_are_sent_and_override_defaults(router):
    headers = {"X-Tenant": "a b", "authorization": "Basic proxy"}
    with Guard.remote(BASE_URL, "key", headers=headers) as guard:
        guard.chat(MARKED_MESSAGES)
        await guard.achat(MARKED_MESSAGES)
    assert len(router.calls) == 3
    for request, _ in router.calls:
        assert {name: request.headers[name] for name in headers} == headers


@pytest.mark.parametrize("headers", [{"a b": "x"}, {"a": "secret\r\nb: c"}, {"a": 1}, ["a"]])
def test_malformed_header_is_rejected_without_its_value(headers):
    with pytest.raises(InputError, match="headers") as caught:
        Guard.remote(BASE_URL, headers=headers)
    assert "secret" not in str(caught.value)
