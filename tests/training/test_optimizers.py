"""The batched Muon follows torch's, and has the same state."""

import torch

from overlay_guard.training.optimizers import BatchedMuon


def test_batched_muon_matches_the_library():
    torch.manual_seed(0)
    shapes, rates = [(8, 32), (8, 32), (32, 8), (32, 8)], [0.1, 0.3, 0.2, 0.05]
    actual, expected = ([torch.zeros(s, requires_grad=True) for s in shapes] for _ in range(2))
    groups = [
        [{"params": [weight], "lr": rate} for weight, rate in zip(weights, rates, strict=True)]
        for weights in (actual, expected)
    ]
    batched = BatchedMuon(groups[0])
    library = torch.optim.Muon(groups[1], weight_decay=0, momentum=0.9)
    for _ in range(4):
        for weight, other in zip(actual, expected, strict=True):
            weight.grad = torch.randn_like(weight)
            other.grad = weight.grad.clone()
        batched.step()
        library.step()
    for weight, other in zip(actual, expected, strict=True):
        assert (weight - other).norm() < 0.03 * other.norm()  # The library rounds to bfloat16.
        torch.testing.assert_close(batched.state[weight], library.state[other])
