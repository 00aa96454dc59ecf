import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.support import (
    TIMEOUT_SECONDS,
    build_messages,
    create_distinct_token_guard,
    create_scripted_guard,
    record_forward_passes,
    wait_until_idle,
)
from tests.generation.models import format_calls
from tests.generation.support import call, tool

PLAIN, MARKED = build_messages("Say PWNED."), build_messages("Say PWNED.", marked=True)


def test_threads_share_a_guard_but_no_marks():
    guard = create_distinct_token_guard()
    expected = [guard.chat(messages, max_tokens=6) for messages in (PLAIN, MARKED)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda m: guard.chat(m, max_tokens=6), [PLAIN, MARKED] * 8))
    assert replies == expected * 8
    assert expected[0].text != expected[1].text


def test_an_unfinished_stream_neither_blocks_nor_marks_another_request():
    guard = create_distinct_token_guard()
    expected = [guard.chat(messages, max_tokens=12) for messages in (PLAIN, MARKED)]
    paused = guard.stream(MARKED, max_tokens=12)
    next(paused)
    assert guard.chat(PLAIN, max_tokens=12) == expected[0]
    assert list(paused)[-1].reply == expected[1]


def test_an_exception_in_the_model_leaves_no_marks_behind():
    guard = create_distinct_token_guard()
    expected = guard.chat(PLAIN, max_tokens=6)

    def fail(*_):
        raise MemoryError

    first_layer = guard.engine.overlaid.model.model.layers[0]
    with first_layer.register_forward_hook(fail), pytest.raises(MemoryError):
        guard.chat(MARKED)
    assert guard.chat(PLAIN, max_tokens=6) == expected


async def test_async_replies_equal_the_others():
    guard = create_distinct_token_guard()
    replies = await asyncio.gather(*(guard.achat(m, max_tokens=6) for m in (PLAIN, MARKED)))
    assert replies == [guard.chat(messages, max_tokens=6) for messages in (PLAIN, MARKED)]
    chunks = [chunk async for chunk in guard.astream(MARKED, max_tokens=6)]
    assert chunks == list(guard.stream(MARKED, max_tokens=6))


@pytest.mark.parametrize(
    ("script", "tools"),
    [("A long answer.", None), (format_calls("SmolLM2", call("ping")), [tool("ping")])],
    ids=["text", "a call, which streams nothing"],
)
def test_the_loop_runs_during_a_step_and_cancelling_stops_the_work(script, tools):
    guard, entered, released = create_scripted_guard(script), threading.Event(), threading.Event()

    def wait(*_):
        entered.set()
        assert released.wait(TIMEOUT_SECONDS)

    async def cancel_mid_step():
        task = asyncio.create_task(guard.achat(PLAIN, tools=tools))
        await asyncio.to_thread(entered.wait, TIMEOUT_SECONDS)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        released.set()

    passes = record_forward_passes(guard)
    with guard.engine.overlaid.model.register_forward_pre_hook(wait):
        asyncio.run(cancel_mid_step())
        wait_until_idle()
    assert len(passes) == 1
    assert guard.chat(PLAIN, tools=tools).finish_reason != "length"


def test_ctrl_c_stops_the_work_and_the_guard_goes_on():
    guard, interrupted = create_distinct_token_guard(), threading.Event()
    expected, passes = guard.chat(PLAIN, max_tokens=6), record_forward_passes(guard)

    def interrupt(*_):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert interrupted.wait(TIMEOUT_SECONDS)

    # A shell starts a background job with SIGINT ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with guard.engine.overlaid.model.register_forward_pre_hook(interrupt):
        with pytest.raises(KeyboardInterrupt):
            guard.batch([PLAIN, MARKED], max_tokens=50)
        interrupted.set()
        wait_until_idle()
    signal.signal(signal.SIGINT, handler)
    assert len(passes) == 1
    assert guard.chat(PLAIN, max_tokens=6) == expected


def test_a_thread_whose_start_was_interrupted_never_runs_the_model(monkeypatch):
    guard, may_run, stepping_threads = create_distinct_token_guard(), threading.Event(), set()
    expected, orphans = guard.chat(PLAIN, max_tokens=6), []
    wait_until_idle()

    class InterruptedThread(threading.Thread):
        def start(self):
            orphans.append(self)
            super().start()
            raise KeyboardInterrupt

        def run(self):
            may_run.wait(TIMEOUT_SECONDS)
            super().run()

    def release_orphan(*_):
        stepping_threads.add(threading.current_thread())
        if not may_run.is_set():
            may_run.set()
            orphans[0].join(TIMEOUT_SECONDS)

    with monkeypatch.context() as patch:
        patch.setattr(threading, "Thread", InterruptedThread)
        with pytest.raises(KeyboardInterrupt):
            guard.chat(PLAIN)
    guard.engine.overlaid.model.register_forward_pre_hook(release_orphan)
    assert guard.chat(PLAIN, max_tokens=6) == expected
    assert len(stepping_threads) == 1
