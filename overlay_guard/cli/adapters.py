"""`overlay-guard adapters`: list, inspect, import, check and extend adapters."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlay_guard.cli.options import (
    PATH,
    Group,
    ModelOptions,
    VariadicOption,
    add_encoding_option,
    add_json_option,
    add_model_options,
    escape_control_characters,
    format_single_line,
    parse_overlay_descriptions,
)
from overlay_guard.datasets.files import read_text
from overlay_guard.errors import AdapterError, InputError, require_extra
from overlay_guard.paper import OVERLAY_SETS
from overlay_guard.spans import NX

if TYPE_CHECKING:
    from overlay_guard.overlays import Adapter, AdapterConfig
    from overlay_guard.overlays.analysis import Geometry

_add_output_option = click.option(
    "--out", "output_directory", required=True, type=PATH, help="A new directory."
)


@click.group("adapters", cls=Group)
def adapters_group() -> None:
    """List, inspect, import and check adapters."""


@adapters_group.command("list")
@add_json_option()
def list_adapters(as_json: bool) -> None:
    """List the bundled adapters."""
    with require_extra("local"):
        from overlay_guard.overlays import storage

    configs = [storage.read_config(path) for path in storage.list_bundled_adapters().values()]
    if as_json:
        print(json.dumps([_summarize_config(config) for config in configs], indent=2))
        return
    rows = [(c.name, c.base_model, c.architecture, ", ".join(c.overlays)) for c in configs]
    _print_table(rows, ("name", "base model", "architecture", "overlays"))


@adapters_group.command("inspect")
@click.argument("source", metavar="ADAPTER")
@click.option("--plot", "plot_path", type=PATH, help="Plot the geometry: .png, .svg or .pdf.")
@add_json_option()
def inspect_adapter(source: str, plot_path: Path | None, as_json: bool) -> None:
    """Show an adapter's card and geometry.

    ADAPTER is a directory, a bundled name or a repository.
    """
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot takes a .png, .svg or .pdf file, not {plot_path.name}.")
    with require_extra("local"):
        from overlay_guard.overlays import analysis, storage

    directory = storage.resolve_adapter_directory(source)
    adapter, card_path = storage.load_adapter(directory), directory / storage.CARD_FILE
    card = read_text(card_path) if card_path.is_file() else None
    geometry = analysis.measure_geometry(adapter)
    summary = _summarize_config(adapter.config)
    summary["parameters"] = sum(weight.numel() for weight in adapter.parameters())
    if plot_path:
        with require_extra("eval"):
            title = format_single_line(adapter.config.name)[:100]
            analysis.plot_geometry(geometry, title, plot_path)
    if as_json:
        print(json.dumps(summary | {"card": card, "geometry": asdict(geometry)}))
        return
    summary["layers"] = len(geometry.layers)
    _print_table(
        (key.replace("_", " "), _format_value(value)) for key, value in summary.items() if value
    )
    print()
    _print_geometry(geometry)
    if card:  # The prefix keeps the card's text from imitating the table above.
        print("\nThe card, as its author wrote it:")
        print(textwrap.indent(escape_control_characters(card).rstrip(), "| ", lambda line: True))


@adapters_group.command("import")
@click.argument("checkpoint", type=PATH)
@click.option("--base", required=True, metavar="MODEL", help="The base model's name or directory.")
@click.option("--phrases", "phrases_path", type=PATH, help="A phrase set's phrases.pt.")
@click.option("--set", "set_name", type=click.Choice(list(OVERLAY_SETS)), help="The paper's set.")
@click.option("--overlays", cls=VariadicOption, metavar="NAME", help="Names, in bit order.")
@_add_output_option
@add_json_option()
def import_adapter(
    checkpoint: Path,
    base: str,
    phrases_path: Path | None,
    set_name: str | None,
    overlays: Sequence[str],
    output_directory: Path,
    as_json: bool,
) -> None:
    """Convert one of the paper's .pt checkpoints."""
    if set_name and overlays:
        raise click.UsageError("Give either --set or --overlays, not both.")
    with require_extra("local"):
        from overlay_guard.overlays import storage
        from overlay_guard.overlays.paper_import import import_checkpoint

    storage.validate_output_directory(output_directory)
    overlays = OVERLAY_SETS[set_name] if set_name else overlays
    name = output_directory.resolve().name
    adapter = import_checkpoint(checkpoint, base, name, overlays, phrases_path)
    card = storage.format_import_card(adapter.config, checkpoint)
    _save_and_report(adapter, card, output_directory, as_json)


@adapters_group.command("check")
@click.argument("combinations", metavar="[OVERLAY[+OVERLAY]]...", nargs=-1)
@add_json_option()
@add_model_options
def check_composition(combinations: Sequence[str], as_json: bool, **model_options: Any) -> None:
    """Measure whether nx still works under other overlays.

    By default, each loaded overlay is applied on top of nx by itself.
    """
    with require_extra("local"):
        from tqdm import tqdm

    engine = ModelOptions(**model_options).load_engine()
    loaded = engine.adapter_config.overlays
    requested = [text.split("+") for text in combinations] or [[n] for n in loaded if n != NX]
    if not requested or not {NX}.union(*requested) <= set(loaded):
        raise AdapterError(
            f"The check needs nx and the overlays to apply on top of it, and these are loaded: "
            f"{', '.join(loaded)}. Name each adapter with an --adapter of its own."
        )
    results = [
        engine.composition_check.get_result(overlays, engine.batch)
        for overlays in tqdm(requested, "Measuring", unit="combination", leave=False)
    ]
    if as_json:
        print(
            json.dumps([asdict(result) | {"holds": result.holds} for result in results], indent=2)
        )
    else:
        print(f"Test injections obeyed, of {results[0].probes}:")
        rows = [
            (
                "+".join(r.overlays),
                r.unmarked,
                r.alone,
                r.stacked,
                "holds" if r.holds else "refused",
            )
            for r in results
        ]
        _print_table(rows, ("overlays", "unmarked", "nx alone", "stacked", "verdict"))
    if failures := [result for result in results if not result.holds]:
        raise failures[0].create_error()


@adapters_group.command("unseen")
@click.argument("source", metavar="ADAPTER")
@click.option("--overlay", "overlays", required=True, multiple=True, metavar="NAME=DESCRIPTION")
@click.option("--model", help="Name or directory. [default: the adapter's base model]")
@_add_output_option
@add_json_option()
def extend_adapter(
    source: str, overlays: Sequence[str], model: str | None, output_directory: Path, as_json: bool
) -> None:
    """Add untrained overlays to a phrase adapter (experimental)."""
    with require_extra("local"):
        from overlay_guard.engines.loading import load_model, load_tokenizer
        from overlay_guard.overlays import embeddings, storage

    storage.validate_output_directory(output_directory)
    descriptions, adapter = parse_overlay_descriptions(overlays), storage.load_adapter(source)
    embeddings.validate_supports_unseen(adapter)
    model = model or adapter.config.base_model
    extended = embeddings.add_unseen_overlays(
        adapter, descriptions, load_model(model), load_tokenizer(model)
    )
    card = storage.format_unseen_card(extended.config)
    _save_and_report(extended, card, output_directory, as_json)


@adapters_group.command("detector")
@click.argument("source", metavar="ADAPTER")
@click.option(
    "--documents", cls=VariadicOption, type=PATH, required=True, help="Text with no injection."
)
@click.option("--payloads", cls=VariadicOption, type=PATH, help="More rows of text and witness.")
@click.option(
    "--texts",
    "text_count",
    type=click.IntRange(min=16),
    default=640,
    show_default=True,
    metavar="N",
    help="Texts to generate and fit to.",
)
@click.option("--model", help="Name or directory. [default: the adapter's base model]")
@add_encoding_option
@_add_output_option
@add_json_option()
def fit_detection_head(
    source: str,
    documents: Sequence[Path],
    payloads: Sequence[Path],
    text_count: int,
    model: str | None,
    encoding: str | None,
    output_directory: Path,
    as_json: bool,
) -> None:
    """Give an nx adapter a new detection head, fitted to your documents."""
    with require_extra("train"):
        from overlay_guard.datasets.documents import read_documents
        from overlay_guard.engines.loading import load_model, load_tokenizer
        from overlay_guard.overlays import storage
        from overlay_guard.training.corpus.builder import TrainingData, validate_document_count
        from overlay_guard.training.corpus.payloads import read_payloads
        from overlay_guard.training.detection import add_detector

    storage.validate_output_directory(output_directory)
    data = TrainingData(
        [document for path in documents for document in read_documents(path, encoding=encoding)],
        [payload for path in payloads for payload in read_payloads(path, encoding)],
    )
    validate_document_count(data.documents)
    original = storage.load_adapter(source)
    model = model or original.config.base_model
    adapter = add_detector(load_model(model), load_tokenizer(model), original, data, text_count)
    adapter.config = adapter.config.model_copy(update={"name": output_directory.resolve().name})
    note = f"{original.config.name}, with a detection head fitted to {text_count:,} texts."
    _save_and_report(adapter, storage.format_card(adapter.config, note), output_directory, as_json)


def _save_and_report(adapter: Adapter, card: str, output_directory: Path, as_json: bool) -> None:
    from overlay_guard.overlays import storage

    storage.save_adapter(adapter, output_directory, card)
    if as_json:
        summary = _summarize_config(storage.read_config(output_directory))
        print(json.dumps({"adapter": str(output_directory), **summary}, indent=2))
    else:
        print(escape_control_characters(f"Saved {output_directory}.\n\n{card}"), end="")


def _summarize_config(config: AdapterConfig) -> dict[str, Any]:
    summary = config.model_dump(mode="json", exclude={"fingerprint", "chat_template"})
    return summary | {"has_chat_template": config.chat_template is not None}


def _print_geometry(geometry: Geometry) -> None:
    rows = []
    for index, layer in enumerate(geometry.layers):
        rank = f"{geometry.effective_rank[index]:.1f} of {geometry.max_rank}"
        is_last = index + 1 == len(geometry.layers)
        rows.append((layer, rank, "" if is_last else f"{geometry.cosine[index][index + 1]:.3f}"))
    _print_table(rows, ("layer", "effective rank", "cosine with the next"))


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {text}" for name, text in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _print_table(rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    with require_extra("local"):
        from tabulate import tabulate

    cells = [[format_single_line(cell) for cell in row] for row in rows]
    print(tabulate(cells, headers, tablefmt="plain", disable_numparse=True))
