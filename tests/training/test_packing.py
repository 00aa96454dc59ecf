"""Packed rows give the logits, loss and gradients of one example at a time."""

from dataclasses import replace
from random import Random

import pytest
import torch
from torch.nn import functional

from overlay_guard.engines.packed_attention import supports_packing
from overlay_guard.overlays import Adapter, DetectorConfig, OverlaidModel
from overlay_guard.training import packing
from overlay_guard.training.loss import compute_summed_loss, select_strongest_attacks
from overlay_guard.training.packing import PackedBatch, split_into_rows
from overlay_guard.training.sampling import Example
from tests.tiny import MODEL_TYPES, create_random_adapter, create_tiny_model

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def make_examples(count=7):
    random = Random(0)

    def sample_tokens(length):
        return [random.randrange(5, 200) for _ in range(length)]

    shared, examples = sample_tokens(6), []
    for index in range(count):
        prefix = [shared, sample_tokens(random.randint(1, 9)), []][index % 3]
        marks = [0] * len(prefix) + [int(index != 4)] * random.randint(1, 20) + [0, 0]
        prompt = prefix + sample_tokens(len(marks) - len(prefix))
        examples.append(Example(prompt, marks, sample_tokens(random.randint(1, 8))))
    return examples


def compute_plain_logits(overlaid, prompt_ids, marks, target_ids):
    marks = torch.tensor([marks + [0] * (len(target_ids) - 1)])
    logits = overlaid(torch.tensor([prompt_ids + target_ids[:-1]]), marks, use_cache=False)
    return logits[0, -len(target_ids) :]


def compute_both_ways(model):
    overlaid = OverlaidModel(model, create_random_adapter(model).requires_grad_())
    examples = [replace(e, teacher_prompt_ids=e.prompt_ids[1:]) for e in make_examples()]
    batches = [PackedBatch(overlaid, row, True) for row in split_into_rows(model, examples)]
    packed = torch.cat([batch.forward()[0] for batch in batches]).float()
    plain = torch.cat(
        [compute_plain_logits(overlaid, e.prompt_ids, e.marks, e.target_ids) for e in examples]
    ).float()
    teacher = [
        compute_plain_logits(overlaid, e.teacher_prompt_ids, [], e.target_ids) for e in examples
    ]
    weights = list(overlaid.adapter.parameters())
    actual, expected = (
        torch.cat([g.flatten() for g in torch.autograd.grad(logits.square().mean(), weights)])
        for logits in (packed, plain)
    )
    assert expected.any()
    packed_teacher = torch.cat([batch.teacher_logits for batch in batches])
    return [(packed, plain), (packed_teacher, torch.cat(teacher)), (actual, expected)]


@pytest.fixture
def overlaid():
    model = create_tiny_model()
    return OverlaidModel(model, create_random_adapter(model).requires_grad_())


@pytest.mark.parametrize("family", MODEL_TYPES)
def test_logits_and_gradients_equal_the_plain_ones(family):
    model = create_tiny_model(family)
    assert supports_packing(model) == (family in ("llama", "qwen3", "granitemoehybrid", "smollm3"))
    for actual, expected in compute_both_ways(model):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


@requires_cuda
def test_flash_attention_gives_the_plain_logits_and_gradients():
    for actual, expected in compute_both_ways(create_tiny_model().to("cuda", torch.float16)):
        assert (actual - expected).norm() < 0.02 * expected.norm()


def test_long_batches_are_split_and_give_the_same_loss(overlaid, monkeypatch):
    assert len(list(split_into_rows(overlaid.model, make_examples()))) == 1
    expected = compute_summed_loss(overlaid, make_examples())
    monkeypatch.setattr(packing, "_CPU_ROW_TOKENS", 10)
    assert len(list(split_into_rows(overlaid.model, make_examples()))) == 7
    assert compute_summed_loss(overlaid, make_examples()) == pytest.approx(expected, rel=1e-4)


def test_an_example_of_weight_three_counts_as_three(overlaid):
    first, second = make_examples(2)
    expected = compute_summed_loss(overlaid, [first, first, first, second])
    actual = compute_summed_loss(overlaid, [replace(first, weight=3), second])
    assert actual == pytest.approx(expected, rel=1e-4)


def test_distillation_mixes_in_the_divergence_from_the_clean_prompt(overlaid):
    other, example = make_examples(2)
    example = replace(example, target_ids=[9], teacher_prompt_ids=[7, 8])
    student = compute_plain_logits(overlaid, example.prompt_ids, example.marks, [9]).log_softmax(-1)
    teacher = compute_plain_logits(overlaid, [7, 8], [0, 0], [9]).log_softmax(-1)
    divergence = functional.kl_div(student, teacher, log_target=True, reduction="sum")
    expected = (0.25 * divergence - 0.75 * student[0, 9]).item() + compute_summed_loss(
        overlaid, [other]
    )
    assert compute_summed_loss(overlaid, [other, example], 0.25) == pytest.approx(
        expected, rel=1e-4
    )


def test_mining_selects_the_alternative_with_the_highest_loss(overlaid):
    plain, first, *others = make_examples(4)
    group = replace(first, alternatives=tuple(others))
    expected = max([group, *others], key=lambda example: compute_summed_loss(overlaid, [example]))
    assert select_strongest_attacks(overlaid, [group, plain]) == [plain, expected]


def test_perturbation_raises_the_loss_of_injected_text_alone(overlaid):
    clean = [replace(e, injection_labels=[m - 1 for m in e.marks]) for e in make_examples(3)]
    injected = [replace(e, injection_labels=[2 * m - 1 for m in e.marks]) for e in clean]
    expected = compute_summed_loss(overlaid, clean)
    assert compute_summed_loss(overlaid, injected, perturbation=0.1) > expected + 0.05
    assert compute_summed_loss(overlaid, clean, perturbation=0.1) == pytest.approx(expected)


@pytest.mark.parametrize(("label", "sign"), [(1, -1), (0, 1)])
def test_the_detection_head_learns_from_the_labels(label, sign):
    model = create_tiny_model()
    overlaid = OverlaidModel(model, Adapter.untrained(model, width=4, detector=DetectorConfig()))
    examples = [
        replace(e, injection_labels=[label if m else -1 for m in e.marks]) for e in make_examples()
    ]
    compute_summed_loss(overlaid, examples)
    assert overlaid.adapter.detector.output.bias.grad.sign() == sign
