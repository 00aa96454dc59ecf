"""Check the CUDA runner against the plain model, then time it beside its baselines."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import click

from benchmarks.cuda.rows import ROWS
from benchmarks.cuda.session import SHAPES, CudaSession, profile_kernels
from benchmarks.report import format_cases
from overlay_guard.engines.local import cuda_kernels


@click.command(help=__doc__, epilog=f"Rows: {', '.join(ROWS)}.")
@click.argument("rows", nargs=-1, type=click.Choice(list(ROWS)), metavar="[ROW]...")
@click.option(
    "--model",
    "models",
    multiple=True,
    default=["8b"],
    help=f"A name or directory, or a shape with random weights: {', '.join(SHAPES)}. Repeatable.",
)
@click.option("--adapter", help="The adapter of a trained model. [default: a random one]")
@click.option("--device", default="cuda", help="A CPU needs TRITON_INTERPRET=1 and --model tiny.")
@click.option("--profile/--no-profile", default=True, help="List each row's slowest kernels.")
@click.option(
    "--dependent-launch", is_flag=True, help="Overlap consecutive kernels (experimental)."
)
def main(
    rows: Sequence[str],
    models: Sequence[str],
    adapter: str | None,
    device: str,
    profile: bool,
    dependent_launch: bool,
) -> None:
    cuda_kernels.USES_DEPENDENT_LAUNCH = dependent_launch
    failures: list[str] = []

    @contextmanager
    def report_section(title: str) -> Iterator[None]:
        print(f"\n### {title}", flush=True)
        start = time.monotonic()
        try:
            yield
        except Exception:  # A failing row must not abort the others.
            traceback.print_exc()
            failures.append(title)
        print(f"({time.monotonic() - start:.1f} s)", flush=True)

    sessions = []
    for model in models:
        with report_section(f"{model}: start-up"):
            sessions.append(CudaSession(model, adapter, device))
    for session in sessions:
        with closing(session.engine):
            for name in rows or ROWS:
                with report_section(f"{session.name}: {name}"):
                    for case in ROWS[name](session):
                        print(format_cases([case.to_dict()]), flush=True)
    for session in sessions if profile else ():  # Last, as a profiler slows later launches.
        for name, workload in session.workloads.items():
            with report_section(f"{session.name}: profile of {name}"):
                print(profile_kernels(workload))
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
