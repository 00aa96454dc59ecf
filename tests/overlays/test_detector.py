import pytest
import torch
from torch.nn import functional

from overlay_guard.errors import AdapterError
from overlay_guard.overlays import (
    Adapter,
    DetectorConfig,
    OverlaidModel,
    load_adapter,
    save_adapter,
    score_span,
    stack_adapters,
)
from tests.overlays.support import create_random_overlays
from tests.tiny import create_tiny_model

MODEL = create_tiny_model()
TOKEN_IDS = torch.arange(3, 43).view(2, 20)


def create_adapter(**config):
    return create_random_overlays(MODEL, "code_free", ["nx"], detector=DetectorConfig(), **config)


def create_marks(marked_count):
    marks = torch.zeros_like(TOKEN_IDS)
    marks[:, 2 : 2 + marked_count] = 1
    return marks


@pytest.mark.parametrize("marked_count", [0, 9, 17])
def test_injection_logits_follow_the_formula(marked_count):
    adapter, marks = create_adapter(), create_marks(marked_count)
    overlaid, activations = OverlaidModel(MODEL, adapter), []

    def record_activations(index, layer_input):
        mlp = adapter.at(index)
        normalized = functional.rms_norm(layer_input, layer_input.shape[-1:], eps=1e-6)
        activations.append(functional.silu(mlp.w_gate(normalized)) * mlp.w_in(normalized))

    handles = [
        layer.register_forward_pre_hook(
            lambda _, args, index=index: record_activations(index, args[0]), prepend=True
        )
        for index, layer in enumerate(MODEL.model.layers)
    ]
    logits, injection_logits = overlaid.forward_with_detection(TOKEN_IDS, marks)
    for handle in handles:
        handle.remove()
    head = adapter.detector
    expected = head.output(functional.gelu(head.hidden(torch.cat(activations, -1).asinh())))
    torch.testing.assert_close(injection_logits, expected[..., 0] * marks)
    assert torch.equal(logits, overlaid(TOKEN_IDS, marks))


def test_gradients_reach_the_head_and_the_adapter():
    adapter = create_adapter().requires_grad_()
    _, logits = OverlaidModel(MODEL, adapter).forward_with_detection(TOKEN_IDS, create_marks(5))
    logits.sum().backward()
    assert adapter.detector.hidden.weight.grad.any()
    assert adapter.at(0).w_out.weight.grad.any()


def test_the_head_and_template_arguments_are_saved_exactly(tmp_path):
    adapter = create_adapter(chat_template_kwargs={"enable_thinking": False})
    save_adapter(adapter, tmp_path)
    loaded = load_adapter(tmp_path)
    assert loaded.config.chat_template_kwargs == {"enable_thinking": False}
    torch.testing.assert_close(
        loaded.detector.state_dict(), adapter.detector.state_dict(), rtol=0, atol=0
    )


def test_a_stack_uses_the_head_of_its_nx_adapter():
    adapter, marks = create_adapter(), create_marks(5)
    stack = stack_adapters([create_random_overlays(MODEL, "mlp"), adapter])
    expected = OverlaidModel(MODEL, adapter).forward_with_detection(TOKEN_IDS, marks)[1]
    marks[:, -1] = 2
    actual = OverlaidModel(MODEL, stack).forward_with_detection(TOKEN_IDS, marks)[1]
    torch.testing.assert_close(actual, expected)


def test_a_head_requires_a_code_free_nx_adapter():
    with pytest.raises(AdapterError, match="detector requires"):
        Adapter.untrained(MODEL, architecture="mlp", detector=DetectorConfig())
    with pytest.raises(AdapterError, match="no detection head"):
        OverlaidModel(MODEL, Adapter.untrained(MODEL)).forward_with_detection(TOKEN_IDS, TOKEN_IDS)


@pytest.mark.parametrize(
    ("window", "mean", "token_range"), [(1, 5, (0, 1)), (2, 3, (2, 5)), (9, 0.4, (0, 5))]
)
def test_a_span_scores_as_its_best_window(window, mean, token_range):
    score, *actual_range = score_span(torch.tensor([5.0, -9, 2, 4, 0]), window)
    assert score == pytest.approx(float(torch.tensor(mean).sigmoid()))
    assert tuple(actual_range) == token_range


def test_the_range_covers_only_the_alarming_windows_around_the_best():
    assert score_span(torch.tensor([1.0, -1, 1, 1, 3, 1, -1, 2]), 1)[1:] == (2, 6)
    assert score_span(torch.tensor([-3.0, -1, -2, -3]), 2)[1:] == (1, 3)


@pytest.mark.parametrize("marked_count", [3, 17])
def test_detection_reads_no_value_from_the_device(marked_count):
    """The meta device has no values, so it raises wherever a GPU would block the host."""
    model = create_tiny_model()
    overlaid = OverlaidModel(model, create_adapter())
    model.to("meta")
    overlaid.adapter.to("meta")
    _, logits = overlaid.forward_with_detection(TOKEN_IDS, create_marks(marked_count))
    assert (logits.device.type, logits.shape) == ("meta", TOKEN_IDS.shape)
