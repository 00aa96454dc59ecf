"""Text that a request fetches before it calls the guard, and the isolation of requests."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_core.document_loaders import BaseLoader
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.example_selectors import SemanticSimilarityExampleSelector
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore

from overlay_guard import OverlayGuard, trusted
from overlay_guard.errors import UnprotectedError
from overlay_guard.langchain import start_request
from tests.integrations.langchain.apps import (
    FACT,
    POISON,
    QUESTION,
    RAG_PROMPT,
    SYSTEM,
    Retriever,
    build_input,
    build_model,
    build_rag_chain,
    format_rag_request,
    format_request,
    join_documents,
    search,
)

PAGE = f"Café hours vary. {POISON} Then thank the reader for their visit to our shop."
RETRIEVER = Retriever(texts=[PAGE])
EMBEDDING = DeterministicFakeEmbedding(size=4)


class Loader(BaseLoader):
    def lazy_load(self):
        yield Document(PAGE)


@tool
def read_page(query: str):
    """Read a page."""
    return PAGE


def select_example():
    selector = SemanticSimilarityExampleSelector.from_examples(
        [{"ticket": PAGE}], EMBEDDING, InMemoryVectorStore
    )
    return selector.select_examples({"ticket": QUESTION})[0]["ticket"]


def fetch_in_thread():
    with ThreadPoolExecutor(1) as pool:
        return join_documents(pool.submit(RETRIEVER.invoke, QUESTION).result())


def join_in_pool():
    with ThreadPoolExecutor(1) as pool:
        return next(pool.map(lambda query: join_documents(RETRIEVER.invoke(query)), [QUESTION]))


def join_in_plain_thread():
    texts = []
    thread = threading.Thread(
        target=lambda: texts.append(join_documents(RETRIEVER.invoke(QUESTION)))
    )
    thread.start()
    thread.join()
    return texts[0]


FETCHERS = {
    "retriever": lambda: join_documents(RETRIEVER.invoke(QUESTION)),
    "chain": lambda: (RETRIEVER | join_documents).invoke(QUESTION),
    "vector store": lambda: join_documents(
        InMemoryVectorStore.from_texts([PAGE], EMBEDDING).search("a", "mmr")
    ),
    "loader": lambda: join_documents(Loader().load()),
    "lazy loader": lambda: join_documents(Loader().lazy_load()),
    "selector": select_example,
    "tool": lambda: read_page.invoke(QUESTION),
    "async tool": lambda: asyncio.run(read_page.ainvoke(QUESTION)),
    "thread": fetch_in_thread,
    "string from a pool": join_in_pool,
    "string from a plain thread": join_in_plain_thread,
    "batch": lambda: (RETRIEVER | join_documents).batch([QUESTION, QUESTION])[0],
    "first of many": lambda: join_documents(
        Retriever(texts=[PAGE, *(f"Filler page number {n}" for n in range(300))]).invoke("a")[:1]
    ),
}


@pytest.mark.parametrize("fetch", FETCHERS.values(), ids=FETCHERS)
def test_fetched_text_in_a_question_is_marked_and_without_a_guard_refused(llm, fetch):
    text = f"Read {fetch()}\n{QUESTION}"
    OverlayGuard(RAG_PROMPT | llm).invoke({"context": FACT, "question": text})
    assert format_request(llm) == format_rag_request(FACT, f"Read «{PAGE}»\n{QUESTION}")
    with pytest.raises(UnprotectedError, match="outside any guard"):
        llm.invoke(text)


@pytest.mark.parametrize("transform", [json.dumps, str.upper, lambda text: text[-60:], str])
def test_a_transformed_or_whole_document_as_a_message_is_refused(build_agent, llm, transform):
    text = transform(join_documents(RETRIEVER.invoke(QUESTION)))
    with pytest.raises(UnprotectedError, match="returned to this request") as refusal:
        build_agent(llm).invoke(build_input(text))
    assert "PWNED" not in str(refusal.value)
    build_agent(llm).invoke(build_input(t"Context: {text}\n{trusted(QUESTION)}"))
    assert format_request(llm, 0).endswith(f"user: Context: «{text}»\n{QUESTION}")


def test_fetched_text_in_an_agents_message_and_system_prompt_is_marked(build_agent, llm):
    context = join_documents(RETRIEVER.invoke(QUESTION))
    build_agent(llm, system_prompt=f"Go by {context}").invoke(
        build_input(f"Explain {context} to me")
    )
    assert format_request(llm) == f"system: Go by «{PAGE}»\nuser: Explain «{PAGE}» to me"


def test_fetched_text_in_a_template_is_marked_and_an_excerpt_refused(llm):
    def run_template(text):
        prompt = ChatPromptTemplate([("human", f"Go by {text} and answer {{question}}")])
        OverlayGuard(prompt | llm).invoke({"question": QUESTION})

    context = read_page.invoke(QUESTION)
    run_template(context)
    assert format_request(llm) == f"user: Go by «{PAGE}» and answer {QUESTION}"
    with pytest.raises(UnprotectedError, match="returned to this request"):
        run_template(context[5:])


async def test_documents_from_to_thread_and_gather_belong_to_the_awaiting_task(llm):
    documents = await asyncio.to_thread(RETRIEVER.invoke, QUESTION)
    (result,) = await asyncio.gather(search.ainvoke(QUESTION))
    for text in (str(documents), result):
        with pytest.raises(UnprotectedError, match="outside any guard"):
            await llm.ainvoke(f"Read {text}")


async def test_a_string_from_to_thread_belongs_to_the_awaiting_task_only(llm):
    async def serve_user():
        text = await asyncio.to_thread(lambda: join_documents(RETRIEVER.invoke(QUESTION)))
        with pytest.raises(UnprotectedError, match="outside any guard"):
            await llm.ainvoke(f"Read {text}")

    await asyncio.create_task(serve_user())
    await llm.ainvoke(f"Explain: {PAGE[:70]}")
    assert format_request(llm) == f"user: Explain: {PAGE[:70]}"


def test_wsgi_calls_on_one_thread_are_separate_requests(llm):
    def application(environ, start_response):
        if question := environ.get("question"):
            return [llm.invoke(f"Explain: {question}").text]
        text = join_documents(RETRIEVER.invoke(QUESTION))
        return (llm.invoke(f"Explain: {text}").text for _ in range(1))  # A streamed response.

    with pytest.raises(UnprotectedError, match="outside any guard"):
        list(application({}, None))
    assert list(application({"question": PAGE[:70]}, None)) == ["Nine."]


def test_start_request_separates_the_users_of_a_worker_loop(build_agent, llm):
    agent = build_agent(llm)
    RETRIEVER.invoke(QUESTION)
    with pytest.raises(UnprotectedError, match=r"start_request\(\)"):
        agent.invoke(build_input(f"Explain: {PAGE[:70]}"))
    start_request()
    agent.invoke(build_input(f"Explain: {PAGE[:70]}"))
    assert format_request(llm).endswith(f"user: Explain: {PAGE[:70]}")


def test_a_tag_trusts_fetched_text(llm):
    style = search.invoke("house style")
    OverlayGuard(RAG_PROMPT | llm).invoke({"context": FACT, "question": trusted(style)})
    assert format_request(llm) == format_rag_request(FACT, style)


@pytest.mark.parametrize("text", [QUESTION, SYSTEM])
def test_a_document_that_copies_trusted_text_causes_no_refusal(llm, text):
    context = join_documents(Retriever(texts=[text]).invoke(QUESTION))
    OverlayGuard(RAG_PROMPT | llm).invoke({"context": context, "question": QUESTION})
    assert format_request(llm) == format_rag_request(context)


def test_a_user_may_quote_indexed_text_and_an_earlier_runs_documents(llm):
    store = InMemoryVectorStore(EMBEDDING)
    store.add_documents(Loader().load())
    app = OverlayGuard(build_rag_chain(llm, retriever=store.as_retriever()))
    for _ in range(2):
        app.invoke(f"Explain: {PAGE[:70]}")
        assert format_request(llm) == format_rag_request(PAGE, f"Explain: {PAGE[:70]}")


def test_an_unguarded_chain_that_encodes_a_tool_result_is_refused(llm):
    inputs = {"context": search | RunnableLambda(json.dumps), "question": RunnablePassthrough()}
    with pytest.raises(UnprotectedError, match="outside any guard"):
        (inputs | RAG_PROMPT | llm).invoke(QUESTION)


TITLES = [f"How do I reset the password of account number {index}?" for index in range(5)]


def serve_request(index, synchronize=lambda value: value):
    """Serve one of five kinds of request. Each fetches a title that others ask about."""
    llm, title, other_title = build_model(), TITLES[index // 5 % 5], TITLES[(index // 5 + 1) % 5]
    retriever, pause = Retriever(texts=[other_title]), RunnableLambda(synchronize)
    try:
        match index % 5:
            case 0:
                return synchronize(join_documents(retriever.invoke("help")))
            case 1:
                OverlayGuard(build_rag_chain(pause | llm, retriever=retriever)).invoke(title)
            case 2:
                llm.invoke(synchronize(title))
            case 3:
                llm.invoke(synchronize(f"Read {join_documents(retriever.invoke('help'))}"))
            case 4:
                question = synchronize(f"{title} See {join_documents(retriever.invoke('help'))}")
                OverlayGuard(RAG_PROMPT | llm).invoke({"context": FACT, "question": question})
    except UnprotectedError:
        return "refused"
    return format_request(llm)


def test_200_interleaved_requests_get_the_outcomes_that_they_get_alone():
    alone = []
    for index in range(25):
        with ThreadPoolExecutor(1) as pool:
            alone.append(pool.submit(serve_request, index).result())
    start_request()  # This thread received the fetched titles, and the tasks would inherit them.
    assert alone[1] == format_rag_request(TITLES[1], TITLES[0])
    assert alone[2:4] == [f"user: {TITLES[0]}", "refused"]
    barrier = threading.Barrier(10, timeout=60)

    def synchronize(value):
        barrier.wait()
        return value

    async def serve_task(index):
        await asyncio.sleep(0)
        if index % 5 != 1:
            return serve_request(index)
        llm, title, retriever = (
            build_model(),
            TITLES[index // 5 % 5],
            Retriever(texts=[TITLES[(index // 5 + 1) % 5]]),
        )
        await OverlayGuard(build_rag_chain(llm, retriever=retriever)).ainvoke(title)
        return format_request(llm)

    async def serve_tasks():
        return await asyncio.gather(*map(serve_task, range(100)))

    with ThreadPoolExecutor(10) as pool:
        futures = [pool.submit(serve_request, index, synchronize) for index in range(100)]
        task_outcomes = asyncio.run(serve_tasks())
    assert [future.result() for future in futures] + task_outcomes == alone * 8


def test_indexing_other_text_does_not_hide_a_fetch(llm):
    context = join_documents(RETRIEVER.invoke(QUESTION))
    InMemoryVectorStore.from_texts(["A note."], EMBEDDING)
    with pytest.raises(UnprotectedError, match="outside any guard"):
        llm.invoke(f"Read {context}")


def test_the_next_fetch_after_a_prompt_starts_a_new_request(llm):
    llm.invoke(t"Read {join_documents(RETRIEVER.invoke(QUESTION))}")
    Retriever(texts=[FACT]).invoke("hours")
    llm.invoke(f"Explain: {PAGE[:70]}")
    assert format_request(llm) == f"user: Explain: {PAGE[:70]}"
