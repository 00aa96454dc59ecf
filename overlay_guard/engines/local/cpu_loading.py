"""Selects how a model's files are loaded for inference on a CPU.

| The CPU has | bfloat16 files of a Llama-style model | Other files |
|---|---|---|
| bfloat16 instructions | `ModelRunner`, packed by oneDNN | bfloat16 |
| AVX2 without them, on Linux | `CpuRunner` | float32 |
| neither | float32 | float32 |
"""

import sys
import warnings
from os import PathLike

import torch
from transformers import PreTrainedModel

from overlay_guard.engines.loading import (
    can_pack,
    load_config,
    load_model,
    select_device,
    select_dtype,
    supports_bfloat16,
)
from overlay_guard.engines.local.interfaces import Runner
from overlay_guard.engines.local.layer_weights import FUSED_MODEL_TYPES
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.variants import has_peft_adapter


def load_for_inference(
    source: str | PathLike[str] | PreTrainedModel,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
) -> tuple[PreTrainedModel, MappedCheckpoint | None]:
    """Like `load_model`, and also return the model's files if a runner can pack weights from them.

    A model that `CpuRunner` supports stays in bfloat16, although torch would only emulate that.
    """
    if not isinstance(source, str | PathLike):
        return load_model(source, device, dtype), None
    if _may_use_kernels(source, select_device(device), dtype):
        model = load_model(source, device, torch.bfloat16)  # This maps the files, and reads little.
        checkpoint = _find_checkpoint(model)
        if checkpoint and _is_supported(model, checkpoint):
            return model, checkpoint
    model = load_model(source, device, dtype)
    return model, _find_checkpoint(model) if can_pack(model) else None


def create_cpu_runner(
    overlaid: OverlaidModel, checkpoint: MappedCheckpoint | None
) -> Runner | None:
    """Return a `CpuRunner` if `load_for_inference` returned `checkpoint` for one.

    If it cannot be built, this warns, converts the model to float32 and returns `None`.
    """
    model = overlaid.model
    if checkpoint is None or can_pack(model):
        return None
    from overlay_guard.engines.local.cpu_runner import CpuRunner

    try:
        return CpuRunner(overlaid, checkpoint)
    except MemoryError:  # float32 would need more.
        raise
    except Exception as error:  # A pruned matrix, or a Numba release that cannot compile a kernel.
        _warn_about_fallback(error)
    model.float().config.dtype = torch.float32
    return None


def _may_use_kernels(
    source: str | PathLike[str], device: torch.device, dtype: str | torch.dtype | None
) -> bool:
    """Check what is known before the model is loaded and Numba is imported."""
    capabilities = torch.cpu.get_capabilities()
    if (
        sys.platform != "linux"  # The kernels call GNU OpenMP and `usleep`.
        or device.type != "cpu"
        or supports_bfloat16(device)
        or not all(capabilities.get(feature) for feature in ("avx2", "fma3", "f16c"))
        or (dtype not in (None, "auto") and select_dtype(dtype, device) != torch.bfloat16)
    ):
        return False
    config = load_config(source)
    return (
        config is not None
        and config.model_type in FUSED_MODEL_TYPES
        and config.dtype == torch.bfloat16
        and getattr(config, "quantization_config", None) is None
    )


def _find_checkpoint(model: PreTrainedModel) -> MappedCheckpoint | None:
    return None if has_peft_adapter(model) else MappedCheckpoint.from_model(model)


def _is_supported(model: PreTrainedModel, checkpoint: MappedCheckpoint) -> bool:
    try:
        from overlay_guard.engines.local.cpu_runner import CpuRunner
    except Exception as error:  # Numba is missing, too new, or refuses this NumPy.
        _warn_about_fallback(error)
        return False
    return CpuRunner.supports(model, checkpoint)


def _warn_about_fallback(error: Exception) -> None:
    warnings.warn(
        f"The CPU kernels cannot be used, so decoding is slower: {error!r:.200}",
        RuntimeWarning,
        stacklevel=2,
    )
