"""The agent loop on vLLM, against the settings that the paper's plugin needs."""

import sys
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from benchmarks import agent
from benchmarks.bench import BenchmarkSession, SkippedError
from benchmarks.clients import create_timed_client, stream_guard
from benchmarks.processes import run_server_process
from benchmarks.timing import Case
from overlay_guard import Guard

_CONFIGURATIONS = {
    "server on vLLM": [],
    # vLLM's own block size on a CPU, which prefills faster than ours.
    agent.PAPER: ["--enforce-eager", "--no-enable-prefix-caching", "--block-size", "128"],
}
_TEST_BUILD = Path(__file__).parents[1] / ".venv-vllm" / "bin" / "python"
# By default vLLM reserves one core, and most of the memory for its cache.
_CPU_ENVIRONMENT = ["env", "VLLM_CPU_OMP_THREADS_BIND=nobind", "VLLM_ENABLE_V1_MULTIPROCESSING=0"]
_CPU_CACHE = ["--kv-cache-memory-bytes", "400M"]


def run(bench: BenchmarkSession) -> Iterator[Case]:
    if not find_spec("vllm") and not _TEST_BUILD.exists():
        raise SkippedError("vLLM is not installed, and scripts/test-vllm has not been run.")
    python, settings = sys.executable if find_spec("vllm") else str(_TEST_BUILD), bench.settings
    command = [python, "-m", "overlay_guard.cli", "serve", "--engine", "vllm"]
    command += ["--model", settings.model, "--dtype", bench.dtype, "--max-model-len", "6144"]
    command += bench.get_adapter_arguments()
    if bench.device.type == "cpu":
        command = [*_CPU_ENVIRONMENT, *command, *_CPU_CACHE]
    samples: dict[str, list[float]] = {}
    lengths: dict[tuple[int, int], int] = {}
    for name, options in _CONFIGURATIONS.items():
        with run_server_process([*command, *options]) as url, Guard.remote(url) as guard:
            arm = {name: create_timed_client(bench, partial(stream_guard, guard))}
            samples |= agent.measure(bench, arm, lengths)
    bench.add_note("The variants ran sequentially, since each server needs the whole device.")
    yield agent.build_case(samples)
