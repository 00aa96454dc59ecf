"""An engine that sends requests to a server and verifies that their marks were applied."""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from functools import partial

from pydantic import ValidationError

from overlay_guard.engines import Engine
from overlay_guard.engines.remote.connection import Connection, parse_json_body
from overlay_guard.errors import InputError, RenderError, ServerError, UnprotectedError
from overlay_guard.messages import iterate_tool_parts
from overlay_guard.protocol.chat_completions import ChatStreamParser
from overlay_guard.protocol.requests import write_request
from overlay_guard.protocol.responses import RenderedPrompt, ServedModel
from overlay_guard.rendering import Rendered
from overlay_guard.reply import Chunk, Provenance, Reply
from overlay_guard.request import Request
from overlay_guard.spans import Part

_CHAT_PATH = "chat/completions"


class RemoteEngine(Engine):
    """Runs requests on a server started with `overlay-guard serve`.

    Args:
        connection: The transport to the server.
        model: The model name that the server must serve, or None for its first model.
        concurrency: The maximum number of a batch's requests in flight at once.

    Raises:
        InputError: If `concurrency` is less than 1.
    """

    def __init__(self, connection: Connection, model: str | None, concurrency: int) -> None:
        if concurrency < 1:
            raise InputError(f"concurrency must be > 0, got {concurrency!r}.")
        self._connection, self._requested_model, self._concurrency = connection, model, concurrency
        self.model_name, self.server = model, connection.server
        self._served_model: ServedModel | None = None

    def fetch_model(self) -> ServedModel:
        """Fetch the model's entry in `/v1/models`.

        Raises:
            InputError: If the server does not serve the requested model.
            UnprotectedError: If the server does not support overlays.
            ServerError: If the request fails.
        """
        with self._reject_missing_listing(), self._connection.open("models") as response:
            response.read()
            return self._cache_model(parse_json_body(response))

    def render(self, request: Request) -> Rendered:
        """Return the prompt that the server's model would receive for `request`.

        Raises:
            OverlayGuardError: If the server rejects the request or cannot be reached.
        """
        model = self._get_cached_model(request) or self.fetch_model()
        body = self._build_body(request, model, stream=False)
        with self._connection.open("render", body) as response:
            try:
                return RenderedPrompt.model_validate_json(response.read()).to_rendered()
            except ValidationError:
                raise ServerError("The response of /v1/render is not a rendered prompt.") from None

    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        model = self._get_cached_model(request) or self.fetch_model()
        body = self._build_body(request, model, stream=True)
        with self._create_parser(request) as parser:
            with self._connection.open(_CHAT_PATH, body, request.trace_headers) as response:
                yield from map(parser.parse_line, filter(None, response.iter_lines()))
            yield parser.build_final_chunk()

    async def astream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        model = self._get_cached_model(request) or await self._afetch_model()
        body = self._build_body(request, model, stream=True)
        with self._create_parser(request) as parser:
            async with self._connection.aopen(_CHAT_PATH, body, request.trace_headers) as response:
                async for line in response.aiter_lines():
                    if line:
                        yield parser.parse_line(line)
            yield parser.build_final_chunk()

    def batch(self, requests: Sequence[Request]) -> list[Reply]:
        """Send up to `concurrency` requests at once. The first failure cancels the others."""
        if len(requests) <= 1:
            return super().batch(requests)
        if self._served_model is None:
            self.fetch_model()
        cancelled, pool = threading.Event(), ThreadPoolExecutor(self._concurrency)
        try:
            futures = [pool.submit(self._fetch_reply, request, cancelled) for request in requests]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [reply for future in futures if (reply := future.result())]
        finally:
            cancelled.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def close(self) -> None:
        self._connection.close()

    def _fetch_reply(self, request: Request, cancelled: threading.Event) -> Reply | None:
        with closing(self.stream(request)) as chunks:
            return next(chunk.reply for chunk in chunks if chunk.reply or cancelled.is_set())

    async def _afetch_model(self) -> ServedModel:
        with self._reject_missing_listing():
            async with self._connection.aopen("models") as response:
                await response.aread()
                return self._cache_model(parse_json_body(response))

    @contextmanager
    def _reject_missing_listing(self) -> Iterator[None]:
        """Treat a 404 from `/v1/models` as a listing without overlays."""
        try:
            yield
        except ServerError as error:
            if error.status == 404:
                self._cache_model(None)
            raise

    def _cache_model(self, listing: object) -> ServedModel:
        model = _select_model(listing, self._requested_model, self._connection.address)
        self._served_model, self.model_name = model, model.id
        return model

    def _get_cached_model(self, request: Request) -> ServedModel | None:
        """Return the cached entry, unless it lacks an overlay that a restarted server may have."""
        model = self._served_model
        return None if model is None or _find_missing_overlays(request, model) else model

    def _build_body(self, request: Request, model: ServedModel, stream: bool) -> bytes:
        if missing := _find_missing_overlays(request, model):
            raise RenderError(
                f"The text has the overlay {min(missing)!r}, which is not among the server's "
                f"{list(model.overlays)}. Serve an adapter that supports it, or remove the mark."
            )
        return write_request(request, self._requested_model, stream)

    @contextmanager
    def _create_parser(self, request: Request) -> Iterator[ChatStreamParser]:
        try:
            yield ChatStreamParser(
                partial(_verify_provenance, request), self._connection.check_timeout
            )
        except (ServerError, UnprotectedError):
            self._served_model = None  # A different server may respond at this address next.
            raise


def _select_model(listing: object, name: str | None, address: str) -> ServedModel:
    """Return the entry of `/v1/models` with id `name`, or the first entry if `name` is None."""
    match listing:
        case {"data": [_, *_] as entries} if all(isinstance(entry, dict) for entry in entries):
            selected = next((entry for entry in entries if name in (None, entry.get("id"))), None)
            if selected is None:
                names = ", ".join(str(entry.get("id")) for entry in entries)
                raise InputError(f"{address} does not serve model={name!r}. Use: {names:.500}.")
            try:
                return ServedModel.model_validate(selected)
            except ValidationError:
                pass
    raise UnprotectedError(
        f"{address} lists no model with overlays, so it would ignore the marks. Nothing was sent. "
        "Use a server started with `overlay-guard serve`."
    )


def _find_missing_overlays(request: Request, model: ServedModel) -> set[str]:
    return {name for part in request.parts() for name in part.overlays} - set(model.overlays)


def _verify_provenance(request: Request, provenance: Provenance | None) -> None:
    if provenance is not None:
        parts = _iterate_rendered_parts(request)
        sent = Counter((part.source, part.overlays) for part in parts if part.overlays)
        applied = Counter(
            (span.source, span.overlays) for span in provenance.spans if span.end > span.start
        )
        if not sent or (sent <= applied and provenance.marked_tokens > 0):
            return
    raise UnprotectedError(
        "The reply's provenance does not confirm the marks that were sent, so it was discarded. "
        "Check that no proxy removes 'overlays' or 'provenance'."
    )


def _iterate_rendered_parts(request: Request) -> Iterator[Part]:
    """Yield the parts that every chat template renders.

    A template may omit blank text, past reasoning, and the text that accompanies past tool calls.
    """
    parts = [] if request.options.tool_choice == "none" else [*iterate_tool_parts(request.tools)]
    for message in request.messages:
        arguments = (call.arguments for call in message.tool_calls)
        parts += [part for part in arguments if "".join(json.loads(part.text)).strip()]
        parts += () if message.tool_calls else message.content
    return (part for part in parts if part.text.strip())
