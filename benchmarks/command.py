"""`overlay-guard ask` beside a minimal transformers script, each in a new process."""

import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.bench import COMMAND, BenchmarkSession, select_round_count
from benchmarks.processes import run_command
from benchmarks.timing import Case, Comparison

ASK, SCRIPT = "`overlay-guard ask`", "transformers script"
COMPLETION_TOKENS = "16"


def run(bench: BenchmarkSession) -> Iterator[Case]:
    for size in bench.settings.sizes:
        with tempfile.TemporaryDirectory() as directory:
            yield from _measure_commands(bench, size, _build_commands(bench, size, Path(directory)))


def _build_commands(bench: BenchmarkSession, size: int, directory: Path) -> dict[str, list[str]]:
    task = bench.tasks.create_task(size, "Explain this at length.", seed=size)
    documents, user_turn = directory / "documents.txt", directory / "user.txt"
    documents.write_text(task.documents, encoding="utf-8")
    user_turn.write_text(replace(task, marked=False).messages()[1]["content"], encoding="utf-8")
    ask = [*COMMAND, "ask", task.question, str(documents), "--max-tokens", COMPLETION_TOKENS]
    script = [sys.executable, "-P", str(Path(__file__).with_name("minimal.py"))]
    script += [bench.settings.model, str(bench.device)]
    return {
        f"{SCRIPT} in {dtype}": [*script, dtype, COMPLETION_TOKENS, task.system, str(user_turn)]
        for dtype in bench.baseline_dtypes
    } | {ASK: [*ask, *bench.get_model_arguments()]}


def _measure_commands(
    bench: BenchmarkSession, size: int, commands: dict[str, list[str]]
) -> Iterator[Case]:
    peaks: dict[str, list[float]] = {name: [] for name in commands}

    def measure_seconds(name: str, _: int) -> float:
        result = run_command(commands[name])
        peaks[name].append(result.peak_megabytes)
        return result.first_output_seconds

    # This process has just read the same libraries and weights, so the disk cache is warm.
    samplers = {name: partial(measure_seconds, name) for name in commands}
    samples = bench.measure(samplers, select_round_count(size, 3, 1, 1), warm_up=0)
    scripts = [name for name in commands if name != ASK]
    yield Case(f"{size:,} tokens, first token", "s", samples, [Comparison(ASK, scripts)])
    yield Case(f"{size:,} tokens, peak memory", "MB", peaks, [Comparison(ASK, scripts, 1.15)])
