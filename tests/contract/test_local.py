import pytest

from tests.contract.suite import Contract
from tests.server.support import create_ascii_guard


@pytest.fixture(scope="module")
def model_engine():
    with create_ascii_guard() as guard:
        yield guard.engine


@pytest.fixture(scope="module")
def reference():
    with create_ascii_guard() as guard:
        yield guard.engine


class TestLocal(Contract):
    pass
