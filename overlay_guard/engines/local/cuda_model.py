"""The forward pass of a Llama-style model and its adapter, in Triton kernels and cuBLAS."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from overlay_guard.engines.local.attention.cuda import CudaAttention
from overlay_guard.engines.local.cuda_inputs import StepInputs
from overlay_guard.engines.local.cuda_kernels import (
    MAX_DELTA_WIDTH,
    FusedDelta,
    Projection,
    apply_gate,
    multiply_vector,
    normalize,
)
from overlay_guard.engines.local.layer_weights import LayerWeights, ModelWeights, NormWeights
from overlay_guard.overlays import Adapter
from overlay_guard.overlays.detector import Activations
from overlay_guard.overlays.layers import GatedMLP


class _Layer(NamedTuple):
    weights: LayerWeights
    attention: CudaAttention
    qkv: Projection
    output: Projection
    gate_up: Projection
    down: Projection


class CudaModel:
    """Shares the weights of a model, whose QKV and gate/up matrices it merges in place.

    Args:
        weights: The model's description.
        windows: Each layer's sliding window size, or `None` for full attention.
        adapter: The adapter, whose current weights each pass reads.
    """

    def __init__(
        self, weights: ModelWeights, windows: Sequence[int | None], adapter: Adapter
    ) -> None:
        self._weights, self._adapter = weights, adapter
        self._head = merge_projections([weights.head])
        self._layers = [
            _Layer(
                layer,
                CudaAttention(layer, index, window),
                *map(merge_projections, (layer.qkv, [layer.output], layer.gate_up, [layer.down])),
            )
            for index, (layer, window) in enumerate(zip(weights.layers, windows, strict=True))
        ]
        self.tile_tokens = self._layers[0].attention.tile_tokens

    def decode(self, inputs: StepInputs) -> torch.Tensor:
        """Return the logits of a step without marks."""
        return self(inputs)[0]

    def __call__(self, inputs: StepInputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the logits and, if there are marks and a detection head, the injection logits."""
        weights, adapter = self._weights, self._adapter
        states = functional.embedding(inputs.token_ids, weights.embedding.weight)
        if weights.embedding_multiplier != 1:
            states *= weights.embedding_multiplier
        angles = None
        if weights.rotary_embedding:
            cos, sin = weights.rotary_embedding(states, inputs.positions[None])
            angles = cos.contiguous(), sin.contiguous()
        activations: Activations = {}
        delta, width = None, adapter.config.width
        if len(inputs.marks):
            delta = FusedDelta(states, inputs.marks, width)
        is_vector = inputs.is_decoding and len(states) == 1
        for index, layer in enumerate(self._layers):
            if delta and index in adapter.config.layers:
                module = adapter.at(index)
                if (
                    type(module) is GatedMLP
                    and module.w_out.in_features == width <= MAX_DELTA_WIDTH
                ):
                    activations[index] = delta.add(module)
                else:
                    states += adapter(index, states, inputs.marks, activations)
            multiplier = float(layer.weights.residual_multiplier)
            qkv = _project_normalized(states, layer.weights.input_norm, layer.qkv, is_vector)
            attended = layer.attention(qkv, inputs, angles)
            _add_projection(states, attended, layer.output, multiplier, is_vector)
            norm = layer.weights.post_attention_norm
            gated = _project_normalized(states, norm, layer.gate_up, is_vector, is_gated=True)
            _add_projection(states, gated, layer.down, multiplier, is_vector)
        if not inputs.is_decoding:
            states = states.index_select(0, inputs.output_indices)
        logits = _project_normalized(states, weights.final_norm, self._head, is_vector)
        if weights.logits_divisor != 1:
            logits /= weights.logits_divisor
        return logits, adapter.detector(activations) if delta and adapter.detector else None


def _project_normalized(
    states: torch.Tensor,
    norm: NormWeights,
    projection: Projection,
    is_vector: bool,
    is_gated: bool = False,
) -> torch.Tensor:
    if is_vector:
        return multiply_vector(states, projection, norm, is_gated)
    projected = functional.linear(normalize(states, norm), *projection)
    return apply_gate(projected) if is_gated else projected


def _add_projection(
    states: torch.Tensor,
    inputs: torch.Tensor,
    projection: Projection,
    multiplier: float,
    is_vector: bool,
) -> None:
    if is_vector:
        multiply_vector(inputs, projection, residual=states, multiplier=multiplier)
        return
    states.addmm_(inputs, projection.weight.T, alpha=multiplier)
    if projection.bias is not None:
        states.add_(projection.bias, alpha=multiplier)


def merge_projections(linears: Sequence[nn.Linear]) -> Projection:
    """Return one projection whose outputs are those of `linears`, concatenated.

    The parameters of `linears` become views of it, so there is one copy of the weights, and the
    model computes and trains as before.
    """
    biases = [linear.bias for linear in linears if linear.bias is not None]
    weight = _merge_parameters([linear.weight for linear in linears])
    return Projection(weight, _merge_parameters(biases) if biases else None)


def _merge_parameters(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    first, lengths = parameters[0], [len(parameter) for parameter in parameters]
    # A tensor that is created in inference mode could not be used in training.
    with torch.inference_mode(first.is_inference()), torch.no_grad():
        if _are_adjacent(parameters):  # Another engine on this model has merged them.
            return first.detach().as_strided((sum(lengths), *first.shape[1:]), first.stride())
        merged = torch.cat(list(parameters))
        for parameter, view in zip(parameters, merged.split(lengths), strict=True):
            parameter.data = view
        return merged


def _are_adjacent(tensors: Sequence[torch.Tensor]) -> bool:
    storage, address = tensors[0].untyped_storage().data_ptr(), tensors[0].data_ptr()
    for tensor in tensors:
        location = (tensor.untyped_storage().data_ptr(), tensor.data_ptr())
        if location != (storage, address) or not tensor.is_contiguous():
            return False
        address += tensor.nbytes
    return True
