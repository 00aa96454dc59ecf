"""Trains a set in one run, in which the extra overlays get new descriptions at every step."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.engines.local import LocalEngine
from overlay_guard.overlays import Adapter, OverlaidModel, save_adapter, stack_adapters
from overlay_guard.overlays.config import Pooling
from overlay_guard.overlays.embeddings import embed_phrases
from overlay_guard.overlays.storage import CONFIG_FILE, validate_output_directory
from overlay_guard.training.config import EXAMPLE_SETTINGS, RECIPE_FILE, Recipe
from overlay_guard.training.optimizers import Optimizers, measure_layer_scales
from overlay_guard.training.packing import PackedBatch, split_into_rows
from overlay_guard.training.sampling import Example
from overlay_guard.training.trainer import load_batches, train_step
from overlay_guard.utils.atomic_write import write_atomically
from recipes.overlay_sets.batches import Batch, BatchDataset
from recipes.overlay_sets.cases import OverlaySet, sample_test_cases
from recipes.overlay_sets.readings import add_readings
from recipes.overlay_sets.sources import Source

_POOLING: Pooling = "set_centred_word_sum"
_EVALUATION_COUNT = 8
_UNTIMED_STEPS = 25
"""The optimizers' warm-up, which a deadline does not shorten."""
_SCORED_EXAMPLES_PER_PASS = 96
"""Bounds the memory of the logits."""


@dataclass(frozen=True, slots=True)
class DevelopmentData:
    """The examples on which the learning curve is measured."""

    batch: Batch
    """A sample of the training mix, whose loss selects the checkpoint."""
    tests: Mapping[str, Sequence[Example]]


class SetTrainer:
    """Trains a new `phrase` adapter for `overlay_set`, on top of any `frozen_adapters`."""

    def __init__(
        self,
        overlay_set: OverlaySet,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        frozen_adapters: Sequence[Adapter] = (),
    ) -> None:
        self._set, self._model, self._tokenizer = overlay_set, model, tokenizer
        self._frozen_adapters = frozen_adapters
        self._recipe = Recipe(
            steps=overlay_set.steps,
            batch_size=overlay_set.batch_size,
            width=overlay_set.width,
            learning_rate=overlay_set.learning_rate,
            distillation=1,
        )
        torch.manual_seed(self._recipe.seed)
        fixed = [*overlay_set.overlays.values()]
        descriptions = [*fixed, *overlay_set.extra_descriptions]
        vectors = embed_phrases(model, tokenizer, descriptions, fixed, _POOLING).to(model.device)
        self._embeddings = dict(zip(descriptions, vectors, strict=True))
        extra_overlays = overlay_set.sample_extra_overlays(Random(0), "training")
        self._adapter = self._create_adapter("training", {**overlay_set.overlays, **extra_overlays})

    def train(
        self,
        training: Source,
        development: Source,
        output_directory: Path,
        deadline: float | None = None,
        development_size: int = 48,
    ) -> None:
        """Train. `output_directory` always has the best adapter so far, and the learning curve.

        Args:
            training: The training split.
            development: The development split.
            output_directory: It must not contain an adapter.
            deadline: The `time.monotonic()` at which to end. The schedule is shortened to fit.
            development_size: The number of cases of each test in the learning curve.
        """
        validate_output_directory(output_directory)
        stack = stack_adapters([self._adapter, *self._frozen_adapters])
        with closing(LocalEngine(self._model, self._tokenizer, stack)) as engine:
            completer = BatchCompleter(engine, None)
            training = add_readings(training, self._set.reading_count, completer)
            development = add_readings(development, development_size, completer)
        held_out = _sample_development_data(self._set, development, engine, development_size)
        scales = measure_layer_scales(self._model, held_out.batch.examples[0], power=1)
        optimizers = Optimizers(self._adapter, self._recipe, scales)
        dataset = BatchDataset(self._set, training, engine)
        batches = load_batches(dataset, range(self._recipe.steps), self._model.device)
        start_time, steps = time.monotonic(), self._recipe.steps
        curve, losses, token_count = list[dict[str, Any]](), list[float](), 0
        schedule = zip(generate_schedule(steps, deadline), batches, strict=False)
        for step, (index, batch) in enumerate(schedule, 1):
            self._set_extra_overlays(batch.extra_overlays)
            losses.append(
                train_step(engine.overlaid, optimizers, batch.examples, index, self._recipe)
            )
            token_count += sum(map(len, batch.examples))
            if (index + 1) * _EVALUATION_COUNT >= (len(curve) + 1) * steps:
                point = {"step": step, "tokens": token_count}
                point |= {"seconds": round(time.monotonic() - start_time)}
                curve.append(
                    point
                    | {"training_loss": round(fmean(losses), 4)}
                    | self._evaluate_development_data(engine.overlaid, held_out)
                )
                print(json.dumps(curve[-1]), flush=True)
                self._save_progress(curve, output_directory)
                losses.clear()

    def _create_adapter(self, name: str, overlays: Mapping[str, str]) -> Adapter:
        adapter = Adapter.untrained(
            self._model,
            name=name,
            width=self._set.width,
            overlays=[*overlays],
            architecture="phrase",
            code_size=self._set.code_size,
            descriptions=overlays,
            pooling=_POOLING,
        )
        adapter.set_phrases(self._stack_embeddings(overlays))
        return adapter

    def _stack_embeddings(self, overlays: Mapping[str, str]) -> torch.Tensor:
        return torch.stack([self._embeddings[description] for description in overlays.values()])

    def _set_extra_overlays(self, overlays: Mapping[str, str]) -> None:
        if overlays:
            self._adapter.set_phrases(self._stack_embeddings(overlays), len(self._set.overlays))

    def _evaluate_development_data(
        self, overlaid: OverlaidModel, data: DevelopmentData
    ) -> dict[str, Any]:
        self._set_extra_overlays(data.batch.extra_overlays)
        scores = _score_examples(overlaid, [*chain(data.batch.examples, *data.tests.values())])
        loss = fmean(next(scores)[0] for _ in data.batch.examples)
        matches = {
            name: [sum(next(scores)[1] for _ in examples), len(examples)]
            for name, examples in data.tests.items()
        }
        return {"held_out_loss": round(loss, 4), "exact_matches": matches}

    def _save_progress(self, curve: Sequence[Mapping[str, Any]], directory: Path) -> None:
        best = min(curve, key=lambda point: point["held_out_loss"])
        if best is curve[-1]:
            adapter = self._create_adapter(directory.resolve().name, self._set.overlays)
            weights = {name: w.detach().cpu() for name, w in self._adapter.named_parameters()}
            adapter.load_state_dict(weights, strict=False)
            (directory / CONFIG_FILE).unlink(missing_ok=True)
            save_adapter(adapter, directory)
        summary = {
            "base_model": self._adapter.config.base_model,
            "recipe": self._recipe.model_dump(include={*EXAMPLE_SETTINGS, "distillation"}),
            "overlays": [*self._set.overlays],
            "descriptions": self._set.overlays,
            "architecture": "phrase",
            "frozen_adapters": [adapter.config.name for adapter in self._frozen_adapters],
            "chosen_step": best["step"],
            "learning_curve": curve,
        }
        write_atomically(directory / RECIPE_FILE, f"{json.dumps(summary, indent=2)}\n".encode())


def generate_schedule(steps: int, deadline: float | None) -> Iterator[int]:
    """Yield indices into a schedule of `steps` steps, skipping some to end at `deadline`."""
    yield from range(min(steps, _UNTIMED_STEPS))
    index, start_time = _UNTIMED_STEPS - 1, time.monotonic()
    while index < steps - 1:
        index += 1
        if deadline is not None:
            share = (time.monotonic() - start_time) / max(deadline - start_time, 1e-9)
            index = max(
                index, min(steps - 1, int(_UNTIMED_STEPS + share * (steps - _UNTIMED_STEPS)))
            )
        yield index


def _sample_development_data(
    overlay_set: OverlaySet, source: Source, engine: LocalEngine, size: int
) -> DevelopmentData:
    dataset = BatchDataset(overlay_set, source, engine)
    source = overlay_set.bind_extra_overlays(source, Random(0))
    tests = {
        name: dataset.encode_cases(sample_test_cases(name, generator, size, source))
        for name, (generator, _) in {**overlay_set.tests, **overlay_set.unseen_tests}.items()
    }
    return DevelopmentData(
        dataset.sample_batch(Random(0), 4 * size),
        {name: examples for name, examples in tests.items() if examples},
    )


@torch.no_grad()
def _score_examples(
    overlaid: OverlaidModel, examples: Sequence[Example]
) -> Iterator[tuple[float, bool]]:
    """Yield each target's mean cross-entropy, and whether greedy decoding would produce it."""
    size = _SCORED_EXAMPLES_PER_PASS
    groups = (examples[start : start + size] for start in range(0, len(examples), size))
    for row in chain(*(split_into_rows(overlaid.model, group) for group in groups)):
        logits, lengths = PackedBatch(overlaid, row).forward()[0], [len(e.target_ids) for e in row]
        targets = torch.tensor([*chain(*(e.target_ids for e in row))], device=logits.device)
        losses = functional.cross_entropy(logits.float(), targets, reduction="none").cpu()
        matches = (logits.argmax(-1) == targets).cpu()
        for loss, match in zip(losses.split(lengths), matches.split(lengths), strict=True):
            yield float(loss.mean()), bool(match.all())
