"""The thread that runs a batcher, and its handling of exit and fork."""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from weakref import WeakSet

import torch

from overlay_guard.engines.local.interfaces import Batcher
from overlay_guard.engines.local.sequence import SequenceState
from overlay_guard.errors import ModelError

_OMP_PAUSE_SOFT = 1


class Worker:
    """Owns the thread that runs the model. The thread exists only while there is work."""

    def __init__(self, batcher: Batcher) -> None:
        self._batcher = batcher
        self._lock = threading.Lock()
        self._new_sequences: list[SequenceState] = []
        self._running: list[SequenceState] = []
        self._thread: threading.Thread | None = None
        self._is_idle, self._must_clear = True, False
        _workers.add(self)

    def submit(self, sequences: Sequence[SequenceState]) -> None:
        """Queue `sequences`, and start the thread if it is not running."""
        if not sequences:
            return
        release_compute_threads()
        with self._lock:
            if self._is_idle:
                self._start_thread()
            self._new_sequences += sequences

    def close(self) -> None:
        """Fail the unfinished sequences, drop the cache, and wait for the thread to end."""
        with self._lock:
            for sequence in [*self._running, *self._new_sequences]:
                sequence.end(ModelError("The engine was closed before the reply. Send it again."))
            if self._is_idle:
                self._batcher.clear()
            else:
                self._must_clear = True
            thread = self._thread
        if thread:
            thread.join()

    def restart_in_fork(self) -> None:
        """Reset after a fork, which copies the batcher mid-step but not the worker thread."""
        self._must_clear |= not self._is_idle or self._lock.locked()
        for sequence in [*self._running, *self._new_sequences]:
            sequence.end(
                ModelError("This request belongs to the process before the fork. Ask again.")
            )
        self._lock, self._new_sequences, self._running = threading.Lock(), [], []
        self._thread, self._is_idle = None, True

    def _start_thread(self) -> None:
        # A daemon, so that an unread stream does not hold up the exit; `_close_all` ends it first.
        thread = threading.Thread(target=self._run_loop, name="overlay-guard-engine", daemon=True)
        thread.start()
        self._thread, self._is_idle = thread, False

    @torch.inference_mode()
    def _run_loop(self) -> None:
        while (new_sequences := self._take_new_sequences()) is not None:
            try:
                for sequence in new_sequences:
                    self._batcher.add(sequence)
                self._batcher.step()
            except BaseException as error:  # The batcher's state is unknown, so fail every request.
                for sequence in self._running:
                    sequence.end(error)
                self._batcher.clear()

    def _take_new_sequences(self) -> list[SequenceState] | None:
        """Return the sequences submitted since the last step, or `None` if no work remains."""
        with self._lock:
            if self._thread is not threading.current_thread():  # Its `start` was interrupted.
                return None
            if self._must_clear:
                self._batcher.clear()
                self._must_clear = False
            new_sequences, self._new_sequences = self._new_sequences, []
            self._running = [
                sequence
                for sequence in [*self._running, *new_sequences]
                if not sequence.is_finished
            ]
            if self._running:
                return new_sequences
            self._is_idle = True
            self._batcher.release_memory()
            return None


def release_compute_threads() -> None:
    """End the calling thread's idle OpenMP threads. Its next operation starts them again.

    While a process has more of them than cores, GNU OpenMP suspends them between operations, and
    resuming them makes a decoding step about 30% slower.
    """
    with suppress(AttributeError, TypeError):  # This build or platform has no such call.
        _get_process_library().omp_pause_resource_all(_OMP_PAUSE_SOFT)


@cache
def _get_process_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


_workers: WeakSet[Worker] = WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that is inside torch when the interpreter ends aborts the process."""
    for worker in list(_workers):
        worker.close()


def _restart_all() -> None:
    for worker in list(_workers):
        worker.restart_in_fork()


if hasattr(os, "register_at_fork"):  # A child would deadlock on its parent's OpenMP threads.
    os.register_at_fork(before=release_compute_threads, after_in_child=_restart_all)
