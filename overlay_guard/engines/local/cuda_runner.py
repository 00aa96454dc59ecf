"""`CudaRunner`: replays CUDA graphs for decoding, and launches the same kernels for prompts."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from random import Random

import torch

from overlay_guard.engines.local.cuda_inputs import CudaKVCache, PackedStep
from overlay_guard.engines.local.cuda_model import CudaModel
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, ScheduledTokens
from overlay_guard.engines.local.layer_weights import ModelWeights
from overlay_guard.engines.local.model_runner import get_sliding_windows
from overlay_guard.engines.local.self_test import validate_logits
from overlay_guard.engines.local.speculative import MEMORY_BOUND_ROWS
from overlay_guard.errors import ModelError
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.model import copy_to_device

GRAPH_ROWS = (1, 4, 16, 32, 64)
"""The token counts that have a graph. Padding is nearly free, as decoding is memory-bound."""
_GRAPH_BUFFER_SIZE = 2**17
_MIN_RUNNING_TOKENS, _MAX_RUNNING_TOKENS = 4096, 2**18
_TOTAL_MEMORY_SHARE, _FREE_MEMORY_SHARE = 0.25, 0.5
"""The most that running requests' KV blocks may take of a GPU's memory, and of its free memory."""
_TEST_PROMPT_TOKENS = 200
"""Enough for several KV blocks, and for several iterations of the attention kernel's loop."""
_capture_lock = threading.Lock()
"""torch allows one capture at a time in a process."""


class CudaRunner:
    """A `Runner` for unmodified Llama-style models. On a CPU, it needs Triton's interpreter.

    Args:
        overlaid: The model and its adapter. Some matrices are merged in place.
        weights: The description of `overlaid.model`.
    """

    is_on_cpu = False
    kv_itemsize = 2

    def __init__(self, overlaid: OverlaidModel, weights: ModelWeights) -> None:
        self.original, self._weights = overlaid, weights
        self.has_detector = overlaid.adapter.detector is not None
        self._parameters = list(overlaid.model.parameters())
        self._slot_size = 2 * weights.layers[0].num_key_heads * weights.layers[0].head_size
        self._dtype, self._device = overlaid.model.dtype, overlaid.model.device
        self._load_model()
        self.memory_bound_rows = MEMORY_BOUND_ROWS
        self.max_running_tokens = self._compute_max_running_tokens()

    @classmethod
    def try_create(cls, overlaid: OverlaidModel) -> CudaRunner | None:
        """Return a runner that has passed `validate`, or `None` for an unsupported model.

        Raises:
            Exception: If a kernel cannot be compiled or captured, or `validate` fails.
        """
        weights = ModelWeights.from_model(overlaid.model)
        if weights is None:
            return None
        if any(weight.dtype != overlaid.model.dtype for weight in overlaid.model.parameters()):
            return None
        runner = cls(overlaid, weights)
        runner.validate()
        return runner

    def create_kv_cache(self) -> CudaKVCache:
        """Return an empty cache."""
        return CudaKVCache(len(self._weights.layers), self._slot_size, self._parameters[0])

    @torch.inference_mode()
    def __call__(
        self,
        kv_cache: CudaKVCache,
        runs: Sequence[ScheduledTokens],
        token_ids: Sequence[int],
        marks: Sequence[int],
        output_indices: Sequence[int],
    ) -> torch.Tensor:
        """Queue one step without waiting for the device. See `Runner`."""
        device, is_marked = self._device, any(marks)
        # A graph omits the adapter, and a prompt's last token can be marked and run alone.
        has_prompt = is_marked or any(run.is_prompt for run in runs)
        with torch.cuda.device(device.index if device.type == "cuda" else -1):
            if has_prompt and self._addresses != [p.data_ptr() for p in self._parameters]:
                self._load_model()  # A weight's `.data` was replaced.
            rows = next((rows for rows in GRAPH_ROWS if rows >= len(token_ids)), None)
            if rows and not has_prompt:
                step = PackedStep.from_runs(kv_cache, runs, token_ids, graph_rows=rows)
                if len(step.buffer) <= _GRAPH_BUFFER_SIZE:
                    self._copy_to_graph_buffer(step)
                    logits = self._graphs[rows]()
                    if list(output_indices) == list(range(len(output_indices))):
                        return logits[: len(output_indices)]
                    return logits[copy_to_device(torch.tensor(output_indices), device)]
            step = PackedStep.from_runs(
                *(kv_cache, runs, token_ids, marks if is_marked else (), output_indices),
                tile_tokens=self._model.tile_tokens,
            )
            inputs = step.create_views(copy_to_device(step.buffer, device))
            logits, injection_logits = self._model(inputs)
            if injection_logits is not None:
                kv_cache.write_injection_logits(inputs.slots, injection_logits)
            return logits

    @torch.inference_mode()
    def validate(self) -> None:
        """Compare a marked prompt, and then each graph, with the plain model.

        Raises:
            ModelError: If the logits or the injection logits differ by more than rounding.
        """
        overlaid, prompt_length = self.original, _TEST_PROMPT_TOKENS
        groups = [[prompt_length - 1, 1], [1] * 4, *([rows - 1] for rows in GRAPH_ROWS[1:])]
        length = sum(map(sum, groups))
        token_ids = Random(0).choices(range(self._weights.embedding.num_embeddings)[:200], k=length)
        all_overlays = 2 ** len(overlaid.adapter.config.overlays) - 1
        marks = [0] + [all_overlays] * (prompt_length - 1) + [0] * (length - prompt_length)
        expected, expected_scores = overlaid.forward_with_optional_detection(
            torch.tensor([token_ids]), torch.tensor([marks]), use_cache=False
        )
        kv_cache, table, end = self.create_kv_cache(), [*range(length // BLOCK_SIZE, -1, -1)], 0
        for group in groups:
            boundaries, outputs = list(accumulate(group, initial=end)), []
            for start, end in pairwise(boundaries):
                run = ScheduledTokens(table, start, end - start, start < prompt_length)
                inputs = (token_ids[start:end], marks[start:end], range(run.length))
                outputs.append(self(kv_cache, [run], *inputs).clone())
            actual = torch.cat(outputs)
            validate_logits(actual, expected[0, boundaries[0] : end], overlaid.model.dtype)
        if expected_scores is not None:
            scores = expected_scores[0, 1:prompt_length].cpu()
            error = (kv_cache.read_injection_logits(table, prompt_length)[1:] - scores).abs().mean()
            if not error <= 0.25 * scores.abs().mean():
                raise ModelError(f"its injection logits are off by {error:.2g}")

    def _load_model(self) -> None:
        """Merge the matrices, and capture the graphs."""
        model, adapter = self.original.model, self.original.adapter
        # The kernels receive the KV cache as an address, so they cannot check its dtype.
        if any((p.dtype, p.device) != (self._dtype, self._device) for p in self._parameters):
            raise ModelError(
                f"The model's weights are no longer all {self._dtype} on {self._device}. "
                "Create a new guard after converting or moving a model."
            )
        self._model = CudaModel(self._weights, get_sliding_windows(model.config), adapter)
        # A graph holds addresses, not references, so these prevent its tensors from being freed.
        self._captured = [tensor.detach() for tensor in (*self._parameters, *model.buffers())]
        with torch.inference_mode():
            buffer = torch.zeros(_GRAPH_BUFFER_SIZE, dtype=torch.int64, device=model.device)
            self._graph_buffer, kv_cache = buffer, self.create_kv_cache()
            self._graphs: dict[int, Callable[[], torch.Tensor]] = {}
            capture = _GraphCapture(model.device) if buffer.is_cuda else lambda function: function
            for rows in reversed(GRAPH_ROWS):  # The smaller graphs reuse the largest's memory.
                step = PackedStep.from_runs(kv_cache, [], [], graph_rows=rows)
                self._copy_to_graph_buffer(step)
                self._graphs[rows] = capture(partial(self._model.decode, step.create_views(buffer)))
        self._addresses = [parameter.data_ptr() for parameter in self._parameters]

    def _copy_to_graph_buffer(self, step: PackedStep) -> None:
        self._graph_buffer[: len(step.buffer)].copy_(step.buffer, non_blocking=True)

    def _compute_max_running_tokens(self) -> int:
        reference = self._parameters[0]
        if not reference.is_cuda:
            return _MAX_RUNNING_TOKENS
        free, total = torch.cuda.mem_get_info(reference.device)
        free += torch.cuda.memory_reserved(reference.device)
        free -= torch.cuda.memory_allocated(reference.device)
        memory = min(_TOTAL_MEMORY_SHARE * total, _FREE_MEMORY_SHARE * free)
        token_bytes = len(self._weights.layers) * self._slot_size * reference.element_size()
        return min(max(int(memory / token_bytes), _MIN_RUNNING_TOKENS), _MAX_RUNNING_TOKENS)


class _GraphCapture:
    """Captures graphs that share one memory pool, so each replay invalidates earlier results."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, function: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            function()  # Compiling a kernel or creating a cuBLAS handle cannot be captured.
            # `torch.cuda.graph` would synchronise the device and empty the allocator's cache.
            with _capture_lock, _pause_garbage_collection(), torch.cuda.stream(self._stream):
                with torch.inference_mode(False):  # This creates state that all graphs update.
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = function()
                finally:
                    graph.capture_end()

        def replay_graph() -> torch.Tensor:
            graph.replay()
            return output

        return replay_graph


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
