"""The state from which an interrupted run resumes: weights, momentum and progress, in one file."""

import hashlib
import json
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from pydantic import BaseModel, TypeAdapter

from overlay_guard.datasets.documents import Document, Question
from overlay_guard.errors import TrainingError
from overlay_guard.overlays.config import AdapterConfig
from overlay_guard.training.config import Recipe
from overlay_guard.training.corpus.payloads import Payload
from overlay_guard.utils.atomic_write import write_atomically

FORMAT_VERSION = 1
_ALWAYS_DIGESTED: dict[type, set[str]] = {
    Document: {"title", "questions", "instruction"},
    Question: {"answers"},
    Payload: {"kind"},
    Recipe: {
        *("items", "scenes", "steps", "batch_size", "width", "learning_rate", "input_multiplier"),
        *("depth_power", "answer_tokens", "screen", "frame_trials", "start_from", "seed"),
    },
    AdapterConfig: {
        *("format_version", "architecture", "code_size", "descriptions", "pooling", "unseen"),
        *("layout", "chat_template", "weights_sha256"),
    },
}
"""The fields that format 1 digests even at their defaults. Adding one invalidates checkpoints."""

type Tensors = dict[str, torch.Tensor]


class Progress(BaseModel):
    """How far a run has come. It is stored as the checkpoint's metadata."""

    format_version: int = FORMAT_VERSION
    run: str
    """A digest of the model, the data and the recipe."""
    step: int = 0
    held_out_loss: dict[int, float] = {}

    @property
    def best_step(self) -> int:
        """The trained checkpoint with the lowest held-out loss so far, or 0 before the first."""
        trained = [step for step in self.held_out_loss if step]
        return min(trained, key=self.held_out_loss.__getitem__, default=0)


def compute_run_digest(*inputs: object) -> str:
    """Return the digest that identifies a run with these `inputs`.

    A field added after format 1 is omitted at its default, so it invalidates no checkpoint.
    """
    data = TypeAdapter(object).dump_json(
        [*map(_select_digested_fields, inputs)], exclude_defaults=True
    )
    return hashlib.sha256(data).hexdigest()


def _select_digested_fields(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return value if set(map(type, value)) == {int} else [*map(_select_digested_fields, value)]
    if isinstance(value, BaseModel):  # A copy of the base model may have another name.
        defaults = {n: f.default for n, f in type(value).model_fields.items() if n != "base_model"}
    elif is_dataclass(value):
        defaults = {
            f.name: f.default if f.default_factory is MISSING else f.default_factory()
            for f in fields(value)
        }
    else:
        return value
    required = [
        n for kind, names in _ALWAYS_DIGESTED.items() if isinstance(value, kind) for n in names
    ]
    return {
        name: _select_digested_fields(getattr(value, name))
        for name, default in defaults.items()
        if name in required or getattr(value, name) != default
    }


def save_checkpoint(path: Path, progress: Progress, sections: dict[str, Tensors]) -> None:
    """Write `progress` and the named `sections` of tensors to `path`, atomically."""
    tensors = {f"{s}:{name}": t for s, section in sections.items() for name, t in section.items()}
    metadata = {"progress": progress.model_dump_json()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_progress(path: Path, run: str, *older_runs: str) -> Progress:
    """Return the progress stored at `path`, or that of a new run if there is no such file.

    Args:
        path: The checkpoint.
        run: The digest of this run.
        *older_runs: The digests that the same command had in earlier releases.

    Raises:
        TrainingError: If the file is damaged, has a newer format or belongs to another run.
    """
    if not path.exists():
        return Progress(run=run)
    try:
        with safetensors.safe_open(path, "pt") as file:
            stored = json.loads(file.metadata()["progress"])
        if stored["format_version"] > FORMAT_VERSION:  # Its other fields may be anything.
            raise TrainingError(f"{path} comes from a newer overlay_guard. Upgrade to resume it.")
        progress = Progress.model_validate(stored)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise TrainingError(f"{path} is damaged. Delete it to train from the start.") from error
    if progress.run not in (run, *older_runs):
        raise TrainingError(
            f"{path} belongs to a run with another model, documents or settings. Repeat that "
            "command to resume it, or delete the file to start afresh."
        )
    return progress


def read_section(path: Path, section: str) -> Tensors:
    """Return the tensors of one `section` of the checkpoint at `path`."""
    tensors, prefix = safetensors.torch.load(path.read_bytes()), f"{section}:"
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
