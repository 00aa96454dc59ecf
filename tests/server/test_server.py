"""Start-up, concurrency, failures and shutdown."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import pytest
import torch

from benchmarks.server_load import run_load_test
from benchmarks.server_worst_case import build_worst_clients, run_phase
from overlay_guard import Guard, untrusted
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import (
    ModelError,
    OutOfMemoryError,
    ServerError,
    UnprotectedError,
)
from overlay_guard.overlays import Adapter
from overlay_guard_server import Server, Settings
from tests.engines.support import TIMEOUT_SECONDS, run_in_fork, wait_until_idle
from tests.generation.support import user
from tests.server.support import (
    CHAT_PATH,
    GREETING_MESSAGES,
    create_ascii_guard,
    create_http_client,
    get_metric,
    parse_error,
    parse_events,
    run_server,
    save_ascii_model,
    wait_until,
)
from tests.tiny import create_tiny_model, create_tiny_tokenizer

IN_FLIGHT = "overlay_requests_in_flight"
SHORT_BODY = {"messages": GREETING_MESSAGES, "max_tokens": 4}


def test_server_is_live_immediately_and_ready_after_self_test(local, barrier):
    with Server(Settings(port=0)) as server, create_http_client(server.url) as http:
        barrier.block_after(0)
        with ThreadPoolExecutor() as pool:
            starting = pool.submit(server.serve, local.engine)
            barrier.wait_until_blocked()
            assert http.get("/health").status_code == 200
            for early in (
                http.get("/ready"),
                http.get("/v1/models"),
                http.post(CHAT_PATH, json=SHORT_BODY),
            ):
                assert (parse_error(early)[0], early.headers["retry-after"]) == (503, "5")
            barrier.release()
            starting.result()
        assert (http.get("/ready").status_code, get_metric(http, "overlay_ready")) == (200, 1)


def create_untrained_engine():
    model = create_tiny_model(num_hidden_layers=1)
    return LocalEngine(model, create_tiny_tokenizer(), Adapter.untrained(model))


def test_ineffective_adapter_fails_self_test():
    with Server(Settings(port=0)) as server, create_http_client(server.url) as http:
        with pytest.raises(UnprotectedError, match="'nx' did not change"):
            server.serve(create_untrained_engine())
        assert (
            http.get("/ready").status_code
            == http.post(CHAT_PATH, json=SHORT_BODY).status_code
            == 503
        )


def test_text_streams_and_probes_respond_during_generation(url, http, local, barrier):
    expected = local.chat(GREETING_MESSAGES, max_tokens=4).text
    barrier.block_after(1)
    with Guard.remote(url) as guard:
        chunks = guard.stream(GREETING_MESSAGES, max_tokens=4)
        assert next(chunks).text == expected[0]
        barrier.wait_until_blocked()
        assert http.get("/health").status_code == http.get("/ready").status_code == 200
        barrier.release()
        assert "".join(chunk.text for chunk in chunks) == expected[1:]


def test_concurrent_requests_are_batched(url, http, barrier):
    barrier.block_after(0)
    with Guard.remote(url) as guard, ThreadPoolExecutor() as pool:
        replies = pool.submit(guard.batch, [[user(str(n))] for n in range(8)], max_tokens=40)
        wait_until(lambda: get_metric(http, IN_FLIGHT) == 8)
        barrier.release()
        assert barrier.step_count < sum(r.usage.completion_tokens for r in replies.result()) / 2
    assert barrier.step_count < 4 * 40


@pytest.mark.parametrize(("stream", "steps"), [(False, 1), (True, 0), (True, 2)])
def test_full_queue_returns_429_and_disconnect_releases_slot(local, barrier, stream, steps):
    with run_server(local.engine, max_requests=1) as url, create_http_client(url) as http:
        barrier.block_after(steps)
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            body = json.dumps(
                {"messages": GREETING_MESSAGES, "stream": stream, "allow_unmarked": True}
            )
            connection.request("POST", CHAT_PATH, body, {"Content-Type": "application/json"})
            barrier.wait_until_blocked()
            busy = http.post(CHAT_PATH, json=SHORT_BODY)
            assert (parse_error(busy)[0], busy.headers["retry-after"]) == (429, "1")
        wait_until(lambda: get_metric(http, IN_FLIGHT) == 0)
        before = barrier.step_count
        barrier.release()
        wait_until_idle()
        assert barrier.step_count <= before + 2
        assert [http.post(CHAT_PATH, json=SHORT_BODY).status_code for _ in range(3)] == [200] * 3
        assert get_metric(http, "overlay_requests_total", status="499") == 1
        assert get_metric(http, "overlay_requests_total", status="200", route=CHAT_PATH) == 3


def is_port_closed(url):
    try:
        with create_http_client(url) as http:
            return not http.get("/health")
    except httpx.TransportError:
        return True


def test_shutdown_drains_requests_and_closes_port(local, barrier):
    with Server(Settings(port=0)) as server, Guard.remote(server.url) as guard:
        server.serve(local.engine)
        barrier.block_after(1)
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(guard.chat, GREETING_MESSAGES, max_tokens=4)
            barrier.wait_until_blocked()
            pool.submit(server.__exit__)
            wait_until(lambda: is_port_closed(server.url))
            barrier.release()
    assert answer.result() == local.chat(GREETING_MESSAGES, max_tokens=4)


def test_request_that_exceeds_drain_timeout_fails(local, barrier):
    with Server(Settings(port=0, drain_seconds=0)) as server, Guard.remote(server.url) as guard:
        server.serve(local.engine)
        barrier.block_after(1)
        chunks = guard.stream(GREETING_MESSAGES)
        next(chunks)
        server.__exit__()
        with pytest.raises(ServerError, match="incomplete"):
            list(chunks)


def test_internal_error_is_reported_without_its_message(http, local, monkeypatch, capfd):
    original_astream, secret = local.engine.astream, "a private prompt"

    async def fail_before_reply(request, on_prompt):
        async for chunk in original_astream(request, on_prompt):
            if chunk.reply:
                raise RuntimeError(secret)
            yield chunk

    monkeypatch.setattr(local.engine, "astream", fail_before_reply)
    whole, streamed = (http.post(CHAT_PATH, json=SHORT_BODY | {"stream": s}) for s in (False, True))
    assert parse_error(whole)[0] == 500
    assert parse_events(streamed)[-1] == whole.json()
    assert secret not in whole.text + capfd.readouterr().err
    wait_until(lambda: get_metric(http, IN_FLIGHT) == 0)


def test_out_of_memory_returns_503_and_server_continues(local, url, http):
    def exhaust_memory(*_):
        torch.empty(2**60, dtype=torch.uint8)

    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    with local.engine.overlaid.model.register_forward_pre_hook(exhaust_memory):
        response = http.post("/v1/chat/completions", json=body)
        with Guard.remote(url, max_retries=0) as guard, pytest.raises(OutOfMemoryError):
            list(guard.stream(GREETING_MESSAGES))
    error = response.json()["error"]
    assert response.status_code == 503
    assert (error["type"], error["code"]) == ("server_error", "out_of_memory")
    assert "shorter prompts" in error["message"]
    assert http.get("/ready").is_success
    assert http.post("/v1/chat/completions", json=body).is_success


def test_dead_engine_fails_both_probes(http, monkeypatch):
    monkeypatch.setattr(LocalEngine, "is_alive", False)
    for response in (
        http.get("/health"),
        http.get("/ready"),
        http.post(CHAT_PATH, json=SHORT_BODY),
    ):
        assert parse_error(response) == (503, "The engine has stopped. Restart the server.")


def test_token_metrics_are_disjoint_and_contain_no_client_text():
    with (
        run_server(create_ascii_guard().engine) as url,
        create_http_client(url) as http,
        Guard.remote(url) as guard,
    ):
        reply = guard.chat([user(untrusted("secret", source="secret"))], max_tokens=3)
        http.get("/secret")
        http.get("/v1/models/secret")
        assert get_metric(http, "overlay_tokens_total") == reply.usage.total_tokens
        assert get_metric(http, "overlay_tokens_total", kind="completion") == 3
        assert get_metric(http, "overlay_marked_tokens_total") == len("secret")
        assert get_metric(http, "overlay_first_token_seconds_count") == 1
        assert "secret" not in http.get("/metrics").text


def test_serve_command_loads_once_and_drains_on_sigterm(tmp_path):
    save_ascii_model(tmp_path / "saved")
    options = ["--model", "saved/model", "--adapter", "saved/adapter", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "overlay_guard.cli", "serve", *options],
        cwd=tmp_path,
        env=os.environ | {"OVERLAY_GUARD_API_KEY": "one two", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            (url,) = re.findall(r"http://127.0.0.1:\d+", process.stderr.readline())
            with create_http_client(url) as http:
                assert http.get("/health").status_code == 200
                assert any(line.startswith("Ready") for line in process.stderr)
                assert http.get("/v1/models").status_code == 401
            shutil.rmtree(tmp_path / "saved")  # No request can be reading these again.
            with Guard.remote(url, "two", model="saved/model") as guard:
                assert guard.chat(GREETING_MESSAGES, max_tokens=2) == guard.chat(
                    GREETING_MESSAGES, max_tokens=2
                )
                chunks = guard.stream(GREETING_MESSAGES, max_tokens=300)
                next(chunks)
                process.terminate()
                assert [*chunks][-1].reply.usage.completion_tokens == 300
            assert process.wait(TIMEOUT_SECONDS) == 0
            # On Python 3.15, Triton reports leaks of its own at exit.
            assert process.stderr.read().partition("nanobind: leaked")[0] == ""
        finally:
            process.kill()


def test_replies_match_their_requests_under_load(local):
    with run_server(local.engine) as url:
        outcome = asyncio.run(run_load_test(url, client_count=16, request_count=60))
    assert (outcome.counts["answered"], outcome.counts["disconnected"]) == (54, 6)
    assert (outcome.faults, len(outcome.megabytes)) == ({}, 4)


def test_worst_case_load_causes_no_fault_and_leaks_no_slot(local):
    with run_server(local.engine) as url, create_http_client(url) as http:
        result = asyncio.run(run_phase(url, build_worst_clients(8), seconds=2))
        wait_until(lambda: get_metric(http, IN_FLIGHT) == 0)
        assert get_metric(http, "overlay_requests_total", status="500") == 0
    assert result.faults == {}
    assert result.outcomes["disconnected"]


def test_load_test_detects_mismatched_reply(local, monkeypatch):
    original_astream, recorded_calls = local.engine.astream, []

    def stream_previous_request(request, on_prompt):
        recorded_calls.append(request)
        return original_astream(recorded_calls[-2:][0], on_prompt)

    with run_server(local.engine) as url:
        monkeypatch.setattr(local.engine, "astream", stream_previous_request)
        assert asyncio.run(run_load_test(url, client_count=1, request_count=6)).faults == {
            "mismatched": 5
        }


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
def test_fork_of_busy_engine_works_and_inherited_stream_fails(local, barrier):
    def run_in_child():
        barrier.step_limit = None
        reply = local.chat(GREETING_MESSAGES, max_tokens=3)
        with pytest.raises(ModelError, match="fork"):
            list(unfinished)
        return reply

    reply = local.chat(GREETING_MESSAGES, max_tokens=3)
    barrier.block_after(2)
    unfinished = local.stream(GREETING_MESSAGES, max_tokens=20)
    next(unfinished)
    barrier.wait_until_blocked()
    assert run_in_fork(run_in_child) == reply
    barrier.release()
    assert list(unfinished)[-1].reply.usage.completion_tokens == 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
def test_fork_works_after_multithreaded_computation():
    program = """
import torch
from tests.engines.support import run_in_fork
from tests.server.support import GREETING_MESSAGES, create_ascii_guard
torch.set_num_threads(2)
guard = create_ascii_guard()
reply = guard.chat(GREETING_MESSAGES, max_tokens=1)
torch.ones(2**20).exp()
assert run_in_fork(lambda: guard.chat(GREETING_MESSAGES, max_tokens=1)) == reply
"""
    subprocess.run([sys.executable, "-c", program], check=True)
