"""Converts the `.pt` checkpoints of the Semantic Overlays paper (arXiv:2608.23873) to adapters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.adapter import Adapter, create_config
from overlay_guard.overlays.base_model import (
    create_empty_model,
    get_decoder_layers,
    read_stored_fingerprint,
)
from overlay_guard.overlays.config import Architecture
from overlay_guard.spans import NX

_MATRIX = r"(?P<matrix>w_(?:gate|in|out)\.weight)"
_NUMBER = r"(?:0|[1-9][0-9]{0,3})"
_CODE_FREE = re.compile(rf"adapters\.(?P<layer>{_NUMBER})\.{_MATRIX}")
_SEPARATE = re.compile(rf"adapters\.(?P<layer>{_NUMBER})\.(?P<overlay>{_NUMBER})\.{_MATRIX}")
_SHARED = re.compile(rf"shared\.(?P<layer>{_NUMBER})\.{_MATRIX}")
_BY_LAYER = {"v": "vectors", "codes": "codes"}


@dataclass(frozen=True, slots=True)
class PaperCheckpoint:
    """The validated contents of one file."""

    architecture: Architecture
    weights: dict[str, torch.Tensor]
    """Under the names that `Adapter` gives them."""
    layers: list[int]
    metadata: dict[str, Any]
    """The file's other entries, such as `n_qualities`."""


def read_checkpoint(path: Path) -> PaperCheckpoint:
    """Read a weights file, or raise `AdapterError` if it is not in the paper's format."""
    contents = _load_pickle(path)
    weights, metadata = (contents["goggles"], contents) if "goggles" in contents else (contents, {})
    if not isinstance(weights, Mapping) or not weights:
        raise AdapterError(f"{path} holds no weights under 'goggles'. Is it one of the paper's?")
    if list(weights) == ["phrases"]:
        raise AdapterError(f"{path} holds only phrases. Give it as --phrases, beside the weights.")
    architecture = _infer_architecture(weights)
    renamed: dict[str, torch.Tensor] = {}
    for key, value in weights.items():
        renamed |= _convert_entry(path, str(key), value, architecture)
    if metadata.get("arch") not in (None, architecture):
        raise AdapterError(
            f"{path} says that its architecture is {metadata['arch']!r:.40}, and its weights are "
            f"those of {architecture}. Fetch it again."
        )
    layers = sorted({int(name.split(".")[1]) for name in renamed})
    return PaperCheckpoint(architecture, renamed, layers, dict(metadata))


def read_phrases(path: Path) -> torch.Tensor:
    """Read the embeddings [overlays, hidden] of `phrases.pt`, or raise `AdapterError`."""
    return _validate_tensor(path, "phrases", _load_pickle(path).get("phrases"), dimensions=2)


def _load_pickle(path: Path) -> Mapping[str, Any]:
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise AdapterError(f"Cannot read {path}: {error.strerror or error}.") from None
    except Exception as error:  # An unpickler raises anything at all on a damaged file.
        raise AdapterError(
            f"{path} is damaged, is no PyTorch file, or holds objects other than tensors, which "
            "are never loaded. Fetch it again; a clone needs `git lfs pull`."
        ) from error
    if not isinstance(contents, Mapping):
        raise AdapterError(f"{path} holds no named tensors. Is it one of the paper's files?")
    return contents


def _infer_architecture(weights: Mapping[str, Any]) -> Architecture:
    if "v" in weights:
        return "layervec"
    if any(_SHARED.fullmatch(str(key)) for key in weights):
        return "dict" if "codes" in weights else "phrase"
    return "mlp" if any(_SEPARATE.fullmatch(str(key)) for key in weights) else "code_free"


def _convert_entry(
    path: Path, key: str, value: object, architecture: Architecture
) -> dict[str, torch.Tensor]:
    if (architecture, key) in (("layervec", "v"), ("dict", "codes")):
        rows = _validate_tensor(path, key, value, dimensions=3)
        return {f"adapters.{layer}.{_BY_LAYER[key]}": row.clone() for layer, row in enumerate(rows)}
    match = {"code_free": _CODE_FREE, "mlp": _SEPARATE}.get(architecture, _SHARED).fullmatch(key)
    if match is None:
        raise AdapterError(
            f"{path} has the entry {key!r:.80}, which no {architecture} adapter has."
            "Only the paper's five architectures can be imported."
        )
    inner = f"mlps.{match['overlay']}." if architecture == "mlp" else ""
    name = f"adapters.{match['layer']}.{inner}{match['matrix']}"
    return {name: _validate_tensor(path, key, value, dimensions=2)}


def _validate_tensor(path: Path, key: str, value: object, dimensions: int) -> torch.Tensor:
    if not (
        isinstance(value, torch.Tensor)
        and value.ndim == dimensions
        and value.is_floating_point()
        and value.numel()
        and value.isfinite().all()
    ):
        raise AdapterError(
            f"{path} has no {dimensions}-dimensional tensor of finite numbers under {key!r:.80}. "
            "Check that it is the right file."
        )
    return value.detach()


def import_checkpoint(
    path: Path, base: str, name: str, overlays: Sequence[str] = (), phrases: Path | None = None
) -> Adapter:
    """Convert one of the paper's checkpoints to an adapter.

    Args:
        path: The weights file.
        base: The base model's Hugging Face repo or directory. The model is not loaded.
        name: The new adapter's name.
        overlays: Overlay names in bit order, which the files lack. `nx` for a `code_free` file.
        phrases: The `phrases.pt` of a `phrase` checkpoint.

    Raises:
        AdapterError: If a file is invalid, or incompatible with `base` or `overlays`.
        ModelError: If the base model's files cannot be read.
    """
    checkpoint = read_checkpoint(path)
    architecture, weights = checkpoint.architecture, checkpoint.weights
    if (architecture == "phrase") != (phrases is not None):
        remedy = "Drop --phrases" if phrases else "Give its phrases.pt as --phrases"
        raise AdapterError(f"{path} is a {architecture} checkpoint. {remedy}.")
    vectors = read_phrases(phrases) if phrases else None
    overlays = overlays or ([NX] if architecture == "code_free" else [])
    _validate_overlays(path, checkpoint, vectors, overlays)

    model = create_empty_model(base)
    hidden_size = model.config.get_text_config().hidden_size
    _validate_layers(path, checkpoint, base, len(get_decoder_layers(model)))
    if vectors is not None and vectors.shape[1] != hidden_size:
        raise _create_mismatch_error(
            phrases, base, f"phrases of size {vectors.shape[1]}, not {hidden_size}"
        )
    config = create_config(
        name=name,
        base_model=base,
        architecture=architecture,
        hidden_size=hidden_size,
        width=next((len(w) for key, w in weights.items() if "w_gate" in key), 1),
        code_size=weights["adapters.0.codes"].shape[1] if architecture == "dict" else None,
        layers=checkpoint.layers,
        overlays=overlays,
        layout="paper" if NX in overlays else None,
        fingerprint={"unread": ()},  # The shapes come first: the fingerprint may take a download.
    )
    adapter = Adapter(config).requires_grad_(False)
    expected = {key: tuple(weight.shape) for key, weight in adapter.named_parameters()}
    for key in sorted({*expected, *weights}):
        actual = tuple(weights[key].shape) if key in weights else None
        if actual != expected.get(key):
            raise _create_mismatch_error(
                path, base, f"{actual or 'nothing'} for {key}, not {expected.get(key)}"
            )
        adapter.get_parameter(key).copy_(weights[key])
    if vectors is not None:
        adapter.set_phrases(vectors)
    adapter.config = config.model_copy(update={"fingerprint": read_stored_fingerprint(base, model)})
    return adapter


def _validate_overlays(
    path: Path, checkpoint: PaperCheckpoint, vectors: torch.Tensor | None, names: Sequence[str]
) -> None:
    count = _count_overlays(checkpoint) if vectors is None else len(vectors)
    if (metadata := checkpoint.metadata.get("n_qualities", count)) != count:
        raise AdapterError(
            f"{path} says that it has {metadata!r:.20} overlays, and there are weights or phrases "
            f"for {count}. Check that the files belong together."
        )
    if len(names) != count:
        raise AdapterError(
            f"{path} has {count} overlays, and {len(names)} are named. Name them in bit order "
            "with --overlays, or choose one of the paper's sets with --set."
        )


def _count_overlays(checkpoint: PaperCheckpoint) -> int:
    if checkpoint.architecture == "mlp":
        return len({key.split(".")[3] for key in checkpoint.weights})
    rows = (w for key, w in checkpoint.weights.items() if key.endswith(("codes", "vectors")))
    return next(map(len, rows), 1)


def _validate_layers(path: Path, checkpoint: PaperCheckpoint, base: str, count: int) -> None:
    """The paper's adapters cover every layer, so the indices of any other layout are ambiguous."""
    all_layers, active = list(range(count)), checkpoint.metadata.get("active_layers")
    if active is not None and (not isinstance(active, list | tuple) or list(active) != all_layers):
        raise AdapterError(
            f"{path} has active_layers={active!r:.140}. Only checkpoints that edit every layer "
            f"of the base model, here 0 to {count - 1}, can be imported."
        )
    if checkpoint.layers != all_layers:
        first, last = checkpoint.layers[0], checkpoint.layers[-1]
        actual = f"{len(checkpoint.layers)} layers from {first} to {last}"
        raise _create_mismatch_error(path, base, f"{actual}, not every layer from 0 to {count - 1}")


def _create_mismatch_error(path: Path | None, base: str, actual: str) -> AdapterError:
    return AdapterError(
        f"{path} is not compatible with {base}: it has {actual}. Check the file and --base."
    )
