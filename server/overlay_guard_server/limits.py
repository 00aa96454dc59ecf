"""Reading and parsing a request within the server's limits."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any

import fastapi
from pydantic_core import from_json

from overlay_guard.errors import ContextLengthError, InputError
from overlay_guard.messages import iterate_tool_parts
from overlay_guard.protocol.requests import ChatBody
from overlay_guard.request import Request
from overlay_guard_server.errors import APIError

HEADER_TIMEOUT_SECONDS = 10
BODY_TIMEOUT_SECONDS = 30
WRITE_TIMEOUT_SECONDS = 30
MAX_DEPTH = 80
MAX_JSON_VALUES = 131_072
MAX_MESSAGES = 2048
MAX_SPANS = 8192
MAX_TOOLS = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_SOURCE_CHARACTERS = 4096

_MAX_SMALL_BODY_BYTES = 16 * 2**10
_MAX_SMALL_BODY_DELIMITERS = 256
_MAX_DELIMITERS_PER_TOKEN = 8
_MAX_TOOL_VALUES_PER_TOKEN = 4
"""A JSON value renders as at least one token, and marking it adds wrapper values on the wire."""


async def read_body(http_request: fastapi.Request, max_bytes: int) -> bytes:
    """Read the body of `http_request`.

    Raises:
        APIError: 415 if it is not JSON, 413 if it exceeds `max_bytes`, or 408 on a timeout.
    """
    # A cross-site request with this content type needs a CORS preflight, which always fails.
    media_type = http_request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise APIError(415, "invalid_request", "Send JSON, with Content-Type: application/json.")
    _validate_body_size(int(http_request.headers.get("content-length", 0)), max_bytes)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT_SECONDS):
            async for segment in http_request.stream():
                body += segment
                _validate_body_size(len(body), max_bytes)
    except TimeoutError:
        message = f"The body did not arrive within {BODY_TIMEOUT_SECONDS} seconds. Send it again."
        raise APIError(408, "request_timeout", message) from None
    return bytes(body)


def is_large_body(raw_body: bytes) -> bool:
    """Return whether parsing, rendering or compiling `raw_body` may delay other requests."""
    return (
        len(raw_body) > _MAX_SMALL_BODY_BYTES
        or _count_delimiters(raw_body) > _MAX_SMALL_BODY_DELIMITERS
    )


def parse_json(raw_body: bytes, context_window: int) -> Any:
    """Parse `raw_body`, rejecting JSON that is too large or too deep to process quickly.

    Raises:
        InputError: If the body is malformed or exceeds `MAX_JSON_VALUES` or `MAX_DEPTH`.
    """
    # The parser holds the GIL and allocates an object per value, so bound the count beforehand.
    # Delimiters inside strings are counted too, which covers the JSON of past call arguments.
    _validate_count(
        _count_delimiters(raw_body),
        2 * MAX_JSON_VALUES + _MAX_DELIMITERS_PER_TOKEN * context_window,
        "commas and opening brackets",
    )
    try:
        value = from_json(raw_body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise InputError(
            f"The body is not UTF-8 JSON of at most {MAX_DEPTH} levels: {error}."
        ) from None
    _validate_count(_count_values([value]), MAX_JSON_VALUES, "JSON values")
    return value


def build_request(body: ChatBody, context_window: int) -> Request:
    """Convert `body` to an engine request.

    Raises:
        ContextLengthError: If the tool definitions cannot fit in `context_window` tokens.
        InputError: If the request is invalid or exceeds a limit.
    """
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    _validate_count(len(body.messages), MAX_MESSAGES, "messages")
    _validate_count(len(body.tools or ()), MAX_TOOLS, "tools")
    _validate_count(len(stops), MAX_STOPS, "stop strings")
    _validate_count(
        max(map(len, stops), default=0), MAX_STOP_CHARACTERS, "characters in a stop string"
    )
    contents = (message.get("content") for message in body.messages)
    part_count = sum(len(content) for content in contents if isinstance(content, list))
    _validate_count(part_count, MAX_SPANS, "content parts")
    value_count = _count_values(body.tools or ())
    if value_count > _MAX_TOOL_VALUES_PER_TOKEN * context_window:
        raise ContextLengthError(
            f"tools contains {value_count:,} JSON values, more than fit in the context window. "
            "Send fewer tools or smaller schemas."
        )
    request = body.to_request()
    parts = [part for message in request.messages for part in message.parts()]
    parts += [part for part in iterate_tool_parts(request.tools) if part.overlays]
    _validate_count(len(parts), MAX_SPANS, "spans and other text parts")
    max_source_length = max((len(part.source or "") for part in parts), default=0)
    _validate_count(max_source_length, MAX_SOURCE_CHARACTERS, "characters in a source")
    calls = [call for message in request.messages for call in message.tool_calls]
    value_count = _count_values([json.loads(call.arguments.text) for call in calls])
    _validate_count(value_count, MAX_JSON_VALUES, "JSON values in past tool calls")
    return request


def _validate_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"The body exceeds {max_bytes:,} bytes. Send less, or increase --max-body-bytes."
        raise APIError(413, "request_too_large", message)


def _validate_count(count: int, limit: int, description: str) -> None:
    if count > limit:
        raise InputError(f"The request has {count:,} {description}. Send at most {limit:,}.")


def _count_delimiters(raw_body: bytes) -> int:
    return sum(map(raw_body.count, b",[{"))


def _count_values(values: Iterable[Any]) -> int:
    """Count the descendants of the JSON `values`. Raises `InputError` beyond `MAX_DEPTH`."""
    value_count = 0
    for _ in range(MAX_DEPTH + 1):
        containers = [
            value.values() if type(value) is dict else value
            for value in values
            if type(value) in (dict, list)
        ]
        if not containers:
            return value_count
        value_count += sum(map(len, containers))
        values = (child for children in containers for child in children)
    raise InputError(f"The request nests deeper than {MAX_DEPTH} levels. Flatten it.")
