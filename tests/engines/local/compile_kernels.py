"""Compiles the CUDA runner's kernels without a GPU, in place of launching them."""

from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from overlay_guard.engines.local.cuda_runner import CudaRunner
from overlay_guard.engines.local.kv_cache import ScheduledTokens
from overlay_guard.engines.local.layer_weights import ModelWeights
from overlay_guard.overlays import OverlaidModel
from tests.tiny import create_random_adapter, create_tiny_model

MAX_SHARED_BYTES = 99 * 1024
"""The limit of compute capability 8.6, which is the lowest among the supported GPUs."""
launch_kernel = triton.JITFunction.run


def compile_kernel(function, *arguments, **options):
    options |= {"warmup": True, "STARTS_EARLY": True, "launch_pdl": True}
    kernel = launch_kernel(function, *arguments, **options)
    assert kernel.metadata.shared <= MAX_SHARED_BYTES, kernel.name
    print(kernel.name)


if __name__ == "__main__":
    driver = Mock(
        get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_kernel
    model = create_tiny_model("qwen3", head_dim=128, num_hidden_layers=1).bfloat16()
    overlaid = OverlaidModel(model, create_random_adapter(model))
    with torch.inference_mode():
        runner = CudaRunner(overlaid, ModelWeights.from_model(model))
        for mark in (0, 1):
            runner(runner.create_kv_cache(), [ScheduledTokens([0], 0, 1)], [5], [mark], [0])
