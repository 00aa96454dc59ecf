"""Training and measuring a set, on a tiny model."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch
from click.testing import CliRunner

from overlay_guard.overlays import load_adapter
from overlay_guard.overlays.embeddings import add_unseen_overlays
from recipes.overlay_sets import training
from recipes.overlay_sets.__main__ import main
from recipes.overlay_sets.marks import MARKS
from recipes.overlay_sets.sources import read_source
from tests.recipes.support import write_public_data
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer


@pytest.mark.parametrize(("deadline", "expected_count"), [(None, 1000), (10**6, 1000), (100, 125)])
def test_schedule_reaches_its_last_index_by_the_deadline(deadline, expected_count, monkeypatch):
    monkeypatch.setattr(training.time, "monotonic", count().__next__)
    indices = list(training.generate_schedule(1000, deadline))
    assert indices == sorted(set(indices))
    assert (indices[0], indices[-1], len(indices)) == (0, 999, expected_count)


def test_trained_set_has_only_its_fixed_overlays_and_can_be_measured(tmp_path):
    model, tokenizer = create_tiny_model().requires_grad_(False), create_tiny_tokenizer()
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    sources = [read_source(write_public_data(tmp_path), s) for s in ("training", "development")]
    settings = {"width": 4, "code_size": 8, "steps": 2, "batch_size": 4, "reading_count": 4}
    nx = create_random_adapter(model)
    trainer = training.SetTrainer(replace(MARKS, **settings), model, tokenizer, [nx])
    trainer.train(*sources, tmp_path / "marks", development_size=1)

    adapter = load_adapter(tmp_path / "marks")
    assert adapter.config.descriptions == MARKS.overlays
    assert adapter.at(0).w_out.weight.any()
    extended = add_unseen_overlays(adapter, {"copy": "highlighted in red"}, model, tokenizer)
    codes = extended.at(0).codes
    torch.testing.assert_close(codes[-1], codes[0], rtol=0.01, atol=0.01)
    curve = json.loads((tmp_path / "marks" / "recipe.json").read_text())["learning_curve"]
    assert [point["step"] for point in curve] == [1, 2]

    options = ["--model", tmp_path / "base", "--data", tmp_path, "--out", tmp_path, "--limit", 1]
    arguments = ["measure", "marks", tmp_path / "marks", "frozen", *options]
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert "Quote an unseen colour: exact" in result.output
    rows = (tmp_path / "marks-test-frozen.jsonl").read_text().splitlines()
    assert len(rows) == len(MARKS.tests) + len(MARKS.unseen_tests)
