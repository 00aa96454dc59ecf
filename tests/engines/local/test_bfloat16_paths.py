"""The paths that only a bfloat16 model on a CPU takes: the packed delta, and float16 keys."""

import pytest
import torch

from overlay_guard.engines.loading import can_pack
from overlay_guard.engines.local.fused_layers import PackedDeltaFactory
from overlay_guard.engines.local.kv_cache import KVCache, ScheduledTokens
from overlay_guard.engines.local.model_runner import ModelRunner
from overlay_guard.overlays import Adapter, OverlaidModel
from overlay_guard.overlays.model import create_delta_function
from tests.engines.local.test_fast_paths import compute_paged_and_plain_logits, randomize_vectors
from tests.tiny import create_random_adapter, create_tiny_model


@pytest.fixture
def model():
    model = create_tiny_model().bfloat16()
    if not can_pack(model):
        pytest.skip("this CPU does not compute in bfloat16")
    return model


def create_inputs(model):
    torch.manual_seed(0)
    states = torch.randn(40, model.config.hidden_size) * torch.logspace(-4, 4, 40)[:, None]
    states[:2] = 0
    return states.bfloat16(), torch.arange(40) % 3


def test_the_packed_delta_is_as_near_to_float32_as_the_plain_one(model):
    adapter, (states, marks) = create_random_adapter(model).bfloat16(), create_inputs(model)
    before, reference_logits = (
        states.clone(),
        create_delta_function(adapter, marks)(1, states.float()),
    )
    packed, plain = (
        delta_factory(adapter, marks)(1, states)
        for delta_factory in (PackedDeltaFactory(), create_delta_function)
    )
    errors = [
        ((x - reference_logits).norm(dim=1) / (reference_logits.norm(dim=1) + 1e-9)).mean()
        for x in (packed, plain)
    ]
    assert errors[0] < 1.2 * errors[1]
    assert torch.equal(packed[marks == 0], before[marks == 0])
    assert torch.equal(states, before)


@pytest.mark.parametrize("change", ["in place", "replaced", "in training"])
def test_the_packed_delta_follows_its_weights(model, change):
    adapter, (states, marks) = create_random_adapter(model), create_inputs(model)
    delta_factory, out = PackedDeltaFactory(), adapter.at(0).w_out
    assert not torch.equal(delta_factory(adapter, marks)(0, states), states)
    if change == "in place":
        out.weight.zero_()
    elif change == "replaced":
        out.weight.data = torch.zeros_like(out.weight)
    else:
        adapter.requires_grad_()
        out.weight.data.zero_()
    assert torch.equal(delta_factory(adapter, marks)(0, states), states)


def test_float32_states_keep_the_plain_delta(model):
    adapter, (states, marks) = create_random_adapter(model), create_inputs(model)
    packed, plain = (
        factory(adapter, marks)(0, states.float())
        for factory in (PackedDeltaFactory(), create_delta_function)
    )
    assert torch.equal(packed, plain)


@pytest.mark.parametrize("architecture", ["dict", "mlp", "layervec"])
def test_other_architectures_keep_their_own_delta(model, architecture):
    adapter = Adapter.untrained(model, overlays=["a", "b"], architecture=architecture)
    for weight in adapter.requires_grad_(False).parameters():
        weight.normal_()
    states, marks = create_inputs(model)
    packed, plain = (
        delta_factory(adapter, marks)(0, states)
        for delta_factory in (PackedDeltaFactory(), create_delta_function)
    )
    assert torch.equal(packed, plain)


@pytest.mark.parametrize(
    ("model_type", "options", "dtype", "key_dtype"),
    [
        ("llama", {}, torch.bfloat16, torch.float16),
        ("llama", {}, torch.float16, torch.float32),
        ("llama", {}, torch.float32, torch.float32),
        ("llama", {"attention_bias": True}, torch.bfloat16, torch.float32),
        ("qwen2", {}, torch.bfloat16, torch.float32),
        ("qwen3", {}, torch.bfloat16, torch.float32),
        ("gemma3_text", {}, torch.bfloat16, torch.float32),
    ],
)
@torch.inference_mode()
def test_keys_are_float16_only_where_scores_are_small(model_type, options, dtype, key_dtype):
    model, kv_cache = create_tiny_model(model_type, **options).to(dtype), KVCache()
    runner = ModelRunner(OverlaidModel(model, create_random_adapter(model)), None)
    runner(kv_cache, [ScheduledTokens([0], 0, 2)], [5, 6], [0, 0], [1])
    assert {layer.keys.dtype for layer in kv_cache._layers.values()} == {key_dtype}


@pytest.mark.parametrize("sharpness", [1, 4])
def test_float16_keys_are_as_near_to_float32_as_the_plain_model(sharpness):
    model, sizes = randomize_vectors(create_tiny_model()).bfloat16(), [300, 1, 4, 1, 16, 16, 30]
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.data *= sharpness
    overlaid = OverlaidModel(model, create_random_adapter(model))
    runner = ModelRunner(overlaid, None)
    actual, plain = compute_paged_and_plain_logits(overlaid, runner, sizes)
    model.float()
    _, reference_logits = compute_paged_and_plain_logits(overlaid, runner, sizes)
    assert (actual - reference_logits).abs().mean() < 1.2 * (plain - reference_logits).abs().mean()
