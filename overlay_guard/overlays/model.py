"""Applies an adapter to a frozen model, for one forward pass at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.adapter import Adapter
from overlay_guard.overlays.base_model import (
    compute_fingerprint,
    get_decoder_layers,
    validate_base_model,
)
from overlay_guard.overlays.detector import Activations


def get_padded_size(count: int) -> int:
    """Round the row count `count` up to one of a few sizes.

    oneDNN builds and caches a kernel for each new shape, which costs a millisecond and 0.7 MB.
    """
    step = 1 << max((count - 1).bit_length() - 3, 0)
    return count + -count % step


DeltaFunction = Callable[[int, torch.Tensor], torch.Tensor]
"""Maps a layer's index and its input [tokens, hidden] to that input plus the residual delta."""
DeltaFunctionFactory = Callable[[Adapter, torch.Tensor, Activations | None], DeltaFunction]
"""Creates the `DeltaFunction` of one forward pass, like `create_delta_function`."""


def create_delta_function(
    adapter: Adapter, marks: torch.Tensor, activations: Activations | None = None
) -> DeltaFunction:
    """Bind `adapter` to `marks` [tokens]. The function fills `activations`, if it is given."""
    return lambda layer, states: (
        states + adapter(layer, states, marks.to(states.device), activations)
    )


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`, without waiting for a CUDA device's queued kernels."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(slots=True)
class _ForwardPass:
    """The marks of one forward pass."""

    delta_function: DeltaFunction
    marks: torch.Tensor
    shape: torch.Size
    positions: torch.Tensor | None
    """The tokens to run the adapter on, as indices into the flattened batch, or `None` for all."""
    pending: dict[nn.Module, int]
    """The layers that have not yet received their delta, with their indices."""

    def apply_delta(self, layer: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.shape != self.shape:
            raise AdapterError(
                f"{type(layer).__name__} takes states of shape {tuple(hidden.shape)}, not one "
                "vector a token, so an overlay cannot edit them. Use another model."
            )
        index, states = self.pending.pop(layer), hidden.flatten(0, 1)
        if self.positions is None:
            return self.delta_function(index, states).view_as(hidden)
        positions = self.positions.to(hidden.device)
        updated = self.delta_function(index, states.index_select(0, positions))
        return states.index_copy(0, positions, updated).view_as(hidden)


# The hooks stay on the model but hold no state, so nothing crosses threads or outlives a pass.
_current_pass: ContextVar[_ForwardPass | None] = ContextVar("overlay_pass", default=None)


def _apply_delta_hook(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    forward_pass = _current_pass.get()
    if forward_pass is None or layer not in forward_pass.pending:
        return None
    if args:
        return (forward_pass.apply_delta(layer, args[0]), *args[1:]), kwargs
    return args, kwargs | {
        "hidden_states": forward_pass.apply_delta(layer, kwargs["hidden_states"])
    }


class OverlaidModel:
    """A frozen model with an adapter. Called directly, the model itself behaves as before.

    Args:
        model: The base model. Stateless hooks are added to its decoder layers.
        adapter: The adapter, which is moved to the layers' devices.
        probe: Whether to call `validate_forward`.
        validate_weights: Whether to compare the model with the adapter's fingerprint. If this and
            `probe` are False, no weight is read.

    Raises:
        AdapterError: If the adapter is for other weights, or the model cannot take overlays.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        adapter: Adapter,
        probe: bool = True,
        validate_weights: bool = True,
    ) -> None:
        config, layers = adapter.config, get_decoder_layers(model)
        if validate_weights:
            validate_base_model(config, compute_fingerprint(model), model.name_or_path or "")
        if max(config.layers) >= len(layers):
            raise AdapterError(
                f"The adapter {config.name} names layer {max(config.layers)}, but the model has "
                f"{len(layers)} layers. Fetch the adapter again."
            )
        self.model, self.adapter = model, adapter
        self._delta_factory: DeltaFunctionFactory = create_delta_function
        self._layers = {layers[index]: index for index in config.layers}
        for layer, index in self._layers.items():
            adapter.move_layer(index, next(layer.parameters()).device)
            if _apply_delta_hook not in layer._forward_pre_hooks.values():
                layer.register_forward_pre_hook(_apply_delta_hook, with_kwargs=True)
        if adapter.detector:
            adapter.detector.to(model.device)
        if probe:
            self.validate_forward()

    @torch.no_grad()
    def validate_forward(self) -> None:
        """Run two marked tokens, so that an unsupported model fails before the first request."""
        ones = torch.ones(1, 2, dtype=torch.long)
        self(ones, ones, use_cache=False)

    def with_model_copy(
        self, model_copy: PreTrainedModel, delta_factory: DeltaFunctionFactory
    ) -> OverlaidModel:
        """Return the same adapter on `model_copy`, which shares the model's weights and hooks."""
        other, layers = copy.copy(self), get_decoder_layers(model_copy)
        other.model, other._layers = model_copy, {layers[i]: i for i in self._layers.values()}
        other._delta_factory = delta_factory
        return other

    def __call__(
        self, token_ids: torch.Tensor, marks: torch.Tensor | None, **model_arguments: Any
    ) -> torch.Tensor:
        """Run the model, applying the adapter wherever `marks` is not 0.

        Args:
            token_ids: Token ids [batch, tokens].
            marks: Overlay bits [batch, tokens], or `None` for no marks.
            **model_arguments: Passed to the model.

        Returns:
            The model's logits.

        Raises:
            AdapterError: If a layer did not receive its delta.
        """
        return self._run_model(token_ids, marks, None, model_arguments)[0]

    def forward_with_detection(
        self, token_ids: torch.Tensor, marks: torch.Tensor, **model_arguments: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the model and the adapter's detection head. Both results are differentiable.

        Args:
            token_ids: Token ids [batch, tokens].
            marks: Overlay bits [batch, tokens]. If both tensors are on the CPU, applying the
                adapter does not synchronise the host with a CUDA device.
            **model_arguments: Passed to the model.

        Returns:
            The model's logits, and float32 injection logits [batch, tokens], which are 0 at
            tokens without the overlay `nx`.

        Raises:
            AdapterError: If the adapter has no detection head.
        """
        detector = self.adapter.detector
        if detector is None:
            raise AdapterError(
                f"The adapter {self.adapter.config.name} has no detection head. Create it with "
                "detector=DetectorConfig()."
            )
        activations: Activations = {}
        logits, forward_pass = self._run_model(token_ids, marks, activations, model_arguments)
        injection_logits = torch.zeros(marks.numel(), device=self.model.device)
        if forward_pass:
            selected = torch.where(forward_pass.marks & 1 != 0, detector(activations), 0)
            if forward_pass.positions is None:
                injection_logits = selected
            else:
                injection_logits = injection_logits.index_copy(0, forward_pass.positions, selected)
        return logits, injection_logits.view(marks.shape)

    def forward_with_optional_detection(
        self, token_ids: torch.Tensor, marks: torch.Tensor | None, **model_arguments: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Like `forward_with_detection`, with `None` as the injection logits if there are none."""
        if marks is None or self.adapter.detector is None:
            return self(token_ids, marks, **model_arguments), None
        return self.forward_with_detection(token_ids, marks, **model_arguments)

    def _run_model(
        self,
        token_ids: torch.Tensor,
        marks: torch.Tensor | None,
        activations: Activations | None,
        model_arguments: Mapping[str, Any],
    ) -> tuple[torch.Tensor, _ForwardPass | None]:
        forward_pass, device = None, self.model.device
        if marks is not None and marks.any():
            bits, positions = marks.flatten(), None
            # Gathering and scattering the marked rows is faster only if they are a minority.
            if 2 * (count := int(bits.count_nonzero())) < len(bits):
                positions = bits.eq(0).argsort(stable=True)[: get_padded_size(count)]
                bits, positions = bits[positions], copy_to_device(positions, device)
            shape = torch.Size([*token_ids.shape, self.adapter.config.hidden_size])
            bits = copy_to_device(bits, device)
            delta_function = self._delta_factory(self.adapter, bits, activations)
            forward_pass = _ForwardPass(delta_function, bits, shape, positions, dict(self._layers))
        context_token = _current_pass.set(forward_pass)
        try:
            output = self.model(input_ids=copy_to_device(token_ids, device), **model_arguments)
        finally:
            _current_pass.reset(context_token)
        if forward_pass and forward_pass.pending:
            raise AdapterError(
                f"The overlay did not reach {len(forward_pass.pending)} of the model's layers. "
                "Pass the plain model, without compiling it or replacing its layers."
            )
        return output.logits, forward_pass
