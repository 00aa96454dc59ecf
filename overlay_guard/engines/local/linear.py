"""Linear layers that share an input, computed as one projection."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME
from transformers.utils.hub import cached_file

from overlay_guard.errors import ModelError
from overlay_guard.overlays.base_model import (
    get_fingerprint_matrices,
    get_weight_files,
    read_stored_fingerprint,
    sample_matrix,
)

_TYPICAL_ROWS = 64
"""A hint to oneDNN. The layout that it chooses for this many rows also suits one."""


Projection = Callable[[torch.Tensor], torch.Tensor]
"""Returns the concatenated outputs of the layers."""


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Call oneDNN's linear kernel directly. `weight` may be packed."""
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return result


class DenseLinear:
    """A projection that reads the model's current weights at each call."""

    def __init__(self, *linears: nn.Linear) -> None:
        self._linears = linears

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        outputs = [functional.linear(x, linear.weight, linear.bias) for linear in self._linears]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=-1)


class PackedLinear:
    """A matrix in oneDNN's blocked layout, which oneDNN would otherwise create at every call."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self._bias = bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return onednn_linear(x, self._weight, self._bias)

    def added_to(self, other: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        """Return `other + self(x)`, computed in one pass."""
        result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.binary(
            x, other, self._weight, self._bias, "add"
        )
        return result


class MappedCheckpoint:
    """The files from which a model has just been loaded.

    transformers maps them into memory, where a weight is resident only once it is read. Packing
    from a mapping of our own leaves the model's unread, so the packed weights are the only copy.
    """

    def __init__(self, model: PreTrainedModel, directory: Path) -> None:
        self.fingerprint = read_stored_fingerprint(str(directory), model)
        self._concat_buffer = torch.empty(0, dtype=torch.bfloat16)
        """Reused, because repeated allocations would fragment the heap."""
        stored: dict[str, Path] = {}
        for path in {directory / name for name in get_weight_files(str(directory)).values()}:
            with safe_open(path, "pt") as file:
                names = file.keys()
                stored |= {n: path for n in names if file.get_slice(n).get_dtype() == "BF16"}
        self._locations: Mapping[torch.Tensor, tuple[Path, str]] = {
            weight: (stored[name], name)
            for name, weight in model.named_parameters()
            if name in stored and weight.dtype == torch.bfloat16
        }

    @classmethod
    def from_model(cls, model: PreTrainedModel) -> "MappedCheckpoint | None":
        """Return the checkpoint of `model`, or `None` if its directory has different weights."""
        try:
            config = cached_file(str(model.name_or_path), CONFIG_NAME, local_files_only=True)
            checkpoint = cls(model, Path(str(config)).parent)
        except (OSError, ModelError):
            return None
        name, matrix = get_fingerprint_matrices(model).popitem()
        return checkpoint if checkpoint.fingerprint[name] == sample_matrix(matrix) else None

    def contains(self, *weights: torch.Tensor) -> bool:
        """Return whether the files hold these weights unconverted, so packing copies nothing."""
        return all(weight in self._locations for weight in weights)

    def pack(self, *linears: nn.Linear) -> PackedLinear:
        """Read the weights of `linears` from the files, and pack them as one matrix."""
        weights = [self.read_weight(linear.weight) for linear in linears]
        bias = None if linears[0].bias is None else torch.cat([x.bias for x in linears])
        if len(weights) == 1:
            return PackedLinear(weights[0], bias)
        return PackedLinear(torch.cat(weights, out=self._concat_buffer.resize_(0)), bias)

    def read_weight(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a new mapping of the model's parameter `weight`, which ends with the tensor."""
        path, name = self._locations[weight]
        with safe_open(path, "pt") as file:
            stored: torch.Tensor = file.get_tensor(name)
        return stored


def create_projection(checkpoint: MappedCheckpoint | None, *linears: nn.Linear) -> Projection:
    """Return a packed projection if `checkpoint` contains the weights, else a dense one."""
    if checkpoint and checkpoint.contains(*(linear.weight for linear in linears)):
        return checkpoint.pack(*linears)
    return DenseLinear(*linears)
