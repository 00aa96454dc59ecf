"""The base model as an adapter needs it: its decoder layers, and a fingerprint of its weights.

The fingerprint can be computed from a loaded model, or from its files without loading it.
"""

import json
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import safetensors
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from overlay_guard.errors import AdapterError, ModelError
from overlay_guard.overlays.config import AdapterConfig
from overlay_guard.utils.hub import should_use_cache_only

_SAMPLES_PER_MATRIX = 8

type Fingerprint = dict[str, tuple[float, ...]]
"""Evenly spaced values of some weight matrices, by `{layer index}.{parameter name}`."""


def get_decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    """Return the decoder layers of `model`.

    Raises:
        AdapterError: If it is not a decoder-only stack of layers.
    """
    decoder = model.get_decoder()
    layers = getattr(decoder, "layers", None) or getattr(decoder, "h", None)
    if model.config.is_encoder_decoder or not isinstance(layers, nn.ModuleList):
        raise AdapterError(
            f"{type(model).__name__} is not a plain stack of decoder layers, so an overlay cannot "
            "attach to it. Use a decoder-only chat model."
        )
    return layers


def compute_fingerprint(model: PreTrainedModel) -> Fingerprint:
    """Sample the matrices of the first, middle and last layer.

    A hash would not survive a change of dtype; samples can be compared to within rounding.

    Raises:
        AdapterError: If the model is offloaded or not decoder-only.
    """
    return {name: sample_matrix(matrix) for name, matrix in get_fingerprint_matrices(model).items()}


def get_fingerprint_matrices(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the matrices that `compute_fingerprint` samples, under its keys."""
    layers = get_decoder_layers(model)
    return {
        f"{index}.{name}": weight
        for index in get_fingerprint_layer_indices(len(layers))
        for name, weight in layers[index].named_parameters()
        if weight.ndim == 2
    }


def get_fingerprint_layer_indices(layer_count: int) -> list[int]:
    """Return the indices of the first, middle and last layer."""
    return sorted({0, layer_count // 2, layer_count - 1})


def get_sample_stride(element_count: int) -> int:
    """Return the distance between the samples of a flattened matrix."""
    return element_count // _SAMPLES_PER_MATRIX + 1


def sample_matrix(matrix: torch.Tensor) -> tuple[float, ...]:
    """Return the fingerprint's samples of `matrix`, rounded to six digits."""
    if matrix.is_meta:
        raise AdapterError("The model is offloaded. Load all of it onto its devices.")
    if hasattr(matrix, "__tensor_flatten__"):  # A quantised tensor subclass cannot be sliced.
        matrix = matrix.dequantize()
    flat = matrix.detach().flatten()
    samples = flat[:: get_sample_stride(len(flat))].to(torch.float32)
    return tuple(float(f"{value:.6g}") for value in samples.tolist())


def validate_base_model(
    config: AdapterConfig, samples: Mapping[str, Sequence[float]], name: str
) -> None:
    """Raise `AdapterError` unless `samples`, from the model `name`, match the adapter's base."""
    if not is_same_model(config.fingerprint, samples):
        raise AdapterError(
            f"The adapter {config.name} was trained for {config.base_model}, and the weights "
            f"of {name or 'this model'} differ. Load that model, or train an "
            "adapter for this one with `overlay-guard train`. Only the local engine measures and "
            "accepts quantised or fine-tuned variants."
        )


def is_same_model(one: Mapping[str, Sequence[float]], other: Mapping[str, Sequence[float]]) -> bool:
    """Return whether two fingerprints differ by no more than rounding to bfloat16 or float16."""
    return one.keys() == other.keys() and all(
        len(samples) == len(other[name])
        and all(
            math.isclose(a, b, rel_tol=5e-3, abs_tol=1e-7)
            for a, b in zip(samples, other[name], strict=True)
        )
        for name, samples in one.items()
    )


def create_empty_model(name: str) -> PreTrainedModel:
    """Return the model `name` on the meta device, or raise `ModelError` if it has no config."""
    try:
        config = AutoConfig.from_pretrained(
            name, trust_remote_code=False, local_files_only=should_use_cache_only(name)
        )
        with torch.device("meta"):
            model: PreTrainedModel = AutoModelForCausalLM.from_config(
                config, trust_remote_code=False
            )
    except (OSError, ValueError) as error:
        raise _create_read_error(name, error) from error
    return model


def read_stored_fingerprint(name: str, empty_model: PreTrainedModel) -> Fingerprint:
    """Compute `compute_fingerprint` from a model's files, reading one matrix at a time.

    Args:
        name: A Hugging Face repo or a directory.
        empty_model: The result of `create_empty_model(name)`.

    Raises:
        ModelError: If the files are missing, quantised or not in safetensors format.
    """
    matrices, samples = get_fingerprint_matrices(empty_model), {}
    try:
        files = get_weight_files(name)
        stored = _map_stored_keys(files, empty_model)
        prefix = _find_layer_prefix(matrices, stored)
        for key, expected in matrices.items():
            stored_key = stored[prefix + key]
            with safetensors.safe_open(_fetch_file(name, files[stored_key]), "pt") as file:
                matrix = file.get_tensor(stored_key)
            if matrix.shape != expected.shape or matrix.element_size() < 2:
                raise ValueError(f"{stored_key} is quantised, or is not of the model's shape")
            samples[key] = sample_matrix(matrix)
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise _create_read_error(name, error) from error
    return samples


def get_weight_files(name: str) -> dict[str, str]:
    """Return the name of the safetensors file that contains each stored tensor."""
    index = cached_file(
        name,
        SAFE_WEIGHTS_INDEX_NAME,
        local_files_only=should_use_cache_only(name),
        _raise_exceptions_for_missing_entries=False,
    )
    if index:
        return dict(json.loads(Path(index).read_bytes())["weight_map"])
    with safetensors.safe_open(_fetch_file(name, SAFE_WEIGHTS_NAME), "pt") as file:
        return dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)


def _map_stored_keys(keys: Collection[str], model: PreTrainedModel) -> dict[str, str]:
    """Map the names that transformers gives tensors on loading to their stored keys."""
    try:  # These are not public, so any release may change them.
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightRenaming, rename_source_key

        rules = [m for m in get_model_conversion_mapping(model) if isinstance(m, WeightRenaming)]
        return {rename_source_key(key, rules, [])[0]: key for key in keys}
    except (AttributeError, ImportError, TypeError) as error:
        raise ModelError(
            f"This release of transformers cannot match a model's files to its layers ({error}). "
            "Install the one in constraints.txt."
        ) from error


def _fetch_file(name: str, file: str) -> str:
    return str(cached_file(name, file, local_files_only=should_use_cache_only(name)))


def _find_layer_prefix(matrices: Collection[str], stored: Collection[str]) -> str:
    """Return the key prefix of the decoder layers. A file may contain other stacks of layers."""
    first = next(iter(matrices))
    prefixes = [key.removesuffix(first) for key in stored if key.endswith(f".{first}")]
    complete = [prefix for prefix in prefixes if all(prefix + key in stored for key in matrices)]
    if len(complete) != 1:
        raise ValueError("its files do not name the decoder's matrices as its modules do")
    return complete[0]


def _create_read_error(name: str, error: Exception) -> ModelError:
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    return ModelError(
        f"Cannot read the base model {name}: {cause}. Name the original model, with its weights "
        "in safetensors files."
    )
