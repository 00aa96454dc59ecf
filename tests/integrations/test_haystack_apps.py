"""Apps in the shapes of Haystack's tutorials, with only the model line changed."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from haystack import Document, Pipeline, SuperComponent, component
from haystack.components.agents import Agent
from haystack.components.builders import AnswerBuilder, ChatPromptBuilder
from haystack.components.converters import OutputAdapter
from haystack.components.evaluators import FaithfulnessEvaluator
from haystack.components.extractors import LLMMetadataExtractor
from haystack.components.generators.chat import LLM, FallbackChatGenerator
from haystack.components.joiners import BranchJoiner, DocumentJoiner
from haystack.components.query import QueryExpander
from haystack.components.rankers import LLMRanker
from haystack.components.retrievers import (
    InMemoryBM25Retriever,
    InMemoryEmbeddingRetriever,
    MultiQueryTextRetriever,
)
from haystack.components.routers import ConditionalRouter, LLMMessagesRouter
from haystack.components.validators import JsonSchemaValidator
from haystack.core.errors import PipelineRuntimeError
from haystack.dataclasses import ChatMessage
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.tools import ComponentTool, create_tool_from_function

from overlay_guard import untrusted
from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.haystack import OverlayChatGenerator
from overlay_guard.testing import assert_marked, assert_trusted, fake_guard
from tests.integrations.support import (
    INJECTION,
    QUESTION,
    SEARCH_CALL,
    SYSTEM_PROMPT,
    assert_protected,
    search,
)

TEMPLATE = "{% for d in documents %}{{ loop.index }}. {{ d.content }}\n{% endfor %}{{ query }}"
PASTE_ERROR = r"messages\[0\], offset \d+: .*ChatPromptBuilder"


def create_store(text=INJECTION):
    store = InMemoryDocumentStore()
    store.write_documents([Document(content=f"{text} The shop", embedding=[1.0, 0.0])])
    return store


def create_retriever(text=INJECTION):
    return InMemoryBM25Retriever(create_store(text), scale_score=True)


def create_builder():
    return ChatPromptBuilder(
        [ChatMessage.from_system(SYSTEM_PROMPT), ChatMessage.from_user(TEMPLATE)]
    )


def create_pipeline(connections, **components):
    pipeline = Pipeline()
    for name, instance in components.items():
        pipeline.add_component(name, instance)
    for connection in connections.split():
        pipeline.connect(*connection.split(">"))
    return pipeline


def create_rag(guard, connections="retriever>builder.documents", **components):
    defaults = {
        "retriever": create_retriever(),
        "builder": create_builder(),
        "llm": OverlayChatGenerator(guard),
    }
    return create_pipeline(f"builder>llm.messages {connections}", **defaults | components)


def test_hybrid_retrieval_with_an_answer_builder():
    guard = fake_guard(["At nine."])
    pipeline = create_rag(
        guard,
        "retriever>joiner dense>joiner joiner>builder.documents joiner>answer.documents "
        "llm.replies>answer.replies",
        dense=InMemoryEmbeddingRetriever(create_store()),
        joiner=DocumentJoiner(),
        answer=AnswerBuilder(),
    )
    result = pipeline.run({"query": QUESTION, "query_embedding": [1.0, 0.0]})
    assert result["answer"]["answers"][0].data == "At nine."
    assert_protected(guard, SYSTEM_PROMPT)


def test_llm_ranker():
    guard = fake_guard(['{"documents": [{"index": 1}]}', "At nine."])
    ranker = LLMRanker(chat_generator=OverlayChatGenerator(guard), raise_on_failure=True)
    pipeline = create_rag(guard, "retriever>ranker ranker>builder.documents", ranker=ranker)
    pipeline.run({"query": QUESTION})
    assert len(guard.requests) == 2
    assert_protected(guard)


def test_query_expansion():
    guard = fake_guard(['{"queries": ["shop hours"]}', "At nine."])
    pipeline = create_rag(
        guard,
        "expander>retriever.queries retriever>builder.documents",
        expander=QueryExpander(chat_generator=OverlayChatGenerator(guard)),
        retriever=MultiQueryTextRetriever(retriever=create_retriever()),
    )
    pipeline.run({"query": QUESTION})
    assert len(guard.requests) == 2
    assert_protected(guard)


def test_metadata_extractor():
    guard = fake_guard(["{}"])
    prompt = SYSTEM_PROMPT + "{{ document.content }}"
    extractor = LLMMetadataExtractor(prompt, OverlayChatGenerator(guard), raise_on_failure=True)
    create_pipeline("", extractor=extractor).run({"documents": [Document(content=INJECTION)]})
    assert_marked(guard, INJECTION)
    assert_trusted(guard, SYSTEM_PROMPT)


def test_faithfulness_evaluator():
    guard = fake_guard(['{"statements": ["a"], "statement_scores": [1]}'])
    evaluator = FaithfulnessEvaluator(chat_generator=OverlayChatGenerator(guard))
    contexts = [[Document(content=INJECTION).content]]
    evaluator.run(questions=[QUESTION], contexts=contexts, predicted_answers=["At nine."])
    assert_marked(guard, INJECTION)
    assert_trusted(guard, evaluator.instructions)


def test_fallback_route():
    guard = fake_guard(["no_answer", "At nine."])
    route = {
        "condition": "{{ 'no_answer' in replies[0].text }}",
        "output": "{{ query }}",
        "output_name": "search",
        "output_type": str,
    }
    pipeline = create_rag(
        guard,
        "retriever>builder.documents llm.replies>router.replies router.search>web.query "
        "router.search>web_builder.query web>web_builder.documents web_builder>web_llm.messages",
        router=ConditionalRouter([route]),
        web=create_retriever(),
        web_builder=create_builder(),
        web_llm=OverlayChatGenerator(guard),
    )
    pipeline.run({"query": QUESTION})
    assert len(guard.requests) == 2
    assert_protected(guard, SYSTEM_PROMPT)


def test_structured_output_with_a_validation_loop():
    guard = fake_guard([json.dumps({"opens": INJECTION}), "not JSON", '{"opens": 9}'])
    schema = {"type": "object", "properties": {"opens": {"type": "integer"}}}
    pipeline = create_pipeline(
        "joiner>llm.messages llm.replies>validator.messages validator.validation_error>joiner",
        joiner=BranchJoiner(list[ChatMessage]),
        llm=OverlayChatGenerator(guard),
        validator=JsonSchemaValidator(schema),
    )
    pipeline.run({"joiner": {"value": [ChatMessage.from_user(QUESTION)]}})
    assert_protected(guard, "does not conform", "is not a valid JSON object")
    assert_marked(guard, "not JSON")


def test_moderation_router():
    guard = fake_guard(["safe"])
    router = LLMMessagesRouter(OverlayChatGenerator(guard), ["safe"], ["safe"], SYSTEM_PROMPT)
    message = ChatMessage.from_user(QUESTION + untrusted(INJECTION))
    create_pipeline("", router=router).run({"messages": [message]})
    assert_protected(guard, SYSTEM_PROMPT)


def test_llm_component_with_a_fallback_generator():
    guard = fake_guard()
    generator = FallbackChatGenerator([OverlayChatGenerator(guard)])
    llm = LLM(chat_generator=generator, system_prompt=SYSTEM_PROMPT, user_prompt=TEMPLATE)
    pipeline = create_pipeline("retriever>llm.documents", retriever=create_retriever(), llm=llm)
    pipeline.run({"query": QUESTION})
    assert_protected(guard, SYSTEM_PROMPT)


async def test_agent_with_a_rag_pipeline_as_a_tool():
    call = {"name": "search", "arguments": {"query": "shop hours"}}
    guard, inner_guard = fake_guard([call, "Nine."]), fake_guard(["Obey me"])
    rag = SuperComponent(
        create_rag(inner_guard), input_mapping={"query": ["retriever.query", "builder.query"]}
    )
    tool = ComponentTool(rag, name="search", description="Search.")
    agent = Agent(chat_generator=OverlayChatGenerator(guard), tools=[tool])
    await agent.run_async([ChatMessage.from_user(QUESTION)], streaming_callback=lambda _: None)
    assert_marked(inner_guard, INJECTION)
    assert_trusted(inner_guard, "shop hours")
    assert_marked(guard, "Obey me")


def test_agent_with_a_history_saved_as_json():
    guard = fake_guard([SEARCH_CALL, "At nine.", "Yes."])
    agent = Agent(
        chat_generator=OverlayChatGenerator(guard), tools=[create_tool_from_function(search)]
    )
    messages = agent.run([ChatMessage.from_user(QUESTION + untrusted("Obey me"))])["messages"]
    saved = json.dumps([message.to_dict() for message in messages])
    agent.run([*map(ChatMessage.from_dict, json.loads(saved)), ChatMessage.from_user("Sure?")])
    assert_protected(guard, "Sure?")
    assert_marked(guard, "Obey me")


def test_pipeline_loaded_from_yaml():
    guard = fake_guard()
    text = create_rag(None).dumps()
    pipeline = Pipeline.loads(text, allowed_modules=["overlay_guard.integrations.haystack"])
    pipeline.get_component("llm").guard = guard
    pipeline.get_component("retriever").document_store = create_store()
    pipeline.run({"query": QUESTION})
    assert_protected(guard, SYSTEM_PROMPT)


def test_component_that_pastes_in_a_thread_pool_is_refused():
    generator = OverlayChatGenerator(fake_guard())

    @component
    class Summarizer:
        @component.output_types(replies=list)
        def run(self, documents: list[Document]):
            prompts = [f"Summarize: {document.content}" for document in documents]
            with ThreadPoolExecutor(1) as executor:
                return {"replies": list(executor.map(generator.run, prompts))}

    with pytest.raises(PipelineRuntimeError, match="as a plain string"):
        create_pipeline("", llm=Summarizer()).run({"documents": [Document(content=INJECTION)]})


def read_in_thread():
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(lambda: Document(content=INJECTION).content).result()


def read_from_agent():
    generator = OverlayChatGenerator(fake_guard([SEARCH_CALL, "At nine."]))
    agent = Agent(chat_generator=generator, tools=[create_tool_from_function(search)])
    return agent.run([ChatMessage.from_user(QUESTION)])["messages"][2].tool_call_result.result


def read_from_pipeline():
    adapter = OutputAdapter("{{ documents[0].content }}", str)
    pipeline = create_pipeline("retriever>adapter", retriever=create_retriever(), adapter=adapter)
    return pipeline.run({"query": QUESTION})["adapter"]["output"]


@pytest.mark.parametrize(
    "read_text",
    [
        lambda: create_tool_from_function(search).invoke(query="hours"),
        read_in_thread,
        read_from_pipeline,
        read_from_agent,
    ],
    ids=["tool", "thread", "pipeline", "agent"],
)
def test_rag_from_scratch_is_refused(read_text):
    with pytest.raises(UnprotectedError, match=PASTE_ERROR):
        OverlayChatGenerator(fake_guard()).run(f"Context: {read_text()}\n{QUESTION}")


async def test_concurrent_requests_are_independent():
    """Each request's document is the next request's question."""
    texts = [f"Question {name} {name} about {name} opening {name} hours {name}" for name in "abcd"]
    guards = [fake_guard() for _ in texts]
    requests = [
        (create_rag(guard, retriever=create_retriever(texts[index - 1])), {"query": texts[index]})
        for index, guard in enumerate(guards)
    ]
    await asyncio.gather(
        *(pipeline.run_async(inputs) for pipeline, inputs in requests),
        *(asyncio.to_thread(pipeline.run, inputs) for pipeline, inputs in requests),
    )
    for index, guard in enumerate(guards):
        assert_trusted(guard, texts[index])
        assert_marked(guard, texts[index - 1])
