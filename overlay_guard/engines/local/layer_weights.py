"""Describes the weights and constants of Llama-style decoder layers, for the fused runners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from overlay_guard.overlays.base_model import get_decoder_layers

_GRANITE_MODEL_TYPES = ("granite", "granitemoehybrid")
FUSED_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", *_GRANITE_MODEL_TYPES)
_KNOWN_HOOK_MODULES = ("overlay_guard.overlays.model", "transformers.utils.output_capturing")
"""The adapter's hooks, which runners replace, and those that `output_hidden_states` leaves."""


@dataclass(frozen=True, slots=True)
class NormWeights:
    """An RMS norm: `weight * x / sqrt(mean(x ** 2) + epsilon)`."""

    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """A decoder layer's own modules and parameters. It computes, with `m = residual_multiplier`:

    `h += m * output(attention(qkv(input_norm(h))))`, then
    `h += m * down(silu(gate) * up)`, where `gate, up = gate_up(post_attention_norm(h))`.
    """

    input_norm: NormWeights
    qkv: tuple[nn.Linear, nn.Linear, nn.Linear]
    head_norms: tuple[NormWeights, NormWeights] | None
    """Applied to each query head and each key head, before the rotation."""
    output: nn.Linear
    post_attention_norm: NormWeights
    gate_up: tuple[nn.Linear, ...]
    """One or two layers, whose concatenated outputs are the gate and then the up projection."""
    down: nn.Linear
    num_heads: int
    num_key_heads: int
    head_size: int
    attention_scale: float
    residual_multiplier: float
    uses_rope: bool
    """Whether queries and keys are rotated (`rotate_half`), if the model has a rotary embedding."""

    @classmethod
    def from_layer(cls, layer: Any, model_type: str) -> LayerWeights | None:
        """Return `None` if `layer` has a wrapped, quantised, hooked or unsupported module."""
        if model_type not in FUSED_MODEL_TYPES or not _is_unmodified(layer, model_type):
            return None
        if mlp := getattr(layer, "shared_mlp", None):  # Granite 4 stores gate and up as one matrix.
            gate_up, activation, down = [mlp.input_linear], mlp.activation, mlp.output_linear
        else:
            mlp = layer.mlp
            gate_up, activation, down = [mlp.gate_proj, mlp.up_proj], mlp.act_fn, mlp.down_proj
        if not isinstance(activation, SiLUActivation):
            return None
        attention = layer.self_attn
        return cls(
            input_norm=_describe_norm(layer.input_layernorm),
            qkv=(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=(_describe_norm(attention.q_norm), _describe_norm(attention.k_norm))
            if hasattr(attention, "q_norm")
            else None,
            output=attention.o_proj,
            post_attention_norm=_describe_norm(layer.post_attention_layernorm),
            gate_up=tuple(gate_up),
            down=down,
            num_heads=attention.config.num_attention_heads,
            num_key_heads=attention.config.num_key_value_heads,
            head_size=attention.head_dim,
            attention_scale=attention.scaling,
            residual_multiplier=getattr(layer, "residual_multiplier", 1.0),
            uses_rope=bool(getattr(attention, "use_rope", True)),
        )


@dataclass(frozen=True, slots=True)
class ModelWeights:
    """A model whose every layer has a `LayerWeights`.

    The first layer's input is `embedding(ids) * embedding_multiplier`, and the logits are
    `head(final_norm(h)) / logits_divisor`.
    """

    embedding: nn.Embedding
    embedding_multiplier: float
    rotary_embedding: nn.Module | None
    """Maps `(states, position_ids)` to `(cos, sin)`, in the dtype of `states`."""
    layers: tuple[LayerWeights, ...]
    final_norm: NormWeights
    head: nn.Linear
    logits_divisor: float

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> ModelWeights | None:
        """Return `None` if `model` has a wrapped, quantised, hooked or unsupported module."""
        config, decoder = model.config, model.base_model
        layers = [LayerWeights.from_layer(x, config.model_type) for x in get_decoder_layers(model)]
        if not all(layers):
            return None
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if type(embedding) is not nn.Embedding or type(head) is not nn.Linear:
            return None
        if any(
            map(
                _has_hooks,
                (model, decoder, embedding, head, decoder.norm, *get_decoder_layers(model)),
            )
        ):
            return None
        is_granite = config.model_type in _GRANITE_MODEL_TYPES
        return cls(
            embedding=embedding,
            embedding_multiplier=config.embedding_multiplier if is_granite else 1.0,
            rotary_embedding=getattr(decoder, "rotary_emb", None),
            layers=tuple(filter(None, layers)),
            final_norm=_describe_norm(decoder.norm),
            head=head,
            logits_divisor=config.logits_scaling if is_granite else 1.0,
        )


def _describe_norm(module: Any) -> NormWeights:
    return NormWeights(module.weight, module.variance_epsilon)


def _has_hooks(module: Any) -> bool:
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return any(getattr(hook, "__module__", None) not in _KNOWN_HOOK_MODULES for hook in hooks)


def _is_unmodified(layer: nn.Module, model_type: str) -> bool:
    if getattr(layer, "mamba", None) or getattr(layer, "has_experts", False):
        return False
    source = f"transformers.models.{model_type}.modeling_{model_type}"
    return all(
        (type(module) in (nn.Linear, SiLUActivation) or type(module).__module__ == source)
        and (module is layer or not _has_hooks(module))  # A fused layer keeps its own hooks.
        for module in layer.modules()
    )
