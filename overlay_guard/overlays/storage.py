"""Reads and writes adapter directories: `overlay.json`, `adapter.safetensors` and a card."""

import hashlib
import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub.utils import httpx
from pydantic import ValidationError
from transformers import PreTrainedModel

from overlay_guard.errors import AdapterError, format_validation_error
from overlay_guard.overlays.adapter import Adapter
from overlay_guard.overlays.base_model import Fingerprint, compute_fingerprint, is_same_model
from overlay_guard.overlays.composition import stack_adapters
from overlay_guard.overlays.config import FORMAT_VERSION, AdapterConfig
from overlay_guard.spans import NX
from overlay_guard.utils.atomic_write import write_atomically
from overlay_guard.utils.hub import should_use_cache_only

CONFIG_FILE = "overlay.json"
WEIGHTS_FILE = "adapter.safetensors"
CARD_FILE = "README.md"

_CHECKSUM_KEY = "sha256"
"""The key of `AdapterConfig.digest` in `overlay.json`, from format 3 on."""
_RELEASED_TEMPLATE_DIGESTS = {
    "6797a8f341b4f86572d5bdffe3a45449f34f23e427f7eab5f4249e126c7d9d15",
    "87c30dcb5c7dbdd62e8cb107ef78786b67150541fe442eda08061380527548b9",
}
"""The SHA-256 of each chat template that the trainer ever wrote to a file of format 1 or 2."""

type AdapterSource = str | PathLike[str] | Sequence[str | PathLike[str]]


def save_adapter(adapter: Adapter, directory: str | PathLike[str], card: str | None = None) -> None:
    """Write `adapter` in the current format, with its layers' weights in bfloat16.

    Args:
        adapter: The adapter to save, which must not be a stack.
        directory: The output directory, which must not contain an adapter.
        card: The text of `README.md`. An existing file is not replaced.

    Raises:
        AdapterError: If an argument is invalid, or a weight is not finite.
        StorageError: If a write fails. The directory is then not an adapter.
    """
    if adapter.config.architecture == "stack":
        raise AdapterError(
            "A stack is not saved. Save each of its adapters, and load them as a list."
        )
    directory = Path(directory)
    validate_output_directory(directory)
    # The detection head is small, and rounding it would shift its calibrated threshold.
    state = {
        name: weight.to(
            "cpu", torch.float32 if name.startswith("detector.") else torch.bfloat16
        ).contiguous()
        for name, weight in adapter.state_dict().items()
    }
    if not all(weight.isfinite().all() for weight in state.values()):
        raise AdapterError(
            f"{directory} is not saved: some weights are NaN or infinite. Train again."
        )
    # The version is under the weights' checksum, so the config cannot pose as an older format.
    weights = safetensors.torch.save(state, {"format_version": str(FORMAT_VERSION)})
    config = adapter.config.model_copy(
        update={
            "format_version": FORMAT_VERSION,
            "weights_sha256": hashlib.sha256(weights).hexdigest(),
        }
    )
    fields = config.model_dump(mode="json") | {_CHECKSUM_KEY: config.digest}
    if card and not (directory / CARD_FILE).exists():
        write_atomically(directory / CARD_FILE, card.encode(errors="backslashreplace"))
    write_atomically(directory / WEIGHTS_FILE, weights)
    # Written last, because a directory without this file is not an adapter.
    write_atomically(directory / CONFIG_FILE, f"{json.dumps(fields, indent=2)}\n".encode())


def validate_output_directory(directory: Path) -> None:
    """Raise `AdapterError` if `directory` is a file or contains `overlay.json`.

    Config and weights cannot be replaced atomically together, so no adapter is overwritten.
    """
    if directory.exists() and not directory.is_dir():
        raise AdapterError(
            f"{directory} is a file, and an adapter is a directory. Choose another name."
        )
    if (directory / CONFIG_FILE).exists():
        raise AdapterError(
            f"{directory} already holds an adapter. Choose another directory or move it."
        )


def load_adapter(source: AdapterSource) -> Adapter:
    """Load an adapter and verify its checksums.

    Args:
        source: A directory, a bundled adapter's name or a Hugging Face repo, tried in that order.
            A list of these is loaded as a stack.

    Raises:
        AdapterError: If an adapter is missing, altered, invalid or incompatible with another.
    """
    sources = source if isinstance(source, list | tuple) else [source]
    return stack_adapters([_load_directory(resolve_adapter_directory(each)) for each in sources])


def _load_directory(directory: Path) -> Adapter:
    config = read_config(directory)
    try:
        weights = (directory / WEIGHTS_FILE).read_bytes()
    except OSError as error:
        raise AdapterError(f"Cannot read {directory / WEIGHTS_FILE}: {error.strerror}.") from error
    if hashlib.sha256(weights).hexdigest() != config.weights_sha256:
        raise AdapterError(
            f"{directory / WEIGHTS_FILE} is truncated or altered: it fails the checksum in "
            f"{CONFIG_FILE}. Fetch the adapter again."
        )
    try:
        with torch.device("meta"):  # Allocates nothing until the file has confirmed the shapes.
            adapter = Adapter(config)
        adapter.load_state_dict(safetensors.torch.load(weights), assign=True)
    except (RuntimeError, TypeError, safetensors.SafetensorError) as error:
        raise AdapterError(
            f"The weights in {directory} are not the layers and width that {CONFIG_FILE} gives. "
            "Fetch the adapter again."
        ) from error
    with safetensors.safe_open(directory / WEIGHTS_FILE, "pt") as file:
        metadata = file.metadata() or {}
    if metadata.get("format_version") not in (None, str(config.format_version)):
        raise AdapterError(
            f"{directory / CONFIG_FILE} is altered: format_version={config.format_version} is not "
            f"the format of {WEIGHTS_FILE}. Fetch the adapter again."
        )
    stored_overlays = metadata.get("overlays")  # Written by format 2 only.
    if stored_overlays not in (None, " ".join(config.overlays)):
        raise AdapterError(
            f"{directory / CONFIG_FILE} is altered: the weights are for the overlays "
            f"{stored_overlays!r:.200}, in that order. Fetch the adapter again."
        )
    return adapter.requires_grad_(False)


def find_adapter(model: PreTrainedModel) -> Adapter:
    """Load the bundled `nx` adapter for the weights of `model`, or raise `AdapterError`."""
    return find_adapter_by_fingerprint(compute_fingerprint(model), model.name_or_path or "")


def find_adapter_by_fingerprint(model_fingerprint: Fingerprint, model_name: str) -> Adapter:
    """Like `find_adapter`, for a model that is not loaded."""
    for directory, config in read_nx_configs().items():
        if is_same_model(config.fingerprint, model_fingerprint):
            return load_adapter(directory)
    raise create_no_adapter_error(model_name)


def create_no_adapter_error(model_name: str | None) -> AdapterError:
    """Return the error for a model that no bundled adapter is compatible with."""
    base_models = sorted({config.base_model for config in read_nx_configs().values()})
    return AdapterError(
        f"No bundled adapter is compatible with the weights of {model_name or 'this model'}. "
        "Train one with `overlay-guard train --model MODEL` and pass it as the adapter, or use "
        f"the original weights of {' or '.join(base_models)}."
    )


def read_bundled_configs() -> dict[Path, AdapterConfig]:
    """Return the config of each bundled adapter, by directory."""
    return {directory: read_config(directory) for directory in list_bundled_adapters().values()}


def read_nx_configs() -> dict[Path, AdapterConfig]:
    """Return the config of each bundled adapter that has `nx`, by directory."""
    return {
        path: config for path, config in read_bundled_configs().items() if NX in config.overlays
    }


def list_bundled_adapters() -> dict[str, Path]:
    """Return the directory of each bundled adapter, by name."""
    package = Path(__file__).parents[1]
    in_wheel, in_checkout = package / "_adapters", package.parent / "adapters"
    root = in_wheel if in_wheel.is_dir() else in_checkout
    return {path.parent.name: path.parent for path in sorted(root.glob(f"*/{CONFIG_FILE}"))}


def resolve_adapter_directory(source: object) -> Path:
    """Return the directory of one adapter, downloading it if necessary, or raise `AdapterError`."""
    if not isinstance(source, str | PathLike) or source == "":
        raise AdapterError(
            f"adapter must be a directory, a bundled adapter's name or a Hugging Face repo, or a "
            f"list of them, not {source!r:.60}."
        )
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_file():
        raise AdapterError(
            f"{source} is a file. An adapter is the directory that has {CONFIG_FILE}."
        )
    if not isinstance(source, str):
        raise AdapterError(f"There is no adapter directory at {source}.")
    bundled = list_bundled_adapters()
    if source in bundled:
        return bundled[source]
    try:
        files = [CONFIG_FILE, WEIGHTS_FILE, CARD_FILE]
        offline = should_use_cache_only(source, CONFIG_FILE)
        return Path(
            huggingface_hub.snapshot_download(
                source, allow_patterns=files, local_files_only=offline
            )
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise AdapterError(
            f"The adapter {source} is not a directory, a bundled adapter ({', '.join(bundled)}) "
            "or a Hugging Face repo that can be reached. Check its name."
        ) from error


def read_config(directory: Path) -> AdapterConfig:
    """Read and verify the `overlay.json` in `directory`, or raise `AdapterError`."""
    path = directory / CONFIG_FILE
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("format_version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise AdapterError(
                f"{path} has format {version}, and this overlay_guard reads up to format "
                f"{FORMAT_VERSION}. Upgrade overlay_guard."
            )
        checksum = fields.pop(_CHECKSUM_KEY, None) if version == FORMAT_VERSION else None
        config = AdapterConfig.model_validate(fields)
    except ValidationError as error:
        raise AdapterError(f"{path} is not valid: {format_validation_error(error)}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise AdapterError(f"Cannot read {path}: {error}. Is it an adapter directory?") from error
    if config.architecture == "stack":
        raise AdapterError(f"{path} is not valid: architecture: a file holds one adapter.")
    if config.format_version < FORMAT_VERSION:
        _validate_legacy_config(config, path)
    elif checksum is None or checksum != config.digest:
        raise AdapterError(
            f"{path} is altered: its fields do not match its {_CHECKSUM_KEY} checksum. Only name "
            "and base_model may be edited. Fetch the adapter again."
        )
    return config


def _validate_legacy_config(config: AdapterConfig, path: Path) -> None:
    """Formats 1 and 2 have no checksum of the config, so accept only what their writers wrote."""
    if config.chat_template_kwargs or config.detector:
        raise AdapterError(
            f"{path} is altered: format {config.format_version} has no chat_template_kwargs and "
            "no detector. Fetch the adapter again."
        )
    if config.chat_template is None:
        return
    digest = hashlib.sha256(config.chat_template.encode(errors="surrogatepass")).hexdigest()
    if digest not in _RELEASED_TEMPLATE_DIGESTS:
        raise AdapterError(
            f"{path} is altered: its chat_template is not one that overlay_guard wrote in format "
            f"{config.format_version}. Fetch the adapter again. To use your own template, set "
            "chat_template to null, load the adapter, set the template in adapter.config and "
            "call save_adapter."
        )


def format_import_card(config: AdapterConfig, checkpoint: Path) -> str:
    """Return the card of an adapter that was imported from `checkpoint`."""
    notes = [
        f"Imported from `{checkpoint.name}`, in the format of the Semantic Overlays paper.",
        "That file names no base model, and models of one shape cannot be told apart by it:\n"
        "the base above is the importer's word. The overlays have not been measured here.",
    ]
    if config.layout:
        notes.append(
            "It was trained on one single-turn layout, with thinking off. Build prompts with\n"
            "`overlay_guard.paper.paper_layout(task, data)`; on any other it is unmeasured."
        )
    return format_card(config, *notes)


def format_unseen_card(config: AdapterConfig) -> str:
    """Return the card of an adapter with unseen overlays."""
    return format_card(
        config,
        f"An experiment: it was never trained on {', '.join(config.unseen)}.\n"
        "In the paper, such overlays pointed at their text, but carried no instruction.",
    )


def format_card(config: AdapterConfig, *notes: str) -> str:
    """Return a Markdown card that lists the overlays, followed by the paragraphs `notes`."""
    overlays = "\n".join(
        f"- `{name}`: {config.descriptions[name]}" if name in config.descriptions else f"- `{name}`"
        for name in config.overlays
    )
    summary = f"A `{config.architecture}` adapter for `{config.base_model}`. Its overlays:"
    return "\n\n".join([f"# {config.name}", summary, overlays, *notes]) + "\n"
