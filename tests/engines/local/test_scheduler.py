import math
from random import Random
from types import SimpleNamespace

import pytest

from overlay_guard.engines.local import block_manager, scheduler
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE
from overlay_guard.engines.local.scheduler import Scheduler
from overlay_guard.engines.local.sequence import SequenceState


def add_sequence(queue, token_ids, marks=None, salt=b"", max_tokens=1):
    prompt = SimpleNamespace(token_ids=token_ids, marks=marks or [0] * len(token_ids))
    generation = SimpleNamespace(prompt=prompt, max_tokens=max_tokens)
    queue.add(sequence := SequenceState(generation, salt, lambda _: None, is_streaming=False))
    return sequence


def test_a_short_prompt_is_scheduled_beside_an_earlier_long_one():
    queue = Scheduler(32_768, 8192)
    long = add_sequence(queue, [1] * 4000)
    first, second, *_ = (add_sequence(queue, [2 + index] * 100) for index in range(4))
    assert queue.schedule(512) == {first: 100, second: 100, long: 312}


def test_short_prompts_do_not_take_the_last_slot_from_an_earlier_long_one(monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_SEQUENCES", 2)
    queue = Scheduler(32_768, 8192)
    long = add_sequence(queue, [1] * 4000)
    first, *_ = (add_sequence(queue, [2 + index] * 10) for index in range(4))
    assert queue.schedule(512) == {first: 10, long: 502}


def test_chunks_shrink_as_the_context_grows():
    queue, counts = Scheduler(32_768, 8192), []
    sequence = add_sequence(queue, [1] * 4000)
    for _ in range(3):
        counts.append(queue.schedule(512, doubling_length=512)[sequence])
        queue.record_progress(sequence, counts[-1])
    assert counts == [512, 256, 205]


def compute_states(sequence, token_ids):
    """Return a stand-in for each token's keys, which depend on everything before that token."""
    state, marks = sequence.salt, sequence.marks + [0] * len(token_ids)
    return [state := hash((state, *pair)) for pair in zip(token_ids, marks, strict=False)]


@pytest.mark.parametrize("seed", range(20))
def test_every_sequence_finishes_and_reads_only_its_own_keys(monkeypatch, seed):
    """Simulates a cache under random arrivals, drafts, cancellations and memory pressure."""
    monkeypatch.setattr(scheduler, "MAX_SEQUENCES", 6)
    monkeypatch.setattr(block_manager, "RETAINED_TOKENS", 2 * BLOCK_SIZE)
    random, slots, sequences = Random(seed), {}, []
    queue = Scheduler(random.choice([2, 8, 1000]) * BLOCK_SIZE, context_window=200)
    blocks, documents = queue.block_manager, [random.choices(range(3), k=130) for _ in range(2)]
    for _ in range(3000):
        while len(sequences) < 40 and random.random() < 0.3:
            token_ids = random.choice(documents)[: random.randint(1, 130)]
            marked_index = random.choice([5, 70, 999, 999])
            marks = [int(index == marked_index) for index in range(len(token_ids))]
            salt, max_tokens = random.choice([b"a", b"b"]), random.randint(1, 70)
            sequences.append(add_sequence(queue, token_ids, marks, salt, max_tokens))
        if sequences and random.random() < 0.03:
            random.choice(sequences).is_finished = True
        if queue.running and random.random() < 0.01:
            queue.requeue(random.choice(queue.running))
        queue.remove_finished()
        if len(sequences) == 40 and not queue.running + queue.waiting:
            break
        max_tokens = random.choice([7, 50, 300])
        scheduled = queue.schedule(max_tokens, random.choice([20, math.inf]))
        assert bool(scheduled) == bool(queue.running + queue.waiting)
        assert sum(scheduled.values()) <= max_tokens and len(queue.running) <= 6
        used_ids = {block_id for each in queue.running for block_id in each.block_table}
        assert blocks.num_used_blocks == len(used_ids)
        assert used_ids <= set(range(blocks.capacity))

        for sequence, count in scheduled.items():
            start, table = sequence.num_computed_tokens, sequence.block_table
            states = compute_states(sequence, [*sequence.token_ids, *sequence.draft])
            assert 0 < count <= len(states) - start
            for position, state in enumerate(states[: start + count]):
                slot = table[position // BLOCK_SIZE], position % BLOCK_SIZE
                if position < start:
                    assert slots[slot] == state
                else:
                    assert sum(slot[0] in each.block_table for each in queue.running) == 1
                    slots[slot] = state
            if (draft_length := start + count - len(sequence.token_ids)) >= 0:
                accepted = sequence.draft[: random.randint(0, draft_length)]
                sequence.token_ids += [*accepted, random.randrange(3)]
                sequence.marks += [0] * (len(accepted) + 1)
            queue.record_progress(sequence, count)
            remaining = sequence.max_length - len(sequence.token_ids)
            sequence.is_finished = not remaining
            if sequence.is_decoding and remaining:
                sequence.draft = random.choices(range(3), k=min(random.randrange(6), remaining - 1))
    assert all(sequence.is_finished for sequence in sequences)
    assert blocks.num_used_blocks == 0
    assert any(getattr(sequence.generation, "cached_tokens", 0) for sequence in sequences)
