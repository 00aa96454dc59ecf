"""`Adapter`: the weights that implement overlays for one base model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from pydantic import ValidationError
from torch import nn
from torch.nn import functional
from transformers import PreTrainedModel

from overlay_guard.errors import AdapterError, format_validation_error
from overlay_guard.overlays.base_model import compute_fingerprint, get_decoder_layers
from overlay_guard.overlays.config import AdapterConfig, Architecture, DetectorConfig
from overlay_guard.overlays.detector import Activations, InjectionDetector
from overlay_guard.overlays.layers import NORM_EPSILON, OverlayLayer, build_layer
from overlay_guard.spans import NX

_CODE_SIZE = 128


class Adapter(nn.Module):
    """One module for each decoder layer that receives a residual delta, in any architecture.

    Args:
        config: The architecture and metadata.
        layers: Existing modules to share, by layer index. By default, untrained ones are created.
        detector: An existing detection head to share.
        member_configs: The configs of the members, if this is a stack.
    """

    def __init__(
        self,
        config: AdapterConfig,
        layers: Mapping[int, OverlayLayer] | None = None,
        detector: InjectionDetector | None = None,
        member_configs: Sequence[AdapterConfig] = (),
    ) -> None:
        super().__init__()
        self.config = config
        self._layers = dict(layers or {layer: build_layer(config) for layer in config.layers})
        self.adapters = nn.ModuleDict({str(n): layer for n, layer in self._layers.items()})
        if config.detector and detector is None:
            detector = InjectionDetector(config.detector, config.layers, config.width)
        self.detector = detector
        self._member_configs = tuple(member_configs)

    @property
    def member_configs(self) -> tuple[AdapterConfig, ...]:
        """The configs of a stack's members. An adapter that is no stack has only its own."""
        return self._member_configs or (self.config,)

    @classmethod
    def untrained(
        cls,
        model: PreTrainedModel,
        *,
        name: str = NX,
        width: int = 32,
        overlays: Sequence[str] = (NX,),
        architecture: Architecture = "code_free",
        code_size: int | None = None,
        **config_fields: Any,
    ) -> Adapter:
        """Create an adapter for every layer of `model`. It starts as an exact no-op.

        Args:
            model: The base model.
            name: Reported in `Reply.provenance`.
            width: The bottleneck size.
            overlays: Overlay names in bit order.
            architecture: For `phrase`, call `set_phrases` next.
            code_size: By default 128 for `dict`, and the hidden size for `phrase`.
            **config_fields: Other fields of `AdapterConfig`, such as `detector`.

        Raises:
            AdapterError: If the arguments are invalid, or `model` is not decoder-only.
        """
        config = create_config(
            name=name,
            base_model=model.name_or_path or type(model).__name__,
            architecture=architecture,
            layers=range(len(get_decoder_layers(model))),
            hidden_size=model.config.get_text_config().hidden_size,
            width=1 if architecture == "layervec" else width,
            code_size=code_size or (_CODE_SIZE if architecture == "dict" else None),
            overlays=overlays,
            fingerprint=compute_fingerprint(model),
            **config_fields,
        )
        return cls(config)

    def at(self, layer: int) -> OverlayLayer:
        """Return the module for the decoder layer with index `layer`."""
        return self._layers[layer]

    def with_detector(self, detector: DetectorConfig | None) -> Adapter:
        """Return an unsaved adapter that shares these layers, with an untrained head or none.

        Raises:
            AdapterError: If this adapter cannot have a detection head.
        """
        fields = self.config.model_dump() | {"detector": detector, "weights_sha256": None}
        return Adapter(create_config(**fields), self._layers)

    def set_phrases(self, vectors: torch.Tensor, first: int = 0) -> None:
        """Set a `phrase` adapter's embeddings [overlays, hidden], starting at bit `first`.

        Each is truncated to `code_size`, and scaled to the length of a normalised state.
        """
        size = self.config.code_size or self.config.hidden_size
        normed = functional.rms_norm(vectors[:, :size].float(), [size], eps=NORM_EPSILON)
        normed *= (self.config.hidden_size / size) ** 0.5
        for layer in self.config.layers:
            self.at(layer).get_buffer("codes")[first:] = normed

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:  # Loaded weights are in bfloat16, where small updates would be lost.
            self.float()
        return super().requires_grad_(requires_grad)

    def move_layer(self, layer: int, device: torch.device) -> None:
        """Move the weights for the decoder layer with index `layer` to `device`."""
        self.at(layer).to(device)

    def forward(
        self,
        layer: int,
        hidden: torch.Tensor,
        marks: torch.Tensor,
        activations: Activations | None = None,
    ) -> torch.Tensor:
        """Return the residual delta for states [tokens, hidden] at the input of `layer`.

        It is zero where `marks` [tokens] is 0. No branch depends on a value, so it compiles.
        If `activations` is given, the detection head's input for `layer` is stored in it.
        """
        # Residual streams have outliers near 1e4, whose products overflow float16.
        states = hidden if hidden.dtype == torch.bfloat16 else hidden.float()
        if activations is not None and self.detector and layer in self.detector.layers:
            delta, activations[layer] = self.at(layer).forward_with_activations(states, marks)
        else:
            delta = self.at(layer)(states, marks)
        return delta.to(hidden.dtype)


def create_config(**fields: Any) -> AdapterConfig:
    """Return an `AdapterConfig`, or raise `AdapterError` if `fields` are invalid."""
    try:
        return AdapterConfig.model_validate(fields)
    except ValidationError as error:
        raise AdapterError(f"Invalid adapter config: {format_validation_error(error)}.") from None
