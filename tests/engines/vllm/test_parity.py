"""Real vLLM against the local engine, in float32."""

import pytest

from tests.engines.vllm.support import (
    BLOCK,
    CHUNK,
    Prompt,
    assert_matches,
    build_mixed_batch,
    error,
    generate_greedily,
    requires_vllm,
)

pytestmark = requires_vllm


def test_comparison_sees_marks_that_are_lost_moved_or_flattened(engine, local):
    prompt = Prompt.random(3, 70)
    (completion,) = assert_matches(engine, local, [prompt])
    for marks in ([0] * 70, [0, *prompt.marks[:-1]], [min(mark, 1) for mark in prompt.marks]):
        assert error(local, Prompt(prompt.token_ids, marks), completion) > 0.05


@pytest.mark.parametrize("length", [CHUNK, CHUNK + 1, 4 * CHUNK + 5])
def test_chunked_prefill(engine, local, length):
    prompt = Prompt.random(length, length)
    assert_matches(engine, local, [prompt])
    assert_matches(engine, local, [prompt.marked(CHUNK - 1, CHUNK + 1)])


def test_mixed_batches(engine, local):
    assert_matches(engine, local, build_mixed_batch())


def test_preemption(engine, local, count_preemptions):
    """The prompts fit the cache together and their answers do not, so some start again."""
    before = count_preemptions()
    prompts = [Prompt.random(seed, 4 * BLOCK - 2) for seed in range(6)]
    assert_matches(engine, local, prompts, count=50, skip_reading_prefix_cache=True)
    assert count_preemptions() > before


def count_cached_tokens(engine, local, scope, *prompts):
    """How many tokens of each prompt came from the cache, when they are sent in turn."""
    return [assert_matches(engine, local, [p], scope=scope)[0].cached_tokens for p in prompts]


def test_differently_marked_prompts_share_only_the_blocks_before_the_first_mark(engine, local):
    plain = Prompt.random(0, 100).marked()
    marked = plain.marked(40, 70)
    assert count_cached_tokens(engine, local, "one", plain, marked, plain, marked) == [
        0,
        32,
        96,
        96,
    ]
    assert count_cached_tokens(engine, local, "other", marked, plain, marked, plain) == [
        0,
        32,
        96,
        96,
    ]


def test_another_overlay_or_one_more_marked_token_is_another_prefix(engine, local):
    prompt = Prompt.random(1, 100)
    variants = [prompt.marked(0, 70), prompt.marked(0, 70, mark=2), prompt.marked(0, 71)]
    assert count_cached_tokens(engine, local, "bits", *variants) == [0, 0, 64]


def test_next_turn_reuses_the_prompt_and_what_was_generated(engine, local):
    first = Prompt.random(2, 120).marked(40, 70)
    (completion,) = generate_greedily(engine, [first], count=12, scope="turns")
    result = Prompt.random(5, 20).marked(0, 15)
    token_ids = first.token_ids + completion.token_ids + result.token_ids
    unmarked, marked = (Prompt(token_ids, first.marks + [m] * 12 + result.marks) for m in (0, 1))
    assert count_cached_tokens(engine, local, "turns", unmarked, marked) == [128, 96]
