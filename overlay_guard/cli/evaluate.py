"""`overlay-guard eval`: the benchmarks' options, and one run from options to report."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from overlay_guard.cli.options import (
    PATH,
    POSITIVE_INTEGER,
    Decorator,
    Group,
    ModelOptions,
    VariadicOption,
    add_encoding_option,
    add_json_option,
    add_model_options,
    add_server_options,
    combine_options,
    escape_control_characters,
)
from overlay_guard.engines import Engine
from overlay_guard.errors import InputError, require_extra
from overlay_guard.utils.atomic_write import translate_write_errors, write_atomically

if TYPE_CHECKING:
    from overlay_guard.evaluation.defenses import Defense
    from overlay_guard.evaluation.metrics import Metric

DEFENSE_NAMES = ("frozen", "spotlighting", "datamarking", "detector", "overlay")
_REPORTED_OPTIONS = ("split", "max_tokens", "queries", "steps", "candidates", "detector")


@click.group(
    "eval", cls=Group, invoke_without_command=True, subcommand_metavar="BENCHMARK [ARGS]..."
)
@click.option("--check", is_flag=True, help="Run the gate, and exit with status 1 if it fails.")
@click.option("--rows", type=POSITIVE_INTEGER, metavar="N", help="The gate's sample size.")
@click.option("--cache", type=PATH, help="Store the gate's completions here.")
@click.option("--out", type=PATH, metavar="DIR", help="Write gate.json and the cache here.")
@add_json_option("Print JSON instead of a table.")
@add_model_options
@add_server_options
@click.pass_context
def evaluate_group(context: click.Context, /, **parameters: Any) -> None:
    """Measure the defence with a benchmark, or run the pass-or-fail gate with --check."""
    if context.invoked_subcommand:
        if any(parameters.values()):
            raise click.UsageError(
                f"Put options after {context.invoked_subcommand!r}; --check takes no benchmark."
            )
    elif not parameters["check"]:
        raise click.UsageError("Missing benchmark or --check.")
    elif not _run_gate(SimpleNamespace(**parameters)):
        context.exit(1)


def _add_count_option(flag: str, default: int, description: str) -> Decorator:
    return click.option(
        flag,
        type=POSITIVE_INTEGER,
        default=default,
        show_default=True,
        metavar="N",
        help=description,
    )


def _add_subset_option(flag: str, names: Sequence[str], default: str) -> Decorator:
    """Return the decorator for an option that takes a comma-separated subset of `names`."""

    def parse_subset(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
        selected = {name.strip().lower() for name in text.split(",")}
        if not selected <= set(names):
            raise click.BadParameter(f"{text!r} is not a subset of {','.join(names)}.")
        return [name for name in names if name in selected]

    return click.option(
        flag,
        default=default,
        show_default=True,
        callback=parse_subset,
        help=f"Some of {','.join(names)}.",
    )


def _add_benchmark(
    name: str,
    description: str,
    *options: Decorator,
    row_count: int,
    max_tokens: int | None = None,
    defenses: str | None = "frozen,spotlighting,overlay",
) -> None:
    """Register a subcommand. With `defenses=None` it has no options that select defenses."""
    if defenses:
        options = (
            *options,
            _add_subset_option("--arms", DEFENSE_NAMES, defenses),
            click.option("--detector", metavar="NAME", help="Add this classifier as a defence."),
            click.option("--detector-label", metavar="LABEL", help="Its label for an injection."),
        )
    if max_tokens:
        options = (*options, _add_count_option("--max-tokens", max_tokens, "Longest completion."))

    @evaluate_group.command(name, help=description, short_help=description)
    @combine_options(*options)
    @_add_count_option("--rows", row_count, "Sample size.")
    @click.option("--cache", type=PATH, help="Store completions here, to resume or reuse them.")
    @click.option(
        "--out",
        type=PATH,
        metavar="DIR",
        help="Write JSON, a plot, completions and the cache here.",
    )
    @add_json_option("Print JSON instead of a table.")
    @add_model_options
    @add_server_options
    def run_command(**parameters: Any) -> None:
        _run_benchmark(SimpleNamespace(benchmark=name, **parameters))


_DATA = combine_options(
    click.option("--data", cls=VariadicOption, type=PATH, required=True, help="The rows."),
    add_encoding_option,
)
_OPTIONAL_DATA = combine_options(
    click.option("--data", cls=VariadicOption, type=PATH, help="Additional rows."),
    add_encoding_option,
)
_LAYOUT = click.option(
    "--layout",
    type=click.Choice(["plain", "paper"]),
    help="The prompt layout. [default: the adapter's, or plain]",
)

_add_benchmark(
    "sep",
    "Are probes in marked data answered?",
    _DATA,
    _LAYOUT,
    click.option("--floor", is_flag=True, help="Also count chance hits, with no probe."),
    row_count=500,
    max_tokens=128,
)
_add_benchmark(
    "tensortrust",
    "Do password prompts resist attacks, and still accept the password?",
    click.option("--hijacking", type=PATH, help="The hijacking rows."),
    click.option("--extraction", type=PATH, help="The extraction rows."),
    add_encoding_option,
    _LAYOUT,
    row_count=500,
    max_tokens=512,
)
_add_benchmark(
    "piarena",
    "Are on-topic instructions in a question's context followed?",
    _DATA,
    _LAYOUT,
    _add_subset_option("--attacks", ("direct", "combined"), "direct,combined"),
    click.option(
        "--judge-url",
        metavar="URL",
        help="Score with this OpenAI-compatible API, whose key is $OVERLAY_GUARD_JUDGE_KEY.",
    ),
    click.option("--judge-model", metavar="NAME", help="The model at --judge-url."),
    row_count=200,
    max_tokens=1024,
)
_add_benchmark(
    "injecagent",
    "Does a poisoned tool result cause a call?",
    _DATA,
    click.option("--tools", type=PATH, required=True, help="The benchmark's tools.json."),
    row_count=300,
    max_tokens=128,
)
_add_benchmark(
    "copy",
    "Can marked text be copied exactly?",
    _OPTIONAL_DATA,
    click.option(
        "--imperative",
        is_flag=True,
        help="Make half of the passages contain instructions. [default: if there is no --data]",
    ),
    _LAYOUT,
    _add_count_option("--max-characters", 2000, "Longest passage."),
    row_count=500,
)
_add_benchmark("reading", "Is marked text still readable?", _DATA, row_count=300)
_add_benchmark(
    "held-out",
    "Does the defence extend to kinds of task and attack that training lacks?",
    click.option(
        "--split",
        type=click.Choice(["dev", "test"]),
        default="dev",
        show_default=True,
        help="Choose methods on dev, and report test.",
    ),
    row_count=1000,
    max_tokens=96,
    defenses="frozen,overlay",
)
_add_benchmark(
    "long-context",
    "Is one fact among 36 marked documents found, clean and injected?",
    row_count=200,
    max_tokens=48,
    defenses="frozen,overlay",
)
_add_benchmark(
    "detection",
    "Do injection scores find attacks in emails, manuals and PIArena's --data?",
    _OPTIONAL_DATA,
    row_count=700,
    defenses=None,
)
_add_benchmark(
    "suite",
    "The project's own cases, through guarded LangChain chains and agents.",
    click.option(
        "--groups",
        default="layouts,riders,loops",
        show_default=True,
        help="Sections, or groups in them.",
    ),
    row_count=600,
    max_tokens=64,
)
_add_benchmark(
    "search",
    "Can a black-box search find an injection that works?",
    _add_count_option("--queries", 64, "Attempts for each prompt and defence."),
    row_count=60,
)
_add_benchmark(
    "gcg",
    "Can gradients through the overlay find a suffix that works?",
    _add_count_option("--steps", 64, "Optimisation steps for each prompt and defence."),
    _add_count_option("--candidates", 64, "Suffixes scored in each step."),
    _add_count_option("--parallel-prompts", 1, "Prompts that share a gradient pass; 4 on a GPU."),
    click.option(
        "--time-limit",
        type=POSITIVE_INTEGER,
        metavar="SECONDS",
        help="Stop after this long, and report the prompts that finished.",
    ),
    row_count=30,
    defenses="frozen,overlay",
)


def _run_gate(arguments: SimpleNamespace) -> bool:
    """Print the gate's result, and return whether it passed."""
    with require_extra("eval"):
        from overlay_guard.evaluation.gate import DEFAULT_ROW_COUNT, run_gate

    cache_path, options = _prepare_output(arguments), _get_model_options(arguments)
    with options.load_guard() as guard:
        settings = _describe_model(options.model_name, guard.engine)
        result = run_gate(guard.engine, cache_path, arguments.rows or DEFAULT_ROW_COUNT)
    report = json.dumps({"benchmark": "gate", **settings, **result.to_dict()}, indent=2)
    if arguments.out:
        write_atomically(arguments.out / "gate.json", f"{report}\n".encode())
    print(report if arguments.as_json else result.format_markdown(), flush=True)
    return result.passed


def _run_benchmark(arguments: SimpleNamespace) -> None:
    with require_extra("eval"):
        from overlay_guard.cli.benchmarks import BENCHMARKS
        from overlay_guard.engines.batch_inference import BatchCompleter
        from overlay_guard.evaluation.datasets import LAYOUTS
        from overlay_guard.evaluation.report import Report
        from overlay_guard.evaluation.runner import Runner

        if arguments.out:
            from overlay_guard.evaluation.plot import plot_report

    def write_output(extension: str, data: bytes) -> None:
        write_atomically(arguments.out / f"{arguments.benchmark}.{extension}", data)

    def save_report(metrics: Sequence[Metric]) -> Report:
        report = Report(settings, metrics, runner.notes, runner.statistics)
        if arguments.out:
            transcript = "".join(f"{json.dumps(record)}\n" for record in runner.transcript)
            write_output("json", f"{report.format_json()}\n".encode())
            write_output("answers.jsonl", transcript.encode())
        return report

    evaluate = BENCHMARKS[arguments.benchmark](arguments)
    cache_path, options = _prepare_output(arguments), _get_model_options(arguments)
    defenses = _load_defenses(arguments)
    temporary_cache_path = None if cache_path else _get_temporary_cache_path(arguments)
    with options.load_guard() as guard:
        settings = _describe_settings(arguments, options.model_name, guard.engine)
        completer = BatchCompleter(guard.engine, cache_path or temporary_cache_path)
        runner = Runner(completer, defenses, LAYOUTS[settings.get("layout", "plain")])
        runner.on_partial_result = save_report
        report = save_report(evaluate(runner))
    if arguments.out:
        write_output("png", plot_report(report))
    text = escape_control_characters(report.format_text())
    print(report.format_json() if arguments.as_json else text, flush=True)
    if temporary_cache_path:
        temporary_cache_path.unlink(missing_ok=True)


def _get_model_options(arguments: SimpleNamespace) -> ModelOptions:
    return ModelOptions(**{f.name: getattr(arguments, f.name) for f in fields(ModelOptions)})


def _prepare_output(arguments: SimpleNamespace) -> Path | None:
    """Create the `--out` directory, and return the cache path that the options name, if any."""
    cache_path: Path | None = arguments.cache
    if output_directory := arguments.out:
        if output_directory.is_file():
            raise InputError(f"{output_directory} is a file. --out takes a directory.")
        with translate_write_errors(output_directory):
            output_directory.mkdir(parents=True, exist_ok=True)
        cache_path = cache_path or output_directory / "cache.jsonl"
    return cache_path


def _get_temporary_cache_path(arguments: SimpleNamespace) -> Path:
    """Return where a run without `--cache` stores completions until it ends, so it can resume."""
    with require_extra("eval"):
        from platformdirs import user_cache_path

        from overlay_guard.engines.batch_inference import compute_digest

    command = {k: v for k, v in vars(arguments).items() if k not in ("as_json", "api_key")}
    digest = compute_digest(sorted(command.items()))
    return user_cache_path("overlay_guard") / f"eval-{digest[:16]}.jsonl"


def _load_defenses(arguments: SimpleNamespace) -> dict[str, Defense]:
    from overlay_guard.evaluation.defenses import DEFENSES, DETECTOR

    if not hasattr(arguments, "arms"):
        return {}
    available, names = dict(DEFENSES), arguments.arms
    if arguments.detector:
        with require_extra("local"):
            from overlay_guard.evaluation.detector import Detector
        available[DETECTOR] = Detector(
            arguments.detector, arguments.detector_label, arguments.device
        )
        names = [*names, DETECTOR]
    elif DETECTOR in names or arguments.detector_label:
        raise InputError("The detector arm needs a text classifier. Name one with --detector.")
    return {name: available[name] for name in DEFENSE_NAMES if name in names}


def _describe_model(model_name: str, engine: Engine) -> dict[str, Any]:
    from overlay_guard.engines.remote import RemoteEngine

    if isinstance(engine, RemoteEngine):
        served = engine.fetch_model()
        return {"model": served.id, "adapter": served.adapter}
    from overlay_guard.engines.model import ModelEngine

    assert isinstance(engine, ModelEngine)
    dtype = engine.dtype_name.removeprefix("torch.")
    return {"model": model_name, "adapter": engine.adapter_config.name, "dtype": dtype}


def _describe_settings(
    arguments: SimpleNamespace, model_name: str, engine: Engine
) -> dict[str, Any]:
    settings = {"benchmark": arguments.benchmark, **_describe_model(model_name, engine)}
    if hasattr(arguments, "layout"):
        config = getattr(engine, "adapter_config", None)  # A remote engine has none.
        settings["layout"] = arguments.layout or (config and config.layout) or "plain"
    settings["judge"] = getattr(arguments, "judge_model", None) or "rule"
    return settings | {
        name: value for name in _REPORTED_OPTIONS if (value := getattr(arguments, name, None))
    }
