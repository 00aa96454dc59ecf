"""A checkpoint that an earlier release wrote after two steps of four, and the run's digest."""

import json
import os
import shutil
from dataclasses import dataclass, field

import pytest
import safetensors.torch
import torch

from overlay_guard.datasets.documents import Document
from overlay_guard.overlays.config import AdapterConfig
from overlay_guard.overlays.storage import load_adapter, read_config
from overlay_guard.training import custom_overlays
from overlay_guard.training.checkpoint import compute_run_digest, read_section
from overlay_guard.training.config import Recipe
from tests.formats.support import DOCUMENTS, PAYLOADS, STORED, save_base, train
from tests.training.support import interrupt_at

CHECKPOINT = STORED / "checkpoint.safetensors"


@pytest.fixture
def checkpoint(tmp_path):
    save_base(tmp_path)
    (tmp_path / "out.work").mkdir()
    return shutil.copy(CHECKPOINT, tmp_path / "out.work")


def test_a_run_resumes_from_the_stored_step_weights_and_momentum(checkpoint, tmp_path, monkeypatch):
    steps = interrupt_at(monkeypatch, 1)
    assert train(tmp_path) == 130
    overlaid, optimizers, _, step, _ = steps[0]
    assert step == 2
    for section, state in (
        ("weights", overlaid.adapter.state_dict()),
        ("optimiser", optimizers.state_dict()),
    ):
        torch.testing.assert_close(dict(state), read_section(CHECKPOINT, section), rtol=0, atol=0)
    assert train(tmp_path) == 0
    assert [arguments[3] for arguments in steps] == [2, 2, 3]
    assert (
        json.loads((tmp_path / "out" / "recipe.json").read_text())["held_out_loss"]["0"] == 6.4775
    )


def rewrite_progress(progress):
    return lambda path: safetensors.torch.save_file({}, path, {"progress": json.dumps(progress)})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: os.truncate(path, 0), "is damaged"),
        (lambda path: os.truncate(path, CHECKPOINT.stat().st_size - 1), "is damaged"),
        (rewrite_progress([]), "is damaged"),
        (
            rewrite_progress({"format_version": 2, "run": {"new": "shape"}}),
            "from a newer overlay_guard",
        ),
    ],
)
def test_a_checkpoint_that_cannot_be_used_is_named_and_kept(
    checkpoint, tmp_path, capsys, damage, cause
):
    damage(checkpoint)
    assert train(tmp_path) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert cause in line
    assert checkpoint in line
    assert (tmp_path / "out.work" / CHECKPOINT.name).exists()


def test_the_digest_of_a_run_on_documents():
    recipe = Recipe(steps=5, learning_rate=1e-5, start_from="x")
    assert compute_run_digest({"0.w": (0.5, -1e-5)}, DOCUMENTS, PAYLOADS, recipe) == (
        "c6d13e4fb1c566a73e7eb5cb2cded73b0dc7871458da12e19f64cdc5fef3e962"
    )


def test_a_changed_default_is_another_run():
    class LaterRecipe(Recipe):
        steps: int = 5

    assert (
        compute_run_digest(LaterRecipe())
        == compute_run_digest(Recipe(steps=5))
        != compute_run_digest(Recipe())
    )


def test_a_field_added_to_a_document_counts_only_once_it_is_used():
    @dataclass(frozen=True)
    class LaterDocument(Document):
        language: str = "en"
        tags: list[str] = field(default_factory=list)

    before = compute_run_digest([Document("Text")])
    assert compute_run_digest([LaterDocument("Text")]) == before
    assert compute_run_digest([LaterDocument("Text", language="fr")]) != before
    assert compute_run_digest([LaterDocument("Text", tags=["a"])]) != before


def test_a_field_added_to_an_adapters_config_counts_only_once_it_is_used():
    class LaterConfig(AdapterConfig):
        gain: float = 1

    config = read_config(STORED / "format_2" / "mlp")
    assert compute_run_digest([LaterConfig(**dict(config))]) == compute_run_digest([config])
    assert compute_run_digest([LaterConfig(**dict(config), gain=2)]) != compute_run_digest([config])


def test_a_run_stacked_on_the_default_adapter_has_the_digest_that_it_had_without_a_head():
    adapter = load_adapter("smollm2-360m-nx")
    assert adapter.detector is not None
    assert compute_run_digest([custom_overlays._remove_detector(adapter).config]) == (
        "2946c3744a28b933a1c93f08c6ab34471a2be5fe8cb4ffd78e3052835568d08d"
    )
