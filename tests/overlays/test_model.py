import copy
import threading

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from overlay_guard.errors import AdapterError
from overlay_guard.overlays import Adapter, OverlaidModel
from overlay_guard.overlays.base_model import get_decoder_layers
from tests.tiny import MODEL_TYPES, create_random_adapter, create_tiny_model

IDS = torch.arange(10, 34).view(2, 12)
MARKS = torch.tensor([[0] * 4 + [1] * 5 + [0] * 3, [0] * 12])


@pytest.fixture(params=[*MODEL_TYPES, "gpt2"])
def model(request):
    with torch.no_grad():
        yield create_tiny_model(request.param)


def test_unmarked_logits_are_the_frozen_models(model):
    frozen = model(IDS).logits
    overlaid = OverlaidModel(model, create_random_adapter(model))
    assert torch.equal(overlaid(IDS, torch.zeros_like(IDS)), frozen)
    assert torch.equal(model(IDS).logits, frozen)


def test_marks_change_their_own_row_from_the_first_mark_on(model):
    frozen = model(IDS).logits
    logits = OverlaidModel(model, create_random_adapter(model))(IDS, MARKS)
    changed = (logits - frozen).abs().amax(-1) > 1e-4
    assert changed.tolist() == [[False] * 4 + [True] * 8, [False] * 12]


def test_an_untrained_adapter_is_an_exact_no_op(model):
    assert torch.equal(
        OverlaidModel(model, Adapter.untrained(model))(IDS, MARKS), model(IDS).logits
    )


def test_each_layers_input_gets_the_papers_delta_at_marked_tokens_only(model):
    adapter, before, after = create_random_adapter(model), [], []
    overlaid = OverlaidModel(model, adapter)
    for layer in get_decoder_layers(model):
        layer.register_forward_pre_hook(lambda _, args: before.append(args[0]), prepend=True)
        layer.register_forward_pre_hook(lambda _, args: after.append(args[0]))
    overlaid(IDS, MARKS)
    assert len(after) == 2
    for h, edited, mlp in zip(before, after, adapter.adapters.values(), strict=True):
        n = h / (h.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
        semaphore = n @ mlp.w_gate.weight.T
        delta = (semaphore * semaphore.sigmoid() * (n @ mlp.w_in.weight.T)) @ mlp.w_out.weight.T
        torch.testing.assert_close(edited, h + delta * MARKS[..., None])


def test_huge_states_do_not_overflow_in_float16():
    adapter = create_random_adapter(create_tiny_model())
    assert (
        adapter(0, torch.full((1, 32), 2e4, dtype=torch.float16), torch.tensor([1]))
        .isfinite()
        .all()
    )


def test_two_adapters_and_a_copy_of_the_model_do_not_interfere():
    model = create_tiny_model()
    first = OverlaidModel(model, create_random_adapter(model, seed=1))
    expected = first(IDS, MARKS)
    second = OverlaidModel(model, create_random_adapter(model, seed=2))
    assert not torch.equal(second(IDS, MARKS), expected)
    assert torch.equal(first(IDS, MARKS), expected)
    assert torch.equal(OverlaidModel(copy.deepcopy(model), first.adapter)(IDS, MARKS), expected)


def test_marks_reach_neither_another_thread_nor_the_pass_after_an_exception():
    model = create_tiny_model()
    frozen, overlaid, seen = (
        model(IDS).logits,
        OverlaidModel(model, create_random_adapter(model)),
        [],
    )

    def run_another_pass_then_fail(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: seen.append(model(IDS).logits))
        thread.start()
        thread.join()
        raise MemoryError

    hook = model.model.embed_tokens.register_forward_hook(run_another_pass_then_fail)
    with pytest.raises(MemoryError):
        overlaid(IDS, MARKS)
    assert torch.equal(seen[0], frozen)
    assert torch.equal(model(IDS).logits, frozen)


def test_a_layer_that_escapes_the_overlay_is_an_error():
    model = create_tiny_model()
    overlaid = OverlaidModel(model, create_random_adapter(model))
    model.model.layers[1] = create_tiny_model().model.layers[1]
    with pytest.raises(AdapterError, match="did not reach 1 of"):
        overlaid(IDS, MARKS)


def test_a_model_with_several_streams_a_token_is_rejected():
    model = create_tiny_model(
        "gemma3n_text",
        vocab_size_per_layer_input=259,
        hidden_size_per_layer_input=4,
        num_kv_shared_layers=0,
        laurel_rank=4,
        activation_sparsity_pattern=[0.0, 0.0],
        layer_types=["sliding_attention", "full_attention"],
    )
    with pytest.raises(AdapterError, match="not one vector a token"):
        OverlaidModel(model, Adapter.untrained(model))


def test_an_encoder_decoder_is_rejected():
    config = AutoConfig.for_model("t5", vocab_size=16, d_model=8, d_ff=8, d_kv=2, num_layers=1)
    with pytest.raises(AdapterError, match="decoder-only"):
        Adapter.untrained(AutoModelForSeq2SeqLM.from_config(config))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fingerprint_survives_a_change_of_dtype(dtype):
    model = create_tiny_model()
    adapter = create_random_adapter(model)
    assert OverlaidModel(model.to(dtype), adapter)(IDS, MARKS).dtype == dtype


def test_a_same_shaped_or_fine_tuned_model_is_rejected():
    model = create_tiny_model()
    adapter = create_random_adapter(model)
    query = model.model.layers[1].self_attn.q_proj.weight.detach()
    query += 0.02 * query.std() * torch.randn_like(query)
    for other in (model, create_tiny_model(seed=1), create_tiny_model(num_hidden_layers=3)):
        with pytest.raises(AdapterError, match="was trained for"):
            OverlaidModel(other, adapter)
