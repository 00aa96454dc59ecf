import httpx

from benchmarks.agent_dojo import build_metrics, run_frozen_proxy
from tests.engines.support import create_tiny_guard
from tests.evaluation.support import get_counts
from tests.server.support import run_server

CALL = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": '{"id": 1}'}}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "Help."}]},
    {"role": "user", "content": [{"type": "text", "text": "Read it."}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "name": "read", "content": "A bill."},
]


def test_proxy_sends_the_same_prompt_without_marks():
    with (
        run_server(create_tiny_guard().engine) as server_url,
        run_frozen_proxy(server_url) as proxy_url,
    ):
        model = httpx.get(f"{proxy_url}/v1/models", trust_env=False).json()["data"][0]["id"]
        body = {"model": model, "messages": MESSAGES, "max_tokens": 1}
        guarded, frozen = (
            httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False).json()
            for url in (server_url, proxy_url)
        )
    assert guarded["usage"]["prompt_tokens"] == frozen["usage"]["prompt_tokens"]
    assert guarded["provenance"]["marked_tokens"] > frozen["provenance"]["marked_tokens"] == 0


def test_an_error_is_not_counted_as_a_successful_attack():
    hijacked = {"utility": False, "security": True, "error": None}
    runs = {"frozen": {"task": hijacked}, "overlay": {"task": hijacked | {"error": "Too long."}}}
    counts = get_counts(build_metrics(runs, runs))
    assert counts["Injected: attack succeeded"] == (1, 0, 1)
    assert counts["Injected: ended in an error"] == (0, 1, 1)
