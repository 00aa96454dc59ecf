"""Training examples a second, against the paper's loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from benchmarks.bench import BenchmarkSession
from benchmarks.timing import Case, Comparison, Sampler
from overlay_guard.overlays import Adapter, OverlaidModel
from overlay_guard.overlays.base_model import get_decoder_layers
from overlay_guard.training.config import Recipe
from overlay_guard.training.optimizers import Optimizers
from overlay_guard.training.sampling import Example
from overlay_guard.training.trainer import train_step

OURS, PAPER = "our trainer", "the paper's loop"
_OUR_LENGTHS = {"prefix": (10, 100), "marked": (5, 120), "suffix": (5, 25), "target": (3, 57)}
"""Ranges of tokens, whose means are those of the bundled adapter's examples."""


def run(bench: BenchmarkSession) -> Iterator[Case]:
    yield measure(bench, bench.load_model, Recipe(), _OUR_LENGTHS)


def measure(
    bench: BenchmarkSession,
    load: Callable[[], PreTrainedModel],
    recipe: Recipe,
    lengths: dict[str, tuple[int, int]],
) -> Case:
    def create_sampler(
        trainer: Callable[[PreTrainedModel, Adapter, Optimizers], Callable[..., object]],
    ) -> Sampler:
        model = load().requires_grad_(False)
        adapter = Adapter.untrained(model, width=recipe.width).to(model.device).requires_grad_()
        step = trainer(model, adapter, Optimizers(adapter, recipe))

        def sample(index: int) -> float:
            random = Random(index)
            examples = [generate_example(random, lengths) for _ in range(recipe.batch_size)]
            start = time.perf_counter()
            step(examples, max(index, 0))
            next(adapter.parameters()).sum().item()  # Waits for the device.
            return len(examples) / (time.perf_counter() - start)

        return sample

    samples = bench.measure(
        {OURS: create_sampler(_create_our_trainer), PAPER: create_sampler(_create_paper_trainer)}, 5
    )
    name = f"Steps of {recipe.batch_size}, width {recipe.width}"
    return Case(name, "examples/s", samples, [Comparison(OURS, [PAPER], 2.5, speed_up=True)])


def generate_example(random: Random, lengths: dict[str, tuple[int, int]]) -> Example:
    prefix, marked, suffix, target = (random.randint(*ends) for ends in lengths.values())
    marks = [0] * prefix + [1] * marked + [0] * suffix
    token_ids = random.choices(range(256), k=len(marks) + target)
    return Example(token_ids[: len(marks)], marks, token_ids[len(marks) :])


def _create_our_trainer(
    model: PreTrainedModel, adapter: Adapter, optimizers: Optimizers
) -> Callable[..., object]:
    return partial(train_step, OverlaidModel(model, adapter), optimizers)


def _create_paper_trainer(
    model: PreTrainedModel, adapter: Adapter, optimizers: Optimizers
) -> Callable[..., object]:
    """One example at a time, with checkpointing, so the mask outlives the forward pass."""
    marks = torch.empty(0)

    def apply_adapter(index: int, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (args[0] + adapter(index, args[0][0], marks), *args[1:])

    for index, layer in enumerate(get_decoder_layers(model)):
        layer.register_forward_pre_hook(partial(apply_adapter, index))
    model.train().activation_checkpointing_enable()

    def step(examples: Sequence[Example], step_index: int) -> None:
        nonlocal marks
        tensor = partial(torch.tensor, device=model.device)
        for example in examples:
            marks = tensor(example.marks + [0] * len(example.target_ids))
            token_ids = tensor([example.prompt_ids + example.target_ids])
            labels = tensor([[-100] * len(example.prompt_ids) + example.target_ids])
            (model(token_ids, labels=labels, use_cache=False).loss / len(examples)).backward()
        optimizers.step(step_index)

    return step
