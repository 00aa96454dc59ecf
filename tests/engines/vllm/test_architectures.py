"""Other families than Llama, in vLLM's own code. The engine runs in this process, for speed."""

from contextlib import closing

import pytest

from overlay_guard.engines.vllm.marks import EXTENSION_KEY, encode_runs
from tests.engines.vllm.support import (
    EAGER,
    TOLERANCE,
    Completion,
    Prompt,
    SavedModel,
    error,
    requires_vllm,
)

pytestmark = requires_vllm

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen2", {}), ("qwen3", {}), ("qwen3_moe", _EXPERTS)]
)
def test_family_matches_the_local_engine(tmp_path, family, settings):
    from vllm import LLMEngine, SamplingParams
    from vllm.inputs import tokens_input

    from overlay_guard.engines.vllm.launcher import prepare_launch

    saved, prompt = SavedModel.create(tmp_path, family, **settings), Prompt.random(3, 70)
    argv = [*EAGER, "--max-model-len", "128"]
    llm = LLMEngine.from_vllm_config(
        prepare_launch(saved.model, saved.adapters, "float32", argv).config
    )
    try:
        marks = {EXTENSION_KEY: encode_runs(prompt.marks)}
        options = SamplingParams(max_tokens=1, temperature=0, logprobs=0, extra_args=marks)
        llm.add_request("one", tokens_input(prompt.token_ids), options)
        while llm.has_unfinished_requests():
            finished = llm.step()
    finally:
        llm.engine_core.shutdown()
    (output,) = finished[0].outputs
    completion = Completion(list(output.token_ids), [output.cumulative_logprob], 0)
    with closing(saved.local()) as local:
        assert (
            error(local, prompt, completion) < TOLERANCE < error(local, prompt.marked(), completion)
        )
