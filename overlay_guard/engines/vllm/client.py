"""vLLM's `AsyncLLM` on an event loop of its own, so that any thread or loop can use it."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any
from uuid import uuid4

from vllm import SamplingParams
from vllm.exceptions import VLLMClientError, VLLMError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM

from overlay_guard.engines.vllm.launcher import LaunchConfig, convert_startup_errors
from overlay_guard.engines.vllm.marks import EXTENSION_KEY, encode_runs
from overlay_guard.errors import InputError, ModelError


class Client:
    """Owns the `AsyncLLM`, its event loop and the thread that runs the loop."""

    def __init__(self, launch: LaunchConfig) -> None:
        self._lock, self._is_closed = threading.Lock(), False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True)
        self._thread.start()
        self.llm: Any = None
        try:
            with convert_startup_errors():
                self.submit(self._start(launch)).result()
        except Exception:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return not self._is_closed and self._thread.is_alive() and not self.llm.errored

    @property
    def num_replicas(self) -> int:
        return len(self.llm.engine_core.engine_ranks_managed)

    def submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        """Run on vLLM's loop. Closing the client cancels the work."""
        if not (self._thread.is_alive() or self._is_closed):
            coroutine.close()
            raise ModelError(
                "A vLLM engine does not survive a fork. Serve it with `overlay-guard serve`, "
                "and use Guard.remote in each process."
            )
        with self._lock:
            if self._is_closed:
                coroutine.close()
                raise ModelError("This engine has been closed. Load another.")
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def generate(
        self,
        token_ids: Sequence[int],
        marks: Sequence[int],
        scope: str,
        replica: int | None = None,
        grammar: str | None = None,
        **sampling: Any,
    ) -> AsyncGenerator[Any, None]:
        """Yield vLLM's outputs, each with only the new tokens. Closing this aborts the request."""
        try:
            parameters = SamplingParams(
                extra_args={EXTENSION_KEY: encode_runs(marks)},
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                structured_outputs=StructuredOutputsParams(grammar=grammar) if grammar else None,
                **sampling,
            )
            prompt = tokens_input(list(token_ids), cache_salt=scope or None)
            outputs = self.llm.generate(prompt, parameters, uuid4().hex, data_parallel_rank=replica)
            async with aclosing(outputs):
                async for output in outputs:
                    yield output
        except VLLMClientError as error:
            raise InputError(f"vLLM cannot take this request: {error}") from error
        except VLLMError as error:
            remedy = "Retry" if self.is_alive else "It has stopped, so load the engine again"
            raise ModelError(
                f"vLLM failed with {type(error).__name__}; its log has the cause. {remedy}."
            ) from error

    def close(self) -> None:
        if (
            not self._thread.is_alive()
        ):  # Closed already, or this is a fork and the parent owns vLLM.
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, launch: LaunchConfig) -> None:
        self.llm = AsyncLLM.from_vllm_config(
            launch.config,
            enable_log_requests=launch.arguments.enable_log_requests,
            disable_log_stats=launch.arguments.disable_log_stats,
        )

    async def _stop(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self.llm:
            self.llm.shutdown()
            self.llm = None  # Its finaliser fails if it is left for the interpreter's exit.
