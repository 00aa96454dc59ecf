"""Nested spans give each character the overlays of all the spans around it, by every route."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.messages import HumanMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

from overlay_guard import OverlayGuard, marked, render
from overlay_guard.errors import UnprotectedError
from overlay_guard.protocol.requests import ChatBody, write_request
from overlay_guard.request import Request
from tests.integrations.langchain.apps import (
    POISON,
    QUESTION,
    RAG_PROMPT,
    SEARCH,
    Retriever,
    build_input,
    build_model,
    join_documents,
)
from tests.tiny import create_tiny_tokenizer

NAMES = ["nx", "x", "y"]
TOKENIZER = create_tiny_tokenizer()
_trees = st.recursive(
    st.text("λπω", min_size=1, max_size=3),
    lambda inner: st.tuples(st.lists(inner, min_size=1, max_size=3), st.sampled_from(NAMES)),
    max_leaves=6,
)
trees = st.tuples(st.lists(_trees, min_size=1, max_size=3), st.sampled_from(NAMES))


def build_span(tree):
    return tree if isinstance(tree, str) else marked([*map(build_span, tree[0])], tree[1])


def get_expected_overlays(tree, *enclosing):
    if isinstance(tree, str):
        return [{*enclosing} for _ in tree]
    return [
        names for child in tree[0] for names in get_expected_overlays(child, *enclosing, tree[1])
    ]


def get_received_overlays(parts):
    return [{*part.overlays} for part in parts for letter in part.text if letter in "λπω"]


@given(trees, st.sampled_from(["user", "tool", "assistant"]))
def test_through_render_and_the_wire(tree, role):
    messages = [{"role": role, "content": build_span(tree)}]
    per_character = (
        get_expected_overlays(tree) if role == "user" else get_expected_overlays(tree, "nx")
    )
    marks = [mark for mark in render(messages, TOKENIZER, overlays=NAMES).marks if mark]
    assert marks[::2] == marks[1::2] == [sum(2 ** NAMES.index(n) for n in w) for w in per_character]
    body = json.loads(write_request(Request.parse(messages, {}), None, stream=False))
    assert get_received_overlays(ChatBody.read(body).to_request().parts()) == per_character


@settings(max_examples=20)
@given(trees, st.sampled_from(["context", "question"]))
def test_through_a_chain(tree, name):
    llm = build_model()
    inputs = {"context": POISON, "question": QUESTION, name: build_span(tree)}
    OverlayGuard(RAG_PROMPT | llm).invoke(inputs)
    default = ["nx"] if name == "context" else []
    assert get_received_overlays(llm.guard.requests[0]) == get_expected_overlays(tree, *default)


@settings(max_examples=10)
@given(trees)
def test_through_an_agents_message_and_tool(tree):
    @tool
    def search(query: str):
        """Search the web."""
        return build_span(tree)

    llm = build_model(SEARCH, "Nine.")
    OverlayGuard(create_agent(llm, [search])).invoke(build_input(build_span(tree)))
    assert get_received_overlays(llm.guard.requests[-1]) == get_expected_overlays(
        tree
    ) + get_expected_overlays(tree, "nx")


def test_another_overlay_does_not_trust_a_document_that_copies_the_question():
    llm, retriever = build_model(), Retriever(texts=("λπ",))
    chain = {
        "context": lambda x: join_documents(retriever.invoke("a")),
        "question": lambda x: x["question"],
    }
    OverlayGuard(chain | RAG_PROMPT | llm).invoke({"question": "λ" + marked("π", "x")})
    in_context, in_question = (
        get_received_overlays(llm.guard.requests[0])[n : n + 2] for n in (0, 2)
    )
    assert all("nx" in names for names in in_context)
    assert in_question == [set(), {"x"}]


def test_another_overlay_does_not_pass_for_nx_outside_a_guard():
    def message(documents):
        return [HumanMessage([marked(join_documents(documents), "x").block()])]

    with pytest.raises(UnprotectedError, match="fed by a retriever"):
        (Retriever() | RunnableLambda(message) | build_model()).invoke(QUESTION)
