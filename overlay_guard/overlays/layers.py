"""The module that an adapter has for one decoder layer, in each of the five architectures.

Each maps states [tokens, hidden] and marks [tokens] to a delta, and starts as an exact no-op.
`n` is an RMS norm with no gain, and `f(x) = W_out(SiLU(W_gate x) * W_in x)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from overlay_guard.overlays.config import AdapterConfig

NORM_EPSILON = 1e-6


class OverlayLayer(nn.Module, ABC):
    """The base class of the architectures."""

    @abstractmethod
    def directions(self) -> torch.Tensor:
        """The vectors [any, hidden] of which every delta is a weighted sum."""

    def forward_with_activations(
        self, hidden: torch.Tensor, marks: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the delta, and the activations [tokens, width] that a detection head reads."""
        raise NotImplementedError


class GatedMLP(OverlayLayer):
    """`code_free`: `f(n(h))`, for one overlay."""

    def __init__(self, hidden_size: int, width: int, code_size: int = 0) -> None:
        super().__init__()
        self.w_gate = nn.Linear(hidden_size + code_size, width, bias=False, dtype=torch.float32)
        self.w_in = nn.Linear(hidden_size + code_size, width, bias=False, dtype=torch.float32)
        self.w_out = nn.Linear(width, hidden_size, bias=False, dtype=torch.float32)
        nn.init.zeros_(self.w_out.weight)

    def forward(self, hidden: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        return self.forward_with_activations(hidden, marks)[0]

    def forward_with_activations(
        self, hidden: torch.Tensor, marks: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        activations = _apply_gate(
            _project_normalized(hidden, _concat_input_weights([self], hidden.dtype)), marks != 0
        )
        return _project_output(activations, self.w_out.weight), activations

    def directions(self) -> torch.Tensor:
        return self.w_out.weight.T


class SharedMLP(GatedMLP):
    """`dict` and `phrase`: `f([n(h); code])` for each overlay's code, learned or frozen."""

    codes: torch.Tensor

    def __init__(self, config: AdapterConfig) -> None:
        code_size = config.code_size or config.hidden_size
        super().__init__(config.hidden_size, config.width, code_size)
        shape = (len(config.overlays), code_size)
        if config.architecture == "dict":
            self.codes = nn.Parameter(torch.randn(shape, dtype=torch.float32) / code_size**0.5)
        else:  # The same in every layer, so that each layer can move to a device of its own.
            self.register_buffer("codes", torch.zeros(shape, dtype=torch.float32))

    def forward(self, hidden: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        # Both ends of f are linear, so the state is read once and the overlays' sum written once.
        matrix, size = _concat_input_weights([self], hidden.dtype), hidden.shape[-1]
        offsets = functional.linear(self.codes.to(matrix.dtype), matrix[:, size:])
        projected = _project_normalized(hidden, matrix[:, :size])[:, None] + offsets
        return _project_output(
            _apply_gate(projected, _unpack_bits(marks, len(self.codes))).sum(1), self.w_out.weight
        )


class SeparateMLPs(OverlayLayer):
    """`mlp`: `f(n(h))`, with an `f` for each overlay."""

    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        self._mlp_list = [GatedMLP(config.hidden_size, config.width) for _ in config.overlays]
        self.mlps = nn.ModuleList(self._mlp_list)

    def forward(self, hidden: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        count = len(self._mlp_list)
        projected = _project_normalized(
            hidden, _concat_input_weights(self._mlp_list, hidden.dtype)
        ).unflatten(1, (count, -1))
        return _project_output(
            _apply_gate(projected, _unpack_bits(marks, count)).flatten(1), self.directions().T
        )

    def directions(self) -> torch.Tensor:
        return torch.cat([mlp.w_out.weight for mlp in self._mlp_list], dim=1).T


class LayerVectors(OverlayLayer):
    """`layervec`: one vector for each overlay, whatever the state."""

    def __init__(self, config: AdapterConfig) -> None:
        super().__init__()
        shape = (len(config.overlays), config.hidden_size)
        self.vectors = nn.Parameter(torch.zeros(shape, dtype=torch.float32))

    def forward(self, hidden: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        return _project_output(
            _unpack_bits(marks, len(self.vectors)).to(hidden.dtype), self.vectors.T
        )

    def directions(self) -> torch.Tensor:
        return self.vectors


def build_layer(config: AdapterConfig) -> OverlayLayer:
    """Return an untrained module of `config.architecture`."""
    match config.architecture:
        case "code_free":
            return GatedMLP(config.hidden_size, config.width)
        case "layervec":
            return LayerVectors(config)
        case "mlp":
            return SeparateMLPs(config)
        case _:
            return SharedMLP(config)


def _unpack_bits(marks: torch.Tensor, count: int) -> torch.Tensor:
    """Whether each overlay is on each token: [tokens, count]."""
    return (marks[:, None] >> torch.arange(count, device=marks.device)) & 1 != 0


def _concat_input_weights(mlps: Sequence[GatedMLP], dtype: torch.dtype) -> torch.Tensor:
    """Concatenate all gate and input matrices. This runs at each call, so it is never stale."""
    return torch.cat([w.weight for mlp in mlps for w in (mlp.w_gate, mlp.w_in)]).to(dtype)


def _project_normalized(hidden: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """`matrix @ n(h)`. The norm scales the narrow product, which saves passes over the states."""
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).float()
    scale = torch.rsqrt(length.square() / hidden.shape[-1] + NORM_EPSILON)
    return (functional.linear(hidden, matrix) * scale).to(hidden.dtype)


def _apply_gate(projected: torch.Tensor, is_on: torch.Tensor) -> torch.Tensor:
    gate, value = projected.chunk(2, dim=-1)
    return torch.where(is_on[..., None], functional.silu(gate) * value, 0)


def _project_output(activations: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return functional.linear(activations, matrix.to(activations.dtype))
