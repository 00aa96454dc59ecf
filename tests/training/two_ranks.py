"""A few steps on a tiny model, in each launched process. Usage: two_ranks.py DIRECTORY"""

import sys
from pathlib import Path

import torch

from overlay_guard.overlays import OverlaidModel
from overlay_guard.training.checkpoint import Progress
from overlay_guard.training.config import Recipe
from overlay_guard.training.trainer import fit_adapter, join_process_group
from tests.tiny import create_random_adapter, create_tiny_model
from tests.training.test_packing import make_examples


class Source:
    def get_held_out(self):
        return make_examples(3)

    def get_batch(self, step, batch_size):
        return make_examples(20)[step * batch_size :][:batch_size]


def train_tiny_adapter(directory):
    join_process_group(cpu=True)
    torch.manual_seed(0)
    model = create_tiny_model()
    overlaid = OverlaidModel(model, create_random_adapter(model).requires_grad_())
    fit_adapter(
        overlaid,
        Source(),
        Recipe(steps=3, batch_size=5),
        Progress(run=""),
        directory / "checkpoint",
    )


if __name__ == "__main__":
    train_tiny_adapter(Path(sys.argv[1]))
