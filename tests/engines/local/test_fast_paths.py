"""Each fast path against the plain transformers model."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from overlay_guard import Guard
from overlay_guard.engines.loading import can_pack
from overlay_guard.engines.local import LocalEngine, speculative
from overlay_guard.engines.local.attention import cpu as cpu_attention
from overlay_guard.engines.local.attention.cpu import GatherAttention, TableAttention
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, KVCache, ScheduledTokens
from overlay_guard.engines.local.linear import MappedCheckpoint, PackedLinear
from overlay_guard.engines.local.model_runner import ModelRunner
from overlay_guard.overlays import OverlaidModel, save_adapter
from overlay_guard.overlays.model import get_padded_size
from overlay_guard.request import Request
from tests.engines.support import (
    build_messages,
    create_distinct_token_guard,
    generate_reference_text,
    record_forward_passes,
)
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

PAGED_MODEL_SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 16, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gemma3_text": {},
    "gpt_oss": {},
    "granite": {"attention_multiplier": 0.7, "residual_multiplier": 0.5},
    "granitemoehybrid": {},
    "phi3": {},
    "smollm3": {},
}


def randomize_vectors(model):
    """Norms start at one and biases at zero, where leaving them out would not show."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += torch.randn_like(weight) * 0.2
    return model


@torch.inference_mode()
def compute_paged_and_plain_logits(overlaid, runner, sizes):
    """Two sequences' logits: from paged steps of these `sizes`, and from one plain pass."""
    generator, length = torch.Generator().manual_seed(0), sum(sizes)
    ids = torch.randint(3, 259, (2, length), generator=generator)
    marks = (torch.rand(2, length, generator=generator) < torch.tensor([[0.1], [0.8]])).long()
    kv_cache, starts, actual = KVCache(), [0, 0], [[], []]
    tables = [range(row, 2 * (length // BLOCK_SIZE + 1), 2) for row in (0, 1)]
    for lengths in zip(sizes, reversed(sizes), strict=True):
        runs = [ScheduledTokens(*fields) for fields in zip(tables, starts, lengths, strict=True)]
        cuts = [(row, slice(run.start, run.start + run.length)) for row, run in enumerate(runs)]
        inputs = (torch.cat([x[cut] for cut in cuts]).tolist() for x in (ids, marks))
        logits = runner(kv_cache, runs, *inputs, range(sum(lengths)))
        for row, part in enumerate(logits.split(lengths)):
            actual[row].append(part)
            starts[row] += lengths[row]
    plain = overlaid(ids, marks, use_cache=False).float()
    return torch.stack([torch.cat(parts) for parts in actual]).float(), plain


@pytest.mark.parametrize("model_type", PAGED_MODEL_SETTINGS)
def test_steps_over_kv_blocks_give_the_plain_logits(model_type):
    options = dict(PAGED_MODEL_SETTINGS[model_type])
    attention = options.pop("attn_implementation", None)
    model = randomize_vectors(create_tiny_model(model_type, **options))
    if attention:
        model.set_attn_implementation(attention)
    overlaid = OverlaidModel(model, create_random_adapter(model))
    actual, plain = compute_paged_and_plain_logits(
        overlaid, ModelRunner.try_create(overlaid, None), [45, 1, 3, 1, 16, 20, 1, 17]
    )
    torch.testing.assert_close(actual, plain, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options", "is_fused"),
    [
        ("smollm3", {}, True),
        ("granitemoehybrid", {}, True),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, True),
        ("granitemoehybrid", {"num_local_experts": 2, "num_experts_per_tok": 1}, False),
    ],
)
def test_dense_layers_are_fused_with_or_without_rotary_embeddings(model_type, options, is_fused):
    model = randomize_vectors(create_tiny_model(model_type, **options))
    overlaid = OverlaidModel(model, create_random_adapter(model))
    runner = ModelRunner.try_create(overlaid, None)
    assert {"forward" in vars(layer) for layer in runner._overlaid.model.model.layers} == {is_fused}
    torch.testing.assert_close(
        *compute_paged_and_plain_logits(overlaid, runner, [40, 1, 3]), atol=2e-4, rtol=0
    )


def test_tiles_give_the_plain_logits(monkeypatch):
    monkeypatch.setattr(cpu_attention, "should_use_tiles", lambda *_: True)
    model = randomize_vectors(create_tiny_model())
    overlaid = OverlaidModel(model, create_random_adapter(model))
    actual, plain = compute_paged_and_plain_logits(
        overlaid, ModelRunner.try_create(overlaid, None), [300, 17, 128, 65, 700]
    )
    torch.testing.assert_close(actual, plain, atol=5e-4, rtol=0)


@settings(max_examples=25)
@given(
    starts=st.lists(st.integers(0, 100), min_size=1, max_size=4),
    length=st.integers(1, 5),
    window=st.sampled_from([None, 1, 7, 40]),
)
def test_both_kinds_of_attention_read_only_their_own_tokens(starts, length, window):
    torch.manual_seed(0)
    reference = torch.empty(1, 2, 8)
    layer_cache = KVCache().get_layer(0, 16, reference, reference)
    layer_cache.keys[:16], layer_cache.values[:16] = torch.nan, torch.nan
    runs = [
        ScheduledTokens(range(4 * i + 3, 4 * i - 1, -1), start, length)
        for i, start in enumerate(starts)
    ]
    query, expected = torch.randn(len(runs), length, 6, 8), []
    for run, asking in zip(runs, query, strict=True):
        seen = torch.arange(run.start + length)
        key, value = torch.randn(2, len(seen), 2, 8)
        slots = (torch.tensor(run.block_table)[seen // BLOCK_SIZE], seen % BLOCK_SIZE)
        layer_cache.keys[slots], layer_cache.values[slots] = key, value
        distance = seen[run.start :, None] - seen
        inputs = (x.transpose(0, 1) for x in (asking, key, value))
        mask = (distance >= 0) & (distance < (window or 1000))
        mixed = functional.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
        expected.append(mixed.transpose(0, 1))
    for attend in (
        GatherAttention(runs, window, reference),
        TableAttention(runs, window, 6, layer_cache),
    ):
        actual = attend(query.flatten(0, 1), layer_cache, 0.3, None)
        torch.testing.assert_close(actual, torch.cat(expected))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_packed_weights_are_as_near_to_float32_as_the_plain_model(tmp_path, shard_size):
    exact = randomize_vectors(create_tiny_model("qwen2", tie_word_embeddings=True)).bfloat16()
    exact.save_pretrained(tmp_path, max_shard_size=shard_size)
    model, adapter = type(exact).from_pretrained(tmp_path), create_random_adapter(exact)
    if not can_pack(model):
        pytest.skip("this CPU does not compute in bfloat16")
    overlaid = OverlaidModel(model, adapter)
    runner = ModelRunner.try_create(overlaid, MappedCheckpoint.from_model(model))
    actual, plain = compute_paged_and_plain_logits(overlaid, runner, [300, 1, 4, 30])
    _, reference_logits = compute_paged_and_plain_logits(
        OverlaidModel(exact.float(), adapter), runner, [300, 1, 4, 30]
    )
    assert (actual - reference_logits).abs().mean() < 1.2 * (plain - reference_logits).abs().mean()
    assert isinstance(runner._overlaid.model.lm_head.forward, PackedLinear)
    assert len(runner._overlaid._delta_factory._matrices) == len(adapter.config.layers)


@pytest.mark.parametrize(("stored", "is_packed"), [("bfloat16", True), ("float32", False)])
def test_weights_are_packed_only_where_that_makes_no_second_copy(tmp_path, stored, is_packed):
    model = create_tiny_model().to(getattr(torch, stored))
    model.save_pretrained(tmp_path / "model")
    create_tiny_tokenizer().save_pretrained(tmp_path / "model")
    save_adapter(create_random_adapter(model), tmp_path / "adapter")

    def packs(source, **options):
        guard = Guard.local(source, adapter=tmp_path / "adapter", **options)
        model_copy = guard.engine._worker._batcher._runner._overlaid.model
        return isinstance(model_copy.lm_head.forward, PackedLinear)

    can = can_pack(create_tiny_model().bfloat16())
    assert packs(tmp_path / "model", dtype="bfloat16", device="cpu") == (is_packed and can)
    assert not packs(model, tokenizer=create_tiny_tokenizer())


@pytest.mark.parametrize("sequences", [1, 2])
@torch.inference_mode()
def test_a_step_of_one_token_a_sequence_gives_the_plain_logits(sequences):
    model, kv_cache = randomize_vectors(create_tiny_model()), KVCache()
    overlaid = OverlaidModel(model, create_random_adapter(model))
    runner, ids = (
        ModelRunner.try_create(overlaid, None),
        torch.arange(5, 5 + 6 * sequences).view(-1, 6),
    )
    rows = range(sequences)
    actual = [
        runner(
            kv_cache, [ScheduledTokens([row], n, 1) for row in rows], column, [0] * sequences, rows
        )
        for n, column in enumerate(ids.T.tolist())
    ]
    torch.testing.assert_close(torch.stack(actual, 1), model(ids).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model_type", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("marked", [3, 40])
def test_off_the_cpu_no_layer_synchronizes(model_type, marked):
    """The meta device holds no values, so it raises wherever a GPU would wait for the host."""
    model = create_tiny_model(model_type)
    overlaid, finished = OverlaidModel(model, create_random_adapter(model)), []
    model.to("meta").register_forward_hook(lambda *call: finished.append(call[-1].logits.shape))
    overlaid.adapter.to("meta")
    runs = [
        ScheduledTokens([0], 5, 1),
        ScheduledTokens([1], 9, 1),
        ScheduledTokens([2, 3], 0, 38),
        ScheduledTokens([4, 5], 30, 10),
    ]
    marks = [1] * marked + [0] * (50 - marked)
    assert ModelRunner(overlaid, None)(KVCache(), runs, [5] * 50, marks, [0, 1, 39, 49]).is_meta
    assert finished == [(1, 4, model.config.vocab_size)]


def test_files_that_hold_other_weights_are_not_packed_from(tmp_path):
    create_tiny_model().bfloat16().save_pretrained(tmp_path)
    other = create_tiny_model(seed=1).bfloat16()
    other.name_or_path = str(tmp_path)
    assert MappedCheckpoint.from_model(other) is None
    (tmp_path / "model.safetensors").unlink()
    assert MappedCheckpoint.from_model(other) is None


def test_the_callers_model_is_left_as_it_was():
    model, ids = create_tiny_model(), torch.tensor([[5, 6, 7]])
    before = model(ids).logits, json.dumps(model.config.to_dict()), list(model.modules())
    Guard(LocalEngine(model, create_tiny_tokenizer(), create_random_adapter(model))).chat(
        build_messages("a"), max_tokens=2
    )
    assert torch.equal(model(ids).logits, before[0])
    assert (json.dumps(model.config.to_dict()), list(model.modules())) == before[1:]
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("change", ["hook", "wrapper", "patch"])
def test_a_module_that_the_caller_has_changed_is_not_bypassed(change):
    guard = create_distinct_token_guard()
    overlaid, before = guard.engine.overlaid, guard.chat(build_messages("Hi"), max_tokens=8).text
    mlp = overlaid.model.model.layers[0].mlp
    if change == "hook":
        mlp.register_forward_hook(lambda _, __, output: -output)
    elif change == "wrapper":
        mlp.act_fn = nn.Sequential(mlp.act_fn, nn.Softmin(-1))
    else:
        mlp.forward = torch.neg
    guard = Guard(LocalEngine(overlaid.model, guard.engine.tokenizer, overlaid.adapter))
    assert (
        guard.chat(build_messages("Hi"), max_tokens=8).text
        == generate_reference_text(guard, build_messages("Hi"), 8)
        != before
    )


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 3}], ids=str)
@pytest.mark.parametrize("correct_count", [0, 2, 7])
def test_drafts_save_steps_and_change_no_answer(monkeypatch, options, correct_count):
    guard, messages, whole = (
        create_distinct_token_guard(),
        build_messages("Go on.", marked=True),
        [],
    )

    def no_draft(_, token_ids, *__):
        whole[:] = token_ids
        return []

    def partly_right(_, token_ids, *__):
        return (whole[len(token_ids) :][:correct_count] + [5] * 7)[:7]

    monkeypatch.setattr(speculative.NgramDrafter, "draft", no_draft)
    expected = guard.chat(messages, max_tokens=40, **options)
    monkeypatch.setattr(speculative.NgramDrafter, "draft", partly_right)
    guard.engine.close()
    passes = record_forward_passes(guard)
    assert guard.chat(messages, max_tokens=40, **options) == expected
    assert len(passes) <= 2 + expected.usage.completion_tokens // (correct_count + 1)


def test_a_draft_follows_the_longest_match_and_shrinks_in_a_large_batch():
    tokens = [*range(10, 40), 0, 18, 19, 1, *range(10, 20)]
    assert speculative.NgramDrafter().draft(tokens, 1) == list(range(20, 35))
    assert speculative.NgramDrafter().draft([0] * 1000 + tokens, 1) == list(range(20, 29))
    assert speculative.NgramDrafter().draft(tokens, 16) == [20, 21, 22]
    assert speculative.NgramDrafter().draft(tokens, 1, memory_bound_rows=4) == [20, 21, 22]
    assert not speculative.NgramDrafter().draft(tokens, 64)
    assert not speculative.NgramDrafter().draft([1, 2, 3, 1], 1)


def test_rows_are_padded_little_and_to_few_sizes():
    sizes = {count: get_padded_size(count) for count in range(1, 513)}
    assert all(count <= size < 1.25 * count for count, size in sizes.items())
    assert len(set(sizes.values())) < 40


@pytest.mark.real_model
def test_the_real_model_quotes_as_the_plain_one_does_in_fewer_steps(real_guard, monkeypatch):
    text = "The north gate opens at nine, and the ferry leaves from pier four every half hour."
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {text}"}]
    model, batcher = real_guard.engine.overlaid.model, real_guard.engine._worker._batcher
    steps, run_step = [], batcher.step
    monkeypatch.setattr(batcher, "step", lambda: steps.append(run_step()))
    reply = real_guard.chat(messages, max_tokens=14)
    prompt = torch.tensor([real_guard.engine.render(Request.parse(messages, {})).token_ids])
    plain = model.generate(prompt, max_new_tokens=14, do_sample=False)[0, prompt.shape[1] :]
    assert reply.text == real_guard.engine.tokenizer.decode(plain)
    assert 0 < len(steps) < 10


def test_a_window_that_the_architecture_ignores_is_ignored():
    """A checkpoint that was converted from another family may keep the key in its config."""
    model = create_tiny_model("llama", sliding_window=16)
    overlaid = OverlaidModel(model, create_random_adapter(model))
    actual, plain = compute_paged_and_plain_logits(
        overlaid, ModelRunner.try_create(overlaid, None), [45, 1, 3]
    )
    torch.testing.assert_close(actual, plain, atol=2e-4, rtol=0)
