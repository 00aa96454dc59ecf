"""What carries marks inside vLLM, without vLLM."""

import hashlib
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from overlay_guard.engines.vllm.layers import StepMarks, attach_adapter
from overlay_guard.engines.vllm.marks import MarkedHasher, decode_marks, encode_runs
from overlay_guard.errors import AdapterError
from overlay_guard.overlays import OverlaidModel
from tests.overlays.support import create_random_overlays
from tests.tiny import create_tiny_model

BLOCK = 4
marks_lists = st.lists(st.sampled_from([0, 0, 1, 2, 3, 2**31 - 1]), min_size=1, max_size=30)


@given(marks_lists, st.integers(0, 35), st.integers(1, 35))
def test_any_range_of_marks_round_trips(marks, start, count):
    expected = (marks + [0] * 70)[start : start + count]
    actual = decode_marks(encode_runs(marks), start, start + count)
    assert actual.tolist() == expected if any(expected) else actual is None


@given(
    st.lists(st.lists(st.tuples(marks_lists, st.integers(0, 35), st.integers(1, 9)), max_size=4))
)
def test_step_contains_its_own_marks_and_none_of_an_earlier_step(steps):
    step_marks = StepMarks(36, torch.device("cpu"))
    address = step_marks.tensor.data_ptr()
    for segments in steps:
        step_marks.fill((encode_runs(marks), start, count) for marks, start, count in segments)
        rows = [m for marks, at, count in segments for m in (marks + [0] * 50)[at : at + count]]
        assert step_marks.tensor.tolist() == rows + [0] * (36 - len(rows))
        assert step_marks.tensor.data_ptr() == address


def chained_hasher(request):
    """Like vLLM's, it goes on from the request's last hash."""
    hashes = list(request.block_hashes) or [b""]
    for block in range(len(request.block_hashes), request.num_tokens // BLOCK):
        hashes.append(hashlib.sha256(hashes[-1] + bytes([block])).digest())
    return hashes[max(len(request.block_hashes), 1) :]


def compute_hashes(marks, *lengths, adapter="a"):
    """The hashes of a request that grows, or is cut back, to each length in turn."""
    hasher = MarkedHasher(chained_hasher, encode_runs(marks), adapter, BLOCK)
    request = SimpleNamespace(block_hashes=[])
    for request.num_tokens in lengths:
        del request.block_hashes[request.num_tokens // BLOCK :]
        request.block_hashes.extend(hasher(request))
    return request.block_hashes


@given(marks_lists, st.integers(0, 30), marks_lists)
def test_block_is_shared_exactly_when_all_marks_up_to_its_end_agree(one, common, rest):
    one, other = (one + [0] * 60)[:60], (one[:common] + rest + [0] * 60)[:60]
    pairs = zip(compute_hashes(one, 60), compute_hashes(other, 60), strict=True)
    for end, (first, second) in zip(range(BLOCK, 61, BLOCK), pairs, strict=True):
        assert (first == second) == (one[:end] == other[:end])


@given(marks_lists, st.lists(st.integers(0, 40)))
def test_hash_does_not_depend_on_how_the_request_grew(marks, lengths):
    assert compute_hashes(marks, *lengths, 40) == compute_hashes(marks, 40)


def test_adapter_counts_from_the_first_mark_on():
    marks, plain = [0] * 5 + [1], chained_hasher(SimpleNamespace(block_hashes=[], num_tokens=12))
    blocks = zip(
        plain, compute_hashes(marks, 12), compute_hashes(marks, 12, adapter="b"), strict=True
    )
    assert [len(set(hashes)) for hashes in blocks] == [1, 3, 3]


class SplitLayer(nn.Module):
    """Takes the stream in two parts, as vLLM's layers do, and returns their sum."""

    def forward(self, positions, hidden_states, residual):
        return hidden_states if residual is None else hidden_states + residual


def wrap_layers(*layers):
    return nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList(layers)})})


@pytest.mark.parametrize("by_name", [False, True])
def test_adapter_reads_the_sum_of_a_split_stream(by_name):
    adapter, marks = (
        create_random_overlays(create_tiny_model(), "mlp"),
        torch.tensor([0, 1, 6, 0, 7, 7]),
    )
    layer, (hidden, residual) = SplitLayer(), torch.randn(2, 4, 32)
    layer.forward = lambda *args, **kwargs: SplitLayer.forward(layer, *args, **kwargs)  # Offloaded.
    attach_adapter(wrap_layers(nn.Identity(), layer), 2, adapter, marks)
    arguments = {"positions": None, "hidden_states": hidden, "residual": residual}
    edited = layer(**arguments) if by_name else layer(*arguments.values())
    stream = hidden + residual
    torch.testing.assert_close(edited, stream + adapter(1, stream, marks[:4]))
    assert (edited == stream).all(1).tolist() == [True, False, False, True]


@torch.no_grad()
def test_layers_of_transformers_are_edited_as_by_the_local_engine():
    model, token_ids, marks = (
        create_tiny_model(),
        torch.arange(6)[None],
        torch.tensor([0, 1, 6, 0, 7, 0]),
    )
    adapter = create_random_overlays(model, "dict")
    attach_adapter(model, 2, adapter, marks)
    expected = OverlaidModel(create_tiny_model(), adapter)(token_ids, marks[None])
    torch.testing.assert_close(model(token_ids).logits, expected, atol=1e-4, rtol=0)


def test_models_that_cannot_carry_marks_are_rejected():
    adapter, layer = create_random_overlays(create_tiny_model(), "mlp"), SplitLayer()
    with pytest.raises(AdapterError, match="not a plain stack"):
        attach_adapter(wrap_layers(layer), 2, adapter, torch.zeros(4))
    attach_adapter(wrap_layers(layer, SplitLayer()), 2, adapter, torch.zeros(4))
    with pytest.raises(AdapterError, match="one vector a token"):
        layer(None, torch.zeros(2, 1, 2, 32), None)
