"""Response parts that all routes share: errors, models, rendered prompts and stream events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from overlay_guard import errors
from overlay_guard.rendering import Rendered
from overlay_guard.reply import Chunk, MarkedRange, Provenance, Reply, TokenLogprob, ToolCall

HEARTBEAT_COMMENT = "working"
"""The server-sent event comment that a stream contains every `HEARTBEAT_SECONDS`."""
HEARTBEAT_SECONDS = 5.0

type StreamEvent = dict[str, Any] | str
"""The data of one server-sent event: a JSON object, or a literal such as `[DONE]`."""

_ERROR_CLASSES: dict[str, type[errors.OverlayGuardError]] = {
    "context_length_exceeded": errors.ContextLengthError,
    "invalid_request": errors.InputError,
    "model_not_found": errors.InputError,
    "request_too_large": errors.InputError,
    "render_error": errors.RenderError,
    "adapter_error": errors.AdapterError,
    "out_of_memory": errors.OutOfMemoryError,
    "model_error": errors.ModelError,
    "unprotected_request": errors.UnprotectedError,
}
"""The exception class of each error code. Subclasses precede their base classes."""
_MIN_LOGPROB = -9999.0
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ResponseWriter(Protocol):
    """Serialises one request's replies in the format of one API."""

    def write_response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """Return the body of a non-streaming response with one reply per choice."""

    def write_start(self, provenance: Provenance) -> Iterator[StreamEvent]:
        """Yield a stream's first events, which confirm the marks before any text is sent."""

    def write_chunk(self, chunk: Chunk, choice_index: int) -> Iterator[StreamEvent]:
        """Yield the events for one chunk of one choice."""

    def write_end(self, replies: Sequence[Reply]) -> Iterator[StreamEvent]:
        """Yield the last events of a successful stream."""

    def write_failure(self, error_body: dict[str, Any]) -> StreamEvent:
        """Return the last event of a failed stream."""


def get_error_code(error: errors.OverlayGuardError) -> str:
    """Return the code from which `read_error` recovers the class of `error`."""
    codes = (code for code, error_class in _ERROR_CLASSES.items() if isinstance(error, error_class))
    return next(codes, "invalid_request")


def write_error(status: int, code: str, message: str) -> dict[str, Any]:
    """Return an error body in OpenAI's format."""
    default_type = "server_error" if status >= 500 else "invalid_request_error"
    error_type = _ERROR_TYPES.get(status, default_type)
    return {"error": {"message": message, "type": error_type, "param": None, "code": code}}


def read_error(body: object, status: int | None = None) -> errors.OverlayGuardError:
    """Convert an error body to the exception that the server raised.

    Args:
        body: The parsed JSON body, in any format.
        status: The HTTP status, or None if the error was an event in a stream.

    Returns:
        An instance of the class that the error code names, or else a `ServerError`.
    """
    prefix = f"The server returned {status}" if status else "The server failed during the stream"
    match body:
        case {"error": {"message": str(message), "code": str(code)}} if code in _ERROR_CLASSES:
            return _ERROR_CLASSES[code](message)
        case {"error": {"message": str(message)}}:
            return errors.ServerError(f"{prefix}: {message:.1000}", status)
    return errors.ServerError(f"{prefix}. Check base_url and the server's log.", status)


def write_screening_fields(call: ToolCall) -> dict[str, Any]:
    """Return the fields that this server adds to an OpenAI tool call."""
    optional_fields = {
        "untrusted_arguments": call.untrusted_arguments,
        "withheld_reason": call.withheld_reason,
    }
    present_fields = {key: value for key, value in optional_fields.items() if value}
    return {"marked_arguments": call.marked_arguments, **present_fields}


def write_logprob(entry: TokenLogprob) -> dict[str, Any]:
    """Return `entry` in OpenAI's format, which has no -Infinity."""

    def write_token(token: TokenLogprob) -> dict[str, Any]:
        logprob = max(token.logprob, _MIN_LOGPROB)
        return {"token": token.token, "logprob": logprob, "bytes": [*token.token_bytes]}

    return write_token(entry) | {"top_logprobs": [*map(write_token, entry.top_logprobs)]}


def read_logprob(entry: dict[str, Any]) -> TokenLogprob:
    """Invert `write_logprob`."""
    top_logprobs = tuple(map(read_logprob, entry.get("top_logprobs", ())))
    return TokenLogprob(entry["token"], entry["logprob"], bytes([*entry["bytes"]]), top_logprobs)


class ServedModel(BaseModel):
    """An entry of `/v1/models`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "overlay-guard"
    overlays: tuple[str, ...] = Field(min_length=1)
    """The overlays that the adapter supports, in bit order."""
    adapter: str
    adapter_sha256: str | None = None
    base_sha256: str | None = None
    """A digest of the inputs to an unmarked completion: weights, dtype and chat template."""
    context_window: int


class RenderedPrompt(BaseModel):
    """The response of `/v1/render`."""

    model_config = ConfigDict(defer_build=True)

    text: str
    token_ids: list[int]
    marks: list[int]
    offsets: list[tuple[int, int]]
    """Each token's range in `text`, in Unicode code points."""
    spans: tuple[MarkedRange, ...]
    overlays: tuple[str, ...]
    """Bit i of a mark is `overlays[i]`."""

    def to_rendered(self) -> Rendered:
        """Convert to the type that `render` returns."""
        return Rendered(self.text, self.token_ids, self.marks, self.offsets, self.spans)


def write_rendered(prompt: Rendered, overlays: tuple[str, ...]) -> dict[str, Any]:
    """Return `prompt` as the JSON of a `RenderedPrompt`."""
    return {
        "text": prompt.text,
        "token_ids": prompt.token_ids,
        "marks": prompt.marks,
        "offsets": list(prompt.offsets),
        "spans": [*map(asdict, prompt.spans)],
        "overlays": overlays,
    }
