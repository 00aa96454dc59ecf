"""Sharing the interpreter and the engine between large and small requests, and between keys."""

import asyncio
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

MAX_STARTING_PER_KEY = 16
"""With several keys, the most requests of one key that wait in the engine for a first token."""

_SWITCH_INTERVAL_SECONDS = 0.0005
_UNTHROTTLED_SECONDS = 0.02
_PAUSE_FACTOR = 4
_MAX_PAUSE_SECONDS = 2
_SMALL_REQUEST_WINDOW_SECONDS = 2


@contextmanager
def reduce_interpreter_pauses() -> Iterator[None]:
    """Shorten two process-wide pauses during the block.

    The model's thread reacquires the GIL after each tensor operation, and beside a busy thread it
    waits one switch interval each time. A full collection visits all of torch and transformers.
    """
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(switch_interval)


class RequestScheduler:
    """Decides when a request is parsed, rendered and given to the engine.

    Parsing and rendering hold the GIL, which slows every running request. While small requests
    are arriving, slow work for large ones is therefore followed by a proportional pause.

    Args:
        key_count: The number of API keys.
        max_requests: The maximum number of requests in flight.
    """

    def __init__(self, key_count: int, max_requests: int) -> None:
        self._parser_pool = ThreadPoolExecutor(1, thread_name_prefix="overlay-guard-parser")
        self._parser_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # This leaves the default executor's other threads free for small requests.
        self._render_semaphore = asyncio.Semaphore(2)
        start_limit = MAX_STARTING_PER_KEY if key_count > 1 else max_requests
        self._start_semaphores: defaultdict[tuple[str, bool], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(start_limit)
        )
        self._resume_time = self._small_request_time = float("-inf")

    def get_start_semaphore(self, key_digest: str, is_large: bool) -> asyncio.Semaphore:
        """Return the semaphore that a request holds until its first token.

        Engines queue in arrival order, so a key's backlog waits here, where it delays no other key.
        Large requests count separately, because they also wait to be rendered.
        """
        return self._start_semaphores[key_digest, is_large]

    def record_small_request(self) -> None:
        """Record that a small request has arrived."""
        self._small_request_time = time.monotonic()

    async def run_in_parser_thread[T](self, key_digest: str, function: Callable[[], T]) -> T:
        """Return the result of `function`, for a large request. The keys take turns."""

        def run_and_record() -> T:
            start_time = time.monotonic()
            try:
                return function()
            finally:
                self._record_work(start_time)

        async with self._parser_locks[key_digest]:
            await self._wait_for_resume()
            return await asyncio.wrap_future(self._parser_pool.submit(run_and_record))

    async def acquire_render_thread(self) -> Callable[[], None]:
        """Wait until a large request may be rendered, and return the function to call after it."""
        await self._render_semaphore.acquire()
        try:
            await self._wait_for_resume()
        except asyncio.CancelledError:
            self._render_semaphore.release()
            raise
        start_time = time.monotonic()

        def release_thread() -> None:
            self._record_work(start_time)
            self._render_semaphore.release()

        return release_thread

    def close(self) -> None:
        """Stop the parser thread."""
        self._parser_pool.shutdown(wait=False, cancel_futures=True)

    def _record_work(self, start_time: float) -> None:
        now = time.monotonic()
        if self._small_request_time > start_time - _SMALL_REQUEST_WINDOW_SECONDS:
            pause_seconds = _PAUSE_FACTOR * max(now - start_time - _UNTHROTTLED_SECONDS, 0)
            resume_time = max(self._resume_time, now) + pause_seconds
            self._resume_time = min(resume_time, now + _MAX_PAUSE_SECONDS)

    async def _wait_for_resume(self) -> None:
        if (pause_seconds := self._resume_time - time.monotonic()) > 0:
            await asyncio.sleep(pause_seconds)
