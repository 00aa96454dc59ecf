"""Random adapters of every architecture, and the paper's maths written out token by token."""

import torch

from overlay_guard.overlays import Adapter

MULTI_OVERLAY_ARCHITECTURES = ["layervec", "mlp", "dict", "phrase"]
NAMES = ("red", "blue", "green")


def create_random_overlays(model, architecture, overlays=NAMES, seed=0, **config):
    torch.manual_seed(seed)
    overlays = overlays[:1] if architecture == "code_free" else overlays
    adapter = Adapter.untrained(
        model, name=overlays[0], width=4, overlays=overlays, architecture=architecture, **config
    ).requires_grad_(False)
    if architecture == "phrase":
        adapter.set_phrases(torch.randn(len(overlays), adapter.config.hidden_size))
    for name, weight in adapter.named_parameters():
        if "w_out" in name or "vectors" in name:
            weight.normal_()
    return adapter


def create_paper_checkpoint(architecture, layers=2, count=3, size=32, width=4, code_size=6):
    """Weights under the paper's keys, and phrase embeddings. All are exact in bfloat16."""
    generator = torch.Generator().manual_seed(1)

    def draw(*shape):
        return (torch.randn(shape, generator=generator) / 4).bfloat16().float()

    def mlp(prefix, inputs):
        shapes = {"w_gate": (width, inputs), "w_in": (width, inputs), "w_out": (size, width)}
        return {f"{prefix}.{name}.weight": draw(*shape) for name, shape in shapes.items()}

    weights = {}
    for layer in range(layers):
        if architecture == "code_free":
            weights |= mlp(f"adapters.{layer}", size)
        elif architecture == "mlp":
            for overlay in range(count):
                weights |= mlp(f"adapters.{layer}.{overlay}", size)
        elif architecture != "layervec":
            weights |= mlp(
                f"shared.{layer}", size + (code_size if architecture == "dict" else size)
            )
    if architecture == "layervec":
        weights["v"] = draw(layers, count, size)
    if architecture == "dict":
        weights["codes"] = draw(layers, count, code_size)
    return weights, 4 * draw(count, size).sign() * torch.arange(1, count + 1)[:, None]


def compute_paper_delta(architecture, weights, phrases, layer, state, mark):
    """One token's delta in float64, from the formulas and with none of the package's code."""
    weights = {name: weight.double() for name, weight in weights.items()}

    def n(x):
        return x.double() / (x.double().pow(2).mean() + 1e-6).sqrt()

    def f(prefix, x):
        semaphore = weights[f"{prefix}.w_gate.weight"] @ x
        gated = semaphore / (1 + (-semaphore).exp()) * (weights[f"{prefix}.w_in.weight"] @ x)
        return weights[f"{prefix}.w_out.weight"] @ gated

    deltas = {
        "code_free": lambda q: f(f"adapters.{layer}", n(state)),
        "layervec": lambda q: weights["v"][layer, q],
        "mlp": lambda q: f(f"adapters.{layer}.{q}", n(state)),
        "dict": lambda q: f(f"shared.{layer}", torch.cat([n(state), weights["codes"][layer, q]])),
        "phrase": lambda q: f(f"shared.{layer}", torch.cat([n(state), n(phrases[q])])),
    }
    on = [q for q in range(mark.bit_length()) if mark >> q & 1]
    return sum(map(deltas[architecture], on), torch.zeros(len(state), dtype=torch.float64))
