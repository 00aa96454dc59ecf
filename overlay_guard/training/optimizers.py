"""Muon for an adapter's matrices and AdamW for the rest, on one schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from overlay_guard.training.config import Recipe
from overlay_guard.training.sampling import Example

_WARM_UP_STEPS = 20
_FINAL_RATE_SHARE = 0.02
_REFERENCE_RMS = 0.1
"""The root mean square of first-layer inputs at which the output rate is `learning_rate`."""
_SAMPLE_TOKENS = 256
_MOMENTUM = 0.9
_NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)


class BatchedMuon(torch.optim.Optimizer):
    """`torch.optim.Muon` without weight decay, which orthogonalises equal shapes as one batch.

    The library launches about 25 kernels for each matrix, and an adapter has a hundred small ones.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update every weight. All must have gradients."""
        batches = defaultdict(list)
        for group in self.param_groups:
            for weight in group["params"]:
                if not self.state[weight]:
                    self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
                batches[weight.shape, weight.device].append((weight, group["lr"]))
        for ((rows, columns), _), batch in batches.items():
            gradients = [weight.grad for weight, _ in batch]
            momenta = [self.state[weight]["momentum_buffer"] for weight, _ in batch]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            updates = _orthogonalize_matrices(
                torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM)
            )
            for (weight, rate), update in zip(batch, updates, strict=True):
                weight.add_(update, alpha=-rate * math.sqrt(max(1, rows / columns)))


def _orthogonalize_matrices(matrices: torch.Tensor) -> torch.Tensor:
    """Move the singular values of each of `matrices` [batch, rows, columns] towards 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices


class Optimizers:
    """Updates the weights of `adapter` that require gradients.

    Args:
        adapter: The module to train.
        recipe: The rates and the number of steps.
        layer_scales: Multiplies the rate of the weights that write to each layer.
    """

    def __init__(
        self, adapter: nn.Module, recipe: Recipe, layer_scales: Mapping[int, float] | None = None
    ) -> None:
        self._steps = recipe.steps
        self._weights = {n: w for n, w in adapter.named_parameters() if w.requires_grad}
        self._optimizer_by_name: dict[str, torch.optim.Optimizer] = {}
        self._peak_rates: dict[torch.optim.Optimizer, float] = {}
        multipliers = {"output": 1, "input": recipe.input_multiplier, "detector": 3, "other": 10}
        kinds = {name: _classify_weight(name) for name in self._weights}
        for kind in sorted(set(kinds.values())):
            names = [name for name in kinds if kinds[name] == kind]
            groups = [
                {"params": [self._weights[name]], "scale": _get_rate_scale(name, layer_scales)}
                for name in names
            ]
            optimizer = (
                BatchedMuon(groups)
                if kind in ("input", "output")
                else torch.optim.AdamW(groups, weight_decay=0)
            )
            self._peak_rates[optimizer] = recipe.learning_rate * multipliers[kind]
            self._optimizer_by_name |= dict.fromkeys(names, optimizer)

    def get_gradients(self) -> list[torch.Tensor]:
        """Return every weight's gradient, as zeros where the step did not reach it."""
        for weight in self._weights.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self._weights.values() if weight.grad is not None]

    def step(self, index: int) -> None:
        """Apply the gradients, unless one is not finite, and clear them.

        The rate warms up linearly with the step's `index`, and then falls by a cosine.
        """
        is_finite = torch.nn.utils.clip_grad_norm_(self._weights.values(), 1.0).isfinite().item()
        cosine = (1 + math.cos(math.pi * index / self._steps)) / 2
        share = min(1, (index + 1) / _WARM_UP_STEPS) * (
            _FINAL_RATE_SHARE + (1 - _FINAL_RATE_SHARE) * cosine
        )
        for optimizer, peak_rate in self._peak_rates.items():
            for group in optimizer.param_groups:
                group["lr"] = peak_rate * share * group["scale"]
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Return the optimizers' state, keyed `weight name/state name`."""
        return {
            f"{name}/{key}": value
            for name, weight in self._weights.items()
            for key, value in self._optimizer_by_name[name].state[weight].items()
        }

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """Restore what `state_dict` returned."""
        for path, value in state.items():
            name, key = path.split("/")
            weight = self._weights[name]
            moved = value if key == "step" else value.to(weight.device)
            self._optimizer_by_name[name].state[weight][key] = moved


@torch.no_grad()
def measure_layer_scales(model: PreTrainedModel, sample: Example, power: float) -> dict[int, float]:
    """Return the factor by which each layer's output rate must grow to have the same effect.

    It follows the norm of the first layer's input, which differs between models, and each layer's
    norm relative to that, to `power`, as norms grow a hundredfold with depth. At a `power` of 0
    there are no factors.
    """
    if not power:
        return {}
    token_ids = torch.tensor([sample.prompt_ids[:_SAMPLE_TOKENS]], device=model.device)
    output = model.get_decoder()(input_ids=token_ids, output_hidden_states=True, use_cache=False)
    # The median ignores the few attention sinks, whose states are enormous.
    sizes = [float(x.float().square().mean(-1).sqrt().median()) for x in output.hidden_states[:-1]]
    return {
        i: sizes[0] / _REFERENCE_RMS * (size / sizes[0]) ** power for i, size in enumerate(sizes)
    }


def _get_rate_scale(name: str, layer_scales: Mapping[int, float] | None) -> float:
    is_output = name.endswith(("w_out.weight", "vectors"))
    return layer_scales[int(name.split(".")[1])] if layer_scales and is_output else 1


def _classify_weight(name: str) -> str:
    if ".w_" not in name:
        return "detector" if name.startswith("detector.") else "other"
    return "output" if "w_out" in name else "input"
