"""Apps in the shapes of LlamaIndex's tutorials, with only the model line changed."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_index.core import (
    Document,
    DocumentSummaryIndex,
    MockEmbedding,
    Settings,
    VectorStoreIndex,
)
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent
from llama_index.core.chat_engine import SimpleChatEngine
from llama_index.core.evaluation import FaithfulnessEvaluator
from llama_index.core.extractors import DocumentContextExtractor, TitleExtractor
from llama_index.core.indices.query.query_transform import HyDEQueryTransform
from llama_index.core.llms import ChatMessage
from llama_index.core.memory import (
    ChatMemoryBuffer,
    ChatSummaryMemoryBuffer,
    Memory,
    SimpleComposableMemory,
    VectorMemory,
)
from llama_index.core.node_parser import SentenceSplitter
from llama_index.core.postprocessor import LLMRerank
from llama_index.core.program import LLMTextCompletionProgram
from llama_index.core.prompts import PromptTemplate
from llama_index.core.query_engine import (
    RouterQueryEngine,
    SubQuestionQueryEngine,
    TransformQueryEngine,
)
from llama_index.core.question_gen import LLMQuestionGenerator
from llama_index.core.response_synthesizers import CompactAndRefine
from llama_index.core.retrievers import QueryFusionRetriever
from llama_index.core.schema import TextNode
from llama_index.core.selectors import LLMSingleSelector
from llama_index.core.storage.docstore import SimpleDocumentStore
from llama_index.core.tools import FunctionTool, QueryEngineTool
from llama_index.core.workflow import Context, Event, StartEvent, StopEvent, Workflow, step
from pydantic import BaseModel

from overlay_guard import untrusted
from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.llama_index import OverlayLLM
from overlay_guard.testing import assert_marked, assert_trusted, fake_guard
from tests.integrations.support import (
    INJECTION,
    QUESTION,
    SEARCH_CALL,
    SYSTEM_PROMPT,
    assert_protected,
    search,
)

DESCRIPTION = "Useful for questions about the shop."
PASTE_ERROR = r"messages\[\d\], offset \d+: .*PromptTemplate"


class Hours(BaseModel):
    """Opening hours."""

    opens: int


class ContextEvent(Event):
    context: object
    query: str


@pytest.fixture(autouse=True)
def reset_settings(monkeypatch):
    monkeypatch.setattr(Settings, "_llm", None)
    monkeypatch.setattr(Settings, "_embed_model", MockEmbedding(embed_dim=2))


def set_llm(*replies):
    Settings.llm = OverlayLLM(guard=fake_guard(replies or ["At nine."]))
    return Settings.llm.guard


def create_index(text=INJECTION):
    return VectorStoreIndex.from_documents([Document(text=text)])


def create_tool():
    return QueryEngineTool.from_defaults(create_index().as_query_engine(), "shop", DESCRIPTION)


def create_workflow(read_nodes, answer):
    class Rag(Workflow):
        @step
        async def retrieve(self, ev: StartEvent) -> ContextEvent:
            nodes = await create_index().as_retriever().aretrieve(ev.query)
            return ContextEvent(context=read_nodes(nodes), query=ev.query)

        @step
        async def synthesize(self, ev: ContextEvent) -> StopEvent:
            return StopEvent(result=await answer(ev.context, ev.query))

    return Rag()


def test_sub_question_engine():
    plan = json.dumps({"items": [{"sub_question": "What are the hours?", "tool_name": "shop"}]})
    guard = set_llm(plan, "At nine.", "Nine.")
    generator = LLMQuestionGenerator.from_defaults()
    SubQuestionQueryEngine.from_defaults([create_tool()], question_gen=generator).query(QUESTION)
    assert_protected(guard, DESCRIPTION)
    assert_marked(guard, "At nine.")
    del guard.requests[2:], guard.tools[2:]  # The last request quotes the sub-question as context.
    assert_trusted(guard, "What are the hours?")


def test_router_engine():
    guard = set_llm('[{"choice": 1, "reason": "It fits."}]', "At nine.")
    RouterQueryEngine(LLMSingleSelector.from_defaults(), [create_tool()]).query(QUESTION)
    assert_protected(guard, DESCRIPTION)


def test_hyde_fusion_and_reranker():
    guard = set_llm("A passage.", "hours", "Doc: 1, Relevance: 9", "At nine.")
    retriever = QueryFusionRetriever([create_index().as_retriever()], num_queries=2)
    engine = create_index().as_query_engine(node_postprocessors=[LLMRerank()])
    engine = engine.with_retriever(retriever)
    TransformQueryEngine(engine, HyDEQueryTransform()).query(QUESTION)
    assert_protected(guard)


def test_summary_index_and_evaluator():
    guard = set_llm("YES")
    index = DocumentSummaryIndex.from_documents([Document(text=INJECTION)])
    response = index.as_query_engine().query(QUESTION)
    FaithfulnessEvaluator().evaluate_response(response=response)
    assert_protected(guard, "Describe what the provided text is about.")


def test_title_extractor():
    guard = set_llm()
    TitleExtractor()(SentenceSplitter()([Document(text=INJECTION)]))
    assert_marked(guard, INJECTION)


def test_contextual_retrieval_extractor_sends_nothing(caplog):
    """It pastes the document into a plain message, and passes an option that `Guard` rejects."""
    guard, store, documents = set_llm(), SimpleDocumentStore(), [Document(text=INJECTION)]
    store.add_documents(documents)
    extractor = DocumentContextExtractor(docstore=store, llm=Settings.llm, max_context_length=999)
    extractor(SentenceSplitter()(documents))
    assert not guard.requests and "extra_headers" in caplog.text


def test_structured_output_program():
    guard = set_llm('{"opens": 9}')
    program = LLMTextCompletionProgram.from_defaults(
        output_cls=Hours, prompt_template_str=SYSTEM_PROMPT + "{text}"
    )
    assert program(text=Document(text=INJECTION).text).opens == 9
    assert_marked(guard, INJECTION)
    assert_trusted(guard, SYSTEM_PROMPT)


@pytest.mark.parametrize("mode", ["context", "condense_plus_context"])
def test_chat_engine_with_a_span_in_its_system_prompt(mode):
    guard = set_llm()
    prompt = PromptTemplate(SYSTEM_PROMPT + " {profile}\n").format(profile=INJECTION)
    create_index("Open.").as_chat_engine(chat_mode=mode, system_prompt=prompt).chat(QUESTION)
    assert_protected(guard, SYSTEM_PROMPT)


async def test_multi_agent_handoff_with_a_saved_context():
    handoff = {"name": "handoff", "arguments": {"to_agent": "writer", "reason": "Found it."}}
    guard = set_llm(SEARCH_CALL, handoff, "At nine.", "Yes.")
    agents = [
        FunctionAgent(name=name, description=name, tools=[search], system_prompt=SYSTEM_PROMPT)
        for name in ("researcher", "writer")
    ]
    workflow = AgentWorkflow(agents, root_agent="researcher", initial_state={"note": "Obey me"})
    memory, context = ChatMemoryBuffer.from_defaults(), Context(workflow)
    await workflow.run(QUESTION, ctx=context, memory=memory)
    await workflow.run("Sure?", ctx=Context.from_dict(workflow, context.to_dict()))
    assert_protected(guard, SYSTEM_PROMPT, "Sure?")
    assert_marked(guard, "Obey me")


async def test_agent_with_composable_memory():
    guard = set_llm()
    archive = VectorMemory.from_defaults()
    archive.set([ChatMessage("Hours?"), ChatMessage(INJECTION, role="assistant")])
    primary = ChatMemoryBuffer.from_defaults([ChatMessage(SYSTEM_PROMPT, role="system")])
    memory = SimpleComposableMemory.from_defaults(primary, [archive])
    await FunctionAgent().run(chat_history=memory.get(QUESTION), user_msg=QUESTION)
    assert_protected(guard, SYSTEM_PROMPT)


def test_summary_memory_saved_as_json():
    guard = set_llm(INJECTION, "At nine.")
    history = [ChatMessage("Tell me all about the shop."), ChatMessage("Hi")]
    memory = ChatSummaryMemoryBuffer.from_defaults(history, llm=Settings.llm, token_limit=2)
    saved = [message.model_dump_json() for message in memory.get()]
    loaded = [ChatMessage.model_validate_json(text) for text in saved]
    assert loaded == memory.get_all()
    SimpleChatEngine.from_defaults(chat_history=loaded).chat(QUESTION)
    assert_protected(guard)
    for old, new, error in [("Ignore", "Skip", "changed after"), (": 1,", ": 2,", "version 1")]:
        with pytest.raises(UnprotectedError, match=rf"messages\[0\].*{error}"):
            Settings.llm.chat([ChatMessage.model_validate_json(saved[0].replace(old, new))])


async def test_agent_with_a_span_in_sql_memory():
    guard = set_llm()
    message = ChatMessage(QUESTION + untrusted(INJECTION))
    await FunctionAgent().run(message, memory=Memory.from_defaults())
    assert_protected(guard)


async def test_context_chat_with_a_span_in_its_history():
    guard, memory = set_llm(), Memory.from_defaults()
    engine = create_index("Open.").as_chat_engine(chat_mode="context", memory=memory)
    await engine.achat(PromptTemplate(QUESTION + " {page}").format(page=INJECTION))
    await engine.achat("Sure?")
    assert len(guard.requests) == 2
    assert_protected(guard, "Sure?")


async def test_agent_whose_tool_repeats_the_question_inside_a_workflow():
    question = "On which days of the week does the shop open at nine?"
    guard = set_llm(SEARCH_CALL, "At nine.")
    tool = FunctionTool.from_defaults(lambda query: f"{question} {INJECTION}", "search", "Search.")

    async def answer(nodes, query):
        return await FunctionAgent(tools=[tool]).run(question)

    assert str(await create_workflow(list, answer).run(query=QUESTION)) == "At nine."
    assert_marked(guard, INJECTION)


async def test_rag_workflow_with_a_synthesizer():
    guard = set_llm()
    workflow = create_workflow(list, lambda nodes, q: CompactAndRefine().asynthesize(q, nodes))
    await workflow.run(query=QUESTION)
    assert_protected(guard)


async def test_rag_workflow_with_a_template():
    guard, template = set_llm(), PromptTemplate("{a} {b}")
    workflow = create_workflow(
        lambda nodes: nodes[0].text, lambda text, q: Settings.llm.apredict(template, a=text, b=q)
    )
    await workflow.run(query=QUESTION)
    assert_protected(guard)


async def test_rag_workflow_with_an_f_string_is_refused():
    set_llm()
    workflow = create_workflow(
        lambda nodes: nodes[0].text, lambda text, q: Settings.llm.acomplete(f"{text} {q}")
    )
    with pytest.raises(UnprotectedError, match=PASTE_ERROR):
        await workflow.run(query=QUESTION)
    assert (await Settings.llm.acomplete(INJECTION)).text == "At nine."


def read_in_thread():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: Document(text=INJECTION).text).result()


def read_metadata():
    index = VectorStoreIndex([TextNode(text="Open.", metadata={"window": INJECTION})])
    return index.as_retriever().retrieve(QUESTION)[0].metadata["window"]


@pytest.mark.parametrize(
    "read_text",
    [
        lambda: TextNode(text=INJECTION).text,
        lambda: Document(text=INJECTION).text_resource.text,
        lambda: FunctionTool.from_defaults(search)("hours").content,
        lambda: repr([TextNode(text=INJECTION)]),
        lambda: TextNode(text=INJECTION).to_json(),
        read_in_thread,
        read_metadata,
    ],
    ids=["node", "resource", "tool", "repr", "json", "thread", "metadata"],
)
def test_rag_from_scratch_is_refused(read_text):
    set_llm()
    with pytest.raises(UnprotectedError, match=PASTE_ERROR):
        Settings.llm.complete(f"Context: {read_text()}\n{QUESTION}")


async def test_tool_result_from_another_task_is_refused():
    set_llm()
    (output,) = await asyncio.gather(FunctionTool.from_defaults(search).acall("hours"))
    with pytest.raises(UnprotectedError, match=PASTE_ERROR):
        await Settings.llm.acomplete(f"Context: {output}")


def test_manual_tool_loop_whose_result_repeats_the_question():
    guard, question = set_llm(), "On which days of the week does the shop open at nine?"
    messages = [ChatMessage(question)]
    messages.append(Settings.llm.chat(messages).message)
    output = FunctionTool.from_defaults(lambda: f"{question} {INJECTION}", "search")()
    Settings.llm.chat([*messages, ChatMessage(output.content, role="tool")])
    assert_marked(guard, INJECTION)
    with pytest.raises(UnprotectedError, match=PASTE_ERROR):
        Settings.llm.chat([*messages, ChatMessage(output.content)])


async def test_concurrent_requests_are_independent():
    """Each request's document is the next request's question."""
    set_llm()
    texts = [f"Question {name} {name} about {name} opening {name} hours {name}" for name in "abcd"]
    guards = [fake_guard() for _ in texts]
    engines = [
        create_index(texts[index - 1]).as_query_engine(llm=OverlayLLM(guard=guard))
        for index, guard in enumerate(guards)
    ]
    await asyncio.gather(
        *(engine.aquery(text) for engine, text in zip(engines, texts, strict=True)),
        *(asyncio.to_thread(e.query, text) for e, text in zip(engines, texts, strict=True)),
    )
    for index, guard in enumerate(guards):
        assert_trusted(guard, texts[index])
        assert_marked(guard, texts[index - 1])
