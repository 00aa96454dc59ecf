"""The suite that every engine passes, directly and through a real server."""

import pytest

from tests.contract.suite import Contract
from tests.engines.vllm.support import requires_vllm


@pytest.fixture(scope="module")
def model_engine(engine):
    return engine


@pytest.fixture(scope="module")
def reference(local):
    return local


@requires_vllm
class TestVllm(Contract):
    pass
