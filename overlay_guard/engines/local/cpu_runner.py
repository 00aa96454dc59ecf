"""Runs a Llama-style model with the kernels of `cpu_kernels`. Importing this imports Numba."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from overlay_guard.engines.local.cpu_kernels import attention, decoder, matrix
from overlay_guard.engines.local.cpu_kernels.parallel import (
    allocate_aligned,
    create_record,
    load_openmp,
)
from overlay_guard.engines.local.cpu_kernels.simd import LANES
from overlay_guard.engines.local.cpu_kernels.tasks import COUNTER_WORDS
from overlay_guard.engines.local.cpu_kernels.tiles import NARROW_ROWS
from overlay_guard.engines.local.fused_layers import get_frozen_mlp_weights
from overlay_guard.engines.local.kv_cache import (
    BLOCK_SIZE,
    InjectionLogitStore,
    KVCacheFullError,
    ScheduledTokens,
)
from overlay_guard.engines.local.layer_weights import LayerWeights, ModelWeights, NormWeights
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.engines.local.model_runner import (
    ModelRunner,
    get_sliding_windows,
    has_fixed_positions,
)
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.detector import Activations
from overlay_guard.overlays.layers import NORM_EPSILON

_FULL_WINDOW = 2**62


class CpuKVCache(InjectionLogitStore):
    """float16 blocks of `block_size` values. Each is allocated when it is first needed."""

    def __init__(self, block_size: int) -> None:
        super().__init__()
        self._block_size = block_size
        self._blocks: dict[int, NDArray[np.float16]] = {}
        self._addresses: dict[int, int] = {}

    def get_addresses(self, run: ScheduledTokens) -> list[int]:
        """Return the addresses of the blocks that hold the tokens up to the end of `run`.

        Raises:
            KVCacheFullError: If a block cannot be allocated.
        """
        count = -(-(run.start + run.length) // BLOCK_SIZE)
        block_ids = [run.block_table[index] for index in range(count)]
        try:
            for block_id in set(block_ids) - self._addresses.keys():
                block = self._blocks[block_id] = allocate_aligned(self._block_size, np.float16)
                self._addresses[block_id] = block.ctypes.data
        except MemoryError as error:
            raise KVCacheFullError.from_block_count(len(self._blocks) + 1) from error
        return [self._addresses[block_id] for block_id in block_ids]


class CpuRunner:
    """Runs one step of continuous batching, on packed copies of the weights in `checkpoint`.

    The model's own tensors stay unread, so the copies are the only resident weights. Later changes
    to the model, and hooks on it, have no effect.

    Args:
        overlaid: A model that `supports` accepts, and its adapter.
        checkpoint: The model's files.

    Raises:
        SparseMatrixError: If a matrix cannot be packed.
    """

    is_on_cpu = True
    kv_itemsize = 2
    max_running_tokens = ModelRunner.max_running_tokens

    def __init__(self, overlaid: OverlaidModel, checkpoint: MappedCheckpoint) -> None:
        weights = ModelWeights.from_model(overlaid.model)
        assert weights is not None
        self.original, self._weights, self._checkpoint = overlaid, weights, checkpoint
        # A core multiplies two rows in the time that it reads a weight, and cores share bandwidth.
        self.memory_bound_rows = max(NARROW_ROWS, torch.get_num_threads())
        self.has_detector = overlaid.adapter.detector is not None
        self._referenced: list[object] = []
        """Owns the memory whose addresses are in records."""
        # The largest matrix comes first, as its file pages are resident while it is packed.
        head = self._pack_weights(weights.head)
        is_tied = weights.embedding.weight is weights.head.weight
        embedding = head if is_tied else self._pack_weights(weights.embedding)
        first = weights.layers[0]
        self._head_size, self._key_head_count = first.head_size, first.num_key_heads
        self._group_size = first.num_heads // first.num_key_heads
        self._layer_block_size = 2 * self._key_head_count * BLOCK_SIZE * self._head_size
        windows = get_sliding_windows(overlaid.model.config)
        self._layers = np.array(
            [self._describe_layer(i, x, windows[i]) for i, x in enumerate(weights.layers)]
        )
        self._counters = allocate_aligned(COUNTER_WORDS, np.int64)
        self._step = create_record(
            decoder.STEP,
            counters=self._counters.ctypes.data,
            layers=self._layers.ctypes.data,
            layer_count=len(self._layers),
            embedding=embedding,
            embedding_multiplier=weights.embedding_multiplier,
            delta_norm=self._create_norm(torch.ones(weights.head.in_features), NORM_EPSILON),
            final_norm=self._describe_norm(weights.final_norm, 1 / weights.logits_divisor),
            head=head,
        )
        self._buffers: dict[str, NDArray[np.float32]] = {}
        self._adapter_matrices: list[tuple[matrix.PackedMatrix, matrix.PackedMatrix]] = []
        self._adapter_version: object = None
        self._row_capacity = self._thread_capacity = 0
        self._run_stages = decoder.compile_decoder()

    @staticmethod
    def supports(model: Any, checkpoint: MappedCheckpoint) -> bool:
        """Return whether the kernels can run `model` from `checkpoint`."""
        weights = ModelWeights.from_model(model)
        return (
            weights is not None
            and load_openmp() is not None
            and has_fixed_positions(model)
            and checkpoint.contains(*model.parameters())
            and weights.head.out_features == weights.embedding.num_embeddings
            and weights.head.in_features % LANES == 0
            and all(
                layer.head_size % (2 * LANES) == 0 and layer.down.in_features % LANES == 0
                for layer in weights.layers
            )
            and (
                weights.rotary_embedding is None
                or 2 * weights.rotary_embedding.get_buffer("inv_freq").numel()
                == weights.layers[0].head_size
            )
        )

    def create_kv_cache(self) -> CpuKVCache:
        """Return an empty cache."""
        return CpuKVCache(len(self._layers) * self._layer_block_size)

    def __call__(
        self,
        kv_cache: CpuKVCache,
        runs: Sequence[ScheduledTokens],
        token_ids: Sequence[int],
        marks: Sequence[int],
        output_indices: Sequence[int],
    ) -> torch.Tensor:
        """Add the tokens of `runs` to `kv_cache`, and return the logits at `output_indices`.

        Raises:
            IndexError: If a token id or an output index is out of range.
            KVCacheFullError: If there is no memory for a block.
        """
        vocabulary_size, lengths = self._weights.head.out_features, [run.length for run in runs]
        if not 0 <= min(token_ids) <= max(token_ids) < vocabulary_size:
            raise IndexError(f"token_ids must be in range(vocab_size={vocabulary_size}).")
        tables = [np.array(kv_cache.get_addresses(run), np.int64) for run in runs]
        rows = np.empty(len(token_ids), decoder.ROW)
        rows["token_id"], rows["mark"] = token_ids, marks
        rows["position"] = np.concatenate([np.arange(r.start, r.start + r.length) for r in runs])
        rows["block_table"] = np.repeat([table.ctypes.data for table in tables], lengths)
        # The rows that need logits come first, so that the last layer can skip the others.
        is_unused = np.ones(len(rows), bool)
        is_unused[list(output_indices)] = False
        order, output_count = is_unused.argsort(stable=True), len(rows) - int(is_unused.sum())
        rows, row_indices = rows[order], order.argsort()
        tile_starts = self._split_tiles(rows, output_count)
        stride = int(self._step["head"]["output_stride"])
        logits = torch.empty(
            output_count + matrix.ROW_PADDING, stride, dtype=torch.float32, device="cpu"
        )
        cos, sin = self._compute_rotation(rows["position"])
        self._reserve_buffers(len(rows))
        for name, value in {
            "rows": rows.ctypes.data,
            "row_count": len(rows),
            "output_count": output_count,
            "tile_starts": tile_starts.ctypes.data,
            "tile_count": len(tile_starts) - 1,
            "output_tile_count": tile_starts.searchsorted(output_count),
            "cos": cos.data_ptr(),
            "sin": sin.data_ptr(),
            "logits": logits.data_ptr(),
        }.items():
            self._step[name] = value
        injection_logits = self._run_layers(torch.from_numpy(rows["mark"].copy()))
        if injection_logits is not None:
            kv_cache.write_injection_logits(runs, injection_logits.numpy(force=True)[row_indices])
        output_rows = row_indices[list(output_indices)].tolist()
        is_ordered = output_rows == list(range(output_count))
        return logits[slice(output_count) if is_ordered else output_rows, :vocabulary_size]

    def _run_layers(self, marks: torch.Tensor) -> torch.Tensor | None:
        """Run all stages with the adapter at `marks`, and return any injection logits."""
        adapter, has_marks = self.original.adapter, bool(marks.any())
        activations: Activations = {}
        stage, self._step["activations"] = 0, 0
        self._step["applies_delta"] = is_packed = has_marks and self._update_packed_adapter()
        if is_packed and adapter.detector:
            shape = (len(marks), len(self._layers), adapter.config.width)
            joined = torch.empty(shape, dtype=torch.float32, device="cpu")
            self._step["activations"] = joined.data_ptr()
            self._step["activation_stride"] = joined.stride(0)
            activations = dict(enumerate(joined.unbind(1)))
        elif has_marks and not is_packed:  # The adapter's own modules run between the stages.
            size = self._weights.head.in_features
            hidden = torch.from_numpy(self._buffers["hidden"][: len(marks) * size]).view(-1, size)
            for layer in sorted(adapter.config.layers):
                self._run_stage_range(stage, stage := layer + 1)
                hidden += adapter(layer, hidden, marks, activations).detach()
        self._run_stage_range(stage, len(self._layers) + 1)
        if not has_marks or adapter.detector is None:
            return None
        return torch.where(marks & 1 != 0, adapter.detector(activations), 0)

    def _update_packed_adapter(self) -> bool:
        """Repack the adapter if it changed, and return whether the kernels can apply it."""
        weights, version = get_frozen_mlp_weights(self.original.adapter)
        if version != self._adapter_version:
            self._adapter_matrices, width = [], self.original.adapter.config.width
            is_bfloat16 = all(w.dtype == torch.bfloat16 for each in weights.values() for w in each)
            shape = (self._weights.head.in_features, width)
            has_shape = all(output.shape == shape for *_, output in weights.values())
            if is_bfloat16 and has_shape and width % LANES == 0:
                with suppress(matrix.SparseMatrixError):
                    self._adapter_matrices = [
                        (matrix.PackedMatrix(inputs), matrix.PackedMatrix([output]))
                        for *inputs, output in weights.values()
                    ]
            for index, (inputs, output) in zip(weights, self._adapter_matrices, strict=False):
                layer = self._layers[index]
                layer["delta_in"], layer["delta_out"] = inputs.record, output.record
                layer["activation_offset"] = index * width
            self._adapter_version = version
        return bool(self._adapter_matrices)

    def _run_stage_range(self, first: int, end: int) -> None:
        self._step["first_stage"], self._step["end_stage"] = first, end
        self._counters.fill(0)
        self._run_stages(self._step, self._thread_capacity)

    def _split_tiles(self, rows: NDArray[np.void], output_count: int) -> NDArray[np.int64]:
        """Return the boundaries of attention tiles: consecutive tokens of one sequence."""
        is_boundary = (np.diff(rows["position"]) != 1) | (np.diff(rows["block_table"]) != 0)
        boundaries = sorted(
            {0, output_count, len(rows), *(np.flatnonzero(is_boundary) + 1).tolist()}
        )
        size = attention.get_max_tile_tokens(self._group_size)
        starts = [row for start, end in pairwise(boundaries) for row in range(start, end, size)]
        return np.array([*starts, len(rows)], np.int64)

    def _compute_rotation(self, positions: NDArray[np.int64]) -> list[torch.Tensor]:
        """Return the float32 cosines and sines [token, feature]."""
        reference = torch.empty(0, dtype=torch.float32, device="cpu")
        if self._weights.rotary_embedding is None:
            return [reference, reference]
        factors = self._weights.rotary_embedding(
            reference, torch.from_numpy(positions.copy())[None]
        )
        return [factor.contiguous() for factor in factors]

    def _reserve_buffers(self, row_count: int) -> None:
        thread_count = torch.get_num_threads()
        if row_count <= self._row_capacity and thread_count == self._thread_capacity:
            return
        capacity = row_count + matrix.ROW_PADDING
        matrices = [self._layers[name] for name in ("qkv", "output", "gate_up", "down")]
        delta_stride = matrix.get_row_stride(2 * self.original.adapter.config.width)
        input_stride, output_stride = (
            max(delta_stride, *(each[name].max() for each in matrices))
            for name in ("input_stride", "output_stride")
        )
        query_stride = capacity * self._group_size * self._head_size
        scratch_stride = max(
            matrix.MATRIX_SCRATCH_FLOATS,
            attention.get_attention_scratch_floats(self._head_size, self._group_size),
        )
        sizes = {
            "hidden": capacity * self._weights.head.in_features,
            "inputs": capacity * input_stride,
            "outputs": capacity * output_stride,
            "queries": self._key_head_count * query_stride,
            "scratch": thread_count * scratch_stride,
        }
        self._buffers = {name: allocate_aligned(size, np.float32) for name, size in sizes.items()}
        for name, buffer in self._buffers.items():
            self._step[name] = buffer.ctypes.data
        self._step["query_stride"], self._step["scratch_stride"] = query_stride, 4 * scratch_stride
        self._row_capacity, self._thread_capacity = row_count, thread_count

    def _describe_layer(self, index: int, layer: LayerWeights, window: int | None) -> Any:
        head_norms = zip(("query_norm", "key_norm"), layer.head_norms or (), strict=False)
        return create_record(
            decoder.LAYER,
            attention=create_record(
                attention.ATTENTION,
                head_size=self._head_size,
                key_head_count=self._key_head_count,
                group_size=self._group_size,
                window=window or _FULL_WINDOW,
                cache_offset=index * self._layer_block_size,
            ),
            uses_rope=layer.uses_rope and self._weights.rotary_embedding is not None,
            attention_scale=layer.attention_scale,
            residual_multiplier=layer.residual_multiplier,
            input_norm=self._describe_norm(layer.input_norm),
            post_attention_norm=self._describe_norm(layer.post_attention_norm),
            qkv=self._pack_weights(*layer.qkv),
            output=self._pack_weights(layer.output),
            gate_up=self._pack_weights(*layer.gate_up),
            down=self._pack_weights(layer.down),
            **{name: self._describe_norm(norm) for name, norm in head_norms},
        )

    def _describe_norm(self, norm: NormWeights, scale: float = 1.0) -> NDArray[np.void]:
        gains = self._checkpoint.read_weight(norm.weight).float()
        return self._create_norm(gains * scale, norm.epsilon)

    def _create_norm(self, gains: torch.Tensor, epsilon: float) -> NDArray[np.void]:
        self._referenced.append(gains := gains.to("cpu", torch.float32))
        return create_record(decoder.NORM, weight=gains.data_ptr(), epsilon=epsilon)

    def _pack_weights(self, *modules: nn.Linear | nn.Embedding) -> NDArray[np.void]:
        read = self._checkpoint.read_weight
        biases = [read(bias) for x in modules if (bias := getattr(x, "bias", None)) is not None]
        packed = matrix.PackedMatrix(
            [read(module.weight) for module in modules], torch.cat(biases) if biases else None
        )
        self._referenced.append(packed)
        return packed.record
