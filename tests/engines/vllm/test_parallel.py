"""Several workers, replicas and nodes, all on this machine."""

import socket
import subprocess
import sys
from contextlib import closing

import pytest

from overlay_guard import Guard
from overlay_guard.errors import ModelError
from tests.engines.support import build_messages
from tests.engines.vllm.support import EAGER, assert_matches, build_mixed_batch, requires_vllm

pytestmark = requires_vllm


def test_model_split_over_two_workers(saved, local):
    import psutil  # It comes with vLLM.

    before = set(psutil.Process().children(recursive=True))
    with closing(saved.vllm(*EAGER, "--tensor-parallel-size", "2")) as engine:
        assert_matches(engine, local, build_mixed_batch())
        started_engine = set(psutil.Process().children(recursive=True)) - before
        ours = [process for process in started_engine if process.name().startswith("VLLM")]
        assert len(ours) == 3
    assert not psutil.wait_procs(ours, timeout=60)[1]
    assert not engine.is_alive
    with pytest.raises(ModelError, match="has been closed"):
        Guard(engine).chat(build_messages("Hi"))


def test_two_replicas_of_which_one_is_a_headless_node(saved, local):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    argv = [*EAGER, "--data-parallel-size", "2", "--data-parallel-size-local", "1"]
    argv += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(port)]
    serve = [sys.executable, "-m", "overlay_guard.cli", "serve", "--engine", "vllm"]
    serve += ["--model", saved.model, "--dtype", "float32"]
    serve += [word for adapter in saved.adapters for word in ("--adapter", adapter)]
    headless = ["--headless", "--data-parallel-start-rank", "1"]
    with subprocess.Popen([*serve, *argv, *headless]) as node:
        try:
            with closing(saved.vllm(*argv)) as engine:
                assert engine.client.num_replicas == 2
                for replica in (0, 1):  # The same prompts: a replica's cache is its own.
                    options = {"replica": replica, "scope": "both"}
                    (completion,) = assert_matches(
                        engine, local, build_mixed_batch()[4:5], **options
                    )
                    assert completion.cached_tokens == 0
                assert_matches(engine, local, build_mixed_batch(1))
        finally:
            node.terminate()
