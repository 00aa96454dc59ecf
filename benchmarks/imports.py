"""Import time and `--help` time, in a new process."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.bench import COMMAND, BenchmarkSession
from benchmarks.timing import Case, Comparison, create_millisecond_sampler

BASELINE, IMPORT, HELP = "`import httpx, pydantic`", "`import overlay_guard`", "`--help`"
GUARD = "`from overlay_guard import Guard`"


def run(bench: BenchmarkSession) -> Iterator[Case]:
    commands = {code: [sys.executable, "-c", code.strip("`")] for code in (BASELINE, IMPORT, GUARD)}
    samplers = {
        name: create_millisecond_sampler(
            partial(subprocess.run, command, check=True, capture_output=True)
        )
        for name, command in {**commands, HELP: [*COMMAND, "--help"]}.items()
    }
    comparisons = [
        Comparison(IMPORT, [BASELINE], 1.5),
        Comparison(GUARD, [BASELINE]),
        Comparison(HELP, [BASELINE], 2),
    ]
    yield Case("A new process", "ms", bench.measure(samplers, 15), comparisons)
