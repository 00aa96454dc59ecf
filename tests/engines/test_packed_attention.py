"""Long sequences use a fused kernel, which gives the same results in linear memory."""

import pytest
import torch

from overlay_guard.engines import packed_attention


@pytest.mark.parametrize("query_length", [600, 550, 1])
def test_fused_attention_equals_unfused_and_retains_no_scores(monkeypatch, query_length):
    torch.manual_seed(0)
    shapes = [(query_length, 4, 8), (600, 2, 8), (600, 2, 8)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output_gradient, retained_sizes = torch.randn(shapes[0]), []

    def compute_output_and_gradients():
        output = packed_attention._attend_causally(*inputs, 0.3)
        return output, *torch.autograd.grad(output, inputs, output_gradient)

    def record_size(tensor):
        retained_sizes.append(tensor.numel())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        actual = compute_output_and_gradients()
    assert max(retained_sizes) <= 600 * 4 * 8
    monkeypatch.setattr(packed_attention, "_MAX_UNFUSED_KEYS", 600)
    torch.testing.assert_close(actual, compute_output_and_gradients(), atol=1e-4, rtol=1e-4)
