from contextlib import closing

import pytest

from overlay_guard.engines.vllm import VllmEngine
from tests.engines.vllm.support import EAGER, IS_INTERPRETED, SavedModel


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return SavedModel.create(tmp_path_factory.mktemp("vllm"), eos_token_id=[2, 1])


@pytest.fixture(scope="session")
def local(saved):
    with closing(saved.local()) as engine:
        yield engine


@pytest.fixture(scope="session")
def started_engine(saved):
    """Starts are slow, so every test that can shares this engine."""
    from prometheus_client import REGISTRY

    from overlay_guard.engines.vllm.launcher import prepare_launch

    launch = prepare_launch(saved.model, saved.adapters, "float32", EAGER)
    # vLLM turns this off on a CPU, and on a GPU it is the default.
    launch.config.scheduler_config.async_scheduling = IS_INTERPRETED
    with closing(VllmEngine(launch)) as engine:
        # The next engine to start takes this one's counters out of the registry.
        yield engine, REGISTRY._names_to_collectors["vllm:num_preemptions"]


@pytest.fixture(scope="session")
def engine(started_engine):
    return started_engine[0]


@pytest.fixture(scope="session")
def count_preemptions(started_engine):
    """Counts the shared engine's preemptions so far."""

    def count():
        (metric,) = started_engine[1].collect()
        return sum(sample.value for sample in metric.samples if sample.name.endswith("_total"))

    return count
