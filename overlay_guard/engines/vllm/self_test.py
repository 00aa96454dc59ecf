"""The start-up test that every replica applies marks, which stock vLLM ignores."""

from __future__ import annotations

import math
from random import Random
from typing import TYPE_CHECKING
from uuid import uuid4

from overlay_guard.errors import AdapterError, ModelError
from overlay_guard.generation.state import NON_FINITE_MESSAGE

if TYPE_CHECKING:
    from overlay_guard.engines.vllm.client import Client

_LAUNCH_REMEDY = "Start every node with overlay-guard, the same model and the same adapter."


async def run_self_test(client: Client, digest: str, num_overlays: int) -> None:
    """Raise `AdapterError` unless every worker has the adapter and every replica applies it."""
    try:
        await client.llm.collective_rpc("confirm_adapter", args=(digest,))
    except Exception as error:  # A worker's error arrives as a bare Exception.
        raise AdapterError(f"A vLLM worker lacks this adapter. {_LAUNCH_REMEDY}") from error
    for replica in range(client.num_replicas):
        await check_replica(client, replica, num_overlays)


async def check_replica(client: Client, replica: int, num_overlays: int) -> None:
    """Raise `AdapterError` unless each overlay changes both the output and the cache key."""
    config = client.llm.vllm_config
    # One token past a block, so that there is a block to reuse wrongly.
    length = min(config.cache_config.block_size + 1, config.model_config.max_model_len - 1)
    token_ids, scope = Random(0).choices(range(40, 200), k=length), uuid4().hex

    async def compute_logprob(mark: int) -> float:
        outputs = client.generate(
            token_ids, [mark] * length, scope, replica, max_tokens=1, temperature=0, logprobs=0
        )
        (output,) = [each async for each in outputs]
        if output.num_cached_tokens:
            raise AdapterError(
                f"Replica {replica} reused cached states that had other marks. {_LAUNCH_REMEDY}"
            )
        value: float = output.outputs[0].cumulative_logprob
        if not math.isfinite(value):
            raise ModelError(NON_FINITE_MESSAGE)
        return value

    unmarked = await compute_logprob(0)
    for bit in range(num_overlays):
        if await compute_logprob(1 << bit) == unmarked:
            raise AdapterError(
                f"Marks change nothing on replica {replica}: the adapter is untrained, or these "
                "settings keep it from the model. Train it, or pass vLLM fewer arguments."
            )
