import math
from collections import Counter

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from overlay_guard.engines.local import sampler
from overlay_guard.engines.local.sampler import SamplingRequest, sample_tokens
from overlay_guard.engines.local.speculative import NgramDrafter
from overlay_guard.errors import ModelError
from overlay_guard.request import Request
from tests.engines.local.test_generation import CUDA
from tests.engines.support import build_messages, create_distinct_token_guard, create_tiny_guard

HI = build_messages("Hi")
ENUM_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, 2]}}}
MIXED_OPTIONS = [
    {},
    {"temperature": 1.0, "seed": 1},
    {"temperature": 0.7, "seed": 2, "top_p": 0.9},
    {"logprobs": True, "top_logprobs": 3, "logit_bias": {7: 3.0}},
    {"temperature": 2.0, "seed": -3, "top_k": 5, "logprobs": True, "top_logprobs": 3},
    {"temperature": 1.0, "seed": 2**64 - 1, "top_k": 40, "top_p": 0.5, "frequency_penalty": 1},
]


@pytest.fixture(params=["cpu", CUDA])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def create_state():
    engine = create_tiny_guard().engine
    prompt = engine.render(Request.parse(HI, {}))
    return lambda **options: engine.create_generation_state(Request.parse(HI, options), prompt)


def create_logits(row_count, vocabulary_size, device, scale=3):
    generator = torch.Generator().manual_seed(0)
    return (scale * torch.randn(row_count, vocabulary_size, generator=generator)).to(device)


def create_requests(states):
    return [SamplingRequest(row, state) for row, state in enumerate(states)]


def draw_tokens(row, state, count):
    requests = [SamplingRequest(index, state, index) for index in range(count)]
    return [sample.token_id for sample in sample_tokens(row.expand(count, -1), requests)]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 8},
        {"temperature": 0.8, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 20, "top_p": 0.6},
    ],
    ids=str,
)
def test_frequencies_match_the_distribution_of_transformers(device, create_state, options):
    logits, count = create_logits(1, 700, "cpu"), 2000
    scores = TopKLogitsWarper(options.get("top_k", 700))(None, logits / options["temperature"])
    expected = count * TopPLogitsWarper(options.get("top_p", 1))(None, scores)[0].softmax(0)
    token_ids = draw_tokens(logits.to(device), create_state(seed=0, **options), count)
    actual = torch.tensor(token_ids).bincount(minlength=700)
    assert not actual[expected == 0].any()
    is_rare = expected < 10
    actual, expected = (
        torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (actual, expected)
    )
    assert ((actual - expected).abs() <= 4 * expected.sqrt()).all()


@pytest.mark.parametrize("scale", [0.001, 1, 5, 50])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_nucleus_is_the_smallest_that_reaches_top_p(device, scale, dtype):
    top_ps = torch.tensor([[0.0], [0.1], [0.5], [0.9], [0.999], [math.inf]])
    logits = create_logits(len(top_ps), 128_256, "cpu", scale).to(dtype).float()
    weights = (logits - logits.amax(1, keepdim=True)).exp()
    kept = weights.to(device, copy=True)
    sampler._keep_nucleus(kept, top_ps.to(device))
    kept, weights = kept.cpu().double(), weights.double()
    threshold = kept.where(kept > 0, 2).amin(1, keepdim=True)
    assert kept.equal(weights * (weights >= threshold))
    total, top_ps = weights.sum(1), top_ps[:, 0].clamp(max=1)
    assert (kept.sum(1) / total > top_ps - 1e-3).all()
    assert ((kept * (kept > threshold)).sum(1) / total < top_ps + 1e-3).all()
    assert kept[-1].equal(weights[-1])


def test_a_token_does_not_depend_on_the_batch_or_on_rounding(device, create_state):
    states = [create_state(**options) for options in MIXED_OPTIONS * 4]
    logits = create_logits(2 * len(states), 49_155, device)
    original = logits.clone()
    requests = [SamplingRequest(2 * index, state, index) for index, state in enumerate(states)]
    together = sample_tokens(logits, requests)
    assert logits.equal(original)
    rounded = logits + 1e-5 * logits.flip(0)
    for request, expected in zip(requests, together, strict=True):
        (actual,) = sample_tokens(rounded, [request])
        assert actual.token_id == expected.token_id
        assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_only_a_seed_makes_tokens_repeat(device, create_state):
    row = torch.zeros(1, 300, device=device)
    states = [create_state(temperature=1, seed=seed) for seed in (5, 5, 6, None, None)]
    counts = Counter(tuple(draw_tokens(row, state, 8)) for state in states)
    assert list(counts.values()) == [2, 1, 1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300},
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_limits_of_the_options_select_the_argmax(device, create_state, options, dtype):
    logits = create_logits(1, 1000, device).to(dtype)
    assert set(draw_tokens(logits, create_state(**options), 10)) == {int(logits.argmax())}


@pytest.mark.parametrize("options", [None, *MIXED_OPTIONS], ids=str)
def test_a_non_finite_row_fails_alone(device, create_state, options):
    logits = create_logits(4, 1000, device)
    logits[1, 500], logits[2, 3], logits[3] = torch.nan, torch.inf, -torch.inf
    state = None if options is None else create_state(**options)
    requests = [SamplingRequest(row, state) for row in range(4)]
    sample, *errors = sample_tokens(logits, requests)
    assert sample.token_id == sample_tokens(logits, requests[:1])[0].token_id
    assert [type(error) for error in errors] == [ModelError] * 3


def test_logprobs_follow_the_grammar_and_precede_the_bias(device, create_state):
    one, two, letter = create_tiny_guard().engine.tokenizer.encode("12z")
    logits = create_logits(2, 259, device)
    options = {"logprobs": True, "top_logprobs": 2, "logit_bias": {letter: 100, two: 50}}
    states = [create_state(**options), create_state(response_format=ENUM_FORMAT, **options)]
    free, constrained = sample_tokens(logits, create_requests(states))
    assert (free.token_id, constrained.token_id) == (letter, two)
    expected = logits[0].log_softmax(0)
    token_ids = [letter, *expected.topk(2).indices.tolist()]
    assert free.logprobs == pytest.approx({i: expected[i].item() for i in token_ids}, abs=1e-5)
    assert constrained.logprobs.keys() == {one, two}
    assert sum(map(math.exp, constrained.logprobs.values())) == pytest.approx(1)


def test_a_grammar_error_fails_only_its_row(device, create_state):
    states = [create_state(response_format=ENUM_FORMAT) for _ in range(3)]
    with pytest.raises(ModelError):
        states[1].constraint.consume_token(100)
    results = sample_tokens(create_logits(3, 259, device), create_requests(states))
    assert [isinstance(result, ModelError) for result in results] == [False, True, False]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_on_cuda_synchronises_once(create_state):
    states = [create_state(**o) for o in [*MIXED_OPTIONS, {"response_format": ENUM_FORMAT}]]
    logits = create_logits(len(states), 259, "cuda")
    requests = create_requests(states)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing CUDA operation") as warnings:
            sample_tokens(logits, requests)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


def test_off_the_cpu_only_the_final_copy_reads_the_device(create_state):
    """The meta device holds no values, so it raises wherever a GPU would wait for the host."""
    states = [create_state(**o) for o in [*MIXED_OPTIONS, {"response_format": ENUM_FORMAT}]]
    requests = create_requests(states)
    with pytest.raises(NotImplementedError, match="copy out of meta") as error:
        sampler._sample_batch(torch.empty(len(states), 259, device="meta"), requests)
    assert "torch.cat(parts)" in str(error.traceback[-1].statement)


@pytest.mark.parametrize("options", [*MIXED_OPTIONS[:3], MIXED_OPTIONS[5], {"stop": "e"}], ids=str)
@pytest.mark.parametrize("is_on_cpu", [True, False])
def test_drafts_and_overlapped_steps_change_no_token(device, monkeypatch, options, is_on_cpu):
    guard, options = create_distinct_token_guard(device=device), options | {"max_tokens": 40}
    batcher, sequences = guard.engine._worker._batcher, []
    add = batcher.add
    monkeypatch.setattr(batcher, "add", lambda each: sequences.append(each) or add(each))
    monkeypatch.setattr(NgramDrafter, "draft", lambda *_: [])
    expected = guard.chat(HI, **options)

    def draft_with_one_error(_, token_ids, *__):
        step_lengths.append(len(token_ids))
        return [*sequences[0].token_ids[len(token_ids) : len(token_ids) + 3], 9, 9]

    step_lengths = []
    monkeypatch.setattr(NgramDrafter, "draft", draft_with_one_error)
    if device == "cpu":
        monkeypatch.setattr(batcher._runner, "is_on_cpu", is_on_cpu)
    guard.engine.close()
    *chunks, last = guard.stream(HI, **options)
    assert last.reply == expected
    assert "".join(chunk.text for chunk in [*chunks, last]) == expected.text
    assert len(step_lengths) <= expected.usage.completion_tokens // 4 + 2
