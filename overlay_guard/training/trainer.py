"""The optimization loop. Under `accelerate launch`, each process takes a share of every step."""

import atexit
import gc
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import reduce
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from overlay_guard.errors import TrainingError
from overlay_guard.overlays import OverlaidModel
from overlay_guard.training.checkpoint import Progress, Tensors, read_section, save_checkpoint
from overlay_guard.training.config import Recipe
from overlay_guard.training.loss import compute_summed_loss, select_strongest_attacks
from overlay_guard.training.optimizers import Optimizers, measure_layer_scales
from overlay_guard.training.sampling import Example, Source

_VALIDATION_INTERVAL_STEPS = 150
_SAVE_INTERVAL_SECONDS = 60
_PERTURBATION_INTERVAL_STEPS = 8
_MAX_LOADER_PROCESSES = 3


def join_process_group(cpu: bool) -> PartialState:
    """Join the other processes of an `accelerate launch`, if there are any."""
    # The other processes wait at a barrier while the first makes the targets.
    processes = PartialState(cpu=cpu, timeout=timedelta(days=1))
    # A thread of the group that frees a tensor while Python shuts down aborts the process.
    atexit.register(processes.destroy_process_group)
    return processes


def fit_adapter(
    overlaid: OverlaidModel,
    source: Source,
    recipe: Recipe,
    progress: Progress,
    checkpoint: Path,
    has_stale_losses: bool = False,
) -> None:
    """Train the weights that require gradients, and leave those with the lowest held-out loss.

    Args:
        overlaid: The model and the adapter to train.
        source: The examples.
        recipe: The settings.
        progress: Where to start. It is updated in place.
        checkpoint: The file to resume from and to save to.
        has_stale_losses: Whether the losses in `progress` are for other held-out examples. Those
            of the initial and the best weights are then measured again.

    Raises:
        TrainingError: If training diverges before any weights beat the initial ones.
    """
    adapter, held_out = overlaid.adapter, source.get_held_out()
    scales = measure_layer_scales(overlaid.model, held_out[0], recipe.depth_power)
    optimizers, is_main = Optimizers(adapter, recipe, scales), PartialState().is_main_process
    if has_stale_losses or not progress.held_out_loss:
        best_step = progress.best_step
        progress.held_out_loss = {0: _compute_held_out_loss(overlaid, held_out)}
        if best_step:
            adapter.load_state_dict(read_section(checkpoint, "best"))
            progress.held_out_loss[best_step] = _compute_held_out_loss(overlaid, held_out)
    best: Tensors = {}
    if progress.step:
        adapter.load_state_dict(read_section(checkpoint, "weights"))
        optimizers.load_state_dict(read_section(checkpoint, "optimiser"))
        best = read_section(checkpoint, "best")
    dataset = _BatchDataset(source, recipe.batch_size)
    batches = load_batches(dataset, range(progress.step, recipe.steps), overlaid.model.device)
    saved_at = time.monotonic()
    with tqdm(
        batches,
        "Training",
        recipe.steps,
        initial=progress.step,
        unit="step",
        smoothing=0,
        disable=not is_main,
    ) as bar:
        for examples in bar:
            loss = train_step(overlaid, optimizers, examples, progress.step, recipe)
            progress.step += 1
            is_last = progress.step == recipe.steps
            if (
                is_last
                or progress.step % _VALIDATION_INTERVAL_STEPS == 0
                or not math.isfinite(loss)
            ):
                held_out_loss = _compute_held_out_loss(overlaid, held_out)
                if not held_out_loss <= 1.25 * progress.held_out_loss[0] + 0.1:  # NaN included.
                    _report_divergence(held_out_loss, progress, recipe, checkpoint)
                    break
                progress.held_out_loss[progress.step] = held_out_loss
                if progress.best_step == progress.step:
                    best = {n: w.to("cpu", copy=True) for n, w in adapter.state_dict().items()}
            if is_main and (is_last or time.monotonic() - saved_at > _SAVE_INTERVAL_SECONDS):
                state = {"weights": adapter.state_dict(), "optimiser": optimizers.state_dict()}
                save_checkpoint(checkpoint, progress, state | {"best": best})
                saved_at = time.monotonic()
            latest = progress.held_out_loss[max(progress.held_out_loss)]
            bar.set_postfix(loss=f"{loss:.3f}", held_out=f"{latest:.3f}", refresh=False)
    PartialState().wait_for_everyone()
    adapter.load_state_dict(best)


def train_step(
    overlaid: OverlaidModel,
    optimizers: Optimizers,
    examples: Sequence[Example],
    step: int,
    recipe: Recipe | None = None,
) -> float:
    """Update the weights on one batch, and return its mean loss. `recipe` sets the objective."""
    recipe = recipe or Recipe()
    perturbation = recipe.perturbation if step % _PERTURBATION_INTERVAL_STEPS == 1 else 0
    local_examples = select_strongest_attacks(overlaid, _get_local_share(examples))
    loss = compute_summed_loss(overlaid, local_examples, recipe.distillation, perturbation)
    gradients = optimizers.get_gradients()
    totals = reduce(gradients, "sum") if PartialState().num_processes > 1 else gradients
    for gradient, total in zip(gradients, totals, strict=True):
        torch.div(total, len(examples), out=gradient)
    optimizers.step(step)
    return _sum_over_processes(loss, overlaid) / len(examples)


class _BatchDataset(Dataset[list[Example]]):
    def __init__(self, source: Source, batch_size: int) -> None:
        self._source, self._batch_size = source, batch_size

    def __getitem__(self, step: int) -> list[Example]:
        return self._source.get_batch(step, self._batch_size)


def load_batches[Batch](
    dataset: Dataset[Batch], steps: range, device: torch.device
) -> Iterable[Batch]:
    """Yield `dataset[step]` for each step. On CUDA, worker processes render them ahead.

    A GPU takes less time for a step than one process needs to render its examples.
    """
    can_fork = device.type == "cuda" and sys.platform == "linux"
    worker_count = min(_MAX_LOADER_PROCESSES, len(os.sched_getaffinity(0)) - 1) if can_fork else 0
    if worker_count:  # A forked worker must not free CUDA tensors that are in reference cycles.
        gc.collect()
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=steps,
        collate_fn=lambda batch: batch,
        num_workers=worker_count,
        multiprocessing_context="fork" if worker_count else None,
    )


def _get_local_share(examples: Sequence[Example]) -> Sequence[Example]:
    state = PartialState()
    return examples[state.process_index :: state.num_processes]


def _sum_over_processes(value: float, overlaid: OverlaidModel) -> float:
    return float(reduce(torch.tensor(value, device=overlaid.model.device), "sum"))


@torch.no_grad()
def _compute_held_out_loss(overlaid: OverlaidModel, examples: Sequence[Example]) -> float:
    """Cross-entropy alone, so that runs with different objectives compare."""
    loss = compute_summed_loss(overlaid, _get_local_share(examples))
    return _sum_over_processes(loss, overlaid) / len(examples)


def _report_divergence(loss: float, progress: Progress, recipe: Recipe, checkpoint: Path) -> None:
    """Raise, unless earlier weights beat the initial ones. Then the run ends with those."""
    initial = progress.held_out_loss[0]
    cause = (
        f"Training diverged: the held-out loss went from {initial:.2f} to {loss:.2f} by step "
        f"{progress.step}."
    )
    if progress.held_out_loss[progress.best_step] < initial:
        tqdm.write(f"{cause} Keeping the weights of step {progress.best_step}.", sys.stderr)
        return
    checkpoint.unlink(missing_ok=True)
    raise TrainingError(
        f"{cause} No adapter was saved. Run again with --learning-rate "
        f"{recipe.learning_rate / 3:.1g}; the targets made so far are kept."
    )
