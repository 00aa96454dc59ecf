"""Compilation, which is on by default, and the cache that it leaves on disk."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from overlay_guard.engines.vllm import VllmEngine
from overlay_guard.engines.vllm.self_test import check_replica, run_self_test
from overlay_guard.errors import AdapterError
from tests.engines.vllm.support import (
    SMALL,
    SavedModel,
    assert_matches,
    build_mixed_batch,
    requires_vllm,
)

pytestmark = requires_vllm


@pytest.fixture
def saved(tmp_path):
    """vLLM runs Llama through transformers, for which it stores no compiled graph."""
    return SavedModel.create(tmp_path, "qwen3")


@pytest.fixture
def local(saved):
    with closing(saved.local()) as engine:
        yield engine


def test_graph_that_stock_vllm_left_is_not_used_and_our_own_is(
    saved, local, monkeypatch, capfd, subtests
):
    from overlay_guard.engines.vllm.client import Client
    from overlay_guard.engines.vllm.launcher import prepare_launch

    fix = Path(__file__).parent / "loading_fix"
    monkeypatch.setenv("PYTHONPATH", str(fix), prepend=os.pathsep)
    stock = prepare_launch(saved.model, saved.adapters, "float32", SMALL)
    stock.config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
    stock.config.scheduler_config.scheduler_cls = None
    stock.config.additional_config.clear()
    with subtests.test("the self-test refuses stock vLLM"), closing(Client(stock)) as client:
        with pytest.raises(AdapterError, match="lacks this adapter"):
            client.submit(run_self_test(client, "digest", 1)).result()
        with pytest.raises(AdapterError, match="reused cached states that had other marks"):
            client.submit(check_replica(client, 0, 1)).result()
        stock.config.cache_config.block_size = 8  # Now the self-test's prompt fills no block.
        with pytest.raises(AdapterError, match="Marks change nothing on replica 0"):
            client.submit(check_replica(client, 0, 1)).result()
        assert "saved AOT compiled function" in capfd.readouterr().out

    for event in ("saved AOT compiled function", "Directly load AOT compilation"):
        with subtests.test(event):
            with closing(VllmEngine.load(saved.model, saved.adapters, "float32", SMALL)) as engine:
                assert_matches(engine, local, build_mixed_batch())
            assert event in capfd.readouterr().out
