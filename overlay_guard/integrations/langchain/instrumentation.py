"""Wrappers on LangChain's classes, for the events that LangChain reports to no callback.

They record where text comes from and leave results unchanged. There are two exceptions: messages
accept spans and template strings, and a guard with `model=` redirects other chat models.
"""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache, wraps
from string.templatelib import Template
from typing import Any

from langchain_core.document_loaders import BaseLoader
from langchain_core.documents import Document
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.output_parsers import BaseOutputParser
from langchain_core.prompts.string import DEFAULT_FORMATTER_MAPPING
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool
from langchain_core.tools import base as tools_base
from langchain_core.vectorstores import VectorStore
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from overlay_guard.integrations.langchain.callbacks import MODEL_TYPE, get_tool_records
from overlay_guard.integrations.langchain.inputs import add_user_roles
from overlay_guard.integrations.langchain.messages import convert_content, convert_spans_to_blocks
from overlay_guard.integrations.langchain.run_context import (
    FETCHED_DOCUMENTS,
    RunNode,
    find_run,
    iterate_strings,
    iterate_values,
    to_records,
    track_documents,
)
from overlay_guard.integrations.langchain.templates import instrument_formatter
from overlay_guard.integrations.langchain.trust_rules import FORMAT_INSTRUCTIONS
from overlay_guard.integrations.request_scope import (
    RequestScope,
    get_request_scope,
    instrument_threads,
)
from overlay_guard.integrations.text_index import iterate_leaves
from overlay_guard.spans import Span, to_parts

type Method = Callable[..., Any]

_DOCUMENT_READERS = frozenset({"page_content", "__repr_args__", "model_dump"})
_INDEXING_METHODS = {
    prefix + name
    for prefix in ("", "a")
    for name in ("add_documents", "add_texts", "from_documents", "from_texts")
}
_WRAPPED_FLAG = "_overlay_guard_wrapped"


@cache
def instrument_langchain() -> None:
    """Install the wrappers, once per process."""
    instrument_threads()
    for syntax, format_template in DEFAULT_FORMATTER_MAPPING.items():
        DEFAULT_FORMATTER_MAPPING[syntax] = instrument_formatter(format_template, syntax)
    _instrument_methods(
        VectorStore, lambda name: "search" in name or "get_by_ids" in name, _wrap_source
    )
    _instrument_methods(VectorStore, _INDEXING_METHODS.__contains__, _wrap_indexing)
    _instrument_methods(BaseLoader, lambda name: "load" in name, _wrap_source)
    _instrument_methods(
        BaseExampleSelector, lambda name: name.endswith("select_examples"), _wrap_source
    )
    _instrument_methods(BaseStore, {"search", "asearch"}.__contains__, _wrap_source)
    _instrument_methods(BaseRetriever, "ainvoke".__eq__, _wrap_async_run)
    _instrument_methods(BaseTool, "ainvoke".__eq__, _wrap_async_run)
    _instrument_methods(
        BaseOutputParser, "get_format_instructions".__eq__, _wrap_format_instructions
    )
    for name in ("invoke", "ainvoke", "stream", "astream"):
        setattr(BaseChatModel, name, _wrap_model_method(getattr(BaseChatModel, name)))
    for name in ("stream", "astream"):
        setattr(Pregel, name, _wrap_graph_stream(getattr(Pregel, name)))
    BaseMessage.__init__ = _wrap_message_init(BaseMessage.__init__)  # type: ignore[method-assign]
    Document.__getattribute__ = _get_document_attribute  # type: ignore[method-assign,assignment]
    if format_output := getattr(tools_base, "_format_output", None):
        vars(tools_base)["_format_output"] = _wrap_tool_output(format_output)


def _instrument_methods(
    base: type, is_target: Callable[[str], bool], wrap: Callable[[Method], Method]
) -> None:
    """Wrap the public methods that `is_target` selects, in every present and future subclass."""

    def wrap_methods(cls: type) -> None:
        for name, attribute in list(vars(cls).items()):
            is_classmethod = isinstance(attribute, classmethod) and wrap is _wrap_indexing
            method = attribute.__func__ if is_classmethod else attribute
            is_public_method = inspect.isfunction(method) and not name.startswith("_")
            if is_public_method and is_target(name) and not hasattr(method, _WRAPPED_FLAG):
                wrapper = wrap(method)
                setattr(wrapper, _WRAPPED_FLAG, True)
                if inspect.iscoroutinefunction(method):
                    inspect.markcoroutinefunction(wrapper)
                setattr(cls, name, classmethod(wrapper) if is_classmethod else wrapper)

    pending = [base]
    for cls in pending:
        wrap_methods(cls)
        pending += type.__subclasses__(cls)
    own_hook = vars(base).get("__init_subclass__")

    def init_subclass(cls: type, /, **kwargs: Any) -> None:
        if own_hook:
            own_hook.__func__(cls, **kwargs)
        else:
            super(base, cls).__init_subclass__(**kwargs)  # type: ignore[arg-type]
        wrap_methods(cls)

    base.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]


def _wrap_source(method: Method) -> Method:
    """Record what `method` returns, whether directly, as an awaitable or as an iterator."""

    @wraps(method)
    def call_and_record(self: object, *args: Any, **kwargs: Any) -> Any:
        # Resolved now, because an awaitable may run in another task.
        target = find_run() or get_request_scope()
        queries = [item for item in (*args, *kwargs.values()) if isinstance(item, str | dict)]

        def record(result: Any) -> Any:
            _record_result(target, result, self, queries)
            return result

        async def record_awaitable(awaitable: Awaitable[Any]) -> Any:
            return record(await awaitable)

        async def record_async_items(items: AsyncIterator[Any]) -> AsyncIterator[Any]:
            async for item in items:
                yield record(item)

        result = method(self, *args, **kwargs)
        if inspect.iscoroutine(result):
            return record_awaitable(result)
        if inspect.isasyncgen(result):
            return record_async_items(result)
        is_lazy = isinstance(result, Iterator) and method.__name__ == "lazy_load"
        return (record(item) for item in result) if is_lazy else record(result)

    return call_and_record


def _record_result(
    target: RunNode | RequestScope, result: Any, source: object, queries: Any
) -> None:
    if isinstance(result, list) and result and hasattr(result[0], "namespace"):
        result = [item.value for item in result]  # The items of a LangGraph store.
    records = get_tool_records(result, type(source).__name__)
    track_documents(item for item in iterate_values(result) if isinstance(item, Document))
    if isinstance(target, RunNode):
        target.state.queries.update(query for query in queries if isinstance(query, str))
        target.add_fetched(records)
    elif records:
        target.add(records, iterate_strings(queries), isinstance(source, BaseLoader))


def _wrap_async_run(method: Method) -> Method:
    """Record an outermost async run in its caller's request, even under `asyncio.gather`."""
    recorded = _wrap_source(method)

    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        config = kwargs.get("config", args[2] if len(args) > 2 else None) or {}
        is_nested = find_run() or getattr(config.get("callbacks"), "parent_run_id", None)
        return (method if is_nested else recorded)(*args, **kwargs)

    return call


def _wrap_indexing(method: Method) -> Method:
    """Forget what a loader returned once it is indexed: it was not fetched for a prompt."""

    @wraps(method)
    def call_and_clear(*args: Any, **kwargs: Any) -> Any:
        async def clear_after(awaitable: Awaitable[Any]) -> Any:
            result = await awaitable
            scope.remove_loaded()
            return result

        scope = get_request_scope()
        result = method(*args, **kwargs)
        if inspect.iscoroutine(result):
            return clear_after(result)
        scope.remove_loaded()
        return result

    return call_and_clear


def _get_document_attribute(document: Document, name: str) -> Any:
    """Add a fetched document to the request that reads it, whichever thread fetched it."""
    if name in _DOCUMENT_READERS and id(document) in FETCHED_DOCUMENTS:
        if (node := find_run()) is None:
            get_request_scope().extend(to_records(document))
        elif vars(document)["page_content"] not in node.state.external.records:
            node.add_fetched(to_records(document))
    return object.__getattribute__(document, name)


def _wrap_format_instructions(method: Method) -> Method:
    @wraps(method)
    def call_and_register(*args: Any, **kwargs: Any) -> Any:
        if isinstance(text := method(*args, **kwargs), str):
            FORMAT_INSTRUCTIONS.add(text.strip())
        return text

    return call_and_register


def _wrap_model_method(method: Method) -> Method:
    """Redirect a model that `model=` could not replace in advance, such as one in a graph."""

    @wraps(method)
    def call_or_redirect(self: BaseChatModel, *args: Any, **kwargs: Any) -> Any:
        node = find_run() if self._llm_type != MODEL_TYPE else None
        for registry in node.registry.iterate_lineage() if node and node.registry else ():
            if model := registry.config.model:
                return getattr(model, method.__name__)(*args, **kwargs)
        return method(self, *args, **kwargs)

    if inspect.iscoroutinefunction(method):
        inspect.markcoroutinefunction(call_or_redirect)
    return call_or_redirect


def _wrap_message_init(initialize: Method) -> Method:
    @wraps(initialize)
    def convert_and_initialize(
        self: BaseMessage, content: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        is_plain = isinstance(content, str | None)
        initialize(self, content if is_plain else convert_content(content), *args, **kwargs)

    return convert_and_initialize


def _wrap_graph_stream(stream: Method) -> Method:
    """Convert the spans in a graph's input messages, which a checkpointer cannot serialize."""

    @wraps(stream)
    def convert_and_stream(self: object, input: Any, *args: Any, **kwargs: Any) -> Any:
        messages = input.get("messages") if isinstance(input, dict) else None
        if any(isinstance(leaf, Span | Template) for leaf in iterate_leaves(messages)):
            messages = add_user_roles(messages)
            items = messages if isinstance(messages, list) else [messages]
            input = {**input, "messages": [*map(convert_spans_to_blocks, items)]}
        return stream(self, input, *args, **kwargs)

    return convert_and_stream


def _wrap_tool_output(format_output: Method) -> Method:
    """Let a tool return a template string, which LangChain would otherwise print."""

    @wraps(format_output)
    def convert_and_format(content: Any, *args: Any, **kwargs: Any) -> Any:
        converted = Span(to_parts(content)) if isinstance(content, Template) else content
        return format_output(converted, *args, **kwargs)

    return convert_and_format
