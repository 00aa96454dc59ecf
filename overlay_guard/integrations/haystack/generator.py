"""`OverlayChatGenerator`: a `Guard` as a Haystack chat generator."""

import asyncio
import inspect
import json
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

from haystack import component, default_to_dict
from haystack.core.errors import SerializationError
from haystack.dataclasses import (
    ChatMessage,
    ComponentInfo,
    StreamingCallbackT,
    StreamingChunk,
    ToolCall,
    ToolCallDelta,
    select_streaming_callback,
)
from haystack.tools import (
    ToolsType,
    deserialize_tools_or_toolset_inplace,
    flatten_tools_or_toolsets,
    serialize_tools_or_toolset,
    warm_up_tools,
)
from haystack.tools.tool import Tool
from haystack.utils import deserialize_callable, serialize_callable
from pydantic import BaseModel

from overlay_guard.errors import InputError
from overlay_guard.guard import Guard
from overlay_guard.integrations.haystack.messages import convert_message
from overlay_guard.integrations.tagged_string import (
    STORES_LABELS,
    TAGGED_TYPES,
)
from overlay_guard.integrations.tagging import (
    audit_refusals,
    build_metadata,
    record_outputs,
    validate_messages,
)
from overlay_guard.integrations.text_index import iterate_leaves
from overlay_guard.messages.tools import mark_tool_definition
from overlay_guard.policy import ToolPolicy
from overlay_guard.reply import Chunk, Reply

_PASTE_REMEDY = (
    "Pass the Document objects to a ChatPromptBuilder, or write the message as a template string: "
    "t'{context} {trusted(question)}'."
)
_MCP_PACKAGE = "haystack_integrations.tools.mcp"
_LOADING_LOCK = threading.Lock()


@component
class OverlayChatGenerator:
    """A chat generator that marks documents, tool results and earlier answers.

    Args:
        guard: A guard, or the settings of one that `warm_up` creates: `{"local": {...}}` or
            `{"remote": {...}}`, with the arguments of `Guard.local` or `Guard.remote`. By default
            `Guard.local()`.
        generation_kwargs: Options of `Guard.chat`, such as `max_tokens`.
        tools: The tools that the model may call.
        tool_policy: Checked on every tool call.
        streaming_callback: Called with each chunk of the reply.
        trusted_text: Whole fixed messages that components or hooks write during a run.

    Raises:
        InputError: If `guard` or `trusted_text` is invalid.
    """

    def __init__(
        self,
        guard: Guard | dict[str, dict[str, Any]] | None = None,
        *,
        generation_kwargs: dict[str, Any] | None = None,
        tools: ToolsType | None = None,
        tool_policy: ToolPolicy | None = None,
        streaming_callback: StreamingCallbackT | None = None,
        trusted_text: list[str] | None = None,
    ) -> None:
        guard = {"local": {}} if guard is None else guard
        is_settings = isinstance(guard, dict) and list(guard) in (["local"], ["remote"])
        if not (is_settings or isinstance(guard, Guard)):
            raise InputError(
                "guard must be a Guard, {'local': {...}} or {'remote': {...}}, "
                f"got a {type(guard).__name__}."
            )
        if isinstance(trusted_text, str):
            raise InputError("trusted_text must be a list of strings, got one string.")
        STORES_LABELS.set()
        self.guard = guard
        self.generation_kwargs = generation_kwargs or {}
        self.tools, self.tool_policy = tools, tool_policy
        self.streaming_callback = streaming_callback
        self.trusted_text = list(trusted_text or ())

    def warm_up(self) -> None:
        """Create the guard, if only its settings were given, and warm up the tools."""
        warm_up_tools(self.tools)
        self._load_guard()

    def _load_guard(self) -> Guard:
        if not isinstance(self.guard, Guard):
            with _LOADING_LOCK:
                if not isinstance(self.guard, Guard):
                    ((factory, arguments),) = self.guard.items()
                    self.guard = getattr(Guard, factory)(**arguments)
        assert isinstance(self.guard, Guard)
        return self.guard

    @component.output_types(replies=list[ChatMessage])
    def run(
        self,
        messages: list[ChatMessage] | str,
        streaming_callback: StreamingCallbackT | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        *,
        tools: ToolsType | None = None,
    ) -> dict[str, list[ChatMessage]]:
        """Generate one reply. Its `meta` has `provenance`, `usage` and `withheld_calls`.

        Args:
            messages: The conversation, or the text of one user message.
            streaming_callback: Overrides the component's callback.
            generation_kwargs: Merged into the component's options.
            tools: Overrides the component's tools.

        Raises:
            UnprotectedError: If a message may contain a document that cannot be located.
            OverlayGuardError: If the guard rejects the request or fails.
        """
        guard = self._load_guard()
        conversation, options = self._build_request(guard, messages, generation_kwargs, tools)
        callback = select_streaming_callback(self.streaming_callback, streaming_callback, False)
        if callback is None:
            return _convert_reply(guard.chat(conversation, **options), guard)
        for index, chunk in enumerate(guard.stream(conversation, **options)):
            for converted in self._convert_chunk(chunk, is_first=index == 0):
                callback(converted)
        assert chunk.reply
        return _convert_reply(chunk.reply, guard)

    @component.output_types(replies=list[ChatMessage])
    async def run_async(
        self,
        messages: list[ChatMessage] | str,
        streaming_callback: StreamingCallbackT | None = None,
        generation_kwargs: dict[str, Any] | None = None,
        *,
        tools: ToolsType | None = None,
    ) -> dict[str, list[ChatMessage]]:
        """Like `run`, without blocking the event loop."""
        guard = self.guard
        if not isinstance(guard, Guard):
            guard = await asyncio.to_thread(self._load_guard)
        conversation, options = self._build_request(guard, messages, generation_kwargs, tools)
        callback = select_streaming_callback(self.streaming_callback, streaming_callback, True)
        if callback is None:
            return _convert_reply(await guard.achat(conversation, **options), guard)
        is_first = True
        async for chunk in guard.astream(conversation, **options):
            for converted in self._convert_chunk(chunk, is_first):
                if inspect.isawaitable(result := callback(converted)):
                    await result
            is_first = False
        assert chunk.reply
        return _convert_reply(chunk.reply, guard)

    def _build_request(
        self,
        guard: Guard,
        messages: list[ChatMessage] | str,
        generation_kwargs: dict[str, Any] | None,
        tools: ToolsType | None,
    ) -> tuple[list[dict[str, Any]], Any]:
        if isinstance(messages, (str, *TAGGED_TYPES)):
            messages = [ChatMessage.from_user(messages)]
        with audit_refusals(guard):
            conversation = [
                convert_message(message, index, self.trusted_text)
                for index, message in enumerate(messages)
            ]
            validate_messages(conversation, "haystack", _PASTE_REMEDY)
        selected_tools = flatten_tools_or_toolsets(self.tools if tools is None else tools)
        options = {
            "tools": list(map(_convert_tool, selected_tools)),
            "tool_policy": self.tool_policy,
        }
        return conversation, options | _convert_options(self.generation_kwargs, generation_kwargs)

    def _convert_chunk(self, chunk: Chunk, is_first: bool) -> Iterator[StreamingChunk]:
        info = ComponentInfo.from_component(self)
        if chunk.text:
            yield StreamingChunk(chunk.text, component_info=info, index=0, start=is_first)
        if reply := chunk.reply:
            for index, call in enumerate(reply.tool_calls, start=bool(reply.text)):
                delta = ToolCallDelta(index, call.name, json.dumps(call.arguments), call.id)
                yield StreamingChunk("", {}, info, index, [delta], start=True)
            yield StreamingChunk("", build_metadata(reply), info, finish_reason=reply.finish_reason)

    def to_dict(self) -> dict[str, Any]:
        """Serialize the component. An API key is never written.

        Raises:
            SerializationError: If the guard cannot be created again from its settings.
        """
        policy = self.tool_policy
        return default_to_dict(
            self,
            guard=_serialize_guard(self.guard),
            generation_kwargs=_convert_options(self.generation_kwargs),
            tools=serialize_tools_or_toolset(self.tools),
            tool_policy=policy and policy.to_dict() | {"approve": _serialize_hook(policy.approve)},
            streaming_callback=_serialize_hook(self.streaming_callback),
            trusted_text=self.trusted_text,
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """Create the component from the output of `to_dict`. The model is loaded by `warm_up`."""
        parameters = dict(data.get("init_parameters", {}))
        deserialize_tools_or_toolset_inplace(parameters, key="tools")
        parameters["streaming_callback"] = _deserialize_hook(parameters.get("streaming_callback"))
        if (rules := parameters.get("tool_policy")) is not None:
            rules = dict(rules)
            approve = _deserialize_hook(rules.pop("approve", None))
            parameters["tool_policy"] = replace(ToolPolicy.from_dict(rules), approve=approve)
        if isinstance(settings := parameters.get("guard"), dict):
            parameters["guard"] = {
                factory: arguments | {"on_event": _deserialize_hook(arguments.get("on_event"))}
                for factory, arguments in settings.items()
            }
        return cls(**parameters)


def _serialize_hook(function: Any) -> str | None:
    return serialize_callable(function) if function else None


def _deserialize_hook(name: str | None) -> Any:
    return deserialize_callable(name) if name else None


def _serialize_guard(guard: Guard | dict[str, dict[str, Any]]) -> dict[str, Any]:
    settings = guard.settings if isinstance(guard, Guard) else guard
    if settings is None:
        raise SerializationError(
            "A guard that was built from an engine cannot be serialized. Use Guard.local or "
            "Guard.remote."
        )
    ((factory, arguments),) = settings.items()
    serialized = {k: v for k, v in arguments.items() if k not in ("api_key", "on_event")}
    for name, value in serialized.items():
        is_data = all(isinstance(v, str | int | float | None) for v in iterate_leaves(value))
        if not is_data:
            raise SerializationError(
                f"The guard's {name} is a {type(value).__name__}, which cannot be serialized. "
                "Pass its name or path as a string."
            )
        if value and (name == "headers" or (name == "base_url" and "@" in value)):
            raise SerializationError(
                f"The guard's {name} may contain credentials, so it is not serialized. "
                "Authenticate with OVERLAY_GUARD_API_KEY instead."
            )
    on_event = guard.on_event if isinstance(guard, Guard) else arguments.get("on_event")
    return {factory: json.loads(json.dumps(serialized)) | {"on_event": _serialize_hook(on_event)}}


def _convert_options(
    defaults: dict[str, Any], overrides: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Merge options, and accept the two spellings that `OpenAIChatGenerator` adds."""
    options = defaults | (overrides or {})
    if "max_completion_tokens" in options:
        options["max_tokens"] = options.pop("max_completion_tokens")
    if isinstance(model := options.get("response_format"), type) and issubclass(model, BaseModel):
        schema = {"name": model.__name__, "schema": model.model_json_schema()}
        options["response_format"] = {"type": "json_schema", "json_schema": schema}
    return options


def _convert_tool(tool: Tool) -> Any:
    definition = {"type": "function", "function": tool.tool_spec}
    modules = (type(tool).__module__, getattr(tool.function, "__module__", None) or "")
    if any(module.startswith(_MCP_PACKAGE) for module in modules):
        return mark_tool_definition(definition, f"mcp:{tool.name}")
    return definition


def _convert_reply(reply: Reply, guard: Guard) -> dict[str, list[ChatMessage]]:
    record_outputs(reply)
    message = ChatMessage.from_assistant(
        text=reply.text if reply.text or not reply.tool_calls else None,
        meta={"model": guard.engine.model_name, **build_metadata(reply)},
        tool_calls=[ToolCall(call.name, call.arguments, call.id) for call in reply.tool_calls],
        reasoning=reply.reasoning or None,
    )
    return {"replies": [message]}
