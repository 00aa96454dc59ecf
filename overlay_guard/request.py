"""A validated request from a `Guard` to an engine: messages, tools and options."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from overlay_guard.errors import InputError
from overlay_guard.messages import (
    Conversation,
    Message,
    Tool,
    get_parameter_schemas,
    iterate_tool_parts,
    parse_messages,
    parse_tools,
    validate_size,
)
from overlay_guard.rendering.chat_template import validate_template_kwargs
from overlay_guard.spans import Part

MAX_SCHEMA_VALUES = 50_000
"""The maximum number of JSON values in a request's `tools` and `response_format` together."""

type ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatOptions(TypedDict, total=False):
    """The keyword arguments of `Guard.chat` and its siblings. `None` means the default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    logprobs: bool | None
    top_logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    tools: Sequence[Tool] | None
    tool_choice: str | Mapping[str, Any] | None
    allowed_tools: Sequence[str] | None
    response_format: Mapping[str, Any] | None
    reasoning_effort: ReasoningEffort | None
    chat_template_kwargs: Mapping[str, Any] | None


class _FunctionName(TypedDict):
    name: str


class _NamedToolChoice(TypedDict):
    type: Literal["function"]
    function: _FunctionName


class _SchemalessFormat(TypedDict):
    type: Literal["text", "json_object"]


def _copy_json(schema: dict[str, Any]) -> Any:
    try:
        return json.loads(json.dumps(schema, allow_nan=False))
    except (TypeError, ValueError, RecursionError):
        raise ValueError("the schema must be plain JSON") from None


class _RequiredSchemaFields(TypedDict):
    schema: Annotated[dict[str, Any], AfterValidator(_copy_json)]


class _NamedSchema(_RequiredSchemaFields, total=False):
    name: str
    description: str | None
    strict: bool | None


class _SchemaFormat(TypedDict):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


_USAGE = {
    "tool_choice": "use 'auto', 'none', 'required' or "
    "{'type': 'function', 'function': {'name': ...}}",
    "response_format": "use {'type': 'text'}, {'type': 'json_object'} or "
    "{'type': 'json_schema', 'json_schema': {'name': ..., 'schema': {...}}}",
}
"""Replaces pydantic's message for a union, which describes only one member."""


class Options(BaseModel):
    """The validated `ChatOptions` other than `tools`, with their defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=0, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    """Sample from only this many tokens. 0 and -1 set no limit."""
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=1024
    )
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        tuple[Annotated[str, Field(min_length=1)], ...],
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = ()
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice = "auto"
    allowed_tools: tuple[str, ...] | None = None
    """The names of the tools that may be called. The prompt still contains all the tools."""
    response_format: (
        Annotated[_SchemalessFormat | _SchemaFormat, Field(discriminator="type")] | None
    ) = None
    reasoning_effort: ReasoningEffort | None = None
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(validate_template_kwargs)] = {}

    @model_validator(mode="before")
    @classmethod
    def _unpack_allowed_tools(cls, options: Any) -> Any:
        """Convert OpenAI's `allowed_tools` form of `tool_choice`, nested or flat."""
        match options:
            case {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": mode, "tools": [*tools]},
                }
                | {"type": "allowed_tools", "mode": mode, "tools": [*tools]}
            } if "allowed_tools" not in options:
                return {**options, "tool_choice": mode, "allowed_tools": [*map(_get_name, tools)]}
        return options

    def get_template_kwargs(self) -> dict[str, Any]:
        """Return `chat_template_kwargs`, over the variables that `reasoning_effort` sets."""
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        should_think = self.reasoning_effort not in ("none", "minimal")
        return {
            "reasoning_effort": self.reasoning_effort,  # gpt-oss.
            "enable_thinking": should_think,  # Qwen, SmolLM3 and Gemma.
            "thinking": should_think,  # DeepSeek.
            **self.chat_template_kwargs,
        }


@dataclass(frozen=True, slots=True)
class Request:
    """A validated conversation with its tools and options."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]
    options: Options
    cache_scope: str = ""
    """Requests share cached prefixes only within one scope. The server has one for each key."""
    trace_headers: tuple[tuple[str, str], ...] = ()
    """HTTP headers that put a server's spans in the caller's trace."""

    @classmethod
    def parse(cls, messages: Conversation, options: ChatOptions) -> Self:
        """Validate a conversation and its options, and apply the default marks.

        Args:
            messages: OpenAI-shaped messages, whose content may contain spans.
            options: The keyword arguments of `Guard.chat`.

        Returns:
            The request.

        Raises:
            InputError: If a message, tool or option is invalid, or the options conflict.
        """
        schemas = iterate_json_values([options.get("tools"), options.get("response_format")])
        if sum(1 for _ in islice(schemas, MAX_SCHEMA_VALUES + 1)) > MAX_SCHEMA_VALUES:
            raise InputError(
                f"tools and response_format contain more than {MAX_SCHEMA_VALUES:,} JSON values. "
                "Send fewer tools or shorter enums."
            )
        parsed_options = _parse_options(options)
        request = cls(parse_messages(messages), parse_tools(options.get("tools")), parsed_options)
        validate_size(request.parts())
        request._validate_option_combination()
        return request

    @property
    def named_tool(self) -> str | None:
        """The one tool that `tool_choice` requires, if it names one."""
        choice = self.options.tool_choice
        return None if isinstance(choice, str) else choice["function"]["name"]

    @property
    def must_call(self) -> bool:
        """Whether `tool_choice` requires a call."""
        return self.options.tool_choice not in ("auto", "none")

    def get_callable_tools(self) -> dict[str, dict[str, Any]]:
        """Return the name and argument schema of each tool that the completion may call."""
        schemas = {} if self.options.tool_choice == "none" else get_parameter_schemas(self.tools)
        allowed = schemas if self.options.allowed_tools is None else set(self.options.allowed_tools)
        return {
            name: schema
            for name, schema in schemas.items()
            if name in allowed and self.named_tool in (None, name)
        }

    def get_response_schema(self) -> dict[str, Any] | None:
        """Return the JSON Schema of the completion's text, or None if the text is free."""
        response_format = self.options.response_format
        if response_format is None or response_format["type"] == "text":
            return None
        if response_format["type"] == "json_schema":
            return response_format["json_schema"]["schema"]
        return {"type": "object"}

    def parts(self) -> Iterator[Part]:
        """Yield the text of the tools and of the messages."""
        yield from iterate_tool_parts(self.tools)
        for message in self.messages:
            yield from message.parts()

    def _validate_option_combination(self) -> None:
        options, names = self.options, {tool["function"]["name"] for tool in self.tools}
        if unknown_names := set(options.allowed_tools or ()) - names:
            raise InputError(
                f"allowed_tools names {min(unknown_names)!r:.130}, which is not in tools. "
                "Add the tool, or remove the name."
            )
        if self.must_call and not self.get_callable_tools():
            expected = f"the tool {self.named_tool!r:.130}" if self.named_tool else "a call"
            raise InputError(
                f"tool_choice demands {expected}, but tools and allowed_tools permit none. "
                "Add the tool, or use tool_choice='auto'."
            )
        if options.stop and self.get_response_schema() is not None:
            raise InputError("A stop string could cut JSON short. Drop stop or response_format.")
        if options.top_logprobs and not options.logprobs:
            raise InputError(f"top_logprobs={options.top_logprobs} requires logprobs=True.")


def iterate_json_values(root: object) -> Iterator[Any]:
    """Yield `root` and every value in it, containers included, lazily and without recursion."""
    stack: list[Iterator[object]] = [iter([root])]
    while stack:
        for value in stack[-1]:
            yield value
            if isinstance(value, Mapping | list | tuple):
                stack.append(iter(value.values() if isinstance(value, Mapping) else value))
                break
        else:
            stack.pop()


def _get_name(tool: object) -> object:
    match tool:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return tool


def _parse_options(options: ChatOptions) -> Options:
    try:
        return Options.model_validate(
            {
                name: value
                for name, value in options.items()
                if value is not None and name != "tools"
            }
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name, reason = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        if name in _USAGE and problem["type"] != "value_error":
            reason = _USAGE[name]
        elif isinstance(problem["input"], float | bool) or problem["type"].endswith("_than_equal"):
            reason += f", got {problem['input']!r:.40}"
        raise InputError(
            f"Bad option {name}: {reason}. "
            f"The options are {', '.join(ChatOptions.__annotations__)}."
        ) from None
