"""Matches a loaded model to an adapter, as its base model or as a variant of that.

A variant is a quantised or fine-tuned copy. Its weights correlate with the base model's, which
makes it eligible; `protection_check` then measures whether the adapter works on it.
"""

import hashlib
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.adapter import Adapter
from overlay_guard.overlays.base_model import (
    Fingerprint,
    get_decoder_layers,
    get_fingerprint_layer_indices,
    get_sample_stride,
    is_same_model,
    sample_matrix,
)
from overlay_guard.overlays.config import AdapterConfig
from overlay_guard.overlays.storage import create_no_adapter_error, load_adapter, read_nx_configs

MIN_SIMILARITY = 0.7
"""4-bit quantisation gives above 0.99, and independent weights 0 with a deviation of 0.1."""


class AdapterMatch(NamedTuple):
    """An adapter, and whether the model is the one that it was trained for."""

    adapter: Adapter
    is_variant: bool


def match_adapter(
    model: PreTrainedModel, fingerprint: Fingerprint, adapter: Adapter | None = None
) -> AdapterMatch:
    """Determine whether `model` is an adapter's base model or a variant of it.

    Args:
        model: The loaded model. Its weights are read only if `fingerprint` matches no adapter.
        fingerprint: The fingerprint of `model`.
        adapter: The adapter to match. By default, the closest bundled `nx` adapter.

    Raises:
        AdapterError: If the model is unrelated to the base model of every candidate.
    """
    candidates = {Path(): adapter.config} if adapter else read_nx_configs()
    for source, config in candidates.items():
        if is_same_model(config.fingerprint, fingerprint):
            # PEFT may leave the sampled layers unchanged. If it has wrapped them, the matching
            # fingerprint shows that the adapter was trained on this PEFT model.
            is_wrapped = any(".base_layer." in key for key in fingerprint)
            is_variant = has_peft_adapter(model) and not is_wrapped
            return AdapterMatch(adapter or load_adapter(source), is_variant)
    similarities = {
        source: compute_similarity(model, config) for source, config in candidates.items()
    }
    closest = max(similarities, key=similarities.__getitem__, default=None)
    if closest is not None and similarities[closest] >= MIN_SIMILARITY:
        return AdapterMatch(adapter or load_adapter(closest), is_variant=True)
    if adapter is None:
        raise create_no_adapter_error(model.name_or_path)
    raise AdapterError(
        f"The adapter {adapter.config.name} was trained for {adapter.config.base_model}, and the "
        f"weights of {model.name_or_path or 'this model'} differ: their similarity is "
        f"{max(similarities.values()):.2f}, and a quantised or fine-tuned variant has at least "
        f"{MIN_SIMILARITY}. Load that model, or train an adapter for this one with "
        "`overlay-guard train`."
    )


def has_peft_adapter(model: PreTrainedModel) -> bool:
    """Return whether PEFT has injected modules into `model`."""
    return bool(getattr(model, "peft_config", None))


@torch.no_grad()
def compute_similarity(model: PreTrainedModel, config: AdapterConfig) -> float:
    """Return the mean cosine similarity of the model's weights to `config.fingerprint`.

    Quantised weights are compared after dequantisation, and LoRA updates are included. The result
    is 0 if the architectures differ.
    """
    layers = get_decoder_layers(model)
    indices = {name.partition(".")[0] for name in config.fingerprint}
    if (
        indices != set(map(str, get_fingerprint_layer_indices(len(layers))))
        or model.config.get_text_config().hidden_size != config.hidden_size
    ):
        return 0.0
    cosines = []
    for name, expected in config.fingerprint.items():
        module_name, _, parameter_name = name.rpartition(".")
        try:
            module = layers.get_submodule(module_name)
            actual = _sample_effective_weight(module, parameter_name, model)
        except AttributeError:  # The model has no such module or parameter.
            return 0.0
        if len(actual) != len(expected):
            return 0.0
        cosines.append(torch.cosine_similarity(torch.tensor(actual), torch.tensor(expected), 0))
    return float(torch.stack(cosines).mean().nan_to_num())


def _sample_effective_weight(
    module: Any, parameter_name: str, model: PreTrainedModel
) -> tuple[float, ...]:
    """Read a linear layer's matrix through its `forward`, whatever its storage format is."""
    if parameter_name != "weight" or not hasattr(module, "in_features"):
        return sample_matrix(getattr(module, parameter_name))
    column_count, size = module.in_features, module.in_features * module.out_features
    indices = torch.arange(0, size, get_sample_stride(size))
    device = next(chain(module.parameters(), module.buffers())).device
    # One one-hot row for each sample, and a row of zeros, whose output is the bias.
    inputs = nn.functional.one_hot(indices % column_count, column_count)
    inputs = nn.functional.pad(inputs, (0, 0, 0, 1))
    outputs = module(inputs.to(device, model.dtype)).float().cpu()
    columns = outputs[:-1] - outputs[-1]
    return tuple(columns[torch.arange(len(indices)), indices // column_count].tolist())


def compute_variant_digest(model: PreTrainedModel, chat_template: object) -> str:
    """Return the SHA-256 of all of a model's weights, its settings and its `chat_template`."""
    settings = model.config.to_dict()
    settings.pop("_name_or_path", None)
    # PEFT applies a scale and selects among its adapters outside the weights.
    peft_state = [
        (module.active_adapters, module.disable_adapters, getattr(module, "scaling", None))
        for module in model.modules()
        if hasattr(module, "adapter_layer_names")
    ]
    state = model.state_dict()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        digests = dict(zip(state, pool.map(_hash_tensor, state.values()), strict=True))
    identity = json.dumps(
        [settings, peft_state, chat_template, digests], sort_keys=True, default=str
    )
    return hashlib.sha256(identity.encode()).hexdigest()


def _hash_tensor(tensor: Any) -> str:
    digest = hashlib.sha256()
    for part in _iterate_plain_tensors(tensor):
        digest.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _iterate_plain_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Unwrap tensor subclasses, in which back ends such as torchao store quantised weights."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _iterate_plain_tensors(getattr(value, name))
    elif isinstance(value, torch.Tensor):
        yield value
