"""Measures and plots the subspace that each layer of an adapter writes to, from its weights."""

from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from overlay_guard.overlays.adapter import Adapter


@dataclass(frozen=True, slots=True)
class Geometry:
    """Every delta at a layer is a weighted sum of the rows of a matrix, here called D."""

    layers: list[int]
    cosine: list[list[float]]
    """Between two layers' `D.T @ D`, which ignores the rows' order and signs. It is 1 for layers
    that write along the same directions, and 0 for orthogonal ones or a layer that writes nothing.
    """
    effective_rank: list[float]
    """The exponential of the entropy of D's singular values: how many directions count."""
    max_rank: int


@torch.no_grad()
def measure_geometry(adapter: Adapter) -> Geometry:
    """Return the cosines between the layers of `adapter`, and each layer's effective rank."""
    layers = sorted(adapter.config.layers)
    matrices = [adapter.at(layer).directions().to("cpu", torch.float32) for layer in layers]
    products = torch.zeros(len(layers), len(layers), dtype=torch.float64)
    for row, one in enumerate(matrices):
        for column, other in enumerate(matrices[: row + 1]):
            products[row, column] = products[column, row] = (one @ other.T).double().square().sum()
    lengths = products.diagonal().sqrt()
    return Geometry(
        layers=layers,
        cosine=(products / lengths.outer(lengths)).nan_to_num().round(decimals=4).tolist(),
        effective_rank=[round(_compute_effective_rank(matrix), 2) for matrix in matrices],
        max_rank=max(min(matrix.shape) for matrix in matrices),
    )


def _compute_effective_rank(matrix: torch.Tensor) -> float:
    if not matrix.any():
        return 0.0
    values = torch.linalg.svdvals(matrix)
    return float(torch.special.entr(values / values.sum()).sum().exp())


def plot_geometry(geometry: Geometry, title: str, path: Path) -> None:
    """Write a heat map of the cosines and a bar chart of the ranks to the image file `path`."""
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    cosines, ranks = figure.subplots(1, 2)
    layers = geometry.layers

    # The diagonal is always 1, and would leave no colours for the rest.
    off_diagonal = [
        [float("nan") if row == column else value for column, value in enumerate(values)]
        for row, values in enumerate(geometry.cosine)
    ]
    figure.colorbar(cosines.pcolormesh(layers, layers, off_diagonal, vmin=0, shading="nearest"))
    cosines.set(title="Cosine between layers", xlabel="layer", ylabel="layer", aspect="equal")
    cosines.invert_yaxis()

    ranks.bar(layers, geometry.effective_rank)
    ranks.axhline(geometry.max_rank, color="grey", linestyle="--")
    ranks.set(title=f"Effective rank, of at most {geometry.max_rank}", xlabel="layer")
    for axis in (cosines.xaxis, cosines.yaxis, ranks.xaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=120)
