"""The product's entry points, behind one timed interface."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Unpack

from langchain_core.prompts import ChatPromptTemplate

from benchmarks.bench import BenchmarkSession
from benchmarks.tasks import USER_TURN, Task
from overlay_guard import Guard, OverlayGuard
from overlay_guard.langchain import ChatOverlay
from overlay_guard.request import ChatOptions

PLAIN, WRAPPED, SERVED = "`Guard.local`", "`OverlayGuard`", "server"

_PROMPT = ChatPromptTemplate(
    [
        ("system", "{system}"),
        ("human", f"{USER_TURN[0]}{{documents}}{USER_TURN[1]}{{question}}"),
        ("placeholder", "{history}"),
    ]
)


class TimedCompletion(NamedTuple):
    """A completion, with its token count and timings."""

    text: str
    tokens: int
    seconds: float
    decoding_seconds: float
    """From the first tokens to the last."""
    first_chunk_tokens: int
    """The number of tokens in the first chunk."""

    @property
    def decoding_rate(self) -> float:
        return max(self.tokens - self.first_chunk_tokens, 1) / self.decoding_seconds


type Client = Callable[[Task, int], TimedCompletion]
"""Takes a task and a token limit. A baseline generates exactly that many tokens."""
type Chunks = Iterable[tuple[str, int]]
"""Streamed text, with counts that sum to the completion's tokens."""


def create_clients(bench: BenchmarkSession) -> dict[str, Client]:
    """Return a timed client for each entry point, or only `Guard.local` with `--brief`."""
    plain = {PLAIN: create_timed_client(bench, partial(stream_guard, bench.guard))}
    if bench.settings.brief:
        return plain
    return plain | {
        WRAPPED: create_timed_client(bench, partial(_stream_chain, bench.guard)),
        SERVED: create_timed_client(bench, partial(stream_guard, bench.remote)),
    }


def create_timed_client(bench: BenchmarkSession, stream: Callable[[Task, int], Chunks]) -> Client:
    """Wrap `stream` so that it measures total and decoding time."""

    def complete(task: Task, max_tokens: int) -> TimedCompletion:
        start = time.perf_counter()
        chunks = [(time.perf_counter(), *chunk) for chunk in stream(task, max_tokens)]
        end = time.perf_counter()
        # Reasoning is not streamed. Without an earlier chunk, the prefill counts as decoding.
        first, prefix, _ = next((chunk for chunk in chunks[:-1] if chunk[1]), (start, "", 0))
        text, tokens = "".join(p[1] for p in chunks), sum(p[2] for p in chunks)
        first_chunk_tokens = len(bench.engine.tokenizer.encode(prefix, add_special_tokens=False))
        return TimedCompletion(text, tokens, end - start, end - first, max(first_chunk_tokens, 1))

    return complete


def stream_guard(guard: Guard, task: Task, limit: int, /, **options: Unpack[ChatOptions]) -> Chunks:
    """Stream at most `limit` tokens for `task` from `guard`."""
    options |= {"max_tokens": limit, "tools": task.tools}
    for chunk in guard.stream(task.messages(), **options):
        yield chunk.text, chunk.reply.usage.completion_tokens if chunk.reply else 0


def _stream_chain(guard: Guard, task: Task, max_tokens: int) -> Chunks:
    model = ChatOverlay(guard=guard, max_tokens=max_tokens)
    chain = _PROMPT | (model.bind_tools([*map(dict, task.tools)]) if task.tools else model)
    inputs: dict[str, Any] = {name: getattr(task, name) for name in _PROMPT.input_variables}
    guarded = OverlayGuard(chain, trusted_inputs=["system", "question"])
    for chunk in guarded.stream(inputs | {"history": list(task.history)}):
        yield chunk.text, chunk.usage_metadata["output_tokens"] if chunk.usage_metadata else 0
