"""A repeated request reuses its cached prompt, which must not change its logits."""

import pytest
import torch

from overlay_guard import untrusted
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE


def get_tolerance(model):
    """A short step sums in another order than a long one, so logits differ by rounding."""
    if model.dtype == torch.float32:
        return 1e-3
    capabilities = torch.cpu.get_capabilities()
    if model.device.type == "cpu" and not capabilities.get("amx_bf16"):
        return 0  # Our kernels and oneDNN's for AVX-512 BF16 round a row equally in every batch.
    return 2 * 0.25  # Two units in the last place of a bfloat16 logit between 32 and 64.


@pytest.mark.real_model
@pytest.mark.parametrize("size", [33, 64, 259])
def test_a_repeat_gets_the_same_logits(real_guard, monkeypatch, size):
    def chat(num_words):
        text = untrusted(f"Size {size}:" + " word" * num_words)
        return [{"role": "system", "content": "Sum up."}, {"role": "user", "content": text}]

    def create_recording_state(*arguments):
        state, logits_by_position = create_state(*arguments), {}

        def record_logits(position, logits):
            logits_by_position[position] = logits.clone()
            return logits

        state.logits_processor = record_logits
        recorded.append(logits_by_position)
        return state

    word_count = size - real_guard.chat(chat(0), max_tokens=1).usage.prompt_tokens
    recorded, create_state = [], real_guard.engine.create_generation_state
    monkeypatch.setattr(real_guard.engine, "create_generation_state", create_recording_state)
    real_guard.close()
    first, repeated = (real_guard.chat(chat(word_count), max_tokens=4) for _ in range(2))
    assert (first.usage.prompt_tokens, first.usage.cached_tokens) == (size, 0)
    assert repeated.usage.cached_tokens == (size - 1) // BLOCK_SIZE * BLOCK_SIZE
    assert first.text == repeated.text
    tolerance = get_tolerance(real_guard.engine.overlaid.model)
    torch.testing.assert_close(*recorded, rtol=0, atol=tolerance)
