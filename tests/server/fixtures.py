"""Fixtures for tests that use a real server on a tiny model. A `conftest.py` imports them."""

import threading

import pytest

from tests.engines.support import TIMEOUT_SECONDS
from tests.server.support import (
    create_ascii_guard,
    create_http_client,
    create_openai_client,
    run_server,
)

__all__ = ["barrier", "http", "local", "openai_client", "url"]


@pytest.fixture(scope="package")
def local():
    with create_ascii_guard() as guard:
        yield guard


@pytest.fixture(scope="package")
def url(local):
    with run_server(local.engine, names=("tiny", "org/alias")) as server_url:
        yield server_url


@pytest.fixture(scope="package")
def http(url):
    with create_http_client(url) as http_client:
        yield http_client


@pytest.fixture(scope="package")
def openai_client(url):
    with create_openai_client(url) as connection:
        yield connection


class StepBarrier:
    """A forward hook that counts the model's steps and can block them until `release`."""

    def __init__(self):
        self.step_count, self.step_limit = 0, None
        self._is_blocked, self._is_released = threading.Event(), threading.Event()

    def block_after(self, step_count):
        self.step_limit = self.step_count + step_count

    def wait_until_blocked(self):
        assert self._is_blocked.wait(TIMEOUT_SECONDS)

    def release(self):
        self._is_released.set()

    def __call__(self, *_):
        if self.step_limit is not None and self.step_count >= self.step_limit:
            self._is_blocked.set()
            self._is_released.wait(TIMEOUT_SECONDS)
        self.step_count += 1


@pytest.fixture
def barrier(local):
    step_barrier = StepBarrier()
    with local.engine.overlaid.model.register_forward_pre_hook(step_barrier):
        yield step_barrier
        step_barrier.release()
