"""Provenance in a checkpointer. What is written there is a stored format."""

from typing import TypedDict

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from overlay_guard import OverlayGuard, untrusted
from overlay_guard.errors import UnprotectedError
from tests.integrations.langchain.apps import (
    FACT,
    POISON,
    QUESTION,
    RAG_PROMPT,
    SEARCH,
    SYSTEM,
    build_input,
    build_model,
    format_agent_request,
    format_rag_request,
    format_request,
)

THREAD = {"configurable": {"thread_id": "1"}}
DIGEST = {
    "version": 1,
    "sha256": "bf01103034cf257a7a816e0ad99861d2a5da19267ab5a3a414f023043a6b116a",
}
CONTENT = ["Read ", {"type": "text", "text": "café", "overlays": ["nx"], "source": "menu"}]


@tool("search")
def menu(query: str):
    """Search."""
    return untrusted("café", source="menu")


@pytest.mark.parametrize("nested", [False, True])
def test_a_thread_survives_sqlite_and_a_restart(build_agent, tmp_path, nested):
    def turn(llm, inputs):
        with SqliteSaver.from_conn_string(str(tmp_path / "threads.db")) as saver:
            app = build_agent(llm, [menu], checkpointer=None if nested else saver)
            if nested:
                graph = StateGraph(MessagesState).add_node("agent", app).add_edge(START, "agent")
                app = graph.compile(checkpointer=saver)
            app.invoke(inputs, THREAD)

    turn(build_model(SEARCH, "Nine."), build_input())
    llm = build_model()
    turn(llm, build_input("Again"))
    assert format_request(llm) == format_agent_request("café") + "\nassistant: «Nine.»\nuser: Again"
    assert [part.source for part in llm.guard.requests[0] if part.role == "tool"] == ["menu"]


def test_a_message_that_an_unguarded_node_saved_in_an_earlier_turn_is_marked(build_agent, llm):
    def fetch(state):
        return {"messages": [HumanMessage(POISON)] if len(state["messages"]) == 1 else []}

    graph = StateGraph(MessagesState).add_node(fetch).add_node("agent", build_agent(llm))
    graph.add_edge(START, "fetch")
    graph.add_conditional_edges("fetch", lambda s: "agent" if len(s["messages"]) > 2 else END)
    app = graph.compile(checkpointer=InMemorySaver())
    app.invoke(build_input(), THREAD)
    app.invoke(build_input("Again"), THREAD)
    assert format_request(llm) == f"system: {SYSTEM}\nuser: «{QUESTION}{POISON}»Again"


def test_the_stored_format(build_agent, llm):
    app = build_agent(llm, checkpointer=InMemorySaver())
    app.invoke({"messages": [HumanMessage(CONTENT)]}, THREAD)
    saved = app.get_state(THREAD).values["messages"][0]
    assert (saved.content, saved.additional_kwargs) == (CONTENT, {"overlay_guard": DIGEST})


def resume_thread(build_agent, llm, content, digest):
    app = build_agent(llm, checkpointer=InMemorySaver())
    saved = HumanMessage(content, additional_kwargs={"overlay_guard": digest} if digest else {})
    app.update_state(THREAD, {"messages": [saved]}, as_node="tools")
    app.invoke(build_input("Again"), THREAD)
    return format_request(llm).removeprefix(f"system: {SYSTEM}\nuser: ").removesuffix("Again")


@pytest.mark.parametrize(
    ("content", "digest", "expected"),
    [
        (CONTENT, DIGEST, "Read «café»"),
        (CONTENT, None, "«Read café»"),
        ("Read café", DIGEST, "«Read café»"),
        (POISON, DIGEST, f"«{POISON}»"),
    ],
    ids=["intact", "older thread", "tag removed", "text changed"],
)
def test_a_saved_message_is_trusted_only_with_its_digest(
    build_agent, llm, content, digest, expected
):
    assert resume_thread(build_agent, llm, content, digest) == expected


def test_a_digest_from_a_later_release_is_refused(build_agent, llm):
    with pytest.raises(UnprotectedError, match="Upgrade"):
        resume_thread(build_agent, llm, CONTENT, {"version": 2})


class QuestionState(TypedDict):
    question: str


def build_interrupting_graph(llm, update):
    def answer(state):
        interrupt("Sure?")
        llm.invoke(RAG_PROMPT.invoke({"context": FACT, **state}))

    def review(state):
        interrupt("Go on?")
        return update

    graph = StateGraph(QuestionState).add_sequence([review, answer]).add_edge(START, "review")
    return OverlayGuard(graph.compile(checkpointer=InMemorySaver()))


@pytest.mark.parametrize(
    ("question", "update", "expected"),
    [
        (QUESTION, {}, QUESTION),
        (QUESTION, {"question": POISON}, f"«{POISON}»"),
        (untrusted(POISON), {}, f"«{POISON}»"),
    ],
    ids=["intact", "overwritten", "tagged"],
)
def test_a_question_outside_messages_survives_interrupts(llm, question, update, expected):
    app = build_interrupting_graph(llm, update)
    for inputs in ({"question": question}, Command(resume=True), Command(resume=True)):
        app.invoke(inputs, THREAD)
    assert format_request(llm) == format_rag_request(FACT, expected)


def test_the_stored_format_of_a_named_input(llm):
    app = build_interrupting_graph(llm, {})
    app.invoke({"question": "Hi"}, THREAD)
    assert app.get_state(THREAD).metadata["overlay_guard_inputs"] == (
        "92230c93d7db1aad2a4f76e84b868be1f2ac1d30c1c8fff4e67cef340eb633a8"
    )


def test_a_resume_with_no_thread_gets_langgraphs_own_error(llm):
    with pytest.raises(ValueError, match="thread_id"):
        build_interrupting_graph(llm, {}).invoke(Command(resume=True))


def test_a_declared_input_from_an_earlier_turn_stays_trusted(llm):
    class State(QuestionState):
        rules: str

    def answer(state):
        llm.invoke([("system", state["rules"]), ("user", state["question"])])

    graph = StateGraph(State).add_node(answer).add_edge(START, "answer")
    app = OverlayGuard(graph.compile(InMemorySaver()), trusted_inputs=["question", "rules"])
    app.invoke({"question": "Hi", "rules": FACT}, THREAD)
    for _ in range(2):
        app.invoke({"question": QUESTION}, THREAD)
    assert format_request(llm) == f"system: {FACT}\nuser: {QUESTION}"
