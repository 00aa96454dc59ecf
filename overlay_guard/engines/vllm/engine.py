"""The vLLM engine. Requests are rendered and validated here, and vLLM samples the tokens."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Collection, Generator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import aclosing
from os import PathLike
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import torch
from transformers import GenerationConfig

from overlay_guard.engines.loading import load_tokenizer
from overlay_guard.engines.model import ModelEngine, get_eos_token_ids
from overlay_guard.engines.vllm.self_test import run_self_test
from overlay_guard.engines.vllm.validation import compute_adapter_digest, validate_python_version
from overlay_guard.errors import InputError, ModelError, require_extra
from overlay_guard.generation.state import GenerationState
from overlay_guard.overlays import AdapterSource
from overlay_guard.overlays.composition_check import CompositionCheck
from overlay_guard.overlays.protection_check import validate_protection
from overlay_guard.rendering import Rendered
from overlay_guard.reply import Chunk, Reply
from overlay_guard.request import Options, Request

if TYPE_CHECKING:
    from overlay_guard.engines.vllm.client import Client
    from overlay_guard.engines.vllm.launcher import LaunchConfig

_MIN_TEMPERATURE = 0.01
"""vLLM rounds lower temperatures up to this value, so they are treated as greedy instead."""


async def generate_completion(
    client: Client,
    request: Request,
    state: GenerationState,
    eos_token_ids: Collection[int],
    on_step: Callable[[], object],
) -> None:
    """Append vLLM's tokens to `state` until it finishes, calling `on_step` after each."""
    prompt, constraint, generated_ids = state.prompt, state.constraint, list[int]()

    async def prefers_prose() -> bool:
        """Return whether, after a call, the unconstrained argmax token violates the grammar."""
        if not (constraint and state.parser.is_calling and constraint.may_end):
            return False
        token_ids, marks = prompt.token_ids + generated_ids, prompt.marks + [0] * len(generated_ids)
        unconstrained_outputs = client.generate(
            token_ids, marks, request.cache_scope, max_tokens=1, temperature=0
        )
        (output,) = [each async for each in unconstrained_outputs]
        return not constraint.allows_token(output.outputs[0].token_ids[0])

    outputs = client.generate(
        prompt.token_ids,
        prompt.marks,
        request.cache_scope,
        grammar=allow_eos_tokens(constraint.lark, eos_token_ids) if constraint else None,
        max_tokens=state.max_tokens,
        stop_token_ids=sorted(eos_token_ids),
        **build_sampling_arguments(request.options),
    )
    async with aclosing(outputs):
        async for output in outputs:
            state.cached_tokens = output.num_cached_tokens or 0
            completion = output.outputs[0]
            for index, token in enumerate(completion.token_ids):
                ends_early = token not in eos_token_ids and await prefers_prose()
                entries = completion.logprobs[index] if completion.logprobs else {}
                logprobs = {each: entry.logprob for each, entry in entries.items()}
                state.append_token(min(eos_token_ids) if ends_early else token, logprobs)
                generated_ids.append(token)
                on_step()
                if state.finish_reason:
                    return
    raise ModelError("vLLM aborted the completion; its log has the cause. Retry.")


def build_sampling_arguments(options: Options) -> dict[str, Any]:
    """Convert `options` to arguments of vLLM's `SamplingParams`."""
    is_greedy = options.temperature < _MIN_TEMPERATURE
    return {
        "temperature": 0 if is_greedy else options.temperature,
        "top_p": options.top_p,
        "top_k": max(options.top_k, 0),
        "presence_penalty": options.presence_penalty,
        "frequency_penalty": options.frequency_penalty,
        "logit_bias": options.logit_bias or None,
        "logprobs": options.top_logprobs if options.logprobs else None,
        # vLLM holds seeds in 64 signed bits, and takes -1 for none.
        "seed": None if options.seed is None else options.seed % 2**63,
    }


def allow_eos_tokens(lark: str, eos_token_ids: Collection[int]) -> str:
    """Let each of `eos_token_ids` end the grammar. vLLM allows only the tokenizer's own."""
    if len(eos_token_ids) < 2:
        return lark
    endings = " | ".join(f"<[{token}]>" for token in sorted(eos_token_ids))
    return f"start: whole ({endings})?\nwhole:{lark.removeprefix('start:')}"


class VllmEngine(ModelEngine):
    """Create one with `load`, and `close` it to stop vLLM's processes."""

    def __init__(self, launch: LaunchConfig) -> None:
        from overlay_guard.engines.vllm.client import Client

        model, adapter = launch.config.model_config, launch.adapter.config
        tokenizer = load_tokenizer(model.tokenizer, revision=model.tokenizer_revision)
        super().__init__(model.hf_config, tokenizer, adapter)
        self.model_name, self.dtype_name = model.served_model_name, str(model.dtype)
        eos_token_id = model.try_get_generation_config().get("eos_token_id")
        self.eos_token_ids = get_eos_token_ids(
            GenerationConfig(eos_token_id=eos_token_id), tokenizer
        )
        self.client = Client(launch)
        self.context_window = model.max_model_len  # vLLM may have fitted it to the memory.
        try:
            self_test = run_self_test(
                self.client, compute_adapter_digest(launch.adapter), len(adapter.overlays)
            )
            self.client.submit(self_test).result()
            # The weight files match the adapter, but quantising at load time changes the model.
            variant_digest = f"vllm:{model.quantization}" if model.quantization else None
            self.composition_check = CompositionCheck(adapter, variant_digest)
            validate_protection(launch.adapter, self.batch, self.model_name, variant_digest)
        except BaseException:
            self.close()
            raise

    @classmethod
    def load(
        cls,
        model: str | PathLike[str],
        adapter: AdapterSource | None = None,
        dtype: str | torch.dtype | None = None,
        vllm_arguments: Sequence[str] = (),
    ) -> VllmEngine:
        """Start vLLM, and return once every replica has shown that it applies marks.

        Args:
            model: A Hugging Face name or a directory.
            adapter: As for `Guard.local`. By default, the bundled one for this model.
            dtype: By default vLLM's choice.
            vllm_arguments: Engine options as `vllm serve` takes them, as a list.

        Returns:
            The running engine.

        Raises:
            MissingExtraError: If vLLM is not installed, or has no build for this Python.
            InputError: If `vllm_arguments` is invalid.
            ModelError: If vLLM cannot start, or a setting could lose or misapply marks.
            AdapterError: If the adapter is incompatible with the model or has no effect.
            UnprotectedError: If the adapter does not protect the model.
        """
        validate_python_version()
        with require_extra("vllm"):
            from overlay_guard.engines.vllm.launcher import prepare_launch

        launch = prepare_launch(model, adapter, dtype, vllm_arguments)
        if launch.arguments.headless:
            raise InputError(
                "A --headless node takes no requests. Start it with `overlay-guard serve`."
            )
        return cls(launch)

    @property
    def is_alive(self) -> bool:
        return self.client.is_alive

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        texts: SimpleQueue[str | None] = SimpleQueue()
        state = self._create_state(request)
        future = self._submit(request, state, texts.put)
        try:
            while (text := texts.get()) is not None:
                yield Chunk(text)
            yield Chunk("", self._get_reply(state, future))
        finally:
            future.cancel()

    async def astream(
        self, request: Request, on_prompt: Callable[[Rendered], object] | None = None
    ) -> AsyncGenerator[Chunk, None]:
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        state = await asyncio.to_thread(self._create_state, request)
        if on_prompt:
            on_prompt(state.prompt)
        future = self._submit(
            request, state, lambda text: loop.call_soon_threadsafe(texts.put_nowait, text)
        )
        try:
            while (text := await texts.get()) is not None:
                yield Chunk(text)
            yield Chunk("", await asyncio.to_thread(self._get_reply, state, future))
        finally:
            future.cancel()

    def batch(self, requests: Sequence[Request]) -> list[Reply]:
        states, futures = [self._create_state(request) for request in requests], []
        try:
            for request, state in zip(requests, states, strict=True):
                futures.append(self._submit(request, state, lambda text: None))
            return [self._get_reply(*pair) for pair in zip(states, futures, strict=True)]
        finally:
            for future in futures:
                future.cancel()

    def close(self) -> None:
        self.client.close()

    def _create_state(self, request: Request) -> GenerationState:
        return self.create_generation_state(request, self.render_and_validate(request))

    def _submit(
        self, request: Request, state: GenerationState, on_text: Callable[[str | None], object]
    ) -> Future[None]:
        """`on_text` gets each step's text, then None. Cancelling the future aborts the request."""
        future = self.client.submit(
            generate_completion(
                self.client, request, state, self.eos_token_ids, lambda: on_text(state.release())
            )
        )
        future.add_done_callback(lambda _: on_text(None))
        return future

    def _get_reply(self, state: GenerationState, future: Future[None]) -> Reply:
        try:
            future.result()
        except CancelledError:
            raise ModelError("The engine was closed during generation. Load another.") from None
        return state.reply(self.adapter_config.name)
