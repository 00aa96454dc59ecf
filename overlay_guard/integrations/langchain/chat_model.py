"""`ChatOverlay`: a `Guard` as a LangChain chat model."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from string.templatelib import Template
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import (
    BaseChatModel,
    LangSmithParams,
    LanguageModelInput,
    ModelProfile,
)
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from langchain_core.utils.uuid import uuid7
from pydantic import ConfigDict, Field, field_validator, model_validator

from overlay_guard.engines.remote import RemoteEngine
from overlay_guard.errors import InputError, OverlayGuardError
from overlay_guard.guard import Guard
from overlay_guard.integrations.langchain.callbacks import MODEL_TYPE
from overlay_guard.integrations.langchain.errors import translate_errors
from overlay_guard.integrations.langchain.messages import (
    ParsedMessage,
    build_response_format,
    convert_tool,
    to_options,
)
from overlay_guard.integrations.langchain.model_call import ModelCall
from overlay_guard.policy import ToolPolicy
from overlay_guard.request import ChatOptions, Request
from overlay_guard.spans import Span

_RUN_ID_KEY = "overlay_run_id"
_OPTION_NAMES = (
    *("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"),
    *("seed", "stop", "reasoning_effort", "chat_template_kwargs"),
)


class ChatOverlay(BaseChatModel):
    """A chat model that applies overlays.

    Alone, it marks tool results, earlier answers, MCP tool definitions and tagged content. Under
    `OverlayGuard` or `OverlayMiddleware` it marks or refuses all text that is not trusted.

    Args:
        guard: The guard that runs the model.
        tool_policy: Withholds calls whose protected arguments are not trusted.
        **options: `max_tokens`, `temperature` and the other fields below, as in `Guard.chat`.

    Raises:
        ValueError: If an argument is unknown or invalid.
    """

    model_config = ConfigDict(extra="forbid")

    guard: Guard = Field(exclude=True, repr=False)
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | str | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    streaming: bool = False
    tool_policy: Any = Field(default=None, exclude=True)
    cache: Any = Field(default=False, exclude=True)

    @field_validator("cache")
    @classmethod
    def _reject_cache(cls, cache: object) -> bool:
        if cache not in (None, False):
            raise InputError(
                "cache must be False: LangChain's cache keys have no marks, so a cache could "
                "answer a guarded call with an unguarded reply."
            )
        return False

    @field_validator("tool_policy")
    @classmethod
    def _validate_tool_policy(cls, policy: object) -> object:
        if not isinstance(policy, ToolPolicy | None):
            raise InputError(f"tool_policy must be a ToolPolicy, got {type(policy).__name__}.")
        return policy

    def _resolve_model_profile(self) -> ModelProfile | None:
        return _build_profile(getattr(self.guard.engine, "context_window", None), self.max_tokens)

    @model_validator(mode="after")
    def _defer_remote_profile(self) -> Self:
        """Leave `profile` to `__getattr__`, so that construction does not contact the server."""
        if isinstance(self.guard.engine, RemoteEngine) and vars(self).get("profile") is None:
            vars(self).pop("profile", None)
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "profile":
                return super().__getattr__(name)
            with suppress(OverlayGuardError):  # The first request reports the failure.
                context_window = self.guard.engine.fetch_model().context_window
                vars(self)["profile"] = _build_profile(context_window, self.max_tokens)
            return vars(self).get("profile")

    @property
    def _llm_type(self) -> str:
        return MODEL_TYPE

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {name: value for name in _OPTION_NAMES if (value := getattr(self, name)) is not None}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop, **kwargs)
        params["ls_provider"] = MODEL_TYPE
        params.setdefault("ls_model_name", type(self.guard.engine).__name__)
        return params

    def _convert_input(self, model_input: Any) -> PromptValue:
        is_text = isinstance(model_input, Span | Template)
        return super()._convert_input([("user", model_input)] if is_text else model_input)

    def get_token_ids(self, text: str) -> list[int]:
        """Return the ids of `text` under the model's tokenizer. A remote guard asks its server.

        Raises:
            InputError: If the guard's engine has no tokenizer and `custom_get_token_ids` is unset.
        """
        if self.custom_get_token_ids is not None:
            return self.custom_get_token_ids(text)
        if tokenizer := getattr(self.guard.engine, "tokenizer", None):
            return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        if not text:
            return []
        prompt = self._render_prompt([{"role": "tool", "content": text}], None)
        return [token for token, mark in zip(prompt.token_ids, prompt.marks, strict=True) if mark]

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        """Return the length of the prompt for `messages` and `tools`, chat template included."""
        if not messages:
            return 0
        if self.custom_get_token_ids is not None:
            return super().get_num_tokens_from_messages(messages, tools)
        parsed = map(ParsedMessage.parse, messages)
        return len(self._render_prompt([m.to_openai(m.parts) for m in parsed], tools).token_ids)

    def _render_prompt(self, messages: list[dict[str, Any]], tools: Sequence[Any] | None) -> Any:
        if not (render := getattr(self.guard.engine, "render", None)):
            raise InputError(
                f"{type(self.guard.engine).__name__} has no tokenizer to count tokens with. Pass "
                "custom_get_token_ids= to ChatOverlay."
            )
        arguments = {"tools": tools, "chat_template_kwargs": self.chat_template_kwargs}
        with translate_errors():
            return render(
                Request.parse(messages, cast("ChatOptions", to_options(arguments, set())))
            )

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(input, **_add_run_id(config), **kwargs)

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(input, **_add_run_id(config), **kwargs)

    def _start_call(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None,
        run_manager: CallbackManagerForLLMRun | AsyncCallbackManagerForLLMRun | None,
        kwargs: dict[str, Any],
    ) -> ModelCall:
        run_id = kwargs.pop(_RUN_ID_KEY, run_manager.run_id if run_manager else None)
        defaults = self._identifying_params | {"tool_policy": self.tool_policy}
        arguments = defaults | kwargs | ({"stop": stop} if stop else {})
        return ModelCall(self.guard, messages, arguments, run_id)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        with translate_errors():
            call = self._start_call(messages, stop, run_manager, kwargs)
            return call.convert_reply(self.guard.chat(call.messages, **call.options))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        with translate_errors():
            call = self._start_call(messages, stop, run_manager, kwargs)
            return call.convert_reply(await self.guard.achat(call.messages, **call.options))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        with translate_errors():
            call = self._start_call(messages, stop, run_manager, kwargs)
            yield from map(call.convert_chunk, self.guard.stream(call.messages, **call.options))

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        with translate_errors():
            call = self._start_call(messages, stop, run_manager, kwargs)
            async for chunk in self.guard.astream(call.messages, **call.options):
                yield call.convert_chunk(chunk)

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Return this model with `tools` bound. Definitions from an MCP server are marked.

        Args:
            tools: Tools, functions, schemas or OpenAI-shaped definitions.
            tool_choice: "auto", "none", "any" or a tool's name.
            **kwargs: Other options to bind.
        """
        return self.bind(tools=[*map(convert_tool, tools)], tool_choice=tool_choice, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type,
        *,
        include_raw: bool = False,
        method: Literal["function_calling", "json_schema", "json_mode"] = "json_schema",
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Return a runnable whose output matches `schema`, which a grammar enforces.

        Args:
            schema: A pydantic model, a `TypedDict` or a JSON Schema.
            include_raw: Whether to return a dict with `raw`, `parsed` and `parsing_error`.
            method: Only "function_calling" shows the model the schema and its descriptions.
            **kwargs: Other options to bind.

        Raises:
            InputError: If `method` is unknown.
        """
        kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}
        if method == "function_calling":
            name = convert_to_openai_tool(schema)["function"]["name"]
            model = self.bind_tools([schema], tool_choice=name, **kwargs)
        elif method in ("json_schema", "json_mode"):
            model = self.bind(response_format=build_response_format(schema), **kwargs)
        else:
            raise InputError(
                f"method must be 'function_calling', 'json_schema' or 'json_mode', got {method!r}."
            )
        return model | RunnableLambda(partial(_parse_output, schema, include_raw), name="parse")


def _build_profile(context_window: int | None, max_tokens: int | None) -> ModelProfile | None:
    if context_window is None:
        return None
    return ModelProfile(
        max_input_tokens=context_window,
        max_output_tokens=min(max_tokens or context_window, context_window),
        text_inputs=True,
        text_outputs=True,
        image_inputs=False,
        tool_calling=True,
        tool_choice=True,
    )


def _parse_output(schema: Any, include_raw: bool, message: AIMessage) -> Any:
    parsed, error = None, None
    try:
        data = message.tool_calls[0]["args"] if message.tool_calls else json.loads(message.text)
        parsed = schema(**data) if is_basemodel_subclass(schema) else data
    except (TypeError, ValueError) as cause:
        reason = message.response_metadata.get("finish_reason")
        error = OutputParserException(
            f"The reply does not match the schema. It ended with finish_reason={reason!r}; "
            "if that is 'length', raise max_tokens."
        )
        if not include_raw:
            raise error from cause
    return {"raw": message, "parsed": parsed, "parsing_error": error} if include_raw else parsed


def _add_run_id(config: RunnableConfig | None) -> dict[str, Any]:
    """`stream` gives `_stream` no run manager, so the run id is passed as an argument."""
    run_id = (config or {}).get("run_id") or uuid7()
    return {"config": {**(config or {}), "run_id": run_id}, _RUN_ID_KEY: run_id}
