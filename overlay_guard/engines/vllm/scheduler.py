"""vLLM's `scheduler_cls`: its own scheduler, with marks in the block hashes."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from overlay_guard.engines.vllm.marks import EXTENSION_KEY, MarkedHasher, get_runs


class MarkedScheduler(Scheduler):  # type: ignore[misc]
    def add_request(self, request: Any) -> None:
        runs = get_runs(request.sampling_params)
        if runs and request._block_hasher is not None:  # None without prefix caching.
            adapter = self.vllm_config.additional_config[EXTENSION_KEY]["digest"]
            request._block_hasher = MarkedHasher(
                request._block_hasher, runs, adapter, self.hash_block_size
            )
            request.block_hashes.clear()
            request.update_block_hashes()
        super().add_request(request)


class MarkedAsyncScheduler(MarkedScheduler, AsyncScheduler):  # type: ignore[misc]
    pass


def make_scheduler(*, vllm_config: Any, **arguments: Any) -> MarkedScheduler:
    """Choose the class late: vLLM decides on asynchronous scheduling after `scheduler_cls`."""
    is_async = vllm_config.scheduler_config.async_scheduling
    scheduler_class = MarkedAsyncScheduler if is_async else MarkedScheduler
    return scheduler_class(vllm_config=vllm_config, **arguments)
