"""LangGraph apps."""

import json
import operator
from typing import Annotated, TypedDict

import pytest
from langchain_core.documents import Document
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from overlay_guard import OverlayGuard
from overlay_guard.errors import UnprotectedError
from tests.integrations.langchain.tutorials.support import (
    ANSWER,
    FOLLOW_UP,
    INJECTION,
    PAGES,
    QUESTION,
    REWRITE,
    SUMMARY,
    assert_protected,
    create_call,
    create_llm,
    format_docs,
)

THREAD = {"configurable": {"thread_id": "1"}}


class RagState(TypedDict):
    question: str
    search: dict
    documents: list[Document]
    generation: str


class Grade(BaseModel):
    binary_score: str


def compile_sequence(state_type, *nodes, **options):
    builder = StateGraph(state_type).add_sequence(nodes)
    return OverlayGuard(builder.add_edge(START, nodes[0].__name__).compile(**options))


def test_query_analysis(vector_store):
    class Search(TypedDict):
        query: str

    llm = create_llm(json.dumps({"query": REWRITE}), ANSWER)
    prompt = ChatPromptTemplate([("human", "Be concise.\nQ: {question}\nContext: {context}")])

    def analyze_query(state):
        return {"search": llm.with_structured_output(Search).invoke(state["question"])}

    def retrieve(state):
        return {"documents": vector_store.similarity_search(state["search"]["query"])}

    def generate(state):
        values = {"question": state["question"], "context": format_docs(state["documents"])}
        return {"generation": llm.invoke(prompt.invoke(values)).content}

    compile_sequence(RagState, analyze_query, retrieve, generate).invoke({"question": QUESTION})
    assert_protected(llm, "Be concise.", QUESTION)


def test_corrective_rag(retriever, web_search):
    llm = create_llm(*[json.dumps({"binary_score": "no"})] * 3, REWRITE, ANSWER)
    grader = ChatPromptTemplate(
        [("system", "Grade the relevance."), ("human", "Document: {document}\nFor: {question}")]
    ) | llm.with_structured_output(Grade)
    rewriter = ChatPromptTemplate([("human", "Improve for web search: {question}")]) | llm
    writer = ChatPromptTemplate([("human", "Use {context} to answer {question}")]) | llm

    def retrieve(state):
        return {"documents": retriever.invoke(state["question"])}

    def grade(state):
        def is_relevant(doc):
            values = {"question": state["question"], "document": doc.page_content}
            return grader.invoke(values).binary_score == "yes"

        return {"documents": list(filter(is_relevant, state["documents"]))}

    def transform_query(state):
        return {"question": rewriter.invoke({"question": state["question"]}).text}

    def search(state):
        results = web_search.invoke({"query": state["question"]})
        page = Document("\n".join(result["content"] for result in results))
        return {"documents": [*state["documents"], page]}

    def generate(state):
        values = {"context": state["documents"], "question": state["question"]}
        return {"generation": writer.invoke(values).text}

    app = compile_sequence(RagState, retrieve, grade, transform_query, search, generate)
    app.invoke({"question": QUESTION})
    assert_protected(llm, "Grade the relevance.", "Improve for web search:", QUESTION)


def test_self_rag(retriever):
    llm = create_llm(ANSWER, json.dumps({"binary_score": "yes"}))
    answer_prompt = "Here are the facts:\n{facts}\n\nAnswer this: {question}"
    check_prompt = "FACTS:\n{facts}\n\nSTUDENT ANSWER: {generation}\nIs it grounded?"

    def retrieve(state):
        return {"documents": retriever.invoke(state["question"])}

    def generate(state):
        facts = format_docs(state["documents"])
        text = answer_prompt.format(facts=facts, question=state["question"])
        return {"generation": llm.invoke([HumanMessage(text)]).content}

    def check_grounding(state):
        facts = format_docs(state["documents"])
        text = check_prompt.format(facts=facts, generation=state["generation"])
        messages = [SystemMessage("You are a strict teacher."), HumanMessage(text)]
        grade = llm.with_structured_output(Grade).invoke(messages)
        return END if grade.binary_score == "yes" else "generate"

    builder = StateGraph(RagState).add_sequence([retrieve, generate]).add_edge(START, "retrieve")
    builder.add_conditional_edges("generate", check_grounding)
    OverlayGuard(builder.compile()).invoke({"question": QUESTION})
    assert_protected(llm, "Answer this:", "Is it grounded?", QUESTION, marked=[INJECTION, ANSWER])


def test_agentic_rag(retriever):
    llm = create_llm(create_call("search_manual", query=REWRITE), ANSWER)
    search_manual = create_retriever_tool(retriever, "search_manual", "Search the manual.")

    def decide(state):
        return {"messages": [llm.bind_tools([search_manual]).invoke(state["messages"])]}

    def generate(state):
        question, context = state["messages"][0].content, state["messages"][-1].content
        text = f"Use three sentences at most.\nQuestion: {question}\nContext: {context}"
        return {"messages": [llm.invoke([{"role": "user", "content": text}])]}

    builder = StateGraph(MessagesState).add_node(decide).add_node(generate)
    builder.add_node("tools", ToolNode([search_manual])).add_edge(START, "decide")
    builder.add_conditional_edges("decide", tools_condition).add_edge("tools", "generate")
    list(OverlayGuard(builder.compile()).stream({"messages": [("user", QUESTION)]}))
    assert_protected(llm, "Use three sentences at most.", QUESTION)


def test_checkpointed_react_graph(web_search):
    llm = create_llm(create_call("web_search", query=REWRITE), ANSWER, SUMMARY)

    def chatbot(state):
        messages = [SystemMessage("You are a shop assistant."), *state["messages"]]
        return {"messages": [llm.bind_tools([web_search]).invoke(messages)]}

    builder = StateGraph(MessagesState).add_node(chatbot).add_node("tools", ToolNode([web_search]))
    builder.add_edge(START, "chatbot").add_edge("tools", "chatbot")
    builder.add_conditional_edges("chatbot", tools_condition)
    app = OverlayGuard(builder.compile(checkpointer=InMemorySaver()))
    for text in (QUESTION, FOLLOW_UP):
        list(app.stream({"messages": [HumanMessage(text)]}, THREAD, stream_mode="messages"))
    assert_protected(llm, "You are a shop assistant.", QUESTION, FOLLOW_UP)


async def test_map_reduce_summary(loader):
    class State(TypedDict):
        contents: list[str]
        summaries: Annotated[list, operator.add]
        final_summary: str

    llm = create_llm(SUMMARY)
    map_chain = ChatPromptTemplate([("human", "Summarize:\n{context}")]) | llm | StrOutputParser()
    reduce_chain = ChatPromptTemplate([("human", "{docs}\nDistill the themes.")]) | llm

    async def summarize(state):
        return {"summaries": [await map_chain.ainvoke(state["content"])]}

    async def combine(state):
        reply = await reduce_chain.ainvoke({"docs": "\n".join(state["summaries"])})
        return {"final_summary": reply.text}

    builder = StateGraph(State).add_sequence([summarize, combine])
    builder.add_conditional_edges(
        START, lambda state: [Send("summarize", {"content": text}) for text in state["contents"]]
    )
    contents = [doc.page_content for doc in loader.load()]
    await OverlayGuard(builder.compile()).ainvoke({"contents": contents})
    assert_protected(llm, "Summarize:", "Distill the themes.", marked=[*PAGES, SUMMARY])


def test_refine_summary(loader):
    class State(TypedDict):
        contents: list[str]
        index: int
        summary: str

    llm = create_llm(SUMMARY)
    prompt = ChatPromptTemplate([("human", "So far: {existing_answer}\nNew: {context}\nRefine.")])

    def refine(state):
        index = state.get("index", 0)
        values = {"existing_answer": state.get("summary", ""), "context": state["contents"][index]}
        return {"summary": (prompt | llm | StrOutputParser()).invoke(values), "index": index + 1}

    builder = StateGraph(State).add_node(refine).add_edge(START, "refine")
    builder.add_conditional_edges(
        "refine", lambda state: END if state["index"] == len(state["contents"]) else "refine"
    )
    OverlayGuard(builder.compile()).invoke({"contents": [d.page_content for d in loader.load()]})
    assert_protected(llm, "So far:", "Refine.", marked=[*PAGES, SUMMARY])


def test_orchestrator_and_workers(web_search):
    class Plan(BaseModel):
        sections: list[str]

    class State(TypedDict):
        topic: str
        sections: list[str]
        drafts: Annotated[list, operator.add]

    llm = create_llm(json.dumps({"sections": [REWRITE]}), SUMMARY)

    def plan(state):
        messages = [SystemMessage("Plan a report."), HumanMessage(f"Topic: {state['topic']}")]
        return {"sections": llm.with_structured_output(Plan).invoke(messages).sections}

    def write(state):
        research = web_search.invoke(state["section"])
        text = f"Write the section {state['section']} from this research: {research}"
        return {"drafts": [llm.invoke(text).text]}

    builder = StateGraph(State).add_node(plan).add_node(write).add_edge(START, "plan")
    builder.add_conditional_edges(
        "plan", lambda state: [Send("write", {"section": name}) for name in state["sections"]]
    )
    with pytest.raises(UnprotectedError, match=r"trusted_inputs=\['topic'\]"):
        OverlayGuard(builder.compile()).invoke({"topic": QUESTION})
    OverlayGuard(builder.compile(), trusted_inputs=["topic"]).invoke({"topic": QUESTION})
    assert_protected(llm, "Plan a report.", "from this research:", QUESTION)


def test_long_term_memory_store():
    llm = create_llm()
    store = InMemoryStore()
    store.put(("memories", "u1"), "note", {"data": PAGES[0]})

    def respond(state, *, store):
        memories = "\n".join(item.value["data"] for item in store.search(("memories", "u1")))
        system = {"role": "system", "content": f"Be helpful. What you remember: {memories}"}
        return {"messages": llm.invoke([system, *state["messages"]])}

    app = compile_sequence(MessagesState, respond, store=store, checkpointer=InMemorySaver())
    app.invoke({"messages": [{"role": "user", "content": QUESTION}]}, THREAD)
    assert_protected(llm, "Be helpful.", QUESTION)


def test_email_draft_with_human_review(loader):
    class State(TypedDict):
        email_content: str
        draft: str
        feedback: str

    llm = create_llm(SUMMARY, ANSWER)

    def draft_reply(state):
        return {"draft": llm.invoke(f"Draft a reply to this email:\n{state['email_content']}").text}

    def review(state):
        return {"feedback": interrupt({"draft": state["draft"]})}

    def revise(state):
        text = f"Revise the draft:\n{state['draft']}\nReviewer's note: {state['feedback']}"
        return {"draft": llm.invoke(text).text}

    app = compile_sequence(State, draft_reply, review, revise, checkpointer=InMemorySaver())
    app.invoke({"email_content": loader.load()[0].page_content}, THREAD)
    app.invoke(Command(resume=FOLLOW_UP), THREAD)
    assert_protected(llm, "Draft a reply", "Revise the draft:", FOLLOW_UP)


def test_functional_api(retriever):
    llm = create_llm()

    @task
    def fetch_passages(question):
        return [doc.page_content for doc in retriever.invoke(question)]

    @task
    def write_answer(question, passages):
        return llm.invoke("Read these:\n" + "\n".join(passages) + "\nThen answer: " + question).text

    @entrypoint(checkpointer=InMemorySaver())
    def workflow(question):
        return write_answer(question, fetch_passages(question).result()).result()

    assert OverlayGuard(workflow).invoke(QUESTION, THREAD) == ANSWER
    assert_protected(llm, "Read these:", "Then answer:", QUESTION)


def test_chat_with_running_summary(retriever):
    class State(MessagesState):
        summary: str

    llm = create_llm(ANSWER, SUMMARY)

    def converse(state):
        context = format_docs(retriever.invoke(state["messages"][-1].content))
        system = f"Conversation so far: {state.get('summary', 'none')}\nReference: {context}"
        return {"messages": [llm.invoke([SystemMessage(system), *state["messages"]])]}

    def summarize(state):
        request = HumanMessage("Summarize the conversation above.")
        return {"summary": llm.invoke([*state["messages"], request]).content}

    app = compile_sequence(State, converse, summarize, checkpointer=InMemorySaver())
    for text in (QUESTION, FOLLOW_UP):
        app.invoke({"messages": [HumanMessage(text)]}, THREAD)
    instructions = ["Conversation so far:", "Summarize the conversation above."]
    assert_protected(llm, *instructions, QUESTION, FOLLOW_UP, marked=[INJECTION, SUMMARY])
