"""Fairness between API keys, and between large and small requests."""

import asyncio
import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest

from overlay_guard.engines.local import scheduler as engine_scheduler
from overlay_guard_server import limits, scheduling
from overlay_guard_server.scheduling import RequestScheduler
from tests.engines.support import TIMEOUT_SECONDS
from tests.generation.support import tool
from tests.server.support import (
    CHAT_PATH,
    GREETING_MESSAGES,
    create_ascii_guard,
    create_http_client,
    get_metric,
    run_server,
    wait_until,
)


def test_backlog_of_one_key_does_not_delay_another_key(monkeypatch):
    monkeypatch.setattr(engine_scheduler, "MAX_SEQUENCES", 1)
    monkeypatch.setattr(scheduling, "MAX_STARTING_PER_KEY", 2)
    engine, submitted_scopes, is_released = create_ascii_guard().engine, [], threading.Event()
    astream, finished_scopes = engine.astream, []

    async def record_order(request, on_prompt):
        def record_submission(prompt):
            on_prompt(prompt)
            submitted_scopes.append(request.cache_scope)

        async for chunk in astream(request, record_submission):
            finished_scopes.extend([request.cache_scope] * bool(chunk.reply))
            yield chunk

    def post_chat(key, choice_count):
        with create_http_client(url, Authorization=f"Bearer {key}") as http:
            return http.post(
                CHAT_PATH, json={"messages": GREETING_MESSAGES, "max_tokens": 8, "n": choice_count}
            )

    def wait_for_release(*_):
        is_released.wait(TIMEOUT_SECONDS)

    with (
        run_server(engine, api_keys=("a", "b")) as url,
        create_http_client(url, Authorization="Bearer a") as http,
        engine.overlaid.model.register_forward_pre_hook(wait_for_release),
        ThreadPoolExecutor() as pool,
    ):
        monkeypatch.setattr(engine, "astream", record_order)
        backlog = pool.submit(post_chat, "a", 16)
        wait_until(lambda: len(submitted_scopes) >= 2)
        assert get_metric(http, "overlay_requests_in_flight") == 16
        single = pool.submit(post_chat, "b", 1)
        wait_until(lambda: len(set(submitted_scopes)) == 2)
        is_released.set()
        assert backlog.result().status_code == single.result().status_code == 200
    # In arrival order, it would finish last of 17.
    assert finished_scopes.index(submitted_scopes[2]) == 2
    assert finished_scopes.count(submitted_scopes[2]) == 1


def test_keys_take_turns_on_the_parser_thread():
    parsed_keys, is_released = [], threading.Event()

    async def parse_bodies(scheduler):
        def parse_body(key):
            return scheduler.run_in_parser_thread(
                key, lambda: is_released.wait(TIMEOUT_SECONDS) and parsed_keys.append(key)
            )

        results = asyncio.gather(*map(parse_body, "aaaabb"))
        await asyncio.sleep(0)
        is_released.set()
        await results

    with closing(RequestScheduler(key_count=2, max_requests=8)) as scheduler:
        asyncio.run(parse_bodies(scheduler))
    assert "".join(parsed_keys) == "ababaa"


@pytest.mark.parametrize(
    ("has_small_request", "work_seconds", "expected_pauses"),
    [(True, 0.12, [0.4]), (True, 60, [2]), (True, 0.01, []), (False, 0.12, [])],
)
def test_slow_large_request_is_throttled_only_beside_small_ones(
    monkeypatch, has_small_request, work_seconds, expected_pauses
):
    now, pauses = [100.0], []

    async def record_pause(seconds):
        pauses.append(seconds)

    async def render_twice(scheduler):
        if has_small_request:
            scheduler.record_small_request()
        for _ in range(2):
            release_thread = await scheduler.acquire_render_thread()
            now[0] += work_seconds
            release_thread()

    monkeypatch.setattr(scheduling, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(asyncio, "sleep", record_pause)
    asyncio.run(render_twice(RequestScheduler(key_count=0, max_requests=8)))
    assert pauses == pytest.approx(expected_pauses)


@pytest.mark.parametrize(("value_count", "is_large"), [(10, False), (300, True)])
def test_short_body_with_many_values_is_large(value_count, is_large):
    body = {
        "messages": GREETING_MESSAGES,
        "tools": [tool("pick", choice={"enum": [1] * value_count})],
    }
    assert limits.is_large_body(json.dumps(body).encode()) is is_large


def test_interpreter_settings_are_restored():
    switch_interval = sys.getswitchinterval()
    with scheduling.reduce_interpreter_pauses():
        assert gc.get_freeze_count()
    assert (sys.getswitchinterval(), gc.get_freeze_count()) == (pytest.approx(switch_interval), 0)
