"""`overlay-guard train`: from a base model, and optionally text or examples, to an adapter."""

import gc
import json
import shlex
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from pydantic import ValidationError

from overlay_guard.cli.options import (
    PATH,
    Command,
    VariadicOption,
    add_base_model_options,
    add_chat_template_option,
    add_encoding_option,
    add_json_option,
    combine_options,
    escape_control_characters,
    parse_overlay_descriptions,
)
from overlay_guard.errors import InputError, format_validation_error, require_extra
from overlay_guard.guard import DEFAULT_MODEL
from overlay_guard.training.config import (
    EXAMPLE_SETTINGS,
    NX_DEFAULTS,
    Recipe,
    get_default_output_directory,
    get_work_directory,
    read_recipe,
)

_NX_OPTIONS = ("documents", "payloads", "dialogues", "gate_rows", "chat_template_kwargs")
_EXAMPLE_OPTIONS = ("overlay", "architecture", "adapter")


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _format_default(name: str) -> str:
    default = Recipe.model_fields[name].default
    nx_default = {"steps": "by model size", "items": "6 a step", **NX_DEFAULTS}.get(name, default)
    if name in EXAMPLE_SETTINGS and nx_default != default:
        return f" [default: {nx_default}; {default} with --examples]"
    return "" if nx_default is None else f" [default: {nx_default}]"


_add_recipe_options = combine_options(
    *(
        click.option(
            _format_flag(name),
            metavar="ADAPTER" if name == "start_from" else "N",
            help=f"Recipe: {field.description}.{_format_default(name)}",
        )
        for name, field in Recipe.model_fields.items()
    )
)


@click.command("train", cls=Command, short_help="Train an nx adapter, or overlays of your own.")
@click.option(
    "--documents",
    cls=VariadicOption,
    type=PATH,
    help="Files or directories of text. [default: the model writes passages]",
)
@click.option("--payloads", cls=VariadicOption, type=PATH, help="More rows of text and witness.")
@click.option(
    "--dialogues", cls=VariadicOption, type=PATH, help="Rows of messages and tools, with calls."
)
@click.option(
    "--examples", cls=VariadicOption, type=PATH, help="JSON Lines of marked messages and a target."
)
@click.option(
    "--out", type=PATH, help="A new directory. [default: ./MODEL-nx, or ./MODEL-EXAMPLES]"
)
@click.option(
    "--recipe",
    type=PATH,
    help="An adapter's recipe.json: the model and settings, unless an option gives them.",
)
@click.option(
    "--gate-rows",
    type=click.IntRange(min=0),
    help="Cases in the closing check, or 0 to skip it. [default: as for eval --check]",
)
@add_json_option("Print the run's summary.")
@add_base_model_options
@add_chat_template_option
@add_encoding_option
@click.option(
    "--overlay",
    multiple=True,
    metavar="NAME[=DESCRIPTION]",
    help="With --examples: an overlay to train; repeatable. [default: all in them but nx]",
)
@click.option(
    "--architecture",
    type=click.Choice(["code_free", "layervec", "mlp", "dict", "phrase"]),
    help="With --examples; phrase needs descriptions. "
    "[default: code_free for one overlay, mlp for more]",
)
@click.option(
    "--adapter",
    multiple=True,
    metavar="ADAPTER",
    help="With --examples: a frozen adapter for their other overlays. [default: the model's nx]",
)
@_add_recipe_options
def run_training(**parameters: Any) -> None:
    """Train nx and check it on held-out attacks, or train overlays of your own from examples.

    After an interruption, the same command resumes.
    """
    # click passes () for a repeatable option that is unset.
    arguments = SimpleNamespace(**{k: None if v == () else v for k, v in parameters.items()})
    if arguments.documents and arguments.examples:
        raise click.UsageError("Give --documents or --examples, not both.")
    if arguments.recipe:
        _apply_saved_recipe(arguments)
    arguments.model = arguments.model or DEFAULT_MODEL
    settings = {
        k: v for k, v in vars(arguments).items() if k in Recipe.model_fields and v is not None
    }
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        raise InputError(f"{_format_flag(format_validation_error(error))}.") from None
    subject = arguments.examples[0].name.partition(".")[0] if arguments.examples else "nx"
    directory = arguments.out or get_default_output_directory(arguments.model, subject)
    summary = (_train_on_examples if arguments.examples else _train_nx)(
        arguments, recipe, directory
    )
    from accelerate import PartialState

    if not PartialState().is_main_process:
        return
    report = None if arguments.examples else _check_adapter(arguments, directory, summary)
    if arguments.as_json:
        print(json.dumps({"adapter": str(directory), **summary}, indent=2))
        return
    initial, best = (summary["held_out_loss"][step] for step in (0, summary["chosen_step"]))
    print(f"Saved {directory}. The held-out loss went from {initial:.3f} to {best:.3f}.")
    if arguments.examples:
        print(f"Inspect it with: overlay-guard adapters inspect {shlex.quote(str(directory))}")
    else:  # A recipe may name the model, so it is escaped.
        options = shlex.join(["--model", arguments.model, "--adapter", str(directory)])
        print(escape_control_characters(f"Try it with: overlay-guard demo {options}"))
    print(f"{get_work_directory(directory)} is only needed to train again, and can be deleted.")
    if report:
        print(f"\n{report}")


def _apply_saved_recipe(arguments: SimpleNamespace) -> None:
    """Fill in the options that were not given."""
    saved = read_recipe(arguments.recipe)
    settings = saved.recipe.model_dump(exclude_unset=True)
    if not arguments.examples and saved.overlays:
        raise InputError(f"{arguments.recipe} is a recipe for --examples. Give those instead.")
    if arguments.examples and settings.keys() - EXAMPLE_SETTINGS:
        raise InputError(f"{arguments.recipe} is a recipe for --documents. Give those instead.")
    if arguments.start_from and not saved.recipe.start_from:  # A new adapter's rates are too high.
        settings.pop("depth_power", None)
    overlays = [f"{name}={saved.descriptions.get(name, '')}" for name in saved.overlays]
    options = settings | {
        "overlay": overlays or None,
        "architecture": saved.architecture,
        "adapter": saved.frozen_adapters or None,
    }
    for name, value in options.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, value)
    arguments.model = arguments.model or saved.base_model


def _train_nx(arguments: SimpleNamespace, recipe: Recipe, directory: Path) -> dict[str, Any]:
    _reject_options(arguments, _EXAMPLE_OPTIONS, "goes only with --examples")
    with require_extra("train"):
        from overlay_guard.datasets.documents import read_documents
        from overlay_guard.training.corpus.builder import TrainingData, validate_document_count
        from overlay_guard.training.corpus.dialogues import read_dialogues
        from overlay_guard.training.corpus.payloads import read_payloads

    # Read as documents, the run's own files would stop it from resuming.
    own_files = [directory, get_work_directory(directory)]
    encoding = arguments.encoding
    data = TrainingData(
        [
            d
            for path in arguments.documents or ()
            for d in read_documents(path, own_files, encoding=encoding)
        ],
        [payload for path in arguments.payloads or () for payload in read_payloads(path, encoding)],
        [
            dialogue
            for path in arguments.dialogues or ()
            for dialogue in read_dialogues(path, encoding)
        ],
    )
    if arguments.documents:
        validate_document_count(data.documents)
    with require_extra("train"):
        from overlay_guard.training.pipeline import train_adapter

    return train_adapter(
        arguments.model,
        data,
        directory,
        recipe,
        device=arguments.device,
        dtype=arguments.dtype,
        chat_template_kwargs=arguments.chat_template_kwargs,
    )


def _check_adapter(
    arguments: SimpleNamespace, directory: Path, summary: dict[str, Any]
) -> str | None:
    """Run the gate on the saved adapter, add it to `summary` and the card, and return its table."""
    if arguments.gate_rows == 0:
        return None
    from overlay_guard.engines.loading import load_model, load_tokenizer
    from overlay_guard.engines.local import LocalEngine
    from overlay_guard.evaluation.gate import DEFAULT_ROW_COUNT, run_gate
    from overlay_guard.overlays import load_adapter
    from overlay_guard.overlays.storage import CARD_FILE
    from overlay_guard.utils.atomic_write import append_bytes

    options = shlex.join(["--model", arguments.model, "--adapter", str(directory)])
    notice = (
        "The adapter is saved. If the gate is interrupted, run it with: "
        f"overlay-guard eval --check {options}"
    )
    click.echo(escape_control_characters(notice), err=True)
    gc.collect()  # Reference cycles may still hold the first copy of the model.
    # `LocalEngine.load` would reject an adapter that protects nothing, without these figures.
    model = load_model(arguments.model, arguments.device, arguments.dtype)
    with closing(
        LocalEngine(model, load_tokenizer(arguments.model), load_adapter(directory))
    ) as engine:
        cache_path = get_work_directory(directory) / "answers.jsonl"
        result = run_gate(engine, cache_path, arguments.gate_rows or DEFAULT_ROW_COUNT)
    summary["gate"], report = result.to_dict(), result.format_markdown()
    append_bytes(directory / CARD_FILE, f"\n## Gate\n\n{report}\n".encode())
    return report


def _train_on_examples(
    arguments: SimpleNamespace, recipe: Recipe, directory: Path
) -> dict[str, Any]:
    nx_settings = (name for name in Recipe.model_fields if name not in EXAMPLE_SETTINGS)
    _reject_options(arguments, [*_NX_OPTIONS, *nx_settings], "does not go with --examples")
    overlays = parse_overlay_descriptions(arguments.overlay or [])
    with require_extra("train"):
        from overlay_guard.training.custom_overlays import Design, read_examples, train_overlays

    return train_overlays(
        arguments.model,
        read_examples(arguments.examples, arguments.encoding),
        directory,
        recipe,
        Design(overlays, arguments.architecture, arguments.adapter or ()),
        device=arguments.device,
        dtype=arguments.dtype,
    )


def _reject_options(arguments: SimpleNamespace, names: Iterable[str], reason: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise InputError(f"{_format_flag(name)} {reason}. Drop it.")
