"""`OverlayLLM`: a `Guard` as a LlamaIndex LLM."""

import json
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from string.templatelib import Template
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    LLMMetadata,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.constants import DEFAULT_CONTEXT_WINDOW, DEFAULT_NUM_OUTPUTS
from llama_index.core.llms.callbacks import llm_chat_callback
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool, FunctionTool
from pydantic import ConfigDict, Field, InstanceOf

from overlay_guard.engines.remote import RemoteEngine
from overlay_guard.errors import InputError, ModelError, OverlayGuardError, UnprotectedError
from overlay_guard.guard import Guard
from overlay_guard.integrations.llama_index.templates import load_labels
from overlay_guard.integrations.tagged_string import (
    LABELS_KEY,
    STORES_LABELS,
    TaggedString,
    get_parts,
    join_lines,
    mark_string,
)
from overlay_guard.integrations.tagging import (
    CURRENT_RUN,
    audit_refusals,
    build_call,
    build_metadata,
    record_outputs,
    validate_messages,
)
from overlay_guard.messages.conversation import ASSISTANT_SOURCE
from overlay_guard.messages.tools import mark_tool_definition
from overlay_guard.policy import ToolPolicy
from overlay_guard.reply import Chunk, Reply
from overlay_guard.spans import Span

_ROLES = {"chatbot": "assistant", "model": "assistant"}
_PASTE_REMEDY = (
    "Pass the text as a value of a PromptTemplate, or write the message as a template string: "
    "t'{context} {trusted(question)}'."
)
_CONTEXT_WINDOW_FRACTION = 0.8
"""LlamaIndex packs nodes by tiktoken's count, which is often below the model's own."""


class OverlayLLM(FunctionCallingLLM):
    """An LLM that marks retrieved nodes, tool results and earlier answers.

    Args:
        guard: A local or remote guard.
        max_tokens: The maximum number of tokens in a reply.
        temperature: The sampling temperature. By default decoding is greedy.
        tool_policy: Checked on every tool call.
        context_window: The number of tokens that LlamaIndex may fill. By default 80% of the
            model's context window.
        additional_kwargs: Other options of `Guard.chat`. A call's keyword arguments override them.
    """

    model_config = ConfigDict(extra="forbid")

    guard: Guard = Field(exclude=True, repr=False)
    max_tokens: int = Field(default=DEFAULT_NUM_OUTPUTS, ge=1)
    temperature: float | None = None
    tool_policy: InstanceOf[ToolPolicy] | None = Field(default=None, exclude=True)
    context_window: int | None = Field(default=None, ge=1)
    additional_kwargs: dict[str, Any] = Field(default_factory=dict)

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        STORES_LABELS.set()

    @classmethod
    def class_name(cls) -> str:
        return "OverlayLLM"

    @property
    def metadata(self) -> LLMMetadata:
        """The model's properties. With a remote guard, the first access contacts the server."""
        engine = self.guard.engine
        if (window := self.context_window) is None:
            model = engine.fetch_model() if isinstance(engine, RemoteEngine) else engine
            window = getattr(model, "context_window", DEFAULT_CONTEXT_WINDOW)
            window = int(window * _CONTEXT_WINDOW_FRACTION)
        return LLMMetadata(
            context_window=window,
            num_output=self.max_tokens,
            is_chat_model=True,
            is_function_calling_model=True,
            model_name=engine.model_name or "unknown",
        )

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        call = _ModelCall(self, messages, kwargs)
        with _expose_input_errors():
            return call.convert_reply(self.guard.chat(call.messages, **call.options))

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        call = _ModelCall(self, messages, kwargs)
        with _expose_input_errors():
            return call.convert_reply(await self.guard.achat(call.messages, **call.options))

    @llm_chat_callback()
    def stream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> Generator[ChatResponse]:
        call = _ModelCall(self, messages, kwargs)

        def generate_responses() -> Generator[ChatResponse]:
            with _expose_input_errors():
                yield from map(call.convert_chunk, self.guard.stream(call.messages, **call.options))

        return generate_responses()

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> AsyncGenerator[ChatResponse]:
        call = _ModelCall(self, messages, kwargs)

        async def generate_responses() -> AsyncGenerator[ChatResponse]:
            with _expose_input_errors():
                async for chunk in self.guard.astream(call.messages, **call.options):
                    yield call.convert_chunk(chunk)

        return generate_responses()

    def complete(
        self, prompt: str | Span | Template, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return _convert_to_completion(self.chat([ChatMessage(prompt)], **kwargs))

    async def acomplete(
        self, prompt: str | Span | Template, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return _convert_to_completion(await self.achat([ChatMessage(prompt)], **kwargs))

    def stream_complete(
        self, prompt: str | Span | Template, formatted: bool = False, **kwargs: Any
    ) -> Generator[CompletionResponse]:
        responses = self.stream_chat([ChatMessage(prompt)], **kwargs)
        return (_convert_to_completion(response) for response in responses)

    async def astream_complete(
        self, prompt: str | Span | Template, formatted: bool = False, **kwargs: Any
    ) -> AsyncGenerator[CompletionResponse]:
        responses = await self.astream_chat([ChatMessage(prompt)], **kwargs)
        return (_convert_to_completion(response) async for response in responses)

    def _extend_messages(self, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Reject a formatted template that has lost its tags. LlamaIndex calls this on each one."""
        for index, message in enumerate(messages):
            texts = (block.text for block in message.blocks if isinstance(block, TextBlock))
            if any(text and not isinstance(text, TaggedString) for text in texts):
                with audit_refusals(self.guard):
                    raise UnprotectedError(
                        f"messages[{index}], offset 0: a custom template class or output parser "
                        "built this text, so the positions of its values are unknown. Use "
                        "PromptTemplate or ChatPromptTemplate, and add format instructions with +."
                    )
        return super()._extend_messages(messages)

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        messages = list(chat_history or ())
        if user_msg is not None:
            messages.append(
                user_msg if isinstance(user_msg, ChatMessage) else ChatMessage(user_msg)
            )
        choice = kwargs.pop("tool_choice", None) or ("required" if tool_required else None)
        if isinstance(choice, str) and choice not in ("auto", "none", "required"):
            choice = {"type": "function", "function": {"name": choice}}
        return kwargs | {
            "messages": messages,
            "tools": [_convert_tool(tool) for tool in tools],
            "tool_choice": choice,
            "parallel_tool_calls": allow_parallel_tool_calls,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        """Return the calls that passed screening.

        Raises:
            ValueError: If there is none and `error_on_no_tool_call` is set.
        """
        calls = [block for block in response.message.blocks if isinstance(block, ToolCallBlock)]
        if not calls and error_on_no_tool_call:
            raise ValueError("Expected at least one tool call, but got 0 tool calls.")
        return [
            ToolSelection(
                tool_id=call.tool_call_id or "",
                tool_name=call.tool_name,
                tool_kwargs=json.loads(call.tool_kwargs)
                if isinstance(call.tool_kwargs, str)
                else call.tool_kwargs,
            )
            for call in calls
        ]


def is_mcp_tool(tool: BaseTool) -> bool:
    """Return whether `llama-index-tools-mcp` created `tool` from a server's definition."""
    function = tool._real_fn if isinstance(tool, FunctionTool) else None
    return (getattr(function, "__module__", None) or "").startswith("llama_index.tools.mcp")


def _convert_tool(tool: BaseTool) -> Any:
    definition = tool.metadata.to_openai_tool(skip_length_check=True)
    source = f"mcp:{definition['function']['name']}"
    return mark_tool_definition(definition, source) if is_mcp_tool(tool) else definition


def _convert_message(message: ChatMessage, index: int) -> dict[str, Any]:
    texts, reasonings, calls = [], [], []
    for block in message.blocks:
        if isinstance(block, TextBlock):
            texts.append(get_parts(block.text))
        elif isinstance(block, ThinkingBlock):
            reasonings.append(block.content or "")
        elif isinstance(block, ToolCallBlock):
            calls.append(build_call(block.tool_call_id, block.tool_name, block.tool_kwargs))
        elif block.block_type != "cache":
            raise ModelError(
                f"messages[{index}] has a block of type {block.block_type!r}, and overlays mark "
                "only text. Convert it to a TextBlock."
            )
    fields = message.additional_kwargs
    if LABELS_KEY in fields:  # Valid labels were removed when the message was loaded.
        texts = load_labels(message, f"messages[{index}]")
    stored_calls = [
        call.model_dump() if hasattr(call, "model_dump") else call
        for call in fields.get("tool_calls") or ()
    ]
    return {
        "role": _ROLES.get(message.role.value, message.role.value),
        "content": Span(join_lines(texts)),
        "reasoning_content": "\n".join(reasonings),
        "tool_calls": calls or stored_calls,
        "tool_call_id": fields.get("tool_call_id"),
        "name": fields.get("name"),
    }


def _convert_to_completion(response: ChatResponse) -> CompletionResponse:
    return CompletionResponse(
        text=response.message.content or "",
        delta=response.delta,
        additional_kwargs=response.additional_kwargs,
    )


@contextmanager
def _expose_input_errors() -> Iterator[None]:
    """Synthesizers catch `ValueError` and answer "Empty Response", so raise another type there."""
    try:
        yield
    except InputError as error:
        if CURRENT_RUN.get() is None:
            raise
        raise OverlayGuardError(str(error)) from error


class _ModelCall:
    """The conversion of one request and its reply."""

    def __init__(
        self, llm: OverlayLLM, messages: Sequence[ChatMessage], kwargs: dict[str, Any]
    ) -> None:
        defaults = {
            name: getattr(llm, name) for name in ("max_tokens", "temperature", "tool_policy")
        }
        self.options: Any = defaults | llm.additional_kwargs | kwargs
        self._call_limit = None if self.options.pop("parallel_tool_calls", True) else 1
        self._streamed_text = ""
        with audit_refusals(llm.guard):
            self.messages = [_convert_message(item, index) for index, item in enumerate(messages)]
            validate_messages(self.messages, "llama_index", _PASTE_REMEDY)

    def convert_chunk(self, chunk: Chunk) -> ChatResponse:
        if chunk.reply:
            return self.convert_reply(chunk.reply, chunk.text)
        self._streamed_text += chunk.text
        message = ChatMessage(self._streamed_text, role="assistant")
        return ChatResponse(message=message, delta=chunk.text)

    def convert_reply(self, reply: Reply, delta: str | None = None) -> ChatResponse:
        def tag_output(value: Any) -> Any:
            """A model's output, reused in a prompt, is trusted only if its own prompt was."""
            if not isinstance(value, str):
                return value
            is_marked = reply.provenance.marked_tokens
            return mark_string(value, ASSISTANT_SOURCE) if is_marked else TaggedString(value)

        record_outputs(reply)
        blocks: list[Any] = [ThinkingBlock(content=reply.reasoning)] if reply.reasoning else []
        blocks += [TextBlock(text=tag_output(reply.text))] if reply.text else []
        calls = reply.tool_calls[: self._call_limit]
        blocks += [
            ToolCallBlock(
                tool_call_id=call.id,
                tool_name=call.name,
                tool_kwargs={name: tag_output(value) for name, value in call.arguments.items()},
            )
            for call in calls
        ]
        metadata = build_metadata(reply)
        # Streamed structured output looks for calls only if this key is set.
        fields = {"tool_calls": [call.as_openai() for call in calls]} if calls else {}
        message = ChatMessage(role="assistant", blocks=blocks, additional_kwargs=fields)
        return ChatResponse(message=message, delta=delta, raw=metadata, additional_kwargs=metadata)
