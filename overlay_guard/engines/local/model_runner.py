"""Runs a model over KV blocks, using a shallow copy that shares its weights and hooks."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from overlay_guard.engines.loading import can_pack
from overlay_guard.engines.local.attention.metadata import AttentionMetadata
from overlay_guard.engines.local.fused_layers import PackedDeltaFactory, fuse_layers
from overlay_guard.engines.local.kv_cache import KVCache, ScheduledTokens, get_key_dtype
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.engines.local.speculative import MEMORY_BOUND_ROWS
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.model import create_delta_function, get_padded_size

_ATTENTION = "overlay_guard_paged"


class ModelRunner:
    """Runs one step of continuous batching.

    Args:
        overlaid: The model and its adapter. The model is not modified.
        checkpoint: The model's files, to pack weights from.
    """

    max_running_tokens = 32_768
    kv_itemsize = 4
    memory_bound_rows = MEMORY_BOUND_ROWS

    def __init__(self, overlaid: OverlaidModel, checkpoint: MappedCheckpoint | None) -> None:
        checkpoint = checkpoint if can_pack(overlaid.model) else None
        model_copy = _copy_module_tree(overlaid.model, {})
        fuse_layers(model_copy, checkpoint)
        delta_factory = PackedDeltaFactory() if checkpoint else create_delta_function
        self.original, self._overlaid = (
            overlaid,
            overlaid.with_model_copy(model_copy, delta_factory),
        )
        self._sliding_windows = get_sliding_windows(model_copy.config.get_text_config())
        self._reference = model_copy.get_input_embeddings().get_parameter("weight")
        self.has_detector = overlaid.adapter.detector is not None
        self.is_on_cpu: bool = self._reference.is_cpu

    @classmethod
    def try_create(
        cls, overlaid: OverlaidModel, checkpoint: MappedCheckpoint | None
    ) -> ModelRunner | None:
        """Return a runner, or `None` unless every layer is causal attention over KV blocks."""
        model = overlaid.model
        config = model.config.get_text_config()
        if (
            not model.is_backend_compatible()
            or not has_fixed_positions(model)
            or set(getattr(config, "layer_types", None) or ())
            - {"full_attention", "sliding_attention"}
            or len({weight.device for weight in model.parameters()}) > 1
            # A patched method stays bound to the original module.
            or any("forward" in vars(module) for module in model.modules())
        ):
            return None
        try:
            runner = cls(overlaid, checkpoint)
            with torch.inference_mode():
                runner(runner.create_kv_cache(), [ScheduledTokens([0], 0, 2)], [1, 1], [1, 1], [1])
        except Exception:  # The static batcher reports any fault of the model itself.
            return None
        return runner

    def create_kv_cache(self) -> KVCache:
        """Return an empty cache."""
        return KVCache()

    def __call__(
        self,
        kv_cache: KVCache,
        runs: Sequence[ScheduledTokens],
        token_ids: Sequence[int],
        marks: Sequence[int],
        output_indices: Sequence[int],
    ) -> torch.Tensor:
        """Add the tokens of `runs` to `kv_cache`, and return the logits at `output_indices`."""
        metadata = AttentionMetadata(kv_cache, runs, self._sliding_windows, self._reference)
        padding, padded_indices = (
            [0] * metadata.padding,
            [*output_indices, *[0] * (get_padded_size(len(output_indices)) - len(output_indices))],
        )
        logits, injection_logits = self._overlaid.forward_with_optional_detection(
            torch.tensor([[*token_ids, *padding]]),
            torch.tensor([[*marks, *padding]]) if any(marks) else None,
            position_ids=metadata.positions[None],
            logits_to_keep=torch.tensor(padded_indices, device=self._reference.device),
            use_cache=False,
            attention_metadata=metadata,
        )
        if metadata.attended_layers != list(range(len(self._sliding_windows))):
            raise NotImplementedError("Each layer must attend once.")
        if injection_logits is not None:
            kv_cache.write_injection_logits(runs, injection_logits[0].numpy(force=True))
        return logits[0, : len(output_indices)]


def has_fixed_positions(model: PreTrainedModel) -> bool:
    """Return False if rotary embeddings, and so cached keys, depend on the input's length."""
    parameters = str(getattr(model.config.get_text_config(), "rope_parameters", None))
    return "'dynamic'" not in parameters and "'longrope'" not in parameters


def get_sliding_windows(config: PreTrainedConfig) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    # A checkpoint's config may hold a window that its architecture never reads.
    default_type = (
        "sliding_attention" if hasattr(type(config), "sliding_window") else "full_attention"
    )
    layer_types = getattr(config, "layer_types", None) or [default_type] * config.num_hidden_layers
    return [window if layer_type == "sliding_attention" else None for layer_type in layer_types]


def _copy_module_tree[Module: nn.Module](
    module: Module, configs: dict[int, PreTrainedConfig]
) -> Module:
    model_copy = copy.copy(module)
    model_copy.training = False
    model_copy._modules = {
        n: m if m is None else _copy_module_tree(m, configs) for n, m in module._modules.items()
    }
    if isinstance(config := vars(module).get("config"), PreTrainedConfig):
        if id(config) not in configs:
            configs[id(config)] = copy.deepcopy(config)
            configs[id(config)]._attn_implementation = _ATTENTION
        vars(model_copy)["config"] = configs[id(config)]
    return model_copy


def _delegate_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    attention_metadata: AttentionMetadata | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Implement transformers' attention interface, on [1, head, token, feature]."""
    is_causal = getattr(module, "is_causal", True) and options.get("position_bias") is None
    if attention_metadata is None or attention_mask is not None or not is_causal:
        raise NotImplementedError("This attention is not plainly causal.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling

    def run_eager_kernel(*inputs: torch.Tensor) -> torch.Tensor:
        source: Any = inspect.getmodule(module)
        eager = source.eager_attention_forward
        return cast(torch.Tensor, eager(module, *inputs, scaling=scale, **options)[0])

    is_plain = options.get("softcap") is None and options.get("s_aux") is None
    query, key, value = (x[0].transpose(0, 1) for x in (query, key.to(get_key_dtype(key)), value))
    kernel = None if is_plain else run_eager_kernel
    return attention_metadata.attend(module.layer_idx, query, key, value, scale, kernel)[None], None


AttentionInterface.register(_ATTENTION, _delegate_attention)
