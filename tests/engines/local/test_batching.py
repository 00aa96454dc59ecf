import asyncio
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from overlay_guard.engines.local import kv_cache
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, LayerKVCache
from overlay_guard.engines.local.model_runner import ModelRunner
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.errors import ModelError, OutOfMemoryError
from overlay_guard.request import Request
from tests.engines.support import (
    TIMEOUT_SECONDS,
    build_messages,
    create_distinct_token_guard,
    create_scripted_guard,
    create_tiny_guard,
    get_engine_threads,
    record_forward_passes,
    wait_until_idle,
)
from tests.generation.support import tool

BOTH_BATCHERS = pytest.mark.parametrize("model_type", ["llama", "qwen3_5_text"])
ENDLESS = "a" * 1000


def block_first_forward_pass(guard, request_count):
    """Block the model until `request_count` requests are submitted, so that they are batched."""
    worker, semaphore = guard.engine._worker, threading.Semaphore(0)
    submit, missing = worker.submit, [request_count]

    def submit_and_signal(sequences):
        submit(sequences)
        for _ in sequences:
            semaphore.release()

    def wait(*_):
        while missing[0]:
            assert semaphore.acquire(timeout=TIMEOUT_SECONDS)
            missing[0] -= 1

    worker.submit = submit_and_signal
    guard.engine.overlaid.model.register_forward_pre_hook(wait)


async def test_many_clients_share_steps_with_one_pool_thread_and_get_their_own_replies():
    guard = create_distinct_token_guard()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    chats = [build_messages(f"{n} {'ab' * (n % 30)}", marked=n % 2) for n in range(70)]
    expected = [guard.chat(chat, max_tokens=6) for chat in chats]
    passes = record_forward_passes(guard)
    block_first_forward_pass(guard, len(chats))
    assert await asyncio.gather(*(guard.achat(chat, max_tokens=6) for chat in chats)) == expected
    assert len(passes) < 30


def test_options_act_in_a_batch_as_they_do_alone():
    engine = create_tiny_guard().engine
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    options = [
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.5, "seed": 2, "top_p": 0.8},
        {"stop": list("abcdefghijklm")},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"tools": [tool("ping")], "tool_choice": "required"},
    ]
    requests = [Request.parse(build_messages("Hi", True), o | {"max_tokens": 70}) for o in options]

    def summarize_reply(reply):
        return reply.text, reply.usage, [call.name for call in reply.tool_calls]

    individual = [summarize_reply(engine.batch([request])[0]) for request in requests]
    assert list(map(summarize_reply, engine.batch(requests))) == individual
    assert individual[-1][-1] == ["ping"]


def test_preempted_requests_resume_with_their_marks(monkeypatch):
    monkeypatch.setattr(ModelRunner, "max_running_tokens", 4 * BLOCK_SIZE)
    guard = create_tiny_guard(max_position_embeddings=200, eos_token_id=None)
    chats = [build_messages(f"{n}" * 9, marked=n % 2) for n in range(7)]
    individual = [guard.chat(chat, max_tokens=90) for chat in chats]
    guard.engine.close()
    passes = record_forward_passes(guard)
    assert guard.batch(chats, max_tokens=90) == individual
    assert max(passes[10:]) > 64  # A sequence was prefilled again.


@BOTH_BATCHERS
@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), OutOfMemoryError),
        (lambda: bytearray(2**60), OutOfMemoryError),
        (Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory.")), OutOfMemoryError),
        (lambda: torch.ones(2) @ torch.ones(3), RuntimeError),
    ],
    ids=["torch", "python", "cuda", "other"],
)
async def test_a_request_that_breaks_the_model_fails_in_isolation(model_type, step, error):
    guard = create_distinct_token_guard(model_type)
    chats = [build_messages(text, marked=True) for text in ("one", "two", "~~~", "six")]
    expected = [guard.chat(chat, max_tokens=1) for chat in chats]
    guard.engine.close()
    (failing_token,) = guard.engine.tokenizer.encode("~")

    def fail(_, __, inputs, ___):
        if (inputs["input_ids"] == failing_token).any():
            step()

    guard.engine.overlaid.model.register_forward_hook(fail, with_kwargs=True)
    block_first_forward_pass(guard, len(chats))
    calls = (guard.achat(chat, max_tokens=1) for chat in chats)
    replies = await asyncio.gather(*calls, return_exceptions=True)
    assert type(replies.pop(2)) is error
    assert replies == expected[:2] + expected[3:]
    assert guard.chat(chats[0], max_tokens=1) == expected[0]


async def test_a_prompt_that_exhausts_the_memory_for_kv_blocks_fails_in_isolation(monkeypatch):
    guard, small = (
        create_distinct_token_guard(),
        [build_messages("one", marked=True), build_messages("two")],
    )
    expected = guard.batch(small, max_tokens=40)
    guard.engine.close()

    def allocate_limited(num_blocks, key, value):
        if num_blocks > 25:
            raise torch.OutOfMemoryError
        return LayerKVCache(num_blocks, key, value)

    monkeypatch.setattr(kv_cache, "_RESERVED_BLOCKS", 0)
    monkeypatch.setattr(kv_cache, "LayerKVCache", allocate_limited)
    block_first_forward_pass(guard, 3)
    calls = (guard.achat(chat, max_tokens=40) for chat in [build_messages("x" * 700), *small])
    failure, *replies = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(failure, OutOfMemoryError)
    assert "no memory" in str(failure)
    assert replies == expected == guard.batch(small, max_tokens=40)


def test_what_a_failed_request_left_in_its_kv_blocks_affects_no_other_request():
    guard, chats = (
        create_distinct_token_guard(),
        [build_messages("Hi"), build_messages("Hello there. " * 9)],
    )
    expected = guard.batch(chats, max_tokens=40)
    guard.engine.close()
    (failing_token,) = guard.engine.tokenizer.encode("~")
    row = guard.engine.overlaid.model.get_input_embeddings().weight.data[failing_token]
    healthy, row[:] = row.clone(), torch.nan
    with pytest.raises(ModelError, match="not finite"):
        guard.chat(build_messages("~" * 500))
    row[:] = healthy
    wait_until_idle()
    with torch.inference_mode():  # The first two blocks hold the template's system prompt.
        for layer in guard.engine._worker._batcher._kv_cache._layers.values():
            layer.keys[2:40], layer.values[2:40] = torch.nan, torch.nan
    assert guard.batch(chats, max_tokens=40) == expected


@BOTH_BATCHERS
def test_a_closed_stream_stops_at_once(model_type):
    guard, allowed = create_distinct_token_guard(model_type), threading.Semaphore(3)
    passes = record_forward_passes(guard)
    guard.engine.overlaid.model.register_forward_hook(
        lambda *_: allowed.acquire(timeout=TIMEOUT_SECONDS) and None
    )
    chunks = guard.engine.stream(Request.parse(build_messages("Hi"), {}))
    next(chunks)
    chunks.close()
    allowed.release(1000)
    wait_until_idle()
    assert len(passes) <= 4


def test_a_stream_whose_loop_has_gone_affects_no_other_request():
    guard, loop = create_scripted_guard(ENDLESS), asyncio.new_event_loop()
    abandoned = guard.engine.astream(Request.parse(build_messages("Hi"), {}))
    loop.run_until_complete(anext(abandoned))
    loop.close()
    assert guard.chat(build_messages("Hi"), max_tokens=20).text == "a" * 20


def test_closing_fails_what_is_unfinished_and_ends_the_thread():
    guard = create_scripted_guard(ENDLESS)
    chunks = guard.stream(build_messages("Hi"))
    next(chunks)
    guard.engine.close()
    assert not get_engine_threads()
    with pytest.raises(ModelError, match="closed"):
        list(chunks)
    assert guard.chat(build_messages("Hi"), max_tokens=2).text == "aa"


@BOTH_BATCHERS
def test_a_dropped_engine_is_collected(model_type):
    guard = create_distinct_token_guard(model_type)
    next(guard.stream(build_messages("Hi")))
    weights = weakref.ref(guard.engine.overlaid.model.lm_head.weight)
    del guard
    wait_until_idle()
    gc.collect()
    assert weights() is None


def test_the_interpreter_exits_in_the_middle_of_a_stream():
    code = (
        "from tests.engines.support import *; "
        "chunks = create_scripted_guard('a' * 1000).stream(build_messages('Hi')); next(chunks)"
    )
    root = Path(__file__).parents[3]
    done = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_nothing_grows_with_the_number_of_requests(monkeypatch):
    guard, highest = create_tiny_guard(num_hidden_layers=1), []
    monkeypatch.setattr(kv_cache, "_RESERVED_BLOCKS", 0)
    for turn in range(3):
        guard.batch(
            [build_messages(f"{turn} {n} {'x' * 20}", True) for n in range(140)], max_tokens=2
        )
        wait_until_idle()
        gc.collect()
        alive = gc.get_objects()
        highest.append(max(x.size for x in alive if type(x) is LayerKVCache and x.size < 2048))
        assert not any(type(x) is SequenceState and x.generation.max_tokens == 2 for x in alive)
        del alive
    assert highest[-1] == highest[1]
