"""Tracking of LlamaIndex runs, and marks on the untrusted text that it puts in trusted roles."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cache
from inspect import BoundArguments, Parameter
from typing import Any

from llama_index.core.agent import utils as agent_utils
from llama_index.core.agent.react.formatter import ReActChatFormatter
from llama_index.core.agent.workflow import (
    AgentInput,
    AgentWorkflow,
    BaseWorkflowAgent,
    CodeActAgent,
    ReActAgent,
)
from llama_index.core.base.base_query_engine import BaseQueryEngine
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.base.base_selector import BaseSelector
from llama_index.core.base.llms.types import ChatMessage, TextBlock
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.instrumentation.span_handlers import NullSpanHandler
from llama_index.core.llms import LLM
from llama_index.core.memory import ChatSummaryMemoryBuffer, Memory, SimpleComposableMemory
from llama_index.core.memory.simple_composable_memory import (
    DEFAULT_INTRO_HISTORY_MESSAGE,
    DEFAULT_OUTRO_HISTORY_MESSAGE,
)
from llama_index.core.postprocessor.rankGPT_rerank import RankGPTRerank
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.question_gen import llm_generators
from llama_index.core.response_synthesizers import BaseSynthesizer
from llama_index.core.schema import (
    BaseNode,
    MediaResource,
    Node,
    NodeWithScore,
    QueryBundle,
    TextNode,
)
from llama_index.core.selectors import llm_selectors, pydantic_selectors
from llama_index.core.tools import BaseTool, ToolMetadata, ToolOutput
from llama_index.core.workflow import Workflow
from llama_index_instrumentation import get_dispatcher

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.llama_index.llm import OverlayLLM, is_mcp_tool
from overlay_guard.integrations.llama_index.templates import (
    PACKAGE,
    get_text_blocks,
    instrument_templates,
)
from overlay_guard.integrations.request_scope import RequestScope
from overlay_guard.integrations.tagged_string import (
    TaggedString,
    has_marks,
    mark_string,
)
from overlay_guard.integrations.tagging import (
    CURRENT_RUN,
    WORKFLOW_SCOPE,
    ObservedField,
    Run,
    audit_refusals,
    instrument_thread_pools,
    is_called_by_app,
    record_fetched_text,
    require_attribute,
    wrap_method,
)
from overlay_guard.integrations.text_index import QUOTE_WORD_COUNT, iterate_leaves
from overlay_guard.messages.conversation import ASSISTANT_SOURCE
from overlay_guard.spans import NX, Part, Span

_COMPONENT_TYPES = (
    *(BaseChatEngine, BaseNodePostprocessor, BaseQueryEngine, BaseRetriever),
    *(BaseSelector, BaseSynthesizer, BaseTool),
)
_QUERY_PARAMETERS = ("str_or_query_bundle", "query", "query_bundle", "query_str", "message")
"""The names that LlamaIndex's own method signatures give to the request."""
_NODE_ACCESSORS = (
    *("call_wrapper", "text", "get_text", "get_content", "dict", "json", "to_dict", "to_json"),
    *("__str__", "__repr__", "__repr_str__", "<genexpr>"),
)
_PARSE_ERROR = re.compile(r"^Error while parsing the output: (.*)\n\nThe output should", re.DOTALL)

type _OpenSpan = tuple[str, object, Run | None, _OpenSpan | None]
"""A component's span id, the component, the enclosing run and the enclosing span."""

_OPEN_SPAN = ContextVar[_OpenSpan | None]("overlay_guard_llama_index_span", default=None)


class RunTracker(NullSpanHandler):
    """Starts a `Run` at the outermost component, and records what is returned to the app's code."""

    def span_enter(
        self, id_: str, bound_args: BoundArguments, instance: Any = None, *_: Any, **__: Any
    ) -> None:
        if isinstance(instance, _COMPONENT_TYPES):
            # A model chooses a tool's arguments, so they are not the caller's text.
            texts = [] if isinstance(instance, BaseTool) else _get_caller_texts(bound_args)
        elif isinstance(event := bound_args.arguments.get("ev"), AgentInput):
            messages = [message for message in event.input if message.role == "user"]
            texts = [block.text for message in messages for block in get_text_blocks(message)]
        else:
            return
        enclosing_run = CURRENT_RUN.get()
        _OPEN_SPAN.set((id_, instance, enclosing_run, _OPEN_SPAN.get()))
        CURRENT_RUN.set(run := enclosing_run or Run(texts))
        if _may_paste_nodes(instance):
            nodes = [item.node for item in bound_args.arguments.get("nodes") or ()]
            chunks = [(text, "node") for text in bound_args.arguments.get("text_chunks") or ()]
            if fetched := _get_node_texts(nodes) + chunks:
                record_fetched_text(fetched, run.trusted_texts.intersection(texts))

    def span_exit(  # type: ignore[override]
        self, id_: str, bound_args: BoundArguments, result: Any = None, **_: Any
    ) -> None:
        span, run = _OPEN_SPAN.get(), CURRENT_RUN.get()
        if span is None or span[0] != id_:
            return
        _id, instance, enclosing_run, parent = span
        _OPEN_SPAN.set(parent)
        CURRENT_RUN.set(enclosing_run)
        if parent and _is_library_component(parent[1]):
            return
        if isinstance(result, ToolOutput):
            record_fetched_text([(result.content, result.tool_name)])
        elif run and isinstance(instance, BaseRetriever) and isinstance(result, list):
            if parent and parent[1] is instance:
                return
            nodes = [item.node for item in result if isinstance(item, NodeWithScore)]
            queries = run.trusted_texts.intersection(_get_caller_texts(bound_args))
            record_fetched_text(_get_node_texts(nodes), queries)

    def span_drop(self, id_: str, bound_args: BoundArguments, *_: Any, **__: Any) -> None:
        self.span_exit(id_, bound_args)


def _get_node_texts(nodes: Iterable[BaseNode]) -> list[tuple[str, str]]:
    """Return the text and the long metadata values of each node, with its id."""
    texts = []
    for node in nodes:
        if "sub_dicts" not in node.metadata:  # `VectorMemory` stores messages, with their roles.
            values = [value for value in iterate_leaves(node.metadata) if isinstance(value, str)]
            passages = [value for value in values if len(value.split()) >= QUOTE_WORD_COUNT]
            texts += [(text, node.node_id) for text in (node.get_content(), *passages)]
    return texts


def _is_library_component(component: object) -> bool:
    return type(component).__module__.startswith(PACKAGE) and not isinstance(component, BaseTool)


def _may_paste_nodes(component: object) -> bool:
    """Return whether `component` receives nodes, and builds prompts in code that is unknown."""
    module = type(component).__module__
    return (
        isinstance(component, BaseNodePostprocessor | BaseSynthesizer)
        and not module.startswith(f"{PACKAGE}.core.")
        and (not module.startswith(PACKAGE) or hasattr(component, "llm"))
    )


def _get_caller_texts(bound_args: BoundArguments) -> list[str]:
    """Return the request, and the extra keyword arguments, which become template values."""
    values: list[object] = []
    for name, value in bound_args.arguments.items():
        if bound_args.signature.parameters[name].kind is Parameter.VAR_KEYWORD:
            values += value.values()
        elif name in _QUERY_PARAMETERS:
            values.append(value.query_str if isinstance(value, QueryBundle) else value)
    return [value for value in values if isinstance(value, str)]


@cache
def instrument_llama_index() -> None:
    """Install the span handler and the wrappers, once for each process."""
    instrument_templates()
    get_dispatcher().add_span_handler(RunTracker())
    instrument_thread_pools()
    require_attribute(LLM, "_extend_messages")  # OverlayLLM overrides it.
    for node_class in (Node, TextNode):
        for name in ("get_content", "model_dump", "model_dump_json", "__repr__"):
            wrap_method(node_class, name, _read_node)
    for text_class in (MediaResource, TextNode):
        ObservedField(text_class, "text", PACKAGE, ("text",), lambda _: "node")
    for name in ("blocks", "raw_output"):
        ObservedField(
            ToolOutput, name, PACKAGE, ("content", "__str__"), lambda item: item.tool_name
        )
    wrap_method(Workflow, "run", _run_workflow)
    wrap_method(llm_generators, "build_tools_text", _format_tool_list)
    for module in (llm_selectors, pydantic_selectors):
        wrap_method(module, "_build_choices_text", _format_tool_list)
    wrap_method(SimpleComposableMemory, "_format_secondary_messages", _format_secondary_memory)
    wrap_method(Memory, "_insert_memory_content", _insert_memory)
    wrap_method(ChatSummaryMemoryBuffer, "_get_prompt_to_summarize", _format_transcript)
    wrap_method(ChatSummaryMemoryBuffer, "_summarize_oldest_chat_history", _summarize_history)
    wrap_method(RankGPTRerank, "create_permutation_instruction", _create_ranking_prompt)
    wrap_method(agent_utils, "messages_to_xml_format", _format_conversation_as_xml)
    wrap_method(ReActChatFormatter, "format", _format_react_prompt)
    wrap_method(ReActAgent, "take_step", _take_react_step)
    wrap_method(CodeActAgent, "take_step", _take_code_step)


def _read_node(read: Callable[..., Any], node: BaseNode, /, *args: Any, **kwargs: Any) -> Any:
    result = read(node, *args, **kwargs)
    if is_called_by_app(PACKAGE, _NODE_ACCESSORS):
        content = [(result, node.node_id)] if read.__name__ == "get_content" else []
        record_fetched_text(_get_node_texts([node]) + content)
    return result


def _run_workflow(run: Callable[..., Any], workflow: Workflow, /, *args: Any, **kwargs: Any) -> Any:
    """Share what one step reads with the others, each of which runs in its own task."""
    shared = WORKFLOW_SCOPE.get()
    if isinstance(workflow, AgentWorkflow | BaseWorkflowAgent):
        # An agent's tool results are marked, and may repeat the user's message.
        shared = shared and (shared[0], False)
    elif shared is None or not shared[1]:
        shared = RequestScope(workflow, shared[0] if shared else None), True
    with WORKFLOW_SCOPE.set(shared):
        return run(workflow, *args, **kwargs)


def _format_tool_list(format_tools: Callable[..., str], tools: Sequence[ToolMetadata]) -> str:
    """The descriptions that a selector or a question generator lists are tool definitions."""
    text = format_tools(tools)
    return text if any(has_marks(tool.description) for tool in tools) else TaggedString(text)


def _format_secondary_memory(format_messages: Callable[..., str], *args: Any) -> str:
    text = format_messages(*args)
    start = text.index(DEFAULT_INTRO_HISTORY_MESSAGE) + len(DEFAULT_INTRO_HISTORY_MESSAGE)
    return mark_string(text, "memory", start, text.rindex(DEFAULT_OUTRO_HISTORY_MESSAGE))


def _mark_blocks(blocks: Iterable[Any], source: str) -> list[Any]:
    return [
        TextBlock(text=mark_string(block.text, source)) if isinstance(block, TextBlock) else block
        for block in blocks
    ]


def _mark_message(message: ChatMessage, source: str) -> ChatMessage:
    return message.model_copy(update={"blocks": _mark_blocks(message.blocks, source)})


def _mark_substrings(message: ChatMessage, substrings: Iterable[str], source: str) -> ChatMessage:
    """Mark every occurrence of `substrings` in a message that LlamaIndex built with an f-string."""
    pattern = "|".join(map(re.escape, sorted(filter(None, substrings), key=len, reverse=True)))
    if not pattern:
        return message
    segments = enumerate(re.split(f"({pattern})", message.content or ""))
    parts = [Part(text, (NX,), source) if index % 2 else Part(text) for index, text in segments]
    return ChatMessage(TaggedString(Span(parts)), role=message.role)


def _insert_memory(
    insert: Callable[..., Any],
    memory: Memory,
    chat_history: list[ChatMessage],
    memory_content: list[Any],
    chat_message_data: list[ChatMessage],
) -> Any:
    messages = [_mark_message(message, "memory") for message in chat_message_data]
    return insert(memory, chat_history, _mark_blocks(memory_content, "memory"), messages)


def _format_transcript(format_transcript: Callable[..., str], *args: Any) -> TaggedString:
    return mark_string(format_transcript(*args), "memory")


def _summarize_history(
    summarize: Callable[..., ChatMessage], memory: object, messages: list[ChatMessage]
) -> ChatMessage:
    summary = summarize(memory, messages)
    return summary if summary is messages[0] else _mark_message(summary, "memory")


def _create_ranking_prompt(
    create_prompt: Callable[..., list[ChatMessage]], *args: Any, **kwargs: Any
) -> list[ChatMessage]:
    """RankGPT writes each node as a user message that starts with its rank in brackets."""
    return [
        _mark_message(message, "node") if (message.content or "").startswith("[") else message
        for message in create_prompt(*args, **kwargs)
    ]


def _format_conversation_as_xml(
    format_conversation: Callable[..., list[ChatMessage]], messages: list[ChatMessage]
) -> list[ChatMessage]:
    """An agent with `output_cls` copies its conversation into all but the last of these blocks."""
    *system_messages, request = format_conversation(messages)
    request.blocks[:-1] = _mark_blocks(request.blocks[:-1], "conversation")
    return [*system_messages, request]


def _format_react_prompt(
    format_prompt: Callable[..., list[ChatMessage]],
    formatter: ReActChatFormatter,
    tools: Sequence[BaseTool],
    chat_history: list[ChatMessage],
    current_reasoning: list[Any] | None = None,
) -> list[ChatMessage]:
    """ReAct writes tool results as user messages, and tool definitions in the system message."""
    header, *messages = format_prompt(formatter, tools, chat_history, current_reasoning)
    metadata = [tool.metadata for tool in tools if is_mcp_tool(tool)]
    definitions = [text for item in metadata for text in (item.description, item.fn_schema_str)]
    steps = [
        message if message.role == "assistant" else _mark_message(message, "observation")
        for message in messages[len(chat_history) :]
    ]
    return [_mark_substrings(header, definitions, "mcp"), *chat_history, *steps]


async def _take_react_step(
    take_step: Callable[..., Any], agent: ReActAgent, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(agent.llm, OverlayLLM) and agent.llm.tool_policy:
        with audit_refusals(agent.llm.guard):
            raise UnprotectedError(
                "ReActAgent parses tool calls from text, where tool_policy cannot check them. "
                "Use FunctionAgent."
            )
    output = await take_step(agent, *args, **kwargs)
    # A parse error is returned to the model as a user message that quotes the model's output.
    for index, message in enumerate(output.retry_messages):
        quoted = _PARSE_ERROR.findall(message.content or "")
        output.retry_messages[index] = _mark_substrings(message, quoted, ASSISTANT_SOURCE)
    return output


async def _take_code_step(
    take_step: Callable[..., Any], agent: CodeActAgent, *args: Any, **kwargs: Any
) -> Any:
    if isinstance(agent.llm, OverlayLLM):
        with audit_refusals(agent.llm.guard):
            raise UnprotectedError(
                "CodeActAgent stores the output of code as user messages, where it would be "
                "trusted. Use FunctionAgent, with a tool that runs the code."
            )
    return await take_step(agent, *args, **kwargs)
