"""HTTP transport to one server: URL, API key, headers, timeouts and retries."""

from __future__ import annotations

import asyncio
import os
import random
import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
)

from overlay_guard.errors import InputError, ServerError
from overlay_guard.protocol.connection import (
    ALLOW_UNMARKED_HEADER,
    KEY_VARIABLE,
    URL_VARIABLE,
    build_client_options,
)
from overlay_guard.protocol.responses import read_error

MAX_RETRY_AFTER_SECONDS = 60.0
"""A response whose `Retry-After` exceeds this is not retried."""

_CONNECT_TIMEOUT_SECONDS = 4.0
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)
_RETRYABLE_ERRORS = (httpx.NetworkError, httpx.ConnectTimeout, httpx.RemoteProtocolError)
_BACKOFF = wait_exponential(multiplier=0.5, max=8)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")

type _HeaderPairs = tuple[tuple[str, str], ...]


class Connection:
    """Sends requests to one server. A request is never retried once its response has started.

    Args:
        base_url: The server's URL, with or without `/v1`. None reads `OVERLAY_GUARD_BASE_URL`.
        api_key: The bearer token. None reads the first key in `OVERLAY_GUARD_API_KEY`.
        timeout: The maximum seconds between two events of a reply, or None for no limit.
        max_silence: The maximum seconds without an event or a heartbeat, or None for no limit.
        max_retries: The maximum number of retries after a transient failure.
        headers: Extra headers for every request. They override the default headers.

    Raises:
        InputError: If an argument is invalid, or no URL is configured.
    """

    def __init__(
        self,
        base_url: str | None,
        api_key: str | None,
        timeout: float | None,
        max_silence: float | None,
        max_retries: int,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        for name, seconds in (("timeout", timeout), ("max_silence", max_silence)):
            if seconds is not None and not seconds > 0:
                raise InputError(f"{name} must be > 0 seconds or None, got {seconds!r}.")
        if max_retries < 0:
            raise InputError(f"max_retries must be >= 0, got {max_retries!r}.")
        if api_key is None:
            api_key = next(iter(os.environ.get(KEY_VARIABLE, "").split()), None)
        options = build_client_options(
            os.environ.get(URL_VARIABLE, "") if base_url is None else base_url,
            api_key,
            f"base_url or {URL_VARIABLE} must be a URL such as http://127.0.0.1:8000, "
            "with no query.",
        )
        url: httpx.URL = options["base_url"]
        url = url.copy_with(path=url.path.rstrip("/").removesuffix("/v1") + "/v1/")
        self.address = str(url.copy_with(userinfo=b""))
        self.server = url.host, url.port or (443 if url.scheme == "https" else 80)

        # The SDK's caller tags text explicitly, so a remote guard accepts what a local one does.
        default_headers = {"Content-Type": "application/json", ALLOW_UNMARKED_HEADER: "true"}
        all_headers = httpx.Headers(options["headers"] | default_headers)
        all_headers.update(_validate_headers(headers or {}))
        timeouts = [seconds for seconds in (timeout, max_silence) if seconds is not None]
        self._timeout, self._read_timeout = timeout, min(timeouts, default=None)
        self._client_options: dict[str, Any] = options | {
            "base_url": url,
            "headers": all_headers,
            "timeout": httpx.Timeout(
                self._read_timeout, connect=min([*timeouts, _CONNECT_TIMEOUT_SECONDS])
            ),
            "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),
            "verify": httpx.create_ssl_context(),
        }
        self._retry_options: dict[str, Any] = {
            "retry": retry_if_exception(_is_retryable),
            "wait": _compute_retry_delay,
            "stop": stop_after_attempt(max_retries + 1),
            "reraise": True,
        }
        self._clients = {os.getpid(): httpx.Client(**self._client_options)}

    @property
    def _client(self) -> httpx.Client:
        """This process's client. A forked child must not read from its parent's sockets."""
        process_id = os.getpid()
        if process_id not in self._clients:
            self._clients.setdefault(process_id, httpx.Client(**self._client_options))
        return self._clients[process_id]

    def close(self) -> None:
        """Close the pooled connections."""
        self._client.close()

    @contextmanager
    def open(
        self, path: str, body: bytes | None = None, headers: _HeaderPairs = ()
    ) -> Iterator[httpx.Response]:
        """Send a request, with retries.

        Args:
            path: The route, relative to `/v1/`.
            body: The JSON body of a POST request, or None for a GET request.
            headers: Extra headers for this request.

        Yields:
            A successful response whose body has not been read.

        Raises:
            InputError: If the connection is closed.
            OverlayGuardError: The error that the server reports.
            ServerError: If the server is unreachable, times out or disconnects.
        """
        request = self._build_request(path, body, headers)

        def send_request() -> httpx.Response:
            response = self._client.send(request, stream=True)
            if not response.is_success:
                response.read()
            return response.raise_for_status()

        with self._convert_send_errors():
            response = Retrying(sleep=time.sleep, **self._retry_options)(send_request)
        with closing(response), self._convert_read_errors():
            yield response

    @asynccontextmanager
    async def aopen(
        self, path: str, body: bytes | None = None, headers: _HeaderPairs = ()
    ) -> AsyncIterator[httpx.Response]:
        """The asynchronous version of `open`."""
        request = self._build_request(path, body, headers)

        async def send_request() -> httpx.Response:
            response = await client.send(request, stream=True)
            if not response.is_success:
                await response.aread()
            return response.raise_for_status()

        # One client per call: a connection is bound to an event loop, and a guard is not.
        async with httpx.AsyncClient(**self._client_options) as client:
            with self._convert_send_errors():
                retrying = AsyncRetrying(sleep=asyncio.sleep, **self._retry_options)
                response: httpx.Response = await retrying(send_request)
            async with aclosing(response):
                with self._convert_read_errors():
                    yield response

    def check_timeout(self, idle_seconds: float) -> None:
        """Raise `ServerError` if `idle_seconds` of heartbeats without an event reach `timeout`."""
        if self._timeout is not None and idle_seconds >= self._timeout:
            raise self._build_timeout_error()

    def _build_request(self, path: str, body: bytes | None, headers: _HeaderPairs) -> httpx.Request:
        if self._client.is_closed:
            raise InputError("This guard is closed. Create another with Guard.remote.")
        method = "POST" if body else "GET"
        return self._client.build_request(method, path, content=body, headers=headers)

    @contextmanager
    def _convert_send_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            raise read_error(parse_json_body(error.response), error.response.status_code) from None
        except (httpx.ReadTimeout, httpx.WriteTimeout) as error:
            raise self._build_silence_error() from error
        except httpx.HTTPError as error:
            raise ServerError(
                f"Cannot reach {self.address} ({str(error) or type(error).__name__}). Check "
                "base_url, or start a server with `overlay-guard serve`."
            ) from error

    @contextmanager
    def _convert_read_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TimeoutException as error:
            raise self._build_silence_error() from error
        except httpx.HTTPError as error:
            raise ServerError(
                f"The connection to {self.address} was lost, so the reply is incomplete. "
                "Retry the request."
            ) from error

    def _build_silence_error(self) -> ServerError:
        if self._read_timeout == self._timeout:
            return self._build_timeout_error()
        return ServerError(
            f"{self.address} timed out: no data for max_silence={self._read_timeout:g} seconds, "
            "so it is hung or unreachable. Restart it. Behind a proxy that buffers streams, "
            "increase max_silence."
        )

    def _build_timeout_error(self) -> ServerError:
        return ServerError(
            f"{self.address} timed out: no output for timeout={self._timeout} seconds. "
            "Increase timeout, or reduce the server's load."
        )


def parse_json_body(response: httpx.Response) -> object:
    """Return the JSON body of a fully read `response`, or None if it is not JSON."""
    try:
        return response.json()
    except ValueError:
        return None


def _validate_headers(headers: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(headers, Mapping):
        raise InputError(f"headers must be a mapping, got {type(headers).__name__}.")
    for name, value in headers.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise InputError(f"headers contains the invalid header name {name!r:.80}.")
        if not isinstance(value, str) or not _HEADER_VALUE.fullmatch(value):
            raise InputError(
                f"headers[{name!r}] must be printable ASCII without surrounding whitespace."
            )
    return headers


def _is_retryable(error: BaseException) -> bool:
    if isinstance(error, httpx.HTTPStatusError):
        return (
            error.response.status_code in _RETRYABLE_STATUSES
            and _get_retry_after(error) <= MAX_RETRY_AFTER_SECONDS
        )
    return isinstance(error, _RETRYABLE_ERRORS)


def _compute_retry_delay(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    return max(_get_retry_after(error), _BACKOFF(state) * random.uniform(0.75, 1))


def _get_retry_after(error: BaseException | None) -> float:
    """Return the `Retry-After` delay in seconds, or 0 if the header is absent or malformed."""
    if not isinstance(error, httpx.HTTPStatusError):
        return 0
    header = error.response.headers.get("retry-after", "")
    try:
        date = parsedate_tz(header)
        return mktime_tz(date) - time.time() if date else float(header)
    except (OverflowError, ValueError):
        return 0
