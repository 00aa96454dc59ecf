"""Llama-style decoder layers and the `code_free` residual delta, in fewer tensor operations.

On a CPU, a small model's decoding step spends as long on dispatch as on reading weights.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from overlay_guard.engines.local.attention.metadata import AttentionMetadata
from overlay_guard.engines.local.kv_cache import get_key_dtype
from overlay_guard.engines.local.layer_weights import FUSED_MODEL_TYPES, LayerWeights, NormWeights
from overlay_guard.engines.local.linear import MappedCheckpoint, PackedLinear, create_projection
from overlay_guard.overlays import Adapter
from overlay_guard.overlays.base_model import get_decoder_layers
from overlay_guard.overlays.detector import Activations
from overlay_guard.overlays.layers import NORM_EPSILON, GatedMLP
from overlay_guard.overlays.model import DeltaFunction, create_delta_function

_ZERO = torch.zeros((), device="cpu")


def fuse_layers(model_copy: PreTrainedModel, checkpoint: MappedCheckpoint | None) -> None:
    """Replace the `forward` of each unmodified, supported decoder layer of `model_copy`."""
    if (model_type := model_copy.config.model_type) not in FUSED_MODEL_TYPES:
        return
    # The largest matrix comes first, as packing briefly holds two copies of it.
    if type(head := model_copy.get_output_embeddings()) is nn.Linear:
        vars(head)["forward"] = create_projection(checkpoint, head)
    for index, layer in enumerate(get_decoder_layers(model_copy)):
        if weights := LayerWeights.from_layer(layer, model_type):
            vars(layer)["forward"] = _FusedLayer(weights, index, model_type, checkpoint)


class _FusedLayer:
    def __init__(
        self, layer: LayerWeights, index: int, model_type: str, checkpoint: MappedCheckpoint | None
    ) -> None:
        self._residual_multiplier, self._uses_rope = layer.residual_multiplier, layer.uses_rope
        self._index, self._head_size, self._scale = index, layer.head_size, layer.attention_scale
        self._num_heads, self._num_key_heads = layer.num_heads, layer.num_key_heads
        self._factors = torch.ones(2, 1, self._num_heads + self._num_key_heads, self._head_size)
        self._factors[:, :, : self._num_heads] *= self._scale
        self._factors[1, ..., : self._head_size // 2] *= -1
        self._norms = (layer.input_norm, layer.post_attention_norm)
        self._head_norms = layer.head_norms
        # A bias or a gain on the keys can put scores in the thousands, as Qwen2's bias does.
        self._has_small_scores = model_type in ("llama", "mistral") and layer.qkv[1].bias is None
        self._qkv = create_projection(checkpoint, *layer.qkv)
        self._out = create_projection(checkpoint, layer.output)
        self._gate_up = create_projection(checkpoint, *layer.gate_up)
        self._down = create_projection(checkpoint, layer.down)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor] | None,
        attention_metadata: AttentionMetadata,
        **_: Any,
    ) -> torch.Tensor:
        hidden, sizes = hidden_states[0], (self._num_heads, self._num_key_heads)
        norm = _rms_norm_low_overhead if attention_metadata.is_overhead_bound else _rms_norm
        heads = self._qkv(norm(hidden, self._norms[0])).view(len(hidden), -1, self._head_size)
        query_key, value = heads.split_with_sizes((sum(sizes), sizes[1]), 1)
        if self._head_norms:
            parts = zip(query_key.split_with_sizes(sizes, 1), self._head_norms, strict=True)
            query_key = torch.cat([norm(*module) for module in parts], dim=1)
        query_key, scale = (
            query_key.to(get_key_dtype(query_key, self._has_small_scores)),
            self._scale,
        )
        if self._uses_rope and position_embeddings:
            cos, sin = attention_metadata.rotary_factors = (
                attention_metadata.rotary_factors
                or self._compute_rotary_factors(*position_embeddings)
            )
            query_key = query_key.roll(self._head_size // 2, -1).mul_(sin).addcmul_(query_key, cos)
            scale = 1  # The rotary factors include it.
        query, key = query_key.split_with_sizes(sizes, 1)
        attention_output = attention_metadata.attend(self._index, query, key, value, scale=scale)
        hidden = self._add_residual(hidden, self._out(attention_output.flatten(1)))
        gate, up = self._gate_up(norm(hidden, self._norms[1])).chunk(2, dim=1)
        return self._add_residual(hidden, self._down(functional.silu(gate).mul_(up)))[None]

    def _add_residual(self, hidden: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        return torch.add(hidden, output, alpha=self._residual_multiplier)

    def _compute_rotary_factors(
        self, cos: torch.Tensor, sin: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return cos and sin [token, head, feature], multiplied by the queries' scale."""
        stacked = torch.stack([cos[0, :, None], sin[0, :, None]]).to(
            get_key_dtype(cos, self._has_small_scores)
        )
        cos, sin = (stacked * self._factors.to(stacked.device, non_blocking=True)).to(stacked.dtype)
        return cos, sin


def _rms_norm(x: torch.Tensor, norm: NormWeights) -> torch.Tensor:
    return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.epsilon)


def _rms_norm_low_overhead(x: torch.Tensor, norm: NormWeights) -> torch.Tensor:
    """Use `layer_norm`, which equals an RMS norm at mean 0 and takes one CPU kernel, not eight."""
    size, epsilon = x.shape[-1], norm.epsilon
    if x.numel() == size:  # A single row's scale is a scalar.
        length = torch.linalg.vector_norm(x, dtype=torch.float32).item()
        return torch.addcmul(_ZERO, x, norm.weight, value=(length**2 / size + epsilon) ** -0.5)
    normed = torch.layer_norm(torch.cat((x, x.neg()), -1), (2 * size,), None, None, epsilon)
    return normed.narrow(-1, 0, size).mul(norm.weight)


def get_frozen_mlp_weights(adapter: Adapter) -> tuple[dict[int, list[torch.Tensor]], object]:
    """Return each layer's gate, input and output matrix, and a value that changes when they do.

    There are none unless the architecture is `code_free` and the adapter is not in training.
    """
    mlps = {layer: adapter.at(layer) for layer in adapter.config.layers}
    weights: dict[int, list[torch.Tensor]] = {
        layer: [mlp.w_gate.weight, mlp.w_in.weight, mlp.w_out.weight]
        for layer, mlp in mlps.items()
        if type(mlp) is GatedMLP
    }
    all_weights = [weight for layer_weights in weights.values() for weight in layer_weights]
    if len(weights) < len(mlps) or any(weight.requires_grad for weight in all_weights):
        return {}, None
    return weights, [(w.data_ptr(), w.is_inference() or w._version) for w in all_weights]


class PackedDeltaFactory:
    """A `DeltaFunctionFactory` with packed weights, for bfloat16 states on a CPU.

    Other architectures than `code_free`, and adapters in training, use the adapter's own modules.
    """

    def __init__(self) -> None:
        self._version: object = None
        self._matrices: dict[int, tuple[PackedLinear, PackedLinear]] = {}

    def __call__(
        self, adapter: Adapter, marks: torch.Tensor, activations: Activations | None = None
    ) -> DeltaFunction:
        fallback = create_delta_function(adapter, marks, activations)
        if not self._update_packed_weights(adapter):
            return fallback
        # An RMS norm divides by hypot(length, floor) / root. An unmarked row is scaled to zero.
        root = adapter.config.hidden_size**0.5
        gains = (marks[:, None] != 0) * root
        floor = torch.tensor(root * NORM_EPSILON**0.5, dtype=torch.bfloat16)
        scale, width = torch.empty_like(gains, dtype=torch.bfloat16), adapter.config.width

        def apply_delta(layer: int, states: torch.Tensor) -> torch.Tensor:
            if states.dtype != torch.bfloat16:  # Some models keep their stream in float32.
                return fallback(layer, states)
            read, write = self._matrices[layer]
            length = torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(floor)
            stacked = read(states).mul_(torch.div(gains, length, out=scale))
            # SiLU is faster over whole rows than over their first halves.
            gated = functional.silu(stacked)[:, :width] * stacked[:, width:]
            if activations is not None:
                activations[layer] = gated
            return write.added_to(states, gated)

        return apply_delta

    def _update_packed_weights(self, adapter: Adapter) -> bool:
        """Repack the weights if they changed, and return whether `adapter` can be packed."""
        weights, version = get_frozen_mlp_weights(adapter)
        if not weights:
            return False
        if version != self._version:
            self._matrices = {
                layer: (
                    PackedLinear(torch.cat(inputs).bfloat16(), None),
                    PackedLinear(out.bfloat16(), None),
                )
                for layer, (*inputs, out) in weights.items()
            }
            self._version = version
        return True
