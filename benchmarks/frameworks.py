"""The CPU time that the LlamaIndex and Haystack integrations add to one RAG request.

The model answers at once. The baseline is the framework's own mock model in the same app. Importing
an integration instruments its framework, so each variant runs in its own process.
"""

import os
import random
import string
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from multiprocessing import get_context
from typing import TYPE_CHECKING, Any

from overlay_guard import Chunk, Guard, Reply
from overlay_guard.engines import Engine
from overlay_guard.reply import MarkedRange, Provenance, Usage
from overlay_guard.request import Request

if TYPE_CHECKING:
    from benchmarks.bench import BenchmarkSession
    from benchmarks.timing import Case

DOCUMENT_COUNT, DOCUMENT_SIZE, CONTEXT_WINDOW = 20, 2_000, 100_000
BASELINE, GUARDED = "the framework's mock model", "overlay_guard"
QUESTION = "When does the shop open?"
TEMPLATE = "{% for doc in documents %}{{ doc.content }}\n\n{% endfor %}Question: {{ question }}"


class InstantEngine(Engine):
    """Answers at once, with one token of provenance for each marked part."""

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        spans = [MarkedRange(p.source, p.overlays, 0, 1) for p in request.parts() if p.overlays]
        provenance = Provenance("instant", len(spans), tuple(spans))
        yield Chunk("Nine.", Reply("Nine.", "stop", Usage(1, 1), provenance))


def create_texts(count: int) -> list[str]:
    letters = string.ascii_lowercase + " " * 5
    return ["".join(random.Random(i).choices(letters, k=DOCUMENT_SIZE)) for i in range(count)]


@cache
def build_llama_index_app(is_guarded: bool) -> Callable[[], object]:
    from llama_index.core import Settings, SummaryIndex
    from llama_index.core.llms import ChatMessage, ChatResponse, LLMMetadata, MockLLM
    from llama_index.core.llms.callbacks import llm_chat_callback
    from llama_index.core.schema import TextNode

    class InstantLLM(MockLLM):
        @property
        def metadata(self) -> LLMMetadata:
            return LLMMetadata(context_window=CONTEXT_WINDOW, is_chat_model=True)

        @llm_chat_callback()
        def chat(self, messages: Any, **kwargs: Any) -> ChatResponse:
            return ChatResponse(message=ChatMessage("Nine.", role="assistant"))

    llm: Any = InstantLLM()
    if is_guarded:
        from overlay_guard.integrations.llama_index import OverlayLLM

        llm = OverlayLLM(guard=Guard(InstantEngine()), context_window=CONTEXT_WINDOW)
    # tiktoken's time is the same in both variants, and its variance would hide the difference.
    Settings.tokenizer = lambda text: range(len(text) // 4)
    index = SummaryIndex([TextNode(text=text) for text in create_texts(DOCUMENT_COUNT)])
    return partial(index.as_query_engine(llm=llm).query, QUESTION)


@cache
def build_haystack_app(is_guarded: bool) -> Callable[[], object]:
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    from haystack import Document, Pipeline, component
    from haystack.components.builders import ChatPromptBuilder
    from haystack.dataclasses import ChatMessage

    @component
    class InstantGenerator:
        @component.output_types(replies=list[ChatMessage])
        def run(self, messages: list[ChatMessage]) -> dict[str, Any]:
            return {"replies": [ChatMessage.from_assistant("Nine.")]}

    generator: Any = InstantGenerator()
    if is_guarded:
        from overlay_guard.integrations.haystack import OverlayChatGenerator

        generator = OverlayChatGenerator(Guard(InstantEngine()))
    pipeline = Pipeline()
    pipeline.add_component("builder", ChatPromptBuilder([ChatMessage.from_user(TEMPLATE)]))
    pipeline.add_component("llm", generator)
    pipeline.connect("builder", "llm")
    documents = [Document(content=text) for text in create_texts(DOCUMENT_COUNT)]
    return partial(pipeline.run, {"builder": {"documents": documents, "question": QUESTION}})


def measure_request(build_app: Callable[[bool], Callable[[], object]], is_guarded: bool) -> float:
    """Return the CPU milliseconds of one request, after one that refills the CPU's caches."""
    app = build_app(is_guarded)
    app()
    start = time.process_time()
    app()
    return (time.process_time() - start) * 1000


def _sample_duration(
    executor: ProcessPoolExecutor, build_app: Any, is_guarded: bool, _: int
) -> float:
    return executor.submit(measure_request, build_app, is_guarded).result()


def run(bench: BenchmarkSession) -> Iterator[Case]:
    from benchmarks.timing import Case, Comparison

    for name, build_app in [
        ("LlamaIndex", build_llama_index_app),
        ("Haystack", build_haystack_app),
    ]:
        with ExitStack() as stack:
            samplers = {
                label: partial(
                    _sample_duration,
                    stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))),
                    build_app,
                    label == GUARDED,
                )
                for label in (BASELINE, GUARDED)
            }
            samples = bench.measure(samplers, 200, warm_up=10)
        title = f"{name}, {DOCUMENT_COUNT} documents of 2 kB"
        yield Case(title, "ms", samples, [Comparison(GUARDED, [BASELINE])])
