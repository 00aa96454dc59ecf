import pytest
import torch

from overlay_guard.engines.local import LocalEngine
from tests.contract.suite import Contract
from tests.engines.local.test_cpu_kernels import create_runner
from tests.server.support import create_ascii_guard
from tests.tiny import create_tiny_tokenizer

pytestmark = pytest.mark.skipif(
    not torch.cpu.get_capabilities().get("avx2"), reason="the kernels need AVX2"
)


@pytest.fixture(scope="module")
def runner_and_plain_model(tmp_path_factory):
    model = create_ascii_guard(head_dim=32).engine.overlaid.model.bfloat16()
    return create_runner(tmp_path_factory.mktemp("model"), model)


@pytest.fixture(scope="module")
def model_engine(runner_and_plain_model):
    runner, plain = runner_and_plain_model
    return LocalEngine(runner.original.model, create_tiny_tokenizer(), plain.adapter, runner)


@pytest.fixture(scope="module")
def reference(runner_and_plain_model):
    _, plain = runner_and_plain_model
    return LocalEngine(plain.model, create_tiny_tokenizer(), plain.adapter)


class TestCpuKernels(Contract):
    pass
