"""From a base model to an `nx` adapter's directory, and how every training run begins and ends."""

import json
import sys
import time
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from jinja2 import TemplateError
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.engines.loading import load_model, load_tokenizer
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import TrainingError
from overlay_guard.generation.tool_formats import detect_call_format
from overlay_guard.overlays import (
    Adapter,
    DetectorConfig,
    OverlaidModel,
    load_adapter,
    save_adapter,
)
from overlay_guard.overlays.storage import format_card, validate_output_directory
from overlay_guard.spans import NX
from overlay_guard.training.checkpoint import Progress, compute_run_digest, read_progress
from overlay_guard.training.config import RECIPE_FILE, Recipe, get_work_directory
from overlay_guard.training.corpus.builder import TrainingData, build_corpus
from overlay_guard.training.corpus.text_generator import read_text
from overlay_guard.training.detection import calibrate_detector
from overlay_guard.training.loss import compute_summed_loss
from overlay_guard.training.sampling import CorpusSource, Example
from overlay_guard.training.trainer import fit_adapter, join_process_group
from overlay_guard.utils.atomic_write import translate_write_errors, write_atomically

_TEMPLATE_DATE = datetime(2026, 1, 15)
"""What a template that writes the date shows in training, so that cached targets stay valid."""
_TOKENS_PER_SAMPLE, _TOKENS_PER_ITEM = 450, 400
"""Means over the generators, in tokens of a forward and backward pass that cost as much."""
_SYSTEM, _USER, _ASSISTANT, _TOOL = (
    {"role": role, "content": f" {role} text\n"} for role in ("system", "user", "assistant", "tool")
)
_PROBE_CHATS = ([_USER], [_SYSTEM, _USER, _ASSISTANT, _USER], [_USER, _ASSISTANT, _TOOL, _SYSTEM])
_PROBE_TOOL = {"type": "function", "function": {"name": "probe", "parameters": {}}}


def train_adapter(
    model: str,
    data: TrainingData,
    output_directory: Path,
    recipe: Recipe,
    *,
    device: str | None = None,
    dtype: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train an `nx` adapter, or resume its run, and save it.

    Args:
        model: The base model's name or directory.
        data: The user's documents, payloads and dialogues.
        output_directory: Where to save the adapter. It must not contain one.
        recipe: The settings. Those that were not set get their defaults for `nx`.
        device: By default CUDA where there is one.
        dtype: By default bfloat16 where the device computes in it.
        chat_template_kwargs: The template arguments to train under, which the adapter records.
            By default, thinking is switched off if the template has such a switch.

    Returns:
        The summary that is saved as `recipe.json`.

    Raises:
        TrainingError: If the model is unusable, the checkpoint is another run's, or training
            diverges.
    """
    base, tokenizer = begin_run(model, output_directory, recipe, device, dtype)
    settings = recipe.apply_nx_defaults(base.num_parameters())
    name, checkpoint = output_directory.resolve().name, get_checkpoint_path(output_directory)
    adapter = _create_adapter(base, tokenizer, name, settings, chat_template_kwargs)
    inputs = (adapter.config.fingerprint, data.documents, data.payloads)
    run = compute_run_digest(*inputs, settings, data.dialogues, adapter.config.chat_template_kwargs)
    legacy_run = compute_run_digest(*inputs, recipe)
    migrated_run = compute_run_digest(legacy_run)
    progress = read_progress(checkpoint, run, legacy_run, migrated_run)
    has_stale_losses = progress.run == legacy_run  # Release 0.1 had other held-out examples.
    if progress.run != run:  # Release 0.1 began it, with its own defaults.
        settings, progress.run = recipe, migrated_run
        adapter = _create_adapter(base, tokenizer, name, settings, chat_template_kwargs)

    engine = LocalEngine(base, tokenizer, adapter)
    engine.template_date = _TEMPLATE_DATE
    call_format = detect_call_format(tokenizer, adapter.config.chat_template)
    adapter.requires_grad_()
    if PartialState().is_main_process:
        seconds = estimate_duration(engine.overlaid, settings, progress.step)
        tqdm.write(f"Estimated time on {base.device}: {tqdm.format_interval(seconds)}.", sys.stderr)
    adapter.requires_grad_(False)
    with PartialState().main_process_first():  # The others read its completions from the file.
        cache_path = get_work_directory(output_directory) / "answers.jsonl"
        corpus = build_corpus(
            engine,
            BatchCompleter(engine, cache_path, raw_frozen=True),
            data,
            settings,
            call_format.format_call if call_format else lambda name, arguments: None,
        )
    engine.close()
    torch.cuda.empty_cache()

    adapter.requires_grad_()
    source = CorpusSource(engine, corpus, settings.seed, settings.mining_candidates)
    fit_adapter(engine.overlaid, source, settings, progress, checkpoint, has_stale_losses)
    if adapter.detector:
        calibrate_detector(engine.overlaid, [*source.get_clean_examples()])
    facts = {
        "recipe": settings.model_dump(),
        "documents": len(data.documents),
        "dialogues": len(data.dialogues),
        "payloads_kept": sum(map(len, corpus.training.injector.payloads.values())),
        "training_items": len(corpus.training.items),
        "held_out_items": len(corpus.held_out.items),
    }
    note = (
        f"Trained for {settings.steps:,} steps on {len(data.documents):,} documents and on text "
        "that the base model wrote. `recipe.json` has the settings and losses."
    )
    return finish_run(adapter, output_directory, progress, facts, format_card(adapter.config, note))


def estimate_duration(overlaid: OverlaidModel, recipe: Recipe, completed_steps: int = 0) -> float:
    """Return the seconds that the rest of a run should take, from one timed backward pass."""
    example = Example([0] * 112, [1] * 112, [0] * 16)
    batch = [example] * (64 if overlaid.model.device.type == "cuda" else 1)
    compute_summed_loss(overlaid, batch)  # The first pass compiles kernels.
    start = time.perf_counter()
    compute_summed_loss(overlaid, batch)
    seconds_per_token = (time.perf_counter() - start) / sum(map(len, batch))
    overlaid.adapter.zero_grad()
    samples = (recipe.steps - completed_steps) * recipe.batch_size / PartialState().num_processes
    items = 0 if completed_steps else recipe.items * (1 + recipe.scenes)
    return seconds_per_token * float(samples * _TOKENS_PER_SAMPLE + items * _TOKENS_PER_ITEM)


def begin_run(
    model: str, output_directory: Path, recipe: Recipe, device: str | None, dtype: str | None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Create the work directory, load the base model on this process's device, and set the seed."""
    validate_output_directory(output_directory)
    work_directory = get_work_directory(output_directory)
    with translate_write_errors(work_directory):
        work_directory.mkdir(parents=True, exist_ok=True)
    processes = join_process_group(cpu=device == "cpu")
    if processes.num_processes > 1:
        device = processes.device.type  # Each process has been given a GPU of its own.
    base, tokenizer = load_model(model, device, dtype), load_tokenizer(model)
    torch.manual_seed(recipe.seed)
    return base, tokenizer


def get_checkpoint_path(output_directory: Path) -> Path:
    """Return the checkpoint file of the run that writes `output_directory`."""
    return get_work_directory(output_directory) / "checkpoint.safetensors"


def finish_run(
    adapter: Adapter,
    output_directory: Path,
    progress: Progress,
    facts: Mapping[str, Any],
    card: str | None = None,
) -> dict[str, Any]:
    """Save `adapter` and any `card` beside a summary that includes `facts`, and return that."""
    descriptions = adapter.config.model_dump(include={"descriptions"}, exclude_defaults=True)
    summary = {
        "base_model": adapter.config.base_model,
        **facts,
        **descriptions,
        "chosen_step": progress.best_step,
        "held_out_loss": {step: round(loss, 4) for step, loss in progress.held_out_loss.items()},
    }
    if PartialState().is_main_process:
        validate_output_directory(output_directory)  # Another run may have ended there meanwhile.
        write_atomically(
            output_directory / RECIPE_FILE, f"{json.dumps(summary, indent=2)}\n".encode()
        )
        save_adapter(adapter, output_directory, card)
    return summary


def find_tool_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return our template with tools, if the model's has none and the two agree on other chats."""
    template = read_text("chatml_tools.jinja")

    def render_text(chat: list[dict[str, str]], **arguments: Any) -> object:
        return tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False, **arguments
        )

    try:
        agrees = all(render_text(c) == render_text(c, chat_template=template) for c in _PROBE_CHATS)
        ignores_tools = render_text([_USER]) == render_text([_USER], tools=[_PROBE_TOOL])
    except (TemplateError, ValueError):
        return None
    return template if agrees and ignores_tools else None


def _create_adapter(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    name: str,
    recipe: Recipe,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> Adapter:
    detector = DetectorConfig(hidden_size=recipe.detector_size) if recipe.detector_size else None
    if recipe.start_from is None:
        can_think = "enable_thinking" in str(tokenizer.chat_template)
        defaults = {"enable_thinking": False} if can_think else {}
        return Adapter.untrained(
            base,
            name=name,
            width=recipe.width,
            chat_template=find_tool_template(tokenizer),
            chat_template_kwargs=defaults | dict(chat_template_kwargs or {}),
            detector=detector,
        )
    adapter = load_adapter(recipe.start_from)
    if adapter.config.overlays != (NX,):
        raise TrainingError(f"{recipe.start_from} is not an nx adapter. Start from one that is.")
    if adapter.config.detector != detector and adapter.config.architecture == "code_free":
        adapter = adapter.with_detector(detector)
    arguments = adapter.config.chat_template_kwargs | dict(chat_template_kwargs or {})
    adapter.config = adapter.config.model_copy(
        update={"name": name, "weights_sha256": None, "chat_template_kwargs": arguments}
    )
    return adapter
