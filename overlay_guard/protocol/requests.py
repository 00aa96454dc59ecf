"""The body of a chat completion request, as the server reads it and the client writes it."""

from __future__ import annotations

import json
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from overlay_guard.errors import InputError
from overlay_guard.protocol.messages import read_message, read_tool, write_message, write_tool
from overlay_guard.request import ChatOptions, Request

MAX_CHOICES = 16


def _build_object_schema(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": required | optional, "required": [*required]}


def _build_array_schema(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


# These schemas only describe the body in the OpenAPI document. `Request.parse` validates it.
_STRING, _NULL, _ANY_OBJECT = {"type": "string"}, {"type": "null"}, {"type": "object"}
_NAME = _STRING | {"pattern": "^[A-Za-z0-9_.:-]{1,128}$"}
_FUNCTION = {"type": {"const": "function"}}
_BLOCK = _build_object_schema(
    {"type": {"const": "text"}, "text": _STRING},
    overlays=_build_array_schema(_STRING | {"examples": ["nx"]}),
    source=_STRING,
    trusted={"type": "boolean"},
) | {"additionalProperties": False}
_CONTENT = {"anyOf": [_STRING, _build_array_schema(_BLOCK)]}
_CALL = _build_object_schema(
    _FUNCTION | {"function": _build_object_schema({"name": _NAME, "arguments": _CONTENT})}, id=_NAME
)

_MESSAGE = {
    "anyOf": [
        message | {"additionalProperties": False}
        for message in (
            _build_object_schema(
                {"role": {"enum": ["system", "developer", "user"]}, "content": _CONTENT}, name=_NAME
            ),
            _build_object_schema(
                {"role": {"const": "assistant"}},
                content={"anyOf": [_CONTENT, _NULL]},
                reasoning_content=_CONTENT,
                tool_calls=_build_array_schema(_CALL),
                name=_NAME,
            ),
            _build_object_schema(
                {"role": {"const": "tool"}, "content": _CONTENT},
                tool_call_id=_STRING,
                name=_STRING,
                trusted={"anyOf": [{"type": "boolean"}, _build_array_schema({"type": "integer"})]},
            ),
        )
    ]
}
_DEFINITION = _build_object_schema(
    {"name": _NAME}, description={"anyOf": [_STRING, _BLOCK]}, parameters=_ANY_OBJECT
)
_TOOL = _build_object_schema(_FUNCTION | {"function": _DEFINITION})
_TOOL_CHOICE = {
    "anyOf": [
        {"enum": ["auto", "none", "required", None]},
        _build_object_schema(_FUNCTION | {"function": _build_object_schema({"name": _NAME})}),
    ]
}
_JSON_SCHEMA = _build_object_schema({"schema": _ANY_OBJECT}, name=_STRING)
_RESPONSE_FORMAT = {
    "anyOf": [
        _NULL,
        _build_object_schema({"type": {"enum": ["text", "json_object"]}}),
        _build_object_schema({"type": {"const": "json_schema"}, "json_schema": _JSON_SCHEMA}),
    ]
}


class RequestBody(BaseModel):
    """The parameters that both APIs share. Null selects a parameter's default."""

    model_config = ConfigDict(strict=True, extra="forbid", defer_build=True)

    unsupported_parameters: ClassVar[dict[str, tuple[Any, ...]]] = {
        "store": (False,),
        "service_tier": ("auto", "default"),
        "prompt_cache_retention": ("in_memory",),
        "prompt_cache_options": (),
        "moderation": (),
    }
    """OpenAI parameters that are not implemented, with their accepted non-null no-op values."""

    model: str | None = None
    parallel_tool_calls: bool | None = None
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = None
    top_logprobs: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None
    stream: bool | None = None
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool | None] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tool_policy: dict[str, Any] | None = Field(
        default=None, description="`trusted_arguments`, `allowed_values`, `allow_missing_tools`."
    )
    allow_unmarked: bool | None = Field(
        default=None, description="Declares that the request may contain no marked text."
    )
    # The caller's own labels: accepted and not stored.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None

    @classmethod
    def read(cls, body: object) -> Self:
        """Validate a parsed JSON `body`.

        Raises:
            InputError: If a parameter is unknown, unsupported or invalid.
        """
        if not isinstance(body, dict):
            raise InputError(f"The body must be a JSON object, got {type(body).__name__}.")
        for name, accepted_values in cls.unsupported_parameters.items():
            if body.get(name) not in (None, *accepted_values):
                remedy = f", or send {json.dumps(accepted_values[0])}" if accepted_values else ""
                raise InputError(f"This server does not support {name}. Omit it{remedy}.")
        fields = {key: body[key] for key in body if key not in cls.unsupported_parameters}
        try:
            validated = cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]
            location = ".".join(map(str, problem["loc"]))[:200]
            if problem["type"] == "extra_forbidden":
                raise InputError(f"This server has no parameter {location!r}. Omit it.") from None
            raise InputError(f"Invalid parameter {location}: {problem['msg']}.") from None
        if (validated.stream_options or {}).get("include_obfuscation"):
            raise InputError("This server does not support include_obfuscation. Omit it.")
        return validated


class ChatBody(RequestBody):
    """OpenAI's chat completion request."""

    unsupported_parameters = RequestBody.unsupported_parameters | {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        **dict.fromkeys(["audio", "function_call", "prediction", "web_search_options"], ()),
    }

    messages: list[Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]] = Field(min_length=1)
    tools: list[Annotated[dict[str, Any], WithJsonSchema(_TOOL)]] | None = None
    tool_choice: Annotated[Any, WithJsonSchema(_TOOL_CHOICE)] = None
    response_format: Annotated[Any, WithJsonSchema(_RESPONSE_FORMAT)] = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: str | list[str] | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    logprobs: bool | None = None
    logit_bias: dict[str, float] | None = None
    reasoning_effort: str | None = None
    allowed_tools: list[str] | None = None

    @property
    def include_usage(self) -> bool:
        """Whether a stream ends with a usage chunk."""
        return bool((self.stream_options or {}).get("include_usage"))

    def to_request(self) -> Request:
        """Convert the body to an engine request.

        Raises:
            InputError: If the messages, tools or options are invalid.
        """
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InputError(
                f"max_tokens={self.max_tokens} and max_completion_tokens="
                f"{self.max_completion_tokens} differ. Send one of them."
            )
        options = {name: getattr(self, name, None) for name in ChatOptions.__annotations__}
        options["max_tokens"] = self.max_tokens or self.max_completion_tokens
        options["stop"] = self.stop or None
        if self.top_p == 0:  # Only the argmax remains, which is greedy decoding.
            options |= {"top_p": None, "temperature": 0}
        options["tools"] = [*map(read_tool, self.tools or ())]
        return Request.parse([*map(read_message, self.messages)], cast(ChatOptions, options))


def write_request(request: Request, model: str | None, stream: bool) -> bytes:
    """Serialise `request` as a chat completion body. Options at their defaults are omitted.

    Args:
        request: The request to send.
        model: The model name, or None for the server's first model.
        stream: Whether to request a stream that ends with usage.

    Returns:
        UTF-8 JSON. Answer caches hash these bytes, so equal requests must keep equal bytes.

    Raises:
        InputError: If the request contains a value that JSON cannot represent.
    """
    body = {
        "model": model,
        "messages": [*map(write_message, request.messages)],
        "tools": write_tool(request.tools) or None,
        **request.options.model_dump(exclude_defaults=True),
        **({"stream": True, "stream_options": {"include_usage": True}} if stream else {}),
    }
    fields = {key: value for key, value in body.items() if value is not None}
    try:
        return json.dumps(fields, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The request cannot be sent as JSON ({type(error).__name__}). Remove NaN, infinity "
            "and lone surrogates from its tools, sources and options."
        ) from None
