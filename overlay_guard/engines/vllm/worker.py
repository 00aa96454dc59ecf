"""vLLM's `worker_cls`: its own worker, with the adapter attached before anything is compiled."""

from typing import Any

from vllm.platforms import current_platform

from overlay_guard.engines.vllm.layers import StepMarks, attach_adapter
from overlay_guard.engines.vllm.marks import EXTENSION_KEY, Runs, get_runs
from overlay_guard.engines.vllm.validation import compute_adapter_digest, load_compatible_adapter
from overlay_guard.errors import AdapterError

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as Worker
else:
    from vllm.v1.worker.gpu_worker import Worker


def install_mark_updates(state: Any, marks: StepMarks) -> None:
    """Wrap the runner's `model_state` so that `marks` is filled before each step.

    Marks are indexed by prompt position, which covers chunking, cache hits and preemption.
    """
    runs: dict[str, Runs] = {}
    add, remove, prepare = state.add_request, state.remove_request, state.prepare_inputs

    def add_request(index: int, request: Any) -> None:
        runs[request.req_id] = get_runs(request.sampling_params)
        add(index, request)

    def remove_request(request_id: str) -> None:
        runs.pop(request_id, None)
        remove(request_id)

    def prepare_inputs(batch: Any, *arguments: Any) -> Any:
        """vLLM calls this before it runs the model or replays a CUDA graph."""
        # The ids of a dummy batch have no runs.
        batch_runs = [runs.get(request_id, ()) for request_id in batch.req_ids]
        starts, counts = batch.num_computed_tokens_np, batch.num_scheduled_tokens
        marks.fill(zip(batch_runs, starts.tolist(), counts.tolist(), strict=True))
        return prepare(batch, *arguments)

    state.add_request, state.remove_request = add_request, remove_request
    state.prepare_inputs = prepare_inputs


class OverlayWorker(Worker):  # type: ignore[misc]
    def load_model(self, **options: Any) -> None:
        config = self.vllm_config
        # Every machine has its own copy of the weights, so every worker checks them. That comes
        # first, as loading patches the classes of transformers that the check builds.
        adapter = load_compatible_adapter(
            config, config.additional_config[EXTENSION_KEY]["adapter"]
        )
        self._adapter_digest = compute_adapter_digest(adapter)
        super().load_model(**options)
        marks = StepMarks(config.scheduler_config.max_num_batched_tokens, self.device)
        num_layers = config.model_config.hf_text_config.num_hidden_layers
        attach_adapter(self.get_model(), num_layers, adapter, marks.tensor)
        install_mark_updates(self.model_runner.model_state, marks)

    def confirm_adapter(self, digest: str) -> None:
        if digest != self._adapter_digest:
            raise AdapterError("This worker's adapter differs from the server's.")
