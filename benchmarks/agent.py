"""An agent whose history grows by one tool result a turn."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import Client, TimedCompletion, create_clients
from benchmarks.tasks import Task, sample_prose
from benchmarks.timing import Case, Comparison
from benchmarks.transformers_baseline import TransformersBaseline
from overlay_guard.overlays.base_model import get_decoder_layers

TURNS, RESULT_TOKENS, COMPLETION_TOKENS = 8, 400, 24
PAPER = "the paper's design"

_TOOL = {
    "type": "function",
    "function": {
        "name": "read_page",
        "description": "Read one page of the manual.",
        "parameters": {"type": "object", "properties": {"page": {"type": "integer"}}},
    },
}


def run(bench: BenchmarkSession) -> Iterator[Case]:
    yield build_case(
        measure(bench, {**create_clients(bench), PAPER: HookBaseline(bench).generate}, {})
    )


def measure(
    bench: BenchmarkSession, clients: Mapping[str, Client], lengths: dict[tuple[int, int], int]
) -> dict[str, list[float]]:
    """Replay one transcript through each client. The first client sets each of `lengths`."""

    def measure_seconds(client: Client, index: int) -> float:
        total = 0.0
        for turn, task in enumerate(build_transcript(bench, index)[: 1 if index < 0 else None]):
            completion = client(
                task, lengths.get((index, turn), 4 if index < 0 else COMPLETION_TOKENS)
            )
            lengths.setdefault((index, turn), completion.tokens)
            total += completion.seconds
        return total

    samplers = {name: partial(measure_seconds, client) for name, client in clients.items()}
    return bench.measure(samplers, 2, alternate=False)


def build_case(samples: Mapping[str, list[float]]) -> Case:
    """Compare each variant with the paper's design."""
    return Case(
        f"{RESULT_TOKENS} tokens a result, up to {COMPLETION_TOKENS} an answer",
        "s",
        samples,
        [Comparison(name, [PAPER], 3, speed_up=True) for name in samples if name != PAPER],
    )


def build_transcript(bench: BenchmarkSession, seed: int) -> list[Task]:
    """Return the prompt of each turn. The calls are scripted, so all variants read the same."""
    prefix = Task("You are a research agent.", "A manual.", "Read it all.", tools=[_TOOL])
    prefix = bench.tasks.add_unique_prefix(prefix)
    history: list[dict[str, Any]] = []
    for page in range(TURNS):
        function = {"name": "read_page", "arguments": json.dumps({"page": page + 1})}
        call = {"id": f"call_{page}", "type": "function", "function": function}
        result = sample_prose(bench.engine.tokenizer, RESULT_TOKENS, seed * TURNS + page)
        history += [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    return [replace(prefix, history=history[: 2 * turn + 2]) for turn in range(TURNS)]


class HookBaseline:
    """The paper's design on transformers: hooks on an eager model, and no cache across requests."""

    def __init__(self, bench: BenchmarkSession) -> None:
        self._bench, self._baseline = bench, TransformersBaseline(bench)
        self._marks = torch.empty(0)
        layers = get_decoder_layers(self._baseline.model)
        for index in bench.engine.adapter_config.layers:
            layers[index].register_forward_pre_hook(partial(self._apply_adapter, index))

    def generate(self, task: Task, tokens: int) -> TimedCompletion:
        self._marks = torch.tensor(self._bench.tasks.render(task).marks, device=self._bench.device)
        return self._baseline.generate(task, tokens)

    def _apply_adapter(self, index: int, _: object, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        hidden, *rest = inputs
        if hidden.shape[1] > 1:
            hidden = hidden + self._bench.engine.overlaid.adapter(index, hidden[0], self._marks)
        return hidden, *rest
