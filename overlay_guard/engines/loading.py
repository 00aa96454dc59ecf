"""Loads models and tokenizers, and selects the device and the dtype."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file
from transformers.utils.import_utils import is_peft_available
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME

from overlay_guard.errors import InputError, MissingExtraError, ModelError
from overlay_guard.utils.hub import should_use_cache_only

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load_model(
    model: str | os.PathLike[str] | PreTrainedModel,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
) -> PreTrainedModel:
    """Load a causal language model in evaluation mode, without running any remote code.

    Args:
        model: A Hugging Face name or a directory, which may hold a quantised checkpoint or a PEFT
            adapter; or a loaded transformers or PEFT model, which is not moved or converted.
        device: By default CUDA if it is available, else the CPU.
        dtype: By default bfloat16 if the device computes in it, else float32.

    Raises:
        InputError: If an argument is invalid.
        MissingExtraError: If `model` is a PEFT directory and `peft` is not installed.
        ModelError: If the files are missing, damaged or incomplete.
    """
    if isinstance(model, torch.nn.Module):
        if device is not None or dtype is not None:
            raise InputError(
                f"A loaded model is used as it is, so device={device!r} and dtype={dtype!r} must "
                "both be None. Move it with model.to(...) first."
            )
        return _unwrap_peft_model(model.eval())
    if not isinstance(model, str | os.PathLike):
        raise _create_model_type_error(model)
    if Path(model, ADAPTER_CONFIG_NAME).is_file() and not is_peft_available():
        # transformers would fail with an unrelated message, or load the base weights alone.
        raise MissingExtraError(
            f"{model} holds a PEFT adapter. Run `pip install 'overlay-guard[variants]'`."
        )
    selected_device = select_device(device)
    result: tuple[PreTrainedModel, dict[str, Any]] = _load_pretrained(
        AutoModelForCausalLM,
        model,
        dtype=select_dtype(dtype, selected_device),
        use_safetensors=True,
        output_loading_info=True,
    )
    loaded, loading_info = result
    if missing_keys := loading_info["missing_keys"]:  # transformers initialises them randomly.
        raise ModelError(
            f"Cannot load {model}: its files lack {len(missing_keys)} of the model's weights, such "
            f"as {min(missing_keys)}. Fetch it again."
        )
    torch.nn.Module.to(loaded, selected_device)
    loaded.eval().requires_grad_(False)
    return loaded


def load_config(name: str | os.PathLike[str]) -> PreTrainedConfig | None:
    """Return the config of the repo or directory `name`, or `None` if none can be read."""
    try:
        config: PreTrainedConfig = _load_pretrained(AutoConfig, name)
    except ModelError:
        return None
    return config


def has_emulated_dtype(model: PreTrainedModel) -> bool:
    """Return whether `model` is in unquantised bfloat16, on a CPU where torch emulates that."""
    return (
        (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
        and not supports_bfloat16(model.device)
        and not getattr(model, "is_quantized", False)
    )


def convert_to_native_dtype(model: PreTrainedModel) -> PreTrainedModel:
    """Return `model`, or a float32 copy if it `has_emulated_dtype`."""
    return copy.deepcopy(model).float() if has_emulated_dtype(model) else model


def load_tokenizer(name: str | os.PathLike[str] | None, **options: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer of the Hugging Face repo or directory `name`, passing on `options`.

    Raises:
        InputError: If `name` is empty.
        ModelError: If the files are missing or damaged.
    """
    if not name:
        raise InputError("This model has no name to find its tokenizer by. Pass tokenizer=.")
    tokenizer: PreTrainedTokenizerBase = _load_pretrained(AutoTokenizer, name, **options)
    return tokenizer


def load_model_tokenizer(source: object, model: PreTrainedModel) -> PreTrainedTokenizerBase:
    """Load the tokenizer of `model`, which `load_model` returned for `source`.

    A PEFT adapter's own tokenizer, if it has one, takes precedence over its base model's.
    """
    if getattr(model, "peft_config", None) and isinstance(source, str | os.PathLike):
        config_path = cached_file(
            source,
            "tokenizer_config.json",
            local_files_only=should_use_cache_only(source, ADAPTER_CONFIG_NAME),
            _raise_exceptions_for_missing_entries=False,
        )
        if config_path:
            return load_tokenizer(source)
    return load_tokenizer(model.name_or_path)


def can_pack(model: PreTrainedModel) -> bool:
    """Return whether oneDNN multiplies the weights of `model`, and so gains from packing them."""
    return (
        (model.device.type, model.dtype) == ("cpu", torch.bfloat16)
        and torch.backends.mkldnn.is_available()
        and supports_bfloat16(model.device)
    )


def _unwrap_peft_model(model: Any) -> PreTrainedModel:
    """Return the transformers model inside a `PeftModel`, which contains the injected modules."""
    if not isinstance(model, PreTrainedModel) and hasattr(model, "active_peft_config"):
        config = model.active_peft_config
        # These methods are implemented by the wrapper, so unwrapping would drop them silently.
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError(
                f"model uses a {type(config).__name__} that depends on PeftModel's own forward "
                "pass. Use a PEFT method that only modifies layers, such as plain LoRA."
            )
        model = model.get_base_model()
    if not isinstance(model, PreTrainedModel):
        raise _create_model_type_error(model)
    return model


def _create_model_type_error(model: object) -> InputError:
    return InputError(
        f"model must be a name, a directory or a transformers model, not {type(model).__name__}."
    )


def _get_base_model_name(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """Return the model that a PEFT directory refers to, or `name` itself for any other source."""
    path = Path(name, ADAPTER_CONFIG_NAME)
    if not path.is_file():
        return name
    return json.loads(path.read_bytes()).get("base_model_name_or_path") or name


def _load_pretrained(auto_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    try:
        options["local_files_only"] = should_use_cache_only(_get_base_model_name(name))
        if auto_class is AutoModelForCausalLM:  # Its lookup of a PEFT config has its own options.
            options["adapter_kwargs"] = {"local_files_only": options["local_files_only"]}
        return auto_class.from_pretrained(os.fspath(name), trust_remote_code=False, **options)
    except Exception as error:  # A damaged file can make these libraries raise any exception.
        cause = str(error).strip().partition("\n")[0]
        if not isinstance(error, OSError | ValueError | ImportError):
            cause = f"a file is damaged, or memory is short ({type(error).__name__}: {cause})."
        raise ModelError(f"Cannot load {name}: {cause}") from error


def select_device(device: str | torch.device | None) -> torch.device:
    """Return `device` or the default one, or raise `InputError` if it is not available."""
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # A CPU-only build asserts on "cuda".
        raise InputError(f"The device {device} is not available. Try 'cpu'.") from error


def select_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """Return `dtype` or the default one for `device`, or raise `InputError` if it is unknown."""
    if dtype in (None, "auto"):
        return torch.bfloat16 if supports_bfloat16(device) else torch.float32
    selected = _DTYPES.get(str(dtype).removeprefix("torch."))
    if selected is None:
        raise InputError(f"The dtype {dtype} is not one of {', '.join(_DTYPES)}.")
    return selected


def supports_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Without them, torch emulates it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(
        capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16")
    )
