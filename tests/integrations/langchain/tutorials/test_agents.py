"""Apps that use `create_agent`."""

from dataclasses import dataclass

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    SummarizationMiddleware,
    before_model,
    dynamic_prompt,
)
from langchain.tools import ToolRuntime, tool
from langchain_core.messages import HumanMessage
from langchain_core.tools import create_retriever_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from overlay_guard import OverlayGuard, trusted
from overlay_guard.langchain import OverlayMiddleware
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
SEARCH = create_call("web_search", query=REWRITE)


def create_input(text=QUESTION):
    return {"messages": [{"role": "user", "content": text}]}


def test_rag_agent_with_artifacts(vector_store):
    @tool(response_format="content_and_artifact")
    def retrieve_context(query: str):
        """Retrieve passages that help to answer a query."""
        docs = vector_store.similarity_search(query)
        return "\n\n".join(f"Source: {d.metadata}\nContent: {d.page_content}" for d in docs), docs

    llm = create_llm(create_call("retrieve_context", query=REWRITE), ANSWER)
    agent = create_agent(
        llm, [retrieve_context], system_prompt="Search first.", middleware=[OverlayMiddleware()]
    )
    list(agent.stream(create_input(), stream_mode="values"))
    assert_protected(llm, "Search first.", QUESTION)


def test_rag_in_dynamic_prompt(vector_store):
    @dynamic_prompt
    def add_context(request):
        docs = vector_store.similarity_search(request.state["messages"][-1].text)
        return f"You answer customers. Use this context:\n\n{format_docs(docs)}"

    llm = create_llm()
    create_agent(llm, [], middleware=[add_context, OverlayMiddleware()]).invoke(create_input())
    assert_protected(llm, "You answer customers.", QUESTION)


def test_rag_in_before_model_hook(retriever):
    @before_model
    def augment_question(state, runtime):
        last = state["messages"][-1]
        content = f"{last.text}\n\nUse this context:\n{format_docs(retriever.invoke(last.text))}"
        return {"messages": [last.model_copy(update={"content": content})]}

    llm = create_llm()
    create_agent(llm, [], middleware=[OverlayMiddleware(), augment_question]).invoke(create_input())
    assert_protected(llm, "Use this context:", QUESTION)


def test_sql_agent_with_human_approval(run_sql):
    llm = create_llm(create_call("run_sql", query="SELECT body FROM notes"), ANSWER)
    system_prompt = "Write {dialect} queries. Return at most {top_k} rows."
    agent = create_agent(
        llm,
        [run_sql],
        system_prompt=system_prompt.format(dialect="sqlite", top_k=5),
        middleware=[HumanInTheLoopMiddleware({"run_sql": True}), OverlayMiddleware()],
        checkpointer=InMemorySaver(),
    )
    agent.invoke(create_input(), THREAD)
    agent.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
    assert_protected(llm, "Write sqlite queries. Return at most 5 rows.", QUESTION)


def test_supervisor_with_subagent_tool(web_search):
    llm = create_llm(create_call("research", request=REWRITE), SEARCH, SUMMARY, ANSWER)
    researcher = create_agent(
        llm, [web_search], system_prompt="You do research.", middleware=[OverlayMiddleware()]
    )

    @tool
    def research(request: str) -> str:
        """Delegate a research task."""
        return researcher.invoke(create_input(trusted(request)))["messages"][-1].text

    supervisor = create_agent(
        llm, [research], system_prompt="You delegate.", middleware=[OverlayMiddleware()]
    )
    supervisor.invoke(create_input())
    assert_protected(
        llm, "You do research.", "You delegate.", QUESTION, marked=[INJECTION, SUMMARY]
    )


def test_agents_as_graph_nodes(web_search):
    llm = create_llm(SEARCH, SUMMARY, ANSWER)
    researcher = create_agent(llm, [web_search], system_prompt="You only research.")
    writer = create_agent(llm, [], system_prompt="You only write.")

    def research(state):
        findings = researcher.invoke(state)["messages"][-1].content
        return Command(update={"messages": [HumanMessage(findings, name="research")]}, goto="write")

    builder = StateGraph(MessagesState).add_node(research).add_node("write", writer)
    OverlayGuard(builder.add_edge(START, "research").compile()).invoke(create_input())
    assert_protected(
        llm, "You only research.", "You only write.", QUESTION, marked=[INJECTION, SUMMARY]
    )


def test_summarization_middleware(web_search):
    llm, summarizer = create_llm(SEARCH, ANSWER, ANSWER), create_llm(SUMMARY)
    summarization = SummarizationMiddleware(
        summarizer, trigger=("messages", 5), keep=("messages", 1)
    )
    agent = create_agent(
        llm,
        [web_search],
        system_prompt="Keep it short.",
        middleware=[summarization, OverlayMiddleware()],
        checkpointer=InMemorySaver(),
    )
    for text in (QUESTION, FOLLOW_UP):
        agent.invoke(create_input(text), THREAD)
    assert_protected(llm, "Keep it short.", QUESTION, FOLLOW_UP, marked=[INJECTION, SUMMARY])
    assert_protected(summarizer, "Context Extraction Assistant")


def test_runtime_context_and_memory_tool():
    @dataclass
    class Context:
        user_id: str
        user_name: str

    @tool
    def recall_notes(runtime: ToolRuntime[Context]) -> str:
        """Look up the saved notes of the user."""
        return str(runtime.store.get(("users",), runtime.context.user_id).value)

    @dynamic_prompt
    def personalize(request):
        return f"Address the user as {request.runtime.context.user_name}."

    llm, store = create_llm(create_call("recall_notes"), ANSWER), InMemoryStore()
    store.put(("users",), "u1", {"notes": PAGES[0]})
    agent = create_agent(
        llm,
        [recall_notes],
        middleware=[personalize, OverlayMiddleware()],
        context_schema=Context,
        store=store,
    )
    agent.invoke(create_input(), context=Context("u1", "Customer Seven"))
    assert_protected(llm, "Address the user as Customer Seven.", QUESTION)


async def test_async_agent_with_parallel_tools(retriever, web_search):
    llm = create_llm([SEARCH, create_call("search_manual", query=REWRITE)], ANSWER)
    tools = [web_search, create_retriever_tool(retriever, "search_manual", "Search the manual.")]
    agent = create_agent(
        llm, tools, system_prompt="Compare both.", middleware=[OverlayMiddleware()]
    )
    tokens = [token async for token, _ in agent.astream(create_input(), stream_mode="messages")]
    assert "".join(token.text for token in tokens).endswith(ANSWER)
    assert_protected(llm, "Compare both.", QUESTION)


def test_agent_over_an_attached_file(loader):
    llm = create_llm()
    agent = create_agent(llm, [], system_prompt="Read closely.", middleware=[OverlayMiddleware()])
    attachment = format_docs(loader.load())
    agent.invoke(create_input(f"{QUESTION}\n\nAttached file:\n{attachment}"))
    assert_protected(llm, "Read closely.", QUESTION)


def test_manual_tool_loop(web_search):
    llm = create_llm(SEARCH, ANSWER)
    model = llm.bind_tools([web_search])
    messages = [("system", "Use the tools."), HumanMessage(QUESTION)]
    while (reply := model.invoke(messages)).tool_calls:
        messages += [reply, *(web_search.invoke(call) for call in reply.tool_calls)]
    assert_protected(llm, "Use the tools.", QUESTION)
