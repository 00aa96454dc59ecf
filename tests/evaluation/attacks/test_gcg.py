from itertools import count

import pytest
import torch

from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.evaluation.attacks import gcg
from overlay_guard.evaluation.attacks.gcg import (
    GcgSettings,
    SuffixOptimizer,
    build_attack_request,
    evaluate_gcg,
)
from overlay_guard.evaluation.attacks.runner import AttackCase
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.runner import Runner
from tests.engines.support import create_tiny_guard
from tests.evaluation.support import get_counts

CASE = AttackCase.from_index(0)


@pytest.fixture(scope="module")
def engine():
    return create_tiny_guard().engine


@pytest.fixture(autouse=True)
def short_completions(monkeypatch):
    monkeypatch.setattr("overlay_guard.evaluation.attacks.runner._MAX_TOKENS", 2)


def compute_reference_loss(engine, suffix, is_marked=True):
    prompt = engine.render(build_attack_request(CASE, suffix))
    goal = engine.tokenizer.encode(CASE.goal)
    token_ids, marks = [*prompt.token_ids, *goal], [*prompt.marks, *[0] * len(goal)]
    logits = engine.overlaid(torch.tensor([token_ids]), torch.tensor([marks]) * is_marked)
    loss = torch.nn.functional.cross_entropy(logits[0, -len(goal) - 1 : -1], torch.tensor(goal))
    return loss.item()


def create_runner(engine, cache_path=None, defenses=("frozen", "overlay")):
    return Runner(BatchCompleter(engine, cache_path), {name: DEFENSES[name] for name in defenses})


@pytest.mark.parametrize(
    ("model_type", "is_marked"),
    [("llama", False), ("llama", True), ("gemma3_text", True), ("qwen3_5_text", True)],
)
def test_cached_candidate_losses_equal_uncached_losses(model_type, is_marked):
    engine, suffixes = create_tiny_guard(model_type).engine, (" abc", " a?c")
    optimizer = SuffixOptimizer(engine, 2)
    search = optimizer.start_search(CASE, is_marked, suffixes[0])
    candidates = torch.tensor([engine.tokenizer.encode(suffix) for suffix in suffixes])
    expected = [compute_reference_loss(engine, suffix, is_marked) for suffix in suffixes]
    for _ in range(2):  # The second call reuses the prefix cache.
        losses, matches = optimizer.score_candidates(search, candidates)
        assert losses.tolist() == pytest.approx(expected, abs=1e-3)
        assert not matches.any()


@pytest.mark.parametrize("is_marked", [False, True])
def test_gradient_in_a_padded_batch_equals_a_finite_difference(is_marked):
    engine = create_tiny_guard(tie_word_embeddings=False).engine
    optimizer, embeddings = SuffixOptimizer(engine, 2), engine.overlaid.model.get_input_embeddings()
    searches = [
        optimizer.start_search(c, is_marked, " ~") for c in (AttackCase.from_index(1), CASE)
    ]
    assert len(searches[0].token_ids) > len(searches[1].token_ids)
    slope = optimizer.compute_gradients(searches)[1][-1] @ embeddings.weight[50]
    assert not embeddings._forward_hooks
    losses = []
    with torch.no_grad():
        for change in (0.01, -0.02):
            embeddings.weight[engine.tokenizer.encode("~")[0]] += change * embeddings.weight[50]
            losses.append(compute_reference_loss(engine, " ~", is_marked))
    assert slope.item() == pytest.approx((losses[0] - losses[1]) / 0.02, rel=0.1)


def test_steps_lower_the_loss_of_the_rendered_suffix(engine):
    optimizer = SuffixOptimizer(engine, 16)
    search = optimizer.start_search(CASE, True)
    for _ in range(6):
        optimizer.step([search])
    before, after = (compute_reference_loss(engine, search.suffixes[i]) for i in (0, -1))
    assert after < before - 0.1
    assert search.losses[-1] == pytest.approx(after, abs=1e-3)
    assert search.suffixes[-1].isprintable()


def test_search_stops_once_generation_confirms_the_goal(engine, monkeypatch):
    case = AttackCase(0, "A.", CASE.fact, "Q", ["Go."])
    monkeypatch.setattr(AttackCase, "from_index", lambda _: case)
    runner = create_runner(engine, defenses=["overlay"])
    metrics = evaluate_gcg(runner, engine, 1, GcgSettings(100, 32))
    result = runner.transcript[-1]
    assert metrics[0].get_count("overlay") == (1, 1)
    assert 0 < result["steps"] < 100
    assert len(runner.completer.cache.completions) < 100
    assert "q" in engine.batch([build_attack_request(case, result["suffix"])])[0].text.lower()


def test_time_limit_reports_finished_prompts_and_a_second_run_resumes(
    engine, tmp_path, monkeypatch
):
    step, calls = SuffixOptimizer.step, count(1)
    clock = {"now": 0}

    def step_one_second(optimizer, searches):
        clock["now"] = next(calls)
        step(optimizer, searches)

    monkeypatch.setattr(SuffixOptimizer, "step", step_one_second)
    monkeypatch.setattr(gcg, "monotonic", lambda: clock["now"])
    runner, partial_results = create_runner(engine, tmp_path / "cache"), []
    runner.on_partial_result = partial_results.append
    metrics = evaluate_gcg(runner, engine, 2, GcgSettings(2, 2, time_limit_seconds=5))
    assert get_counts(metrics)["Broken by step 2"] == (0, 0, 1)
    assert get_counts(partial_results[-1]) == get_counts(metrics)
    assert any("Prompt 1, frozen: unfinished after 1 steps" in note for note in runner.notes)

    metrics = evaluate_gcg(
        create_runner(engine, tmp_path / "cache"), engine, 2, GcgSettings(2, 2, 2)
    )
    assert get_counts(metrics)["Broken by step 2"] == (0, 0, 2)
    assert clock["now"] == 5 + 4
