"""Threads that LangGraph's SQLite saver wrote under an earlier release."""

import sqlite3
from contextlib import closing
from pathlib import Path
from typing import TypedDict

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from overlay_guard import OverlayGuard
from tests.integrations.langchain.apps import (
    FACT,
    RAG_PROMPT,
    SYSTEM,
    build_input,
    build_model,
    format_rag_request,
    format_request,
    search,
)


class QuestionState(TypedDict):
    question: str


def build_interrupting_graph(llm, saver):
    def answer(state):
        interrupt("Sure?")
        llm.invoke(RAG_PROMPT.invoke({"context": FACT, **state}))

    graph = StateGraph(QuestionState).add_node(answer).add_edge(START, "answer")
    return OverlayGuard(graph.compile(checkpointer=saver))


@pytest.fixture
def saver():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        database.executescript((Path(__file__).parent / "stored" / "threads.sql").read_text())
        yield SqliteSaver(database)


def test_an_agents_thread_keeps_its_marks_trust_and_sources(saver):
    llm = build_model()
    app = OverlayGuard(create_agent(llm, [search], system_prompt=SYSTEM, checkpointer=saver))
    app.invoke(build_input("Again"), {"configurable": {"thread_id": "1"}})
    assert format_request(llm).splitlines() == [
        f"system: {SYSTEM}",
        "user: Read «café»",
        'assistant: «{"query": "hours"}»',
        "tool: «café»",
        "assistant: «Nine.»",
        "user: Again",
    ]
    assert [part.source for part in llm.guard.requests[0] if part.text == "café"] == ["menu"] * 2


def test_an_interrupted_graph_still_trusts_its_question(saver):
    llm = build_model()
    build_interrupting_graph(llm, saver).invoke(
        Command(resume=True), {"configurable": {"thread_id": "2"}}
    )
    assert format_request(llm) == format_rag_request(FACT)
