import subprocess
import sys
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from overlay_guard.datasets.documents import Document
from overlay_guard.overlays import Adapter, DetectorConfig, OverlaidModel, score_span
from overlay_guard.training import trainer
from overlay_guard.training.checkpoint import (
    Progress,
    compute_run_digest,
    read_progress,
    read_section,
)
from overlay_guard.training.config import Recipe
from overlay_guard.training.detection import calibrate_detector
from overlay_guard.training.optimizers import Optimizers, measure_layer_scales
from tests.tiny import create_random_adapter, create_tiny_model
from tests.training import two_ranks
from tests.training.test_packing import make_examples


def test_two_ranks_learn_what_one_does(tmp_path):
    one, two = tmp_path / "checkpoint", tmp_path / "two" / "checkpoint"
    two.parent.mkdir()
    two_ranks.train_tiny_adapter(one.parent)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, *loopback, "-m", two_ranks.__name__, two.parent]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], timeout=300)
    assert read_progress(two, "").held_out_loss == pytest.approx(
        read_progress(one, "").held_out_loss, rel=1e-4
    )
    # The momentum is a sum of the gradients, so it shows an example that was lost or seen twice.
    for section in ("optimiser", "weights"):
        actual, expected = read_section(two, section), read_section(one, section)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-2)
    assert max(m.abs().max() for m in read_section(one, "optimiser").values()) > 1e-3


@pytest.mark.parametrize("last_loss", [0.7, 30.0, float("nan")])
def test_the_weights_with_the_lowest_held_out_loss_are_retained(tmp_path, monkeypatch, last_loss):
    model = create_tiny_model()
    overlaid = OverlaidModel(model, create_random_adapter(model).requires_grad_())
    losses, seen = iter([1.0, 0.9, 0.5, last_loss]), []

    def record_loss(overlaid, examples):
        seen.append({name: w.clone() for name, w in overlaid.adapter.state_dict().items()})
        return next(losses)

    monkeypatch.setattr(trainer, "_compute_held_out_loss", record_loss)
    monkeypatch.setattr(trainer, "_VALIDATION_INTERVAL_STEPS", 1)
    progress = Progress(run="")
    trainer.fit_adapter(
        overlaid, two_ranks.Source(), Recipe(steps=3, batch_size=2), progress, tmp_path / "c"
    )
    assert progress.best_step == 2
    retained = overlaid.adapter.state_dict()
    assert all(retained[name].equal(seen[2][name]) for name in retained)
    assert not all(retained[name].equal(seen[3][name]) for name in retained)


def test_a_trained_adapter_continues_with_a_lower_depth_power_by_default():
    assert Recipe().depth_power == Recipe(start_from="x", depth_power=1).depth_power == 1
    assert Recipe(start_from="x").depth_power == 0.5


def test_a_run_is_known_by_what_the_user_set():
    class LaterRecipe(Recipe):
        new_setting: int = 1

    documents = [Document("Text")]
    assert compute_run_digest(documents, Recipe(steps=5)) == compute_run_digest(
        documents, LaterRecipe(steps=5)
    )
    assert compute_run_digest(documents, Recipe(steps=5)) != compute_run_digest(
        documents, Recipe(steps=6)
    )
    assert compute_run_digest(documents, Recipe()) != compute_run_digest(
        [Document("Other")], Recipe()
    )


def test_a_step_with_a_gradient_that_is_not_finite_changes_no_weight():
    adapter = create_random_adapter(create_tiny_model()).requires_grad_()
    optimizers, before = Optimizers(adapter, Recipe()), deepcopy(adapter.state_dict())
    for gradient in optimizers.get_gradients():
        gradient.fill_(1)
    optimizers.get_gradients()[0][0, 0] = torch.nan
    optimizers.step(30)
    torch.testing.assert_close(adapter.state_dict(), before, rtol=0, atol=0)
    assert not any(gradient.any() for gradient in optimizers.get_gradients())


def test_the_rate_follows_the_norm_of_the_models_states():
    model, (sample,) = create_tiny_model(), make_examples(1)
    before = measure_layer_scales(model, sample, 1)
    model.get_input_embeddings().weight.data *= 4
    assert measure_layer_scales(model, sample, 1)[0] == pytest.approx(4 * before[0])


def test_calibration_lowers_the_scores_of_clean_text_to_the_threshold():
    model = create_tiny_model()
    overlaid = OverlaidModel(model, Adapter.untrained(model, width=4, detector=DetectorConfig()))
    overlaid.adapter.detector.output.bias.data.fill_(9)
    examples = [replace(e, injection_labels=[m - 1 for m in e.marks]) for e in make_examples(4)]
    calibrate_detector(overlaid, examples)
    scores = []
    for example in examples:
        token_ids, marks = torch.tensor([example.prompt_ids]), torch.tensor([example.marks])
        logits = overlaid.forward_with_detection(token_ids, marks, use_cache=False)[1]
        scores.append(score_span(logits[marks != 0], 6).score)
    assert max(scores) == pytest.approx(0.5, abs=1e-5)


def test_nx_defaults_depend_on_the_model_size_and_yield_to_the_user():
    small, large = (Recipe().apply_nx_defaults(count) for count in (135e6, 8e9))
    assert (small.steps, large.steps, large.items, large.detector_size) == (2400, 800, 4800, 32)
    assert Recipe(steps=900, batch_size=8).apply_nx_defaults(8e9).batch_size == 8
