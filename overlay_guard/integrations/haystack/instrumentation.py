"""Wrappers that record where the text in a Haystack prompt comes from. They change no text."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import aclosing
from copy import copy
from functools import cache
from string import Formatter
from string.templatelib import Template
from typing import Any

from haystack import Document, Pipeline
from haystack.components.agents import Agent
from haystack.components.builders import ChatPromptBuilder, PromptBuilder
from haystack.components.routers import LLMMessagesRouter
from haystack.components.validators import JsonSchemaValidator
from haystack.dataclasses import ChatMessage, ToolCallResult
from haystack.hooks.compaction.summarization import SummarizationCompactor
from haystack.tools.tool import Tool

from overlay_guard.integrations.haystack.messages import replace_texts, restore_labels, store_labels
from overlay_guard.integrations.haystack.templates import TemplateLabeler
from overlay_guard.integrations.tagged_string import (
    LABELS_KEY,
    STORES_LABELS,
    TaggedString,
    get_parts,
    mark_string,
)
from overlay_guard.integrations.tagging import (
    CURRENT_RUN,
    UNLOCATED_SOURCE,
    ObservedField,
    Run,
    instrument_thread_pools,
    record_fetched_text,
    wrap_method,
)
from overlay_guard.integrations.text_index import iterate_leaves, join_text
from overlay_guard.messages.conversation import ASSISTANT_SOURCE
from overlay_guard.spans import NX, Part, Span

_DOCUMENT_ACCESSORS = ("__repr__", "to_dict", "asdict", "_asdict_inner")
_INVALID_JSON_PREFIX = "The message '"


@cache
def instrument_haystack() -> None:
    """Install the wrappers, once for each process."""
    wrap_method(ChatPromptBuilder, "run", _run_chat_builder)
    wrap_method(PromptBuilder, "run", _run_text_builder)
    wrap_method(Pipeline, "run", _run_outermost)
    wrap_method(Pipeline, "run_async_generator", _stream_outermost)
    wrap_method(Agent, "run", _run_outermost)
    wrap_method(Agent, "run_async", _await_outermost)
    wrap_method(SummarizationCompactor, "_prompt", _create_summary_prompt)
    wrap_method(JsonSchemaValidator, "run", _run_validator)
    wrap_method(JsonSchemaValidator, "_construct_error_recovery_message", _format_schema_error)
    for name in ("run", "run_async"):
        wrap_method(LLMMessagesRouter, name, _run_router)
    wrap_method(Tool, "invoke", _invoke_tool)
    wrap_method(Tool, "invoke_async", _await_tool)
    wrap_method(ChatMessage, "to_dict", _serialize_message)
    from_dict = vars(ChatMessage)["from_dict"].__func__

    def deserialize_message(cls: type[ChatMessage], data: dict[str, Any]) -> ChatMessage:
        return restore_labels(from_dict(cls, data))

    ChatMessage.from_dict = classmethod(deserialize_message)  # type: ignore[method-assign,assignment]
    ObservedField(Document, "content", "haystack", _DOCUMENT_ACCESSORS, _get_source_outside_run)
    ObservedField(ToolCallResult, "result", "haystack", (), _get_source_outside_run)
    instrument_thread_pools()


def _serialize_message(to_dict: Callable[..., Any], message: ChatMessage) -> Any:
    if STORES_LABELS.is_set() or not all(isinstance(text, str) for text in message.texts):
        return to_dict(store_labels(message))
    texts = (join_text(get_parts(text)) for text in message.texts)
    return to_dict(replace_texts(message, texts, message.meta))


def _get_source_outside_run(item: Document | ToolCallResult) -> str | None:
    """Inside a run no plain string is trusted, so text that is read there needs no record."""
    if CURRENT_RUN.get():
        return None
    return _get_source(item) if isinstance(item, Document) else item.origin.tool_name


def _record_results(results: Any, source: str, run: Run | None = None) -> Any:
    """Record the untrusted strings in `results`, if they are returned to the app's code."""
    if CURRENT_RUN.get() is None:
        trusted_texts, texts = run.trusted_texts if run else set(), list[str]()
        for leaf in iterate_leaves(results):
            for text in leaf.texts if isinstance(leaf, ChatMessage) else [leaf]:
                if isinstance(text, TaggedString):
                    texts += [part.text for part in text.parts if part.overlays]
                elif text is leaf and isinstance(text, str) and text not in trusted_texts:
                    texts.append(text)
        if texts:
            record_fetched_text([(text, source) for text in texts], trusted_texts)
    return results


def _invoke_tool(invoke: Callable[..., Any], tool: Tool, /, **arguments: Any) -> Any:
    return _record_results(invoke(tool, **arguments), tool.name)


async def _await_tool(invoke: Callable[..., Any], tool: Tool, /, **arguments: Any) -> Any:
    return _record_results(await invoke(tool, **arguments), tool.name)


def _run_router(run: Callable[..., Any], router: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (current_run := CURRENT_RUN.get()) and router._system_prompt:
        current_run.trusted_texts.add(router._system_prompt)
    return run(router, *args, **kwargs)


def _run_validator(
    run: Callable[..., Any], validator: object, messages: list[ChatMessage], *args: Any, **kw: Any
) -> Any:
    """Mark the answer that the error for invalid JSON quotes."""
    result = run(validator, messages, *args, **kw)
    for index, error in enumerate(result.get("validation_error", ())):
        if error.text.startswith(quote := f"{_INVALID_JSON_PREFIX}{messages[-1].text}"):
            text = mark_string(error.text, ASSISTANT_SOURCE, len(_INVALID_JSON_PREFIX), len(quote))
            result["validation_error"][index] = replace_texts(error, [text], error.meta)
    return result


def _format_schema_error(
    format_error: Callable[..., str], validator: Any, template: str, *args: Any, **kwargs: Any
) -> str:
    """Mark each field of the error template, except those that come from the schema."""
    text = format_error(validator, template, *args, **kwargs)
    own_templates = (validator.error_template, validator.default_error_template)
    if template not in own_templates and not _is_trusted_template(template):
        return text
    parts = []
    for literal, name, spec, conversion in Formatter().parse(template):
        parts.append(Part(literal))
        if name is not None:
            field = f"{{{name}{'!' + conversion if conversion else ''}:{spec}}}"
            value = format_error(validator, field, *args, **kwargs)
            parts.append(Part(value) if "schema" in name else Part(value, (NX,), ASSISTANT_SOURCE))
    return TaggedString(Span(parts)) if join_text(parts) == text else text


def _get_source(document: Document) -> str:
    meta = document.meta
    return str(meta.get("source") or meta.get("file_path") or meta.get("url") or document.id)


def _create_summary_prompt(
    create_prompt: Callable[..., Any], *args: Any, **kwargs: Any
) -> list[ChatMessage]:
    instruction, transcript = create_prompt(*args, **kwargs)
    return [
        ChatMessage.from_system(TaggedString(instruction.text)),
        ChatMessage.from_user(mark_string(transcript.text, "conversation")),
    ]


def _iterate_caller_texts(inputs: Mapping[str, Any]) -> Iterator[object]:
    """Yield string inputs and messages. Strings inside other lists and objects count as data."""
    for name, value in inputs.items():
        if name == "template_variables" and isinstance(value, Mapping):
            yield from _iterate_caller_texts(value)
        yield value
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, ChatMessage) and item.role.value in ("system", "user"):
                yield from () if LABELS_KEY in item.meta else item.texts


def _create_run(instance: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
    if run := CURRENT_RUN.get():
        return run
    if not isinstance(instance, Pipeline):
        return Run(_iterate_caller_texts({"": args[0] if args else None} | kwargs))
    data = (args[0] if args else kwargs.get("data")) or {}
    groups = [v for name, v in data.items() if name in instance.graph and isinstance(v, Mapping)]
    return Run(text for inputs in (data, *groups) for text in _iterate_caller_texts(inputs))


def _run_outermost(call: Callable[..., Any], instance: object, /, *args: Any, **kwargs: Any) -> Any:
    with CURRENT_RUN.set(run := _create_run(instance, args, kwargs)):
        results = call(instance, *args, **kwargs)
    return _record_results(results, "pipeline", run) if isinstance(instance, Pipeline) else results


async def _await_outermost(
    run: Callable[..., Any], instance: object, /, *args: Any, **kwargs: Any
) -> Any:
    with CURRENT_RUN.set(_create_run(instance, args, kwargs)):
        return await run(instance, *args, **kwargs)


async def _stream_outermost(
    stream: Callable[..., AsyncGenerator[Any]], instance: object, /, *args: Any, **kwargs: Any
) -> AsyncGenerator[Any]:
    run = _create_run(instance, args, kwargs)
    async with aclosing(stream(instance, *args, **kwargs)) as outputs:
        while True:
            with CURRENT_RUN.set(run):  # The consumer shares this context, and is outside the run.
                output = await anext(outputs, None)
            if output is None:
                return
            yield _record_results(output, "pipeline", run)


def _convert_tags(value: Any) -> Any:
    """Return `value` in a form whose tags survive Jinja and Haystack's JSON encoding."""
    if isinstance(value, Span | Template):
        STORES_LABELS.set()
        return TaggedString(value)
    if isinstance(value, ChatMessage):
        return store_labels(value)
    if isinstance(value, list) and value and isinstance(value[0], ChatMessage):
        return [_convert_tags(item) for item in value]
    return value


def _create_labeler(builder: Any, variables: Mapping[str, Any]) -> TemplateLabeler:
    run = CURRENT_RUN.get() or Run(_iterate_caller_texts(variables))
    documents = (item for item in iterate_leaves(variables) if isinstance(item, Document))
    sources = {vars(document)["content"]: _get_source(document) for document in documents}
    if CURRENT_RUN.get() is None:  # The app receives the prompt, and may drop its labels.
        record_fetched_text(sources.items(), run.trusted_texts)
    return TemplateLabeler(builder._env, variables, run.trusted_texts, sources)


def _is_trusted_template(template: str | list[ChatMessage] | None) -> bool:
    """Return False for a template that another component made, since it may contain documents."""
    if (run := CURRENT_RUN.get()) is None or template is None:
        return True
    return run.trusted_texts.issuperset(
        text for text in _iterate_caller_texts({"": template}) if isinstance(text, str)
    )


def _run_text_builder(
    run: Callable[..., Any],
    builder: PromptBuilder,
    /,
    template: str | None = None,
    template_variables: dict[str, Any] | None = None,
    **kwargs: Any,
) -> dict[str, str]:
    variables = {k: _convert_tags(v) for k, v in (kwargs | (template_variables or {})).items()}
    text = run(builder, template, variables)["prompt"]
    if template != builder._template_string and not _is_trusted_template(template):
        return {"prompt": mark_string(text, UNLOCATED_SOURCE)}
    labeler = _create_labeler(builder, variables)
    try:
        source = builder._template_string if template is None else template
        delimited = labeler.from_string(source).render(variables)
    except Exception:  # The prompt is then refused, but only by OverlayChatGenerator.
        delimited = ""
    return {"prompt": TaggedString(Span(labeler.label_text(text, delimited) or get_parts(text)))}


def _run_chat_builder(
    run: Callable[..., Any],
    builder: ChatPromptBuilder,
    /,
    template: str | list[ChatMessage] | None = None,
    template_variables: dict[str, Any] | None = None,
    **kwargs: Any,
) -> dict[str, list[ChatMessage]]:
    variables = {k: _convert_tags(v) for k, v in (kwargs | (template_variables or {})).items()}
    is_trusted = _is_trusted_template(template)
    template = _convert_tags(builder.template if template is None else template)
    messages = list(map(restore_labels, run(builder, template, variables)["prompt"]))
    if not is_trusted:
        return {"prompt": messages}
    labeler, delimited_builder = _create_labeler(builder, variables), copy(builder)
    delimited_builder._env = labeler  # type: ignore[assignment]
    try:
        delimited = [item.texts for item in run(delimited_builder, template, variables)["prompt"]]
    except Exception:  # The prompt is then refused, but only by OverlayChatGenerator.
        delimited = []
    if list(map(len, delimited)) != [len(message.texts) for message in messages]:
        delimited = [[""] * len(message.texts) for message in messages]
    for index, (message, texts) in enumerate(zip(messages, delimited, strict=True)):
        labels = list(map(labeler.label_text, message.texts, texts))
        is_labeled = any(isinstance(text, TaggedString) for text in message.texts)
        if not is_labeled and LABELS_KEY not in message.meta and any(labels):
            parts = [p or get_parts(text) for p, text in zip(labels, message.texts, strict=True)]
            tagged = (TaggedString(Span(item)) for item in parts)
            messages[index] = replace_texts(message, tagged, message.meta)
    return {"prompt": messages}
