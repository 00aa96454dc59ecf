import threading

import pytest

from tests.engines.support import PATIENCE
from tests.server.support import client, plain_guard, serving


@pytest.fixture(scope="package")
def local():
    with plain_guard() as guard:
        yield guard


@pytest.fixture(scope="package")
def url(local):
    with serving(local.engine, names=("tiny", "org/alias")) as address:
        yield address


@pytest.fixture(scope="package")
def http(url):
    with client(url) as connection:
        yield connection


class Brake:
    """Once `after(n)` is called, the model takes n more steps and then waits for `release`."""

    def __init__(self):
        self.steps, self._limit = 0, None
        self._holding, self._released = threading.Event(), threading.Event()

    def after(self, steps):
        self._limit = self.steps + steps

    def wait_until_holding(self):
        assert self._holding.wait(PATIENCE)

    def release(self):
        self._released.set()

    def __call__(self, *_):
        if self._limit is not None and self.steps >= self._limit:
            self._holding.set()
            self._released.wait(PATIENCE)
        self.steps += 1


@pytest.fixture
def brake(local):
    brake = Brake()
    with local.engine.overlaid.model.register_forward_pre_hook(brake):
        yield brake
        brake.release()
