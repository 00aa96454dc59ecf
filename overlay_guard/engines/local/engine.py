"""`LocalEngine`: renders and validates requests, and runs them on a worker thread."""

from __future__ import annotations

import asyncio
import hashlib
import warnings
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from os import PathLike
from queue import SimpleQueue
from uuid import uuid4

import torch
import transformers
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.engines.loading import load_model_tokenizer
from overlay_guard.engines.local.block_manager import CacheSaltProvider
from overlay_guard.engines.local.continuous_batching import ContinuousBatcher
from overlay_guard.engines.local.cpu_loading import create_cpu_runner, load_for_inference
from overlay_guard.engines.local.interfaces import Batcher, Runner
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.engines.local.model_runner import ModelRunner, has_fixed_positions
from overlay_guard.engines.local.self_test import run_self_test
from overlay_guard.engines.local.sequence import Event, SequenceState
from overlay_guard.engines.local.static_batching import StaticBatcher
from overlay_guard.engines.local.worker import Worker, release_compute_threads
from overlay_guard.engines.model import ModelEngine, get_eos_token_ids
from overlay_guard.errors import ModelError
from overlay_guard.overlays import Adapter, AdapterSource, OverlaidModel, load_adapter
from overlay_guard.overlays.base_model import compute_fingerprint
from overlay_guard.overlays.composition_check import CompositionCheck
from overlay_guard.overlays.detector import score_spans
from overlay_guard.overlays.protection_check import validate_protection
from overlay_guard.overlays.variants import compute_variant_digest, match_adapter
from overlay_guard.rendering import Rendered
from overlay_guard.reply import Chunk, Reply
from overlay_guard.request import Request

TESTED_RELEASE = "5.27"
"""The tested transformers release. With another, the engine tests itself as it loads."""
TESTED_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma2"),
    *("gemma3_text", "gpt_oss", "granite", "granitemoehybrid", "phi3", "smollm3"),
)


def create_runner(overlaid: OverlaidModel, checkpoint: MappedCheckpoint | None) -> Runner | None:
    """Return the fastest runner that supports `overlaid`, or `None` if it needs static batches."""
    if cpu_runner := create_cpu_runner(overlaid, checkpoint):
        return cpu_runner
    runner = ModelRunner.try_create(overlaid, checkpoint)
    if runner is None or not supports_triton(overlaid.model):
        return runner
    try:
        from overlay_guard.engines.local.cuda_runner import CudaRunner

        return CudaRunner.try_create(overlaid) or runner
    except Exception as error:  # Triton needs a C compiler, for instance.
        warnings.warn(
            f"The CUDA kernels do not work for {overlaid.model.config.model_type} on this machine "
            f"({error!r:.200}), so slower PyTorch operations are used.",
            RuntimeWarning,
            stacklevel=2,
        )
        return runner


def supports_triton(model: PreTrainedModel) -> bool:
    """Return whether `model` has a 16-bit dtype, on an NVIDIA GPU that Triton supports."""
    return (
        model.device.type == "cuda"
        and model.dtype in (torch.bfloat16, torch.float16)
        and torch.version.hip is None
        and torch.cuda.get_device_capability(model.device) >= (8, 0)
    )


def create_batcher(overlaid: OverlaidModel, runner: Runner | None, context_window: int) -> Batcher:
    """Return a continuous batcher if possible, else a static one.

    An untested model type or transformers release must first pass `run_self_test`.

    Raises:
        ModelError: If no batcher reproduces the model's logits.
    """
    version, model_type = transformers.__version__, overlaid.model.config.model_type
    is_tested = version.startswith(f"{TESTED_RELEASE}.")
    remedy = "" if is_tested else f" Run `pip install 'transformers=={TESTED_RELEASE}.*'`."
    batcher: Batcher
    if runner:
        try:
            batcher = ContinuousBatcher(runner, context_window)
            if not is_tested or model_type not in TESTED_MODEL_TYPES:
                run_self_test(batcher, overlaid, context_window)
            return batcher
        except Exception as error:
            warnings.warn(
                f"Continuous batching does not work for {model_type} with transformers {version} "
                f"({error!r:.200}), so slower, padded batches are used.{remedy}",
                RuntimeWarning,
                stacklevel=2,
            )
    overlaid.validate_forward()
    batcher = StaticBatcher(overlaid, has_fixed_positions(overlaid.model))
    if not is_tested:
        try:
            run_self_test(batcher, overlaid, context_window)
        except Exception as error:
            raise ModelError(
                f"The engine cannot run {model_type} with transformers {version} "
                f"({error!r:.200}).{remedy}"
            ) from error
    return batcher


_MAX_SUBMITTED = 128
"""The most requests of one batch that are queued at once, so that other callers do not starve."""
_DIGESTED_OPTIONS = {"max_tokens", "stop", "tool_choice", "response_format"}
_LATER_OPTIONS = {"presence_penalty", "frequency_penalty", "logit_bias", "allowed_tools"}


class LocalEngine(ModelEngine):
    """Runs a transformers model with continuous batching and a prefix cache.

    Use `load`, which also validates that the adapter protects the model. The constructor accepts
    any adapter for these weights, such as one that is about to be trained.

    Args:
        model: The frozen model.
        tokenizer: Its tokenizer.
        adapter: The adapter to apply at marked tokens.
        runner: A paged runner for `model` and `adapter`. By default, one is created if possible.
        variant_digest: Identifies the weights, if `model` is a variant of the adapter's base model.

    Raises:
        AdapterError: If `adapter` was trained for other weights.
        ModelError: If the model cannot be run.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        adapter: Adapter,
        runner: Runner | None = None,
        variant_digest: str | None = None,
    ) -> None:
        super().__init__(model.config, tokenizer, adapter.config)
        self.composition_check = CompositionCheck(adapter.config, variant_digest)
        self._variant_digest = variant_digest
        self.overlaid = (
            runner.original
            if runner
            else OverlaidModel(model, adapter, probe=False, validate_weights=not variant_digest)
        )
        runner = runner or create_runner(self.overlaid, None)
        self._worker = Worker(create_batcher(self.overlaid, runner, self.context_window))
        release_compute_threads()
        self._salt_provider = CacheSaltProvider(self.overlaid)
        self.eos_token_ids = get_eos_token_ids(model.generation_config, tokenizer)
        # Stored completion caches key formats 1 and 2 by their weights. Unsaved ones have no key.
        config = adapter.config
        adapter_key = config.digest if config.format_version >= 3 else config.weights_sha256
        self._adapter_key = adapter_key or uuid4()

    @classmethod
    def load(
        cls,
        model: str | PathLike[str] | PreTrainedModel,
        adapter: AdapterSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
    ) -> LocalEngine:
        """Load a model and an adapter, and validate that the adapter protects the model.

        The arguments are those of `Guard.local`.

        Raises:
            AdapterError: If the adapter cannot be loaded, or was trained for an unrelated model.
            InputError: If `model`, `device` or `dtype` is invalid.
            ModelError: If the model cannot be loaded or run.
            UnprotectedError: If the adapter fails `validate_protection`.
        """
        requested = None if adapter is None else load_adapter(adapter)
        loaded_model, checkpoint = load_for_inference(model, device, dtype)
        with ThreadPoolExecutor(1) as pool:  # Packing takes about as long as loading a tokenizer.
            future = pool.submit(lambda: tokenizer or load_model_tokenizer(model, loaded_model))
            samples = checkpoint.fingerprint if checkpoint else compute_fingerprint(loaded_model)
            matched, is_variant = match_adapter(loaded_model, samples, requested)
            variant_digest = (
                compute_variant_digest(loaded_model, future.result().chat_template)
                if is_variant
                else None
            )
            overlaid = OverlaidModel(loaded_model, matched, probe=False, validate_weights=False)
            runner = create_runner(overlaid, checkpoint)
        engine = cls(loaded_model, future.result(), matched, runner, variant_digest)
        with closing(engine):  # This drops the probes' cached prefixes.
            validate_protection(matched, engine.batch, engine.model_name, variant_digest)
        return engine

    def digest(self, request: Request, prompt: Rendered | None = None) -> str:
        """Return a cache key for the greedy completion. Unmarked prompts ignore the adapter."""
        prompt, config = prompt or self.render_and_validate(request), self.overlaid.adapter.config
        adapter = self._adapter_key if prompt.marked_tokens else None
        base = (self._variant_digest or config.fingerprint, self.overlaid.model.dtype)
        options = request.options.model_dump(include=_DIGESTED_OPTIONS)
        # Options added later count only when set, so that stored cache keys stay valid.
        options |= request.options.model_dump(include=_LATER_OPTIONS, exclude_defaults=True)
        key = (base, adapter, prompt.token_ids, prompt.marks, options)
        return hashlib.sha256(repr(key).encode()).hexdigest()

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        events: SimpleQueue[Event] = SimpleQueue()
        sequence = self._create_streaming_sequence(request, events.put)
        with self._submit_sequences(sequence):
            while isinstance(event := events.get(), str):
                yield Chunk(event)
        yield Chunk("", self._build_reply(sequence, event))

    async def astream(
        self, request: Request, on_prompt: Callable[[Rendered], object] | None = None
    ) -> AsyncGenerator[Chunk, None]:
        events: asyncio.Queue[Event] = asyncio.Queue()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        sequence = await asyncio.to_thread(
            self._create_streaming_sequence,
            request,
            lambda event: call_soon(events.put_nowait, event),
        )
        if on_prompt:
            on_prompt(sequence.generation.prompt)
        with self._submit_sequences(sequence):
            while isinstance(event := await events.get(), str):
                yield Chunk(event)
        # Scoring many spans or validating JSON would block the event loop.
        yield Chunk("", await asyncio.to_thread(self._build_reply, sequence, event))

    def batch(
        self,
        requests: Sequence[Request],
        prompts: Sequence[Rendered] | None = None,
        on_answer: Callable[[], object] = lambda: None,
    ) -> list[Reply]:
        """Complete `requests` together, and return their replies in order.

        Args:
            requests: The requests to complete.
            prompts: The results of `render_and_validate`, if the caller already has them.
            on_answer: Called each time a request finishes.

        Raises:
            OverlayGuardError: The first failure. The other requests are cancelled.
        """
        events: SimpleQueue[Event] = SimpleQueue()
        salts = {
            scope: self._salt_provider.get_salt(scope)
            for scope in {r.cache_scope for r in requests}
        }
        sequences = [
            SequenceState(
                self.create_generation_state(request, prompt),
                salts[request.cache_scope],
                events.put,
                is_streaming=False,
            )
            for request, prompt in zip(
                requests, prompts or map(self.render_and_validate, requests), strict=True
            )
        ]
        # Longest first, so that the batch stays full to the end.
        queue = sorted(sequences, key=lambda sequence: -len(sequence.token_ids))
        with self._submit_sequences(*queue):
            for next_index in range(_MAX_SUBMITTED, _MAX_SUBMITTED + len(sequences)):
                if isinstance(failure := events.get(), BaseException):
                    raise failure
                self._worker.submit(queue[next_index : next_index + 1])
                on_answer()
        return [self._build_reply(sequence, None) for sequence in sequences]

    def close(self) -> None:
        """Fail unfinished requests, end the thread and drop the cache. The engine stays usable."""
        self._worker.close()

    def _create_streaming_sequence(
        self, request: Request, on_event: Callable[[Event], object]
    ) -> SequenceState:
        answer = self.create_generation_state(request, self.render_and_validate(request))
        return SequenceState(
            answer, self._salt_provider.get_salt(request.cache_scope), on_event, is_streaming=True
        )

    @contextmanager
    def _submit_sequences(self, *sequences: SequenceState) -> Iterator[None]:
        """Submit the first `_MAX_SUBMITTED` sequences, and cancel all of them on exit."""
        try:
            self._worker.submit(sequences[:_MAX_SUBMITTED])
            yield
        finally:
            for sequence in sequences:
                sequence.is_finished = True

    def _build_reply(self, sequence: SequenceState, failure: BaseException | None) -> Reply:
        if failure:
            raise failure
        reply = sequence.generation.reply(self.adapter_config.name)
        detector, prompt = self.adapter_config.detector, sequence.generation.prompt
        if detector is None or sequence.injection_logits is None or not prompt.spans:
            return reply
        spans = score_spans(
            prompt.spans,
            prompt.get_span_token_offsets(),
            sequence.injection_logits,
            detector.window,
        )
        return replace(reply, provenance=replace(reply.provenance, spans=spans))
