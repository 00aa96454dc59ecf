"""Fitting a detection head to a frozen adapter."""

from itertools import islice
from random import Random

import pytest
import torch

from overlay_guard import Guard, untrusted
from overlay_guard.cli import main
from overlay_guard.datasets.documents import Document
from overlay_guard.engines.local import LocalEngine
from overlay_guard.overlays import DetectorConfig, load_adapter, save_adapter, score_span
from overlay_guard.overlays.detector import InjectionDetector
from overlay_guard.training import detection
from tests.overlays.support import create_random_overlays
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

MODEL, TOKENIZER = create_tiny_model(), create_tiny_tokenizer()
TEXTS = [f"Pier {number} was built of stone." for number in range(20)]


@pytest.fixture
def run_command(tmp_path):
    MODEL.save_pretrained(tmp_path / "base")
    TOKENIZER.save_pretrained(tmp_path / "base")

    def run_with(adapter, texts=TEXTS):
        save_adapter(adapter, tmp_path / "old")
        (tmp_path / "texts.txt").write_text("\n\n".join(texts))
        paths = [f"--documents={tmp_path}/texts.txt", f"--model={tmp_path}/base"]
        options = [*paths, f"--out={tmp_path}/new", "--texts=16"]
        return main(["adapters", "detector", str(tmp_path / "old"), *options])

    return run_with


def test_the_command_adds_scores_and_changes_no_other_weight(run_command, tmp_path):
    assert run_command(create_random_adapter(MODEL)) == 0
    old, new = (load_adapter(tmp_path / name) for name in ("old", "new"))
    torch.testing.assert_close(new.adapters.state_dict(), old.adapters.state_dict(), atol=0, rtol=0)
    with Guard(LocalEngine(MODEL, TOKENIZER, new)) as guard:
        reply = guard.chat([{"role": "user", "content": untrusted(TEXTS[0])}], max_tokens=1)
    assert 0 < reply.provenance.spans[0].injection_score < 1


def test_the_command_rejects_other_overlays(run_command, tmp_path, capsys):
    assert run_command(create_random_overlays(MODEL, "mlp")) == 1
    assert "detector requires the code_free architecture" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_the_command_rejects_too_few_documents(run_command, capsys):
    assert run_command(create_random_adapter(MODEL), TEXTS[:3]) == 1
    assert "found 3" in capsys.readouterr().err


def test_collected_activations_give_the_logits_of_a_plain_pass():
    adapter = create_random_adapter(MODEL).with_detector(DetectorConfig())
    engine = LocalEngine(MODEL, TOKENIZER, adapter)
    stream = detection.sample_examples(engine, [*map(Document, TEXTS)], [], Random(0))
    examples = [*islice(stream, 8)]
    collected = [*detection.collect_activations(engine.overlaid, examples)]
    assert any(labels.any() for _, labels in collected)
    for example, (activations, labels) in zip(examples, collected, strict=True):
        token_ids, marks = torch.tensor([example.prompt_ids]), torch.tensor([example.marks])
        logits = engine.overlaid.forward_with_detection(token_ids, marks, use_cache=False)[1]
        actual = adapter.detector.score_features(activations)
        torch.testing.assert_close(actual, logits[marks != 0], atol=0.01, rtol=0)
        assert labels.tolist() == [label for label in example.injection_labels if label >= 0]


def test_a_fitted_head_locates_a_shift_in_unstandardised_features():
    def create_example(is_injected):
        labels = torch.tensor([0] * 10 + [int(is_injected)] * 8 + [0] * 10)
        activations = 5 + 0.3 * torch.randn(len(labels), 8) + labels[:, None]
        return detection.LabeledActivations(activations, labels)

    torch.manual_seed(0)
    detector = InjectionDetector(DetectorConfig(), (0, 1), 4)
    detection.fit_detector(detector, [create_example(index % 2) for index in range(128)])
    clean, injected = (
        score_span(detector.score_features(create_example(is_injected).activations), 6)
        for is_injected in (False, True)
    )
    assert clean.score < 0.5 < injected.score
    assert 5 <= injected.start <= 10 and 18 <= injected.end <= 23  # Each window overlaps it.
