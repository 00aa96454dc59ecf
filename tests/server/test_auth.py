"""API keys and cross-site protection."""

import json

import pytest

from overlay_guard import Guard
from overlay_guard.errors import (
    InputError,
    ServerError,
)
from overlay_guard_server import Server, Settings
from tests.server.support import (
    CHAT_PATH,
    GREETING_MESSAGES,
    RESPONSES_PATH,
    create_http_client,
    parse_error,
    run_server,
)

BODY = {"messages": GREETING_MESSAGES, "max_tokens": 1}


@pytest.fixture(scope="module")
def authenticated_url(local):
    with run_server(local.engine, api_keys=("right",)) as url:
        yield url


@pytest.mark.parametrize("host", ["0.0.0.0", "0", "", "::"])
def test_non_loopback_host_requires_api_key(host):
    with pytest.raises(ServerError, match="needs an API key"):
        Server(Settings(host=host, port=0))


@pytest.mark.parametrize("key", ["", " ", "two words", "clé"])
def test_malformed_api_key_is_rejected(key):
    with pytest.raises(InputError, match="An API key is"):
        Server(Settings(port=0, api_keys=(key,)))


def test_port_in_use_is_reported(url):
    port = int(url.rpartition(":")[2])
    with pytest.raises(ServerError, match=f"port {port}.*--port"):
        Server(Settings(port=port))


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", "Basic right", b"Bearer \xe9"])
def test_api_routes_require_key_and_probes_do_not(authenticated_url, header):
    with create_http_client(
        authenticated_url, **({"Authorization": header} if header else {})
    ) as http:
        for path in (CHAT_PATH, RESPONSES_PATH, "/v1/render"):
            assert parse_error(http.post(path, json=BODY))[0] == 401
        for path in ("/v1/models", "/v1/models/x", "/metrics"):
            assert parse_error(http.get(path))[0] == 401
        assert {http.get(path).status_code for path in ("/health", "/ready", "/")} == {200}


def test_client_sends_key_and_omits_it_from_errors(authenticated_url):
    with Guard.remote(authenticated_url, api_key="right\n") as guard:
        assert guard.chat(GREETING_MESSAGES, max_tokens=1).usage.completion_tokens == 1
    with Guard.remote(authenticated_url, "hunter2") as guard, pytest.raises(ServerError) as caught:
        guard.chat(GREETING_MESSAGES)
    assert caught.value.status == 401
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://evil.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1", "Sec-Fetch-Site": "same-site"},
        {"Host": "evil.example", "Origin": "http://evil.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.evil.example:8000"},
    ],
)
def test_cross_site_request_is_rejected(http, headers):
    for response in (
        http.post(CHAT_PATH, json=BODY, headers=headers),
        http.get("/v1/models", headers=headers),
        http.options(CHAT_PATH, headers=headers | {"Access-Control-Request-Method": "POST"}),
    ):
        assert parse_error(response)[0] == 403
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("content_type", [None, "text/plain", "text/plain; application/json"])
def test_non_json_content_type_is_rejected(http, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    assert parse_error(http.post(CHAT_PATH, content=json.dumps(BODY), headers=headers))[0] == 415


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9", "[::1]:9", "[::1]", "127.0.0.2:9"])
def test_loopback_host_names_are_accepted(http, host):
    headers = {"Host": host, "Origin": f"http://{host}"}
    assert http.post(CHAT_PATH, json=BODY, headers=headers).status_code == 200


def test_authenticated_server_accepts_rewritten_host(authenticated_url):
    page = {"Host": "inner", "Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"}
    with create_http_client(authenticated_url, Authorization="Bearer right", **page) as http:
        assert http.post(CHAT_PATH, json=BODY).status_code == 200
