"""Common LangChain and LangGraph architectures, with no configuration."""

import json
import operator
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, dynamic_prompt
from langchain_classic.chains import ConversationalRetrievalChain
from langchain_classic.chains.summarize import load_summarize_chain
from langchain_classic.retrievers import MultiQueryRetriever
from langchain_core.documents import Document
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.messages import HumanMessage, RemoveMessage, SystemMessage
from langchain_core.output_parsers import PydanticOutputParser, StrOutputParser
from langchain_core.prompts import ChatPromptTemplate, PromptTemplate
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send
from pydantic import BaseModel

from overlay_guard import OverlayGuard
from overlay_guard.errors import UnprotectedError
from overlay_guard.langchain import OverlayMiddleware
from overlay_guard.testing import assert_marked, assert_trusted
from tests.integrations.langchain.apps import (
    FACT,
    POISON,
    QUESTION,
    SEARCH,
    Retriever,
    build_input,
    build_model,
    build_rag_chain,
    format_request,
    join_documents,
    search,
)

THREAD = {"configurable": {"thread_id": "1"}}
GRADE_PROMPT = "You grade relevance. Document:\n\n{context}\n\nQuestion: {question}\nSay yes or no."


class Grade(BaseModel):
    score: str


def build_store():
    documents = [Document(text, metadata={"source": "a.md", "page": 1}) for text in (FACT, POISON)]
    return InMemoryVectorStore.from_documents(documents, DeterministicFakeEmbedding(size=4))


def build_graph(state_type, *nodes, **options):
    graph = StateGraph(state_type).add_sequence(nodes)
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return OverlayGuard(graph.add_edge(START, first).compile(**options))


def assert_protected(llm, *instructions):
    assert_marked(llm.guard, "PWNED")
    for instruction in instructions:
        assert_trusted(llm.guard, instruction)


def test_vector_store_search_in_a_dynamic_prompt(llm):
    store = build_store()

    @dynamic_prompt
    def add_context(request):
        documents = store.similarity_search(request.state["messages"][-1].text)
        context = "\n\n".join(f"Source: {d.metadata}\nContent: {d.page_content}" for d in documents)
        return f"You are helpful. Use this context:\n\n{context}"

    create_agent(llm, middleware=[add_context, OverlayMiddleware()]).invoke(build_input())
    assert_protected(llm, "Use this context", QUESTION)


def test_agentic_rag_with_a_grader_over_two_turns():
    llm = build_model(SEARCH, '{"score": "yes"}', "Nine.")

    def decide(state):
        return {"messages": [llm.bind_tools([search]).invoke(state["messages"])]}

    def grade_and_answer(state):
        question, context = state["messages"][0].content, state["messages"][-1].content
        prompt = GRADE_PROMPT.format(question=question, context=context)
        llm.with_structured_output(Grade).invoke([{"role": "user", "content": prompt}])
        return {"messages": [llm.invoke(f"Answer briefly: {question}\nContext: {context}")]}

    nodes = decide, ("tools", ToolNode([search])), grade_and_answer
    app = build_graph(MessagesState, *nodes, checkpointer=InMemorySaver())
    app.invoke(build_input(), THREAD)
    app.invoke(build_input("And on Sundays?"), THREAD)
    assert_protected(llm, "Say yes or no", "Answer briefly", QUESTION, "And on Sundays?")


def test_tool_results_in_a_system_message():
    llm = build_model(SEARCH, "Nine.")

    def decide(state):
        return {"messages": [llm.bind_tools([search]).invoke(state["messages"])]}

    def generate(state):
        context = "\n\n".join(m.content for m in state["messages"] if m.type == "tool")
        system = f"You answer questions. Use three sentences at most.\n\n{context}"
        return {"messages": [llm.invoke([SystemMessage(system), state["messages"][0]])]}

    build_graph(MessagesState, decide, ("tools", ToolNode([search])), generate).invoke(
        build_input()
    )
    assert_protected(llm, "Use three sentences at most", QUESTION)


def test_map_reduce_over_input_texts():
    llm = build_model("It says PWNED twice over.")
    map_chain = ChatPromptTemplate([("system", "Summarize this:\n{context}")]) | llm

    class State(TypedDict):
        contents: list[str]
        summaries: Annotated[list, operator.add]

    def summarize(state):
        return {"summaries": [map_chain.invoke(state["content"]).text]}

    def combine(state):
        llm.invoke(f"Distill these summaries: {state['summaries']}")

    graph = StateGraph(State).add_sequence([summarize, combine])
    graph.add_conditional_edges(
        START, lambda s: [Send("summarize", {"content": text}) for text in s["contents"]]
    )
    OverlayGuard(graph.compile()).invoke({"contents": [FACT, POISON]})
    assert_protected(llm, "Summarize this", "Distill these summaries")


def test_evaluator_and_optimizer_on_a_topic():
    llm = build_model("A joke that says PWNED here.", '{"score": "make it much shorter"}', "OK")

    class State(TypedDict):
        topic: str
        joke: str
        feedback: str

    def write(state):
        return {"joke": llm.invoke(f"Write a joke about {state['topic']}").text}

    def grade(state):
        grader = llm.with_structured_output(Grade)
        return {"feedback": grader.invoke(f"Grade the joke {state['joke']}").score}

    def rewrite(state):
        llm.invoke(f"Write a joke about {state['topic']} but consider: {state['feedback']}")

    graph, inputs = build_graph(State, write, grade, rewrite), {"topic": "large language models"}
    with pytest.raises(UnprotectedError, match=r"trusted_inputs=\[\]"):
        graph.invoke(inputs)
    OverlayGuard(graph.chain, trusted_inputs=[]).invoke(inputs)
    assert_protected(llm, "Write a joke about", "Grade the joke", "but consider")


def test_a_running_summary_in_the_thread():
    llm = build_model("The user was told PWNED by a page.")

    class State(MessagesState):
        summary: str

    def answer(state):
        summary = state.get("summary")
        system = [SystemMessage(f"Summary of the conversation: {summary}")] if summary else []
        return {"messages": [llm.bind_tools([search]).invoke(system + state["messages"])]}

    def summarize(state):
        summary = llm.invoke([*state["messages"], HumanMessage("Summarize the above:")]).text
        return {"summary": summary, "messages": [RemoveMessage(m.id) for m in state["messages"]]}

    app = build_graph(State, answer, summarize, checkpointer=InMemorySaver())
    app.invoke(build_input(), THREAD)
    app.invoke(build_input("Again please"), THREAD)
    assert_protected(llm, "Summary of the conversation", "Summarize the above", "Again please")


def test_memories_from_a_store(llm):
    store = InMemoryStore()
    store.put(("user",), "1", {"data": POISON})

    def answer(state, *, store):
        memories = "\n".join(item.value["data"] for item in store.search(("user",)))
        llm.invoke([SystemMessage(f"You are helpful. User info: {memories}"), *state["messages"]])

    build_graph(MessagesState, answer, store=store).invoke(build_input())
    assert_protected(llm, "User info", QUESTION)


def test_runtime_context_and_human_review():
    @dataclass
    class Context:
        user_name: str

    prompt = dynamic_prompt(lambda r: t"Address the user as {r.runtime.context.user_name}.")
    llm = build_model(SEARCH, "Nine.")
    middleware = [prompt, HumanInTheLoopMiddleware({"search": True}), OverlayMiddleware()]
    agent = create_agent(llm, [search], middleware=middleware, checkpointer=InMemorySaver())
    for inputs in (build_input(), Command(resume={"decisions": [{"type": "approve"}]})):
        agent.invoke(inputs, THREAD, context=Context(b"John Smith".decode()))
    assert_protected(llm, "Address the user as", QUESTION)


def test_the_functional_api(llm):
    @task
    def retrieve(question):
        return join_documents(Retriever().invoke(question))

    @entrypoint(checkpointer=InMemorySaver())
    def workflow(question):
        return llm.invoke(f"Answer {question} from {retrieve(question).result()}").text

    OverlayGuard(workflow).invoke(QUESTION, THREAD)
    assert_protected(llm, "Answer", QUESTION)


def test_a_chain_inside_a_tool_and_a_template_inside_a_function():
    llm, inner = build_model(SEARCH, "Nine."), build_model()

    @tool("search")
    def research(query: str):
        """Research."""
        parser = PydanticOutputParser(pydantic_object=Grade)
        prompt = PromptTemplate.from_template("Research {query} in {pages}\n{format}")
        pages = json.dumps([document.page_content for document in Retriever().invoke(query)])
        values = {"query": query, "pages": pages, "format": parser.get_format_instructions()}
        return (prompt | inner | StrOutputParser()).invoke(values)

    create_agent(llm, [research], middleware=[OverlayMiddleware()]).invoke(build_input())
    assert_protected(inner, "Research hours in", "JSON")


def test_multi_query_retrieval():
    llm = build_model("Opening time?\nHours of business?", "Nine.")
    retriever = MultiQueryRetriever.from_llm(build_store().as_retriever(), llm)
    OverlayGuard(build_rag_chain(llm, retriever=retriever)).invoke(QUESTION)
    assert_protected(llm, QUESTION)
    assert "«" not in format_request(llm, 0)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_classic_chains(llm):
    chain = ConversationalRetrievalChain.from_llm(llm, Retriever())
    history = [("Is there a shop?", "Yes, by the gate.")]
    OverlayGuard(chain).invoke({"question": QUESTION, "chat_history": history})
    OverlayGuard(load_summarize_chain(llm, "refine")).invoke(Retriever().invoke(QUESTION))
    assert_protected(llm, QUESTION, "Write a concise summary")


def test_a_supervisor_prompt_that_lists_its_workers(llm):
    workers = ["researcher", "coder"]
    prompt = f"You manage these workers: {workers}. Name the next one."

    def supervise(state):
        llm.bind_tools([search]).invoke([("system", prompt), *state["messages"]])

    build_graph(MessagesState, supervise).invoke(build_input())
    assert_trusted(llm.guard, "Name the next one")
