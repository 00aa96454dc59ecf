"""Measure the CPU time that the server spends on each kind of input, outside the model.

    python -m benchmarks.input_scaling [--model MODEL] [--adapter ADAPTER] [--worst]

It times parsing, rendering, tokenising and grammar compilation at an input's usual size and at ten
times that, and fails if the time grows more than 13-fold. `--worst` adds the sizes at the limits.
"""

import sys
import time
from contextlib import suppress

import click

from benchmarks.server_inputs import INPUT_KINDS, encode_body
from overlay_guard.cli.options import ModelOptions
from overlay_guard.engines.model import ModelEngine
from overlay_guard.errors import OverlayGuardError
from overlay_guard.protocol.requests import ChatBody
from overlay_guard_server import limits

_MAX_RATIO = 13
_REPEAT_COUNT = 5


def measure_body(engine: ModelEngine, content: bytes) -> tuple[float, str]:
    """Return the least CPU seconds of several runs, and whether `content` is accepted."""
    durations, outcome = [], "rejected"
    for _ in range(_REPEAT_COUNT):
        start = time.process_time()
        with suppress(OverlayGuardError):
            body = ChatBody.read(limits.parse_json(content, engine.context_window))
            request = limits.build_request(body, engine.context_window)
            engine.create_generation_state(request, engine.render_and_validate(request))
            outcome = "accepted"
        durations.append(time.process_time() - start)
    return min(durations), outcome


@click.command(help=__doc__)
@click.option("--model")
@click.option("--adapter", "adapters", multiple=True)
@click.option("--worst", "includes_worst", is_flag=True)
def main(model: str | None, adapters: tuple[str, ...], includes_worst: bool) -> None:
    engine, ratios = ModelOptions(model, adapters, "cpu", None).load_engine(), []
    for name, kind in INPUT_KINDS.items():
        sizes = (kind.usual_size, 10 * kind.usual_size, *(kind.worst_sizes * includes_worst))
        results = [measure_body(engine, encode_body(kind.build_body(size))) for size in sizes]
        ratios.append(results[1][0] / results[0][0])
        cells = (
            f"{size:,}: {seconds * 1000:.1f} ms{' (rejected)' * (outcome == 'rejected')}"
            for size, (seconds, outcome) in zip(sizes, results, strict=True)
        )
        print(f"{name:<23} x{ratios[-1]:<5.1f} {'; '.join(cells)}", flush=True)
    sys.exit(int(max(ratios) > _MAX_RATIO))


if __name__ == "__main__":
    main()
