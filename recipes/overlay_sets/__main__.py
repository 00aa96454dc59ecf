"""Train a set of overlays, or measure it. Run as `python -m recipes.overlay_sets`."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import click

from overlay_guard import OverlayGuardError
from overlay_guard.cli.options import PATH, POSITIVE_INTEGER, escape_control_characters
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.engines.loading import load_model, load_tokenizer
from overlay_guard.engines.local import LocalEngine
from overlay_guard.overlays import Adapter, load_adapter
from overlay_guard.overlays.embeddings import add_unseen_overlays
from overlay_guard.overlays.storage import list_bundled_adapters
from recipes.overlay_sets.cases import MODEL, sample_test_cases
from recipes.overlay_sets.instructions import INSTRUCTIONS
from recipes.overlay_sets.languages import LANGUAGES
from recipes.overlay_sets.marks import MARKS
from recipes.overlay_sets.measuring import format_table, run_tests, write_jsonl
from recipes.overlay_sets.sources import Split, read_source
from recipes.overlay_sets.training import SetTrainer

SETS = {"marks": MARKS, "languages": LANGUAGES, "instructions": INSTRUCTIONS}
FROZEN = "frozen"


_add_set_argument = click.argument("set_name", type=click.Choice(list(SETS)))
_add_data_option = click.option(
    "--data", type=PATH, default="data", help="The output directory of select_public_data.py."
)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command("train")
@_add_set_argument
@click.option("--model", default=MODEL, help="The base model.")
@_add_data_option
@click.option("--out", type=PATH, required=True, help="The new adapter's directory.")
@click.option("--nx", help="An nx adapter that the set learns not to cancel.")
@click.option("--seconds", type=POSITIVE_INTEGER, help="Shorten the schedule to end in this time.")
@click.option("--steps", type=POSITIVE_INTEGER)
@click.option("--batch-size", type=POSITIVE_INTEGER)
@click.option("--width", type=POSITIVE_INTEGER)
@click.option("--learning-rate", type=click.FloatRange(0, min_open=True))
def train_set(
    set_name: str,
    model: str,
    data: Path,
    out: Path,
    nx: str | None,
    seconds: int | None,
    **settings: Any,
) -> None:
    """Train a set's adapter. The settings default to those in the set's module."""
    deadline = time.monotonic() + seconds if seconds else None
    overlay_set = replace(SETS[set_name], **{k: v for k, v in settings.items() if v is not None})
    sources = read_source(data, "training"), read_source(data, "development")
    frozen_adapters = [load_adapter(nx)] if nx else []
    trainer = SetTrainer(overlay_set, load_model(model), load_tokenizer(model), frozen_adapters)
    trainer.train(*sources, out, deadline)


@main.command("measure")
@_add_set_argument
@click.argument("variants", nargs=-1)
@click.option("--model", help="The base model. By default, that of the first adapter.")
@_add_data_option
@click.option("--split", type=click.Choice(["development", "test"]), default="test")
@click.option("--unseen", is_flag=True, help="Test only descriptions that were not trained.")
@click.option("--limit", type=POSITIVE_INTEGER, help="The most cases of each test.")
@click.option("--out", type=PATH, default="answers", help="The directory for completions.")
def measure_set(
    set_name: str,
    variants: Sequence[str],
    model: str | None,
    data: Path,
    split: Split,
    unseen: bool,
    limit: int | None,
    out: Path,
) -> None:
    """Measure VARIANTS: adapters, or "frozen". The default is the bundled adapter and "frozen"."""
    overlay_set, results = SETS[set_name], {}
    if unseen and not overlay_set.unseen_tests:
        raise click.UsageError(f"The set {set_name!r} has no unseen descriptions. Drop --unseen.")
    generators = {**({} if unseen else overlay_set.tests), **overlay_set.unseen_tests}
    bundled = _find_bundled_adapter(set_name)
    variants = variants or (bundled, FROZEN)
    first_adapter = next((variant for variant in variants if variant != FROZEN), bundled)
    model = model or load_adapter(first_adapter).config.base_model
    source = overlay_set.bind_extra_overlays(read_source(data, split), Random(0))
    tests = {
        name: sample_test_cases(name, generator, min(count, limit or count), source)
        for name, (generator, count) in generators.items()
    }
    base, tokenizer = load_model(model), load_tokenizer(model)
    for variant in variants:
        is_frozen = variant == FROZEN
        adapter = Adapter.untrained(base, width=1) if is_frozen else load_adapter(variant)
        if source.extra_overlays and not is_frozen:
            adapter = add_unseen_overlays(adapter, source.extra_overlays, base, tokenizer)
        with closing(LocalEngine(base, tokenizer, adapter)) as engine:
            completer = BatchCompleter(engine, None)
            results[variant] = run_tests(completer, tests, overlay_set.max_tokens, is_frozen)
        write_jsonl(results[variant], out / f"{set_name}-{split}-{Path(variant).name}.jsonl")
    print(format_table(results))


def _find_bundled_adapter(set_name: str) -> str:
    """Prefer the adapter for `MODEL`, if one is bundled."""
    name = f"{Path(MODEL).name}-{set_name}"
    return name if name in list_bundled_adapters() else f"smollm2-135m-{set_name}"


if __name__ == "__main__":
    try:
        main()
    except OverlayGuardError as error:
        sys.exit(escape_control_characters(str(error)))
