"""Time overlay_guard beside its baselines. docs/evaluation.md has the method."""

import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import closing
from importlib import import_module
from typing import Any

import click

from benchmarks.bench import BenchmarkSession, Settings, SkippedError
from benchmarks.report import Report, describe_environment
from overlay_guard.cli.options import (
    PATH,
    POSITIVE_INTEGER,
    Command,
    VariadicOption,
    add_model_options,
)

ROWS = {
    "imports": "Importing the package, and `--help`",
    "rendering": "`render`",
    "wrapping": "`OverlayGuard` around a RAG chain whose model answers at once",
    "frameworks": "The LlamaIndex and Haystack integrations, with a model that answers at once",
    "first_token": "Time to first token",
    "marked_decoding": "Decoding after a marked prompt",
    "decoding": "Decoding, one stream",
    "rag": "A whole RAG request",
    "concurrency": "16 concurrent RAG requests",
    "agent": "8-turn agent loop",
    "agent_vllm": "8-turn agent loop on vLLM",
    "command": "From command to first token, and peak memory",
    "training": "Training",
}
"""Each row is a module of this package with `run(bench: Bench) -> Iterator[Case]`."""


def run_rows(rows: Sequence[str], bench: BenchmarkSession) -> bool:
    """Measure the rows, saving after each case. Returns whether all ran without an error."""
    report, succeeded = Report(bench.settings.output), True
    for name in rows:
        row, start = (
            report.start_row(name, ROWS[name], describe_environment(bench)),
            time.monotonic(),
        )
        try:
            for case in import_module(f"benchmarks.{name}").run(bench):
                row["cases"].append(case.to_dict())
                report.save()
                print(f"{name}: {case.name}", file=sys.stderr)
        except SkippedError as reason:
            bench.add_note(f"Skipped: {reason}")
        except Exception as error:  # A failing row must not abort a long run.
            traceback.print_exc()
            bench.add_note(f"Failed: {type(error).__name__}: {error}")
            succeeded = False
        row.update(notes=bench.pop_notes(), seconds=round(time.monotonic() - start))
        report.save()
    print(report.format_markdown(rows))
    return succeeded


@click.command(cls=Command, help=__doc__, epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@add_model_options
@click.option(
    "--sizes",
    cls=VariadicOption,
    type=POSITIVE_INTEGER,
    default=Settings.sizes,
    help="Prompt tokens.",
)
@click.option("--rounds", type=POSITIVE_INTEGER, help="For every case. [default: by case]")
@click.option("--brief", is_flag=True, help="Time Guard.local and its closest baselines only.")
@click.option("--no-compile", is_flag=True, help="Omit the baseline that `torch.compile` builds.")
@click.option(
    "--baseline-dtypes",
    cls=VariadicOption,
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="For transformers. [default: the engine's, and float32 where torch emulates that]",
)
@click.option(
    "--llama-types",
    cls=VariadicOption,
    type=click.Choice(Settings.llama_types),
    default=Settings.llama_types,
    help="For llama.cpp. A trial selects the faster.",
)
@click.option("--llama-server", default=Settings.llama_server, help="llama.cpp's server program.")
@click.option("--output", type=PATH, default=Settings.output, help="The directory for results.")
def main(rows: Sequence[str], model: str | None, adapter: Sequence[str], **options: Any) -> None:
    settings = Settings(model or Settings.model, list(adapter) or None, **options)
    with closing(BenchmarkSession(settings)) as bench:
        sys.exit(0 if run_rows(rows or list(ROWS), bench) else 1)


if __name__ == "__main__":
    main()
