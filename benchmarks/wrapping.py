"""The CPU time that `OverlayGuard` adds to one call of a standard RAG chain.

The model answers at once, so only LangChain and the guard are timed. The baseline is the same
chain, unwrapped and with our callback handler off.
"""

import time
from collections.abc import Iterator
from contextvars import Context

from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnablePassthrough

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import WRAPPED
from benchmarks.frameworks import InstantEngine, create_texts
from benchmarks.timing import Case, Comparison, create_millisecond_sampler
from overlay_guard import Guard, OverlayGuard
from overlay_guard.integrations.langchain.callbacks import HOOK
from overlay_guard.langchain import ChatOverlay

BARE = "bare chain"
QUESTION = "When does the shop open?"


class StaticRetriever(BaseRetriever):
    texts: list[str]

    def _get_relevant_documents(self, query: str, **_: object) -> list[Document]:
        # New strings for each call, as from a real store: Python caches a string's hash.
        return [
            Document(f"{i}. {text}", metadata={"source": f"doc{i}"})
            for i, text in enumerate(self.texts)
        ]


def join_documents(documents: list[Document]) -> str:
    return "\n\n".join(document.page_content for document in documents)


def run(bench: BenchmarkSession) -> Iterator[Case]:
    for count in (20, 200, 2_000):
        yield _measure_chain(bench, count)


def _measure_chain(bench: BenchmarkSession, count: int) -> Case:
    texts = create_texts(count)
    prompt = ChatPromptTemplate(
        [("system", "Answer from the context."), ("human", "{context}\n\nQuestion: {question}")]
    )
    inputs = {
        "context": StaticRetriever(texts=texts) | join_documents,
        "question": RunnablePassthrough(),
    }
    chain = inputs | prompt | ChatOverlay(guard=Guard(InstantEngine())) | StrOutputParser()
    guarded, bare_context = OverlayGuard(chain), Context()
    bare_context.run(HOOK.set, None)
    timers = {
        BARE: create_millisecond_sampler(
            lambda: bare_context.run(chain.invoke, QUESTION), time.process_time
        ),
        WRAPPED: create_millisecond_sampler(lambda: guarded.invoke(QUESTION), time.process_time),
    }
    samples = bench.measure(timers, max(4_000 // count, 10), warm_up=3)
    return Case(f"{count} documents of 2 kB", "ms", samples, [Comparison(WRAPPED, [BARE])])
