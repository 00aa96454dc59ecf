"""Handlers of the routes that use the engine. Each holds a slot and stops on a disconnect."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import fastapi
from fastapi.responses import JSONResponse, Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from overlay_guard.audit import AuditEvent, RefusalEvent, emit_event
from overlay_guard.errors import InputError, OverlayGuardError, UnprotectedError
from overlay_guard.guard import stream_screened_chunks
from overlay_guard.policy import ToolPolicy
from overlay_guard.protocol import responses
from overlay_guard.protocol.chat_completions import ChatCompletionWriter
from overlay_guard.protocol.connection import ALLOW_UNMARKED_HEADER
from overlay_guard.protocol.requests import ChatBody
from overlay_guard.protocol.responses import ResponseWriter, StreamEvent, write_rendered
from overlay_guard.protocol.responses_api import ResponsesBody, ResponsesWriter
from overlay_guard.rendering import Rendered
from overlay_guard.reply import Chunk, Provenance, Reply
from overlay_guard.request import Request
from overlay_guard.telemetry import TracedChat
from overlay_guard_server import limits
from overlay_guard_server.errors import APIError
from overlay_guard_server.state import ServerState

_MAX_PENDING_CHUNKS = 64


@dataclass(frozen=True, slots=True)
class _ParsedRequest:
    body: ChatBody
    request: Request
    tool_policy: ToolPolicy | None


class RequestHandler(Response, ABC):
    """A response that does its work while it is sent, so that one block holds its resources."""

    _http_request: fastapi.Request

    def __init__(self, state: ServerState) -> None:
        super().__init__()
        self._state, self._start_time = state, time.perf_counter()
        self._request_id = secrets.token_hex(12)
        self._key_digest: str | None = None
        self._is_large = False
        self._resources = ExitStack()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._http_request = fastapi.Request(scope, receive, send)
        with self._resources:
            try:
                parsed = await self._read_request()
                self._admit_request(parsed)
            except (APIError, OverlayGuardError) as error:  # `TracedChat` reports later errors.
                event = RefusalEvent.from_error(error, request_id=self._request_id)
                emit_event(event, self._record_event)
                raise
            await self._send_response(parsed, send)

    async def _read_request(self) -> _ParsedRequest:
        state, http_request = self._state, self._http_request
        self._key_digest = state.authenticator.authenticate_request(http_request.headers)
        context_window = state.get_engine().context_window
        self._resources.enter_context(state.slots.acquire_slots(self._key_digest))
        raw_body = await limits.read_body(http_request, state.settings.max_body_bytes)
        parse_request = partial(self._parse_request, raw_body, context_window)
        self._is_large = limits.is_large_body(raw_body)
        if not self._is_large:
            state.scheduler.record_small_request()
            return parse_request()
        async with _cancel_on_disconnect(http_request.receive):
            return await state.scheduler.run_in_parser_thread(self._key_digest, parse_request)

    def _parse_request(self, raw_body: bytes, context_window: int) -> _ParsedRequest:
        body = self._parse_body(limits.parse_json(raw_body, context_window))
        request = limits.build_request(body, context_window)
        policy = None if body.tool_policy is None else ToolPolicy.from_dict(body.tool_policy)
        return _ParsedRequest(body, replace(request, cache_scope=self._key_digest or ""), policy)

    def _parse_body(self, value: Any) -> ChatBody:
        return ChatBody.read(value)

    def _admit_request(self, parsed: _ParsedRequest) -> None:
        self._state.get_model(parsed.body.model)

    def _record_event(self, event: AuditEvent) -> None:
        self._state.record_event(self._key_digest, event)

    @abstractmethod
    async def _send_response(self, parsed: _ParsedRequest, send: Send) -> None: ...


class RenderHandler(RequestHandler):
    """`POST /v1/render`."""

    async def _send_response(self, parsed: _ParsedRequest, send: Send) -> None:
        engine, http_request = self._state.get_engine(), self._http_request

        def build_response() -> Response:
            prompt = engine.render_and_validate(parsed.request)
            return JSONResponse(write_rendered(prompt, engine.adapter_config.overlays))

        async with _cancel_on_disconnect(http_request.receive):
            response = await (
                self._state.scheduler.run_in_parser_thread(
                    parsed.request.cache_scope, build_response
                )
                if self._is_large
                else asyncio.to_thread(build_response)
            )
        await response(http_request.scope, http_request.receive, send)


class ChatHandler(RequestHandler):
    """`POST /v1/chat/completions`. One task per choice puts its chunks into a shared queue."""

    def __init__(self, state: ServerState) -> None:
        super().__init__(state)
        self._chunks: asyncio.Queue[tuple[int, Chunk] | Exception] = asyncio.Queue(
            _MAX_PENDING_CHUNKS
        )
        self._prompt: Rendered | None = None
        self._replies: dict[int, Reply] = {}
        self._rendering_tasks: dict[asyncio.Task[Any], Callable[[], None]] = {}
        """The function that releases each rendering task's thread."""
        self._is_closed = False

    def _create_writer(self, body: ChatBody, model: str) -> ResponseWriter:
        return ChatCompletionWriter(self._request_id, model, body.n or 1, body.include_usage)

    def _admit_request(self, parsed: _ParsedRequest) -> None:
        super()._admit_request(parsed)
        state, body = self._state, parsed.body
        is_declared = (
            state.settings.allow_unmarked
            or body.allow_unmarked
            or self._http_request.headers.get(ALLOW_UNMARKED_HEADER, "").lower() == "true"
        )
        if not is_declared and _is_unmarked(parsed.request):
            raise UnprotectedError(
                "The request contains no marked text, so no overlay would protect it. Send each "
                'untrusted document as a text part with "overlays": ["nx"], or use an '
                "overlay_guard integration. If all of its text is trusted, send "
                f'"allow_unmarked": true or the header `{ALLOW_UNMARKED_HEADER}: true`, or start '
                "the server with --allow-unmarked."
            )
        if body.n and body.n > 1:
            if body.n > state.slots.max_per_key:
                raise InputError(f"n must be <= {state.slots.max_per_key}, got {body.n}.")
            slots = state.slots.acquire_slots(parsed.request.cache_scope, body.n - 1)
            self._resources.enter_context(slots)

    async def _send_response(self, parsed: _ParsedRequest, send: Send) -> None:
        body, http_request = parsed.body, self._http_request
        writer = self._create_writer(body, self._state.get_model(body.model).id)
        choice_count = body.n or 1
        for index in range(choice_count):
            task = asyncio.create_task(self._generate_choice(parsed, index))
            self._resources.callback(self._cancel_choice, task)
        if body.stream:
            await self._send_stream(writer, choice_count, send)
            return
        async with _cancel_on_disconnect(http_request.receive):
            while len(self._replies) < choice_count:
                await self._receive_chunk()
        response = JSONResponse(writer.write_response(self._get_replies()))
        await response(http_request.scope, http_request.receive, send)

    async def _generate_choice(self, parsed: _ParsedRequest, index: int) -> None:
        request, metrics = parsed.request, self._state.metrics
        if index and request.options.seed is not None:  # Equal seeds would give equal choices.
            seed = (request.options.seed + index) % 2**64
            request = replace(request, options=request.options.model_copy(update={"seed": seed}))
        try:
            engine = self._state.get_engine()
            chat = TracedChat(
                engine,
                request,
                bool(parsed.body.stream),
                self._http_request.headers,
                on_event=self._record_event,
                request_id=self._request_id,
            )
            is_first_chunk = True
            async with aclosing(
                stream_screened_chunks(chat, self._stream_engine, parsed.tool_policy)
            ) as chunks:
                async for chunk in chunks:
                    elapsed_seconds = time.perf_counter() - self._start_time
                    if is_first_chunk:
                        metrics.first_token_seconds.observe(elapsed_seconds)
                        is_first_chunk = False
                    if reply := chunk.reply:
                        metrics.reply_seconds.observe(elapsed_seconds)
                        metrics.record_reply(reply)
                        if parsed.body.parallel_tool_calls is False:
                            reply = replace(reply, tool_calls=reply.tool_calls[:1])
                            chunk = replace(chunk, reply=reply)
                    await self._chunks.put((index, chunk))
        except Exception as error:
            await self._chunks.put(error)

    async def _stream_engine(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Yield the engine's chunks. A large request holds a render thread until it is rendered."""
        task, scheduler = asyncio.current_task(), self._state.scheduler
        assert task is not None

        def finish_rendering() -> None:
            if task in self._rendering_tasks:
                self._rendering_tasks.pop(task)()
                if self._is_closed:
                    raise asyncio.CancelledError

        def record_prompt(prompt: Rendered) -> None:
            # Withheld calls cause follow-up prompts, but provenance describes the first prompt.
            self._prompt = self._prompt or prompt
            finish_rendering()

        async with aclosing(self._state.get_engine().astream(request, record_prompt)) as chunks:
            async with scheduler.get_start_semaphore(request.cache_scope, self._is_large):
                if self._is_large:
                    self._rendering_tasks[task] = await scheduler.acquire_render_thread()
                try:
                    first_chunk = await anext(chunks)
                finally:
                    finish_rendering()
            yield first_chunk
            async for chunk in chunks:
                yield chunk

    def _cancel_choice(self, task: asyncio.Task[None]) -> None:
        self._is_closed = True
        # A thread cannot be cancelled, so a rendering task keeps its thread and cancels itself
        # afterwards. Otherwise clients could fill the executor by disconnecting.
        if task not in self._rendering_tasks:
            task.cancel()

    async def _receive_chunk(self) -> tuple[int, Chunk]:
        item = await self._chunks.get()
        if isinstance(item, Exception):
            raise item
        index, chunk = item
        if chunk.reply:
            self._replies[index] = chunk.reply
        return item

    def _get_replies(self) -> list[Reply]:
        return [self._replies[index] for index in sorted(self._replies)]

    async def _send_stream(self, writer: ResponseWriter, choice_count: int, send: Send) -> None:
        http_request = self._http_request
        first_item: tuple[int, Chunk] | None = None
        # The status is delayed until the first chunk or heartbeat, so a rejection has its own.
        async with _cancel_on_disconnect(http_request.receive):
            with suppress(TimeoutError):
                async with asyncio.timeout(responses.HEARTBEAT_SECONDS):
                    first_item = await self._receive_chunk()
        failure: Exception | None = ClientDisconnect()

        async def generate_events() -> AsyncIterator[ServerSentEvent]:
            nonlocal failure
            if first_item is None:
                yield _build_heartbeat()
            try:
                async for event in self._generate_events(writer, choice_count, first_item):
                    yield _encode_event(event)
                failure = None
            except Exception as error:
                failure = api_error = self._state.convert_error(error)
                yield _encode_event(writer.write_failure(api_error.to_body()))

        response = EventSourceResponse(
            generate_events(),
            ping=responses.HEARTBEAT_SECONDS,
            ping_message_factory=_build_heartbeat,
        )
        await response(http_request.scope, http_request.receive, send)
        if failure:
            raise failure  # The middleware counts the request under this failure's status.

    async def _generate_events(
        self, writer: ResponseWriter, choice_count: int, first_item: tuple[int, Chunk] | None
    ) -> AsyncIterator[StreamEvent]:
        index, chunk = first_item or await self._receive_chunk()
        assert self._prompt is not None, "An engine calls on_prompt before its first chunk."
        adapter_name = self._state.get_engine().adapter_config.name
        provenance = Provenance(adapter_name, self._prompt.marked_tokens, self._prompt.spans)
        for event in (*writer.write_start(provenance), *writer.write_chunk(chunk, index)):
            yield event
        while len(self._replies) < choice_count:
            index, chunk = await self._receive_chunk()
            for event in writer.write_chunk(chunk, index):
                yield event
        for event in writer.write_end(self._get_replies()):
            yield event


class ResponsesHandler(ChatHandler):
    """`POST /v1/responses`: a chat completion in a different request and response format."""

    _responses_body: ResponsesBody

    def _parse_body(self, value: Any) -> ChatBody:
        self._responses_body = ResponsesBody.read(value)
        return self._responses_body.to_chat_body()

    def _create_writer(self, body: ChatBody, model: str) -> ResponseWriter:
        return ResponsesWriter(self._request_id, model, self._responses_body)


def _is_unmarked(request: Request) -> bool:
    """Return whether `request` has no marks and is not a turn of a tool loop.

    An agent's first turn has no untrusted text yet, and its tool results are marked by default.
    """
    if request.get_callable_tools():
        return False
    for message in request.messages:
        if message.role == "tool":
            return False
        # An empty marked document still shows that the caller marks; an empty past reply does not.
        parts = (part for part in message.parts() if part.text or message.role != "assistant")
        if any(part.overlays for part in parts):
            return False
    return True


def _build_heartbeat() -> ServerSentEvent:
    return ServerSentEvent(comment=responses.HEARTBEAT_COMMENT, sep="\n")


def _encode_event(event: StreamEvent) -> ServerSentEvent:
    if isinstance(event, str):
        return ServerSentEvent(event, sep="\n")
    # The JSON is ASCII, because some clients also end a line at U+2028.
    return ServerSentEvent(json.dumps(event), event=event.get("type"), sep="\n")


@asynccontextmanager
async def _cancel_on_disconnect(receive: Receive) -> AsyncIterator[None]:
    """Cancel the block and raise `ClientDisconnect` when the client disconnects."""

    async def wait_for_disconnect() -> None:
        await receive()  # The body has been read, so the next message is the disconnect.
        timeout.reschedule(0)

    try:
        async with asyncio.timeout(None) as timeout:
            listener = asyncio.create_task(wait_for_disconnect())
            try:
                yield
            finally:
                listener.cancel()
    except TimeoutError:
        if timeout.expired():
            raise ClientDisconnect from None
        raise
