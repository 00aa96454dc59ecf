"""Failures as HTTP statuses with OpenAI's error body."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from fastapi.responses import JSONResponse

from overlay_guard.protocol.responses import write_error

_LOGGER = logging.getLogger("uvicorn.error")
_STATUS_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class APIError(Exception):
    """A failure to report to the client, with its HTTP `status` and OpenAI error `code`."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    def to_body(self) -> dict[str, Any]:
        """Return the JSON error body."""
        return write_error(self.status, self.code, str(self))

    def to_response(self, headers: Mapping[str, str] | None = None) -> JSONResponse:
        """Return the HTTP response. `headers` replaces the status's default headers."""
        headers = headers or _STATUS_HEADERS.get(self.status)
        return JSONResponse(self.to_body(), self.status, headers)


def report_internal_error(error: Exception) -> APIError:
    """Log the traceback of `error` and return a 500. Its message may contain prompt text."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _LOGGER.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return APIError(500, "internal_error", "Internal server error. See the server's log.")
