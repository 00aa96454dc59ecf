"""Rejects vLLM versions, settings and weights with which marks could be lost or misapplied."""

import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import httpx

from overlay_guard.errors import AdapterError, MissingExtraError, ModelError
from overlay_guard.overlays import Adapter, AdapterSource, load_adapter
from overlay_guard.overlays.base_model import (
    create_empty_model,
    read_stored_fingerprint,
    validate_base_model,
)
from overlay_guard.overlays.storage import find_adapter_by_fingerprint
from overlay_guard.utils.hub import should_use_cache_only

SUPPORTED_RELEASE = "0.36"
_RESERVED_OPTIONS = {"worker_cls": "auto", "worker_extension_cls": "", "scheduler_cls": None}
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
_NATIVE_FAMILIES = (
    *("Llama", "Mistral", "Ministral3", "Mixtral", "Phi3", "Gemma2", "Gemma3", "GptOss"),
    *("Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe"),
)
"""vLLM's own code for these gives each layer the whole stream, as `hidden_states + residual`."""

_SPLITS_ROWS = "splits a step's tokens, so marks would land on the wrong ones"
_SKIPS_LAYERS = "takes tokens past the layers where the overlay is applied"
_OTHER_WEIGHTS = "loads weights that cannot be checked against the adapter"
_UNSAFE_OPTIONS = {
    "kv_transfer_config": "may find cached states by their tokens alone, whatever their marks",
    "kv_offloading_size": "may find cached states by their tokens alone, whatever their marks",
    "speculative_config": "lays out a step's tokens in ways that marks are not tested with",
    "spec_method": "lays out a step's tokens in ways that marks are not tested with",
    "spec_model": "lays out a step's tokens in ways that marks are not tested with",
    "enable_dbo": _SPLITS_ROWS,
    "enable_hc_sp": _SPLITS_ROWS,
    "kv_sharing_fast_prefill": _SKIPS_LAYERS,
    "monokernel": _SKIPS_LAYERS,
    "model_class_overrides": "replaces the layers where the overlay is applied",
    "model_weights": _OTHER_WEIGHTS,
    "model_share_config": _OTHER_WEIGHTS,
    "weight_transfer_config": _OTHER_WEIGHTS,
    "enable_elastic_ep": "adds replicas that no self-test has checked",
    "skip_tokenizer_init": "turns off vLLM's grammars and its checks of tokens",
    "tokens_only": "turns off vLLM's grammars and its checks of tokens",
    "reasoning_parser": "holds back the grammar that keeps tool calls and JSON valid",
}


def validate_python_version() -> None:
    """Raise `MissingExtraError` on a Python for which vLLM has no build."""
    major, minor = sys.version_info[:2]
    if (major, minor) > (3, 14):
        raise MissingExtraError(
            f"vLLM {SUPPORTED_RELEASE} has no build for Python {major}.{minor}. Install "
            "overlay-guard[vllm] on Python 3.14, or use the local engine."
        )


def validate_version(version: str) -> None:
    """Raise `ModelError` unless vLLM's `version` is the supported release."""
    if ".".join(version.split(".")[:2]) != SUPPORTED_RELEASE:
        raise ModelError(
            f"vLLM {version} is not tested with overlays, which rely on its internals. "
            f"Run `pip install 'vllm=={SUPPORTED_RELEASE}.*'`."
        )


def validate_arguments(arguments: Any) -> None:
    """Raise `ModelError` if the parsed command-line `arguments` include an unsafe option."""
    for name, default in _RESERVED_OPTIONS.items():
        if getattr(arguments, name) != default:
            raise _create_setting_error(
                _format_flag(name), "replaces a part of vLLM that carries the marks"
            )
    for name, reason in _UNSAFE_OPTIONS.items():
        if getattr(arguments, name, None):  # An option may depend on the platform.
            raise _create_setting_error(_format_flag(name), reason)
    if getattr(arguments, "logprobs_mode", "raw_logprobs") != "raw_logprobs":
        raise _create_setting_error(
            "--logprobs-mode", "changes the values in Reply.logprobs and the self-test"
        )
    if arguments.load_format not in _LOAD_FORMATS:
        raise _create_setting_error(f"--load-format {arguments.load_format}", _OTHER_WEIGHTS)


def validate_config(config: Any) -> None:
    """Raise `ModelError` if a setting derived from the arguments or the model is unsafe."""
    _validate_model(config.model_config, config.parallel_config.tensor_parallel_size)
    for setting, reason in _iterate_unsafe_settings(config):
        raise _create_setting_error(setting, reason)


def _validate_model(model: Any, tensor_parallel_size: int) -> None:
    if model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion:
        raise ModelError(f"vLLM does not run {model.model} as a decoder-only chat model. Use one.")
    if model.using_transformers_backend():
        return
    family = model.architecture.rpartition("For")[0]
    if family not in _NATIVE_FAMILIES:
        raise ModelError(
            f"vLLM's own code for {model.architecture} is not known to support overlays. "
            "Pass --model-impl transformers."
        )
    if family.startswith("Qwen3_5") and tensor_parallel_size > 1:
        raise ModelError(
            "Under tensor parallelism, vLLM's Qwen3.5 hands each layer a partial sum, which an "
            "overlay would misread. Use --data-parallel-size or --pipeline-parallel-size."
        )


def _iterate_unsafe_settings(config: Any) -> Iterator[tuple[str, str]]:
    parallel, compilation = config.parallel_config, config.compilation_config
    if config.speculative_config:  # A checkpoint can ask for it.
        yield "speculative decoding", _UNSAFE_OPTIONS["speculative_config"]
    if parallel.use_ubatching:
        yield "--ubatch-size", _SPLITS_ROWS
    if parallel.prefill_context_parallel_size > 1:
        yield "--prefill-context-parallel-size", _SPLITS_ROWS
    if parallel.use_sequence_parallel_moe:
        yield "--enable-expert-parallel with both tensor and data parallelism", _SPLITS_ROWS
    if getattr(compilation.pass_config, "enable_sp", False):
        yield "the compilation pass enable_sp", _SPLITS_ROWS
    if "decode_backend" in config.additional_config:
        yield "a specialised decode_backend", _SKIPS_LAYERS
    if compilation.cache_dir:
        yield "a fixed cache_dir", "may load a graph that was compiled without this adapter"
    if config.structured_outputs_config.backend != "guidance":
        yield "a structured output backend other than guidance", "cannot read our grammars"


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _create_setting_error(setting: str, reason: str) -> ModelError:
    return ModelError(f"Overlays cannot run on vLLM with {setting}: it {reason}. Leave it out.")


def load_compatible_adapter(vllm_config: Any, source: AdapterSource | None) -> Adapter:
    """Load the adapter, and validate it against vLLM's weight files without loading the model.

    Raises:
        AdapterError: If the adapter is not compatible with the model.
        ModelError: If the model's files cannot be found.
    """
    model = vllm_config.model_config
    selected = None if source is None else load_adapter(source)
    directory = _resolve_model_directory(model, vllm_config.load_config.download_dir)
    samples = read_stored_fingerprint(directory, create_empty_model(directory))
    adapter = selected or find_adapter_by_fingerprint(samples, model.model)
    validate_base_model(adapter.config, samples, model.model)
    last, count = max(adapter.config.layers), model.hf_text_config.num_hidden_layers
    if last >= count:
        raise AdapterError(
            f"The adapter {adapter.config.name} names layer {last}, but vLLM is set to run "
            f"{count} layers. Leave out --hf-overrides, or fetch the adapter again."
        )
    return adapter


def compute_adapter_digest(adapter: Adapter) -> str:
    """Return a digest of the adapter's config, which includes the checksum of its weights."""
    return hashlib.sha256(adapter.config.model_dump_json().encode()).hexdigest()


def _resolve_model_directory(model: Any, cache: str | None) -> str:
    """Return the model's directory, downloading it into vLLM's cache if necessary."""
    if Path(model.model).is_dir():
        return str(model.model)
    try:
        return snapshot_download(
            model.model,
            revision=model.revision,
            cache_dir=cache,
            token=model.hf_token,
            local_files_only=cache is None and should_use_cache_only(model.model),
            allow_patterns=["config.json", "model*.safetensors", "model.safetensors.index.json"],
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise ModelError(
            f"{model.model} is not a directory or a Hugging Face repo that can be reached. "
            "Check its name."
        ) from error
