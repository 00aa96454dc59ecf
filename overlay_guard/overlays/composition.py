"""Stacks several adapters into one, whose residual delta is the sum of theirs."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, combinations

import torch
from torch import nn

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.adapter import Adapter
from overlay_guard.overlays.base_model import is_same_model
from overlay_guard.overlays.config import MAX_OVERLAYS, AdapterConfig
from overlay_guard.overlays.layers import OverlayLayer
from overlay_guard.spans import NX


class _StackedLayer(OverlayLayer):
    """Every member reads the same state, and its own bits of the mark."""

    def __init__(self, members: Sequence[tuple[OverlayLayer, int, int]]) -> None:
        super().__init__()
        self._members = members
        self.members = nn.ModuleList(member for member, _, _ in members)

    def forward(self, hidden: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        first, *others = [
            member(hidden, (marks >> first_bit) & ((1 << count) - 1))
            for member, first_bit, count in self._members
        ]
        total: torch.Tensor = sum(others, first)
        return total

    def forward_with_activations(
        self, hidden: torch.Tensor, marks: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # Only an nx adapter has a detection head, and it is the first member, with bit 0.
        total, activations = self._members[0][0].forward_with_activations(hidden, marks & 1)
        for member, first_bit, count in self._members[1:]:
            total = total + member(hidden, (marks >> first_bit) & ((1 << count) - 1))
        return total, activations

    def directions(self) -> torch.Tensor:
        return torch.cat([member.directions() for member, _, _ in self._members])


def stack_adapters(adapters: Sequence[Adapter]) -> Adapter:
    """Combine `adapters` into one that has all their overlays and shares their weights.

    The order of `adapters` does not affect the result.

    Raises:
        AdapterError: If the list is empty, or the adapters differ in base model or prompt format,
            share an overlay, or have more than `MAX_OVERLAYS` overlays in all.
    """
    if not adapters:
        raise AdapterError("The list of adapters is empty. Name one, or leave the list out.")
    if len(adapters) == 1:
        return adapters[0]
    members = sorted(adapters, key=lambda a: (NX not in a.config.overlays, a.config.overlays))
    config = _merge_configs([member.config for member in members])
    first_bits = [0, *accumulate(len(member.config.overlays) for member in members[:-1])]
    layers = {
        layer: _StackedLayer(
            [
                (member.at(layer), first_bit, len(member.config.overlays))
                for member, first_bit in zip(members, first_bits, strict=True)
                if layer in member.config.layers
            ]
        )
        for layer in config.layers
    }
    member_configs = [each for member in members for each in member.member_configs]
    return Adapter(config, layers, members[0].detector, member_configs)


def _merge_configs(configs: Sequence[AdapterConfig]) -> AdapterConfig:
    for one, other in combinations(configs, 2):
        _validate_compatible(one, other)
    overlays = tuple(name for config in configs for name in config.overlays)
    if len(overlays) > MAX_OVERLAYS:
        raise AdapterError(
            f"These adapters have {len(overlays)} overlays in all, and {MAX_OVERLAYS} can be "
            "loaded at once. Load fewer."
        )
    # The same weights under other names, or in another order, mean something else.
    contents = repr([(config.overlays, config.weights_sha256) for config in configs])
    are_saved = all(config.weights_sha256 for config in configs)
    return AdapterConfig(
        format_version=3 if any(config.format_version == 3 for config in configs) else 1,
        name="+".join(config.name for config in configs),
        base_model=configs[0].base_model,
        architecture="stack",
        hidden_size=configs[0].hidden_size,
        width=sum(config.width for config in configs),
        layers=tuple(sorted({layer for config in configs for layer in config.layers})),
        overlays=overlays,
        layout=configs[0].layout,
        chat_template=next((c.chat_template for c in configs if c.chat_template), None),
        chat_template_kwargs={k: v for c in configs for k, v in c.chat_template_kwargs.items()},
        detector=configs[0].detector,
        weights_sha256=hashlib.sha256(contents.encode()).hexdigest() if are_saved else None,
        fingerprint=configs[0].fingerprint,
    )


def _validate_compatible(one: AdapterConfig, other: AdapterConfig) -> None:
    both = f"The adapters {one.name} and {other.name}"
    if one.hidden_size != other.hidden_size or not is_same_model(
        one.fingerprint, other.fingerprint
    ):
        raise AdapterError(
            f"{both} were trained for different weights ({one.base_model} and "
            f"{other.base_model}). Load only adapters of one base model."
        )
    if shared := set(one.overlays) & set(other.overlays):
        raise AdapterError(f"{both} both carry the overlay {min(shared)!r}. Load only one of them.")
    for name, value in one.chat_template_kwargs.items():
        if (other_value := other.chat_template_kwargs.get(name, value)) != value:
            raise AdapterError(
                f"{both} were trained with different chat_template_kwargs: {name}={value!r} and "
                f"{name}={other_value!r}. Load them separately, or train one again."
            )
    if one.chat_template and other.chat_template and one.chat_template != other.chat_template:
        raise AdapterError(
            f"{both} were trained with different chat templates. Load them apart, or train one "
            "again on top of the other with `overlay-guard train --examples FILE --adapter NAME`."
        )
