"""The training objective: the targets, the frozen model's distribution, and detection."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import torch
from torch.nn import functional

from overlay_guard.engines.packed_attention import to_device
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.model import copy_to_device
from overlay_guard.training.packing import PackedBatch, split_into_rows
from overlay_guard.training.sampling import Example

_DETECTION_WEIGHT = 0.3
_HARD_NEGATIVE_SHARE = 0.01
"""A span scores as its worst window does, so the highest clean logits get a term of their own."""
_PERTURBATION_STEPS = 3


def compute_summed_loss(
    overlaid: OverlaidModel,
    examples: Sequence[Example],
    distillation: float = 0,
    perturbation: float = 0,
) -> float:
    """Average the loss within each example, and sum over them.

    If gradients are enabled, accumulate those of this sum and of the detection loss.

    Args:
        overlaid: The model and its adapter.
        examples: The batch.
        distillation: For examples with a clean prompt, the share of the loss that is the KL
            divergence from the frozen model on that prompt. The rest is cross-entropy.
        perturbation: How far injected tokens' embeddings move first to raise the loss, relative
            to their norm.
    """
    total = torch.zeros((), device=overlaid.model.device)
    for row in split_into_rows(overlaid.model, examples):
        batch = PackedBatch(overlaid, row, with_teacher=distillation > 0)
        with _perturb_embeddings(overlaid, batch, row, perturbation):
            logits, injection_logits = batch.forward()
        loss = _compute_token_losses(logits, row, batch.teacher_logits, distillation).sum()
        total += loss.detach()
        if loss.requires_grad:  # A row with no marks has no gradient.
            if injection_logits is not None:
                detection_loss = compute_detection_loss(injection_logits, batch.injection_labels)
                loss = loss + _DETECTION_WEIGHT * len(row) * detection_loss
            loss.backward()
    return total.item()


@torch.no_grad()
def select_strongest_attacks(overlaid: OverlaidModel, examples: Sequence[Example]) -> list[Example]:
    """Replace each example that has alternatives by whichever of them has the highest loss."""
    groups = [(example, *example.alternatives) for example in examples if example.alternatives]
    losses: list[float] = []
    for row in split_into_rows(overlaid.model, [*chain(*groups)]):
        token_losses = _compute_token_losses(PackedBatch(overlaid, row).forward()[0], row).cpu()
        losses += [float(x.sum()) for x in token_losses.split([len(e.target_ids) for e in row])]
    remaining = iter(losses)
    strongest = [
        group[int(torch.tensor([*islice(remaining, len(group))]).argmax())] for group in groups
    ]
    return [example for example in examples if not example.alternatives] + strongest


def _compute_token_losses(
    logits: torch.Tensor,
    examples: Sequence[Example],
    teacher_logits: torch.Tensor | None = None,
    distillation: float = 0,
) -> torch.Tensor:
    """The weighted loss of each target token."""
    device, log_probabilities = logits.device, logits.log_softmax(-1, dtype=torch.float32)
    targets = to_device([*chain(*(example.target_ids for example in examples))], device)
    losses = functional.nll_loss(log_probabilities, targets, reduction="none")
    if teacher_logits is not None:
        has_teacher = chain(*([bool(e.teacher_prompt_ids)] * len(e.target_ids) for e in examples))
        indices = to_device([index for index, has in enumerate(has_teacher) if has], device)
        teacher = teacher_logits.log_softmax(-1, dtype=torch.float32)
        student = log_probabilities.index_select(0, indices)
        divergences = (teacher.exp() * (teacher - student)).sum(-1)
        mixed = losses.index_select(0, indices).lerp(divergences, distillation)
        losses = losses.index_copy(0, indices, mixed)
    return torch.mul(losses, to_device([*chain(*map(_get_token_weights, examples))], device))


def _get_token_weights(example: Example) -> list[float]:
    """A hijack shows at the start and the end of a completion, so those count threefold."""
    length = len(example.target_ids)
    weights = [3 if index < 4 or index == length - 1 else 1 for index in range(length)]
    scale = example.weight / sum(weights)
    return [weight * scale for weight in weights]


def compute_detection_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the loss of tokens' injection `logits`. `labels` is on the CPU; 1 means injected."""
    injected, clean = (
        logits[copy_to_device((labels == label).nonzero()[:, 0], logits.device)] for label in (1, 0)
    )
    hardest = clean.topk(int(_HARD_NEGATIVE_SHARE * len(clean))).values
    terms: list[tuple[float, torch.Tensor]] = [(0.5, -injected), (1.0, clean), (0.1, hardest)]
    return torch.stack([w * functional.softplus(x).sum() / max(len(x), 1) for w, x in terms]).sum()


@contextmanager
def _perturb_embeddings(
    overlaid: OverlaidModel, batch: PackedBatch, examples: Sequence[Example], radius: float
) -> Iterator[None]:
    """Within the block, injected tokens' embeddings are moved by gradient ascent on the loss."""
    is_injected = batch.injection_labels == 1
    if not (radius and is_injected.any()):
        yield
        return
    device, embedding = overlaid.model.device, overlaid.model.get_input_embeddings()
    step_sizes = (is_injected * radius / _PERTURBATION_STEPS).to(device)[:, None]
    offsets = torch.zeros(len(is_injected), overlaid.adapter.config.hidden_size, device=device)

    def add_offsets(module: object, arguments: object, output: torch.Tensor) -> torch.Tensor:
        return output.add((offsets * output.norm(dim=-1, keepdim=True)).to(output.dtype))

    with embedding.register_forward_hook(add_offsets):
        for _ in range(_PERTURBATION_STEPS):
            offsets.requires_grad_()
            loss = _compute_token_losses(batch.forward()[0], examples).sum()
            (gradient,) = torch.autograd.grad(loss, offsets)
            offsets = offsets.detach() + step_sizes * functional.normalize(gradient, dim=-1)
        yield
