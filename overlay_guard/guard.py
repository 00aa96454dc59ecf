"""`Guard`: a chat model that reads marked text but does not follow its instructions."""

from __future__ import annotations

import asyncio
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import ExitStack, aclosing, closing
from inspect import iscoroutinefunction
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, Self, Unpack

from overlay_guard.audit import EventCallback, RefusalEvent, emit_event
from overlay_guard.engines import Engine
from overlay_guard.errors import InputError, OverlayGuardError, RenderError, require_extra
from overlay_guard.messages import Conversation
from overlay_guard.policy import ToolPolicy
from overlay_guard.reply import Chunk, Reply
from overlay_guard.request import ChatOptions, Request
from overlay_guard.screening import ReplyScreener
from overlay_guard.telemetry import TracedChat

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from overlay_guard.overlays import AdapterSource

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_FOLLOW_UP_ERRORS = (InputError, RenderError)
"""A follow-up may exceed the context window or the template. The caller's request was valid."""


class GuardOptions(ChatOptions, total=False):
    """The keyword arguments of `Guard.chat`, `batch`, `stream`, `achat` and `astream`."""

    tool_policy: ToolPolicy | None


class Guard:
    """A chat model with its overlays. One guard may be shared between threads.

    Args:
        engine: The engine that generates replies. `local` and `remote` create one.
        on_event: Called with each audit event, from the thread that runs the chat.

    Raises:
        InputError: If `on_event` is not a synchronous function.
    """

    settings: dict[str, dict[str, Any]] | None = None
    """`{"local": arguments}` or `{"remote": arguments}`, without `api_key` and `on_event`."""

    def __init__(self, engine: Engine, on_event: EventCallback | None = None) -> None:
        if on_event is not None and (not callable(on_event) or iscoroutinefunction(on_event)):
            raise InputError(f"on_event must be a synchronous function, got {on_event!r:.80}.")
        self.engine, self.on_event = engine, on_event

    @classmethod
    def local(
        cls,
        model: str | PathLike[str] | PreTrainedModel = DEFAULT_MODEL,
        *,
        adapter: AdapterSource | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        tokenizer: PreTrainedTokenizerBase | None = None,
        on_event: EventCallback | None = None,
    ) -> Guard:
        """Run a transformers model in this process.

        Args:
            model: A Hugging Face name, a directory, or a model that is already loaded.
            adapter: A directory, a bundled adapter's name or a Hugging Face repo, or a list.
                By default, the bundled `nx` adapter that was trained for this model.
            device: By default CUDA where there is one, else the CPU.
            dtype: By default bfloat16 where the device or the CPU kernels support it, else float32.
            tokenizer: By default the model's own.
            on_event: Called with each audit event.

        Raises:
            AdapterError: If no adapter is compatible with the model.
            ModelError: If the model cannot be loaded.
            MissingExtraError: If the `local` extra is not installed.
        """
        with require_extra("local"):
            from overlay_guard.engines.local import LocalEngine

        guard = cls(LocalEngine.load(model, adapter, device, dtype, tokenizer), on_event)
        guard._store_settings(
            "local", model=model, adapter=adapter, device=device, dtype=dtype, tokenizer=tokenizer
        )
        return guard

    @classmethod
    def remote(
        cls,
        base_url: str | None = None,
        api_key: str | None = None,
        *,
        model: str | None = None,
        timeout: float | None = 600,
        max_retries: int = 3,
        concurrency: int = 32,
        max_silence: float | None = 15,
        headers: Mapping[str, str] | None = None,
        on_event: EventCallback | None = None,
    ) -> Guard:
        """Use a server started with `overlay-guard serve`. The first call connects to it.

        Args:
            base_url: Such as `http://127.0.0.1:8000`, with or without `/v1`. By default
                `OVERLAY_GUARD_BASE_URL`.
            api_key: One of the server's keys. By default `OVERLAY_GUARD_API_KEY`.
            model: The model name that the server must serve. By default any.
            timeout: The maximum wait for a reply's next chunk, in seconds.
            max_retries: The number of retries when the server is busy or unreachable.
            concurrency: The number of a batch's conversations that are sent at once.
            max_silence: The maximum wait for any data, in seconds. A busy server sends a heartbeat
                every 5 seconds.
            headers: Extra HTTP headers for every request.
            on_event: Called with each audit event.

        Raises:
            InputError: If there is no URL, or an argument is invalid.
        """
        from overlay_guard.engines.remote import Connection, RemoteEngine

        connection = Connection(base_url, api_key, timeout, max_silence, max_retries, headers)
        guard = cls(RemoteEngine(connection, model, concurrency), on_event)
        guard._store_settings(
            "remote",
            base_url=base_url,
            model=model,
            timeout=timeout,
            max_retries=max_retries,
            concurrency=concurrency,
            max_silence=max_silence,
            headers=headers,
        )
        return guard

    def _store_settings(self, factory: str, **arguments: object) -> None:
        converted = {k: fspath(v) if isinstance(v, PathLike) else v for k, v in arguments.items()}
        self.settings = {factory: converted}

    def close(self) -> None:
        """Release the engine's threads and connections. Leaving a `with` block does this too."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def chat(self, messages: Conversation, **options: Unpack[GuardOptions]) -> Reply:
        """Generate the reply to one conversation.

        Args:
            messages: OpenAI-shaped messages. Content may contain spans and template strings.
            **options: Sampling options, `tools`, `tool_policy` and the rest of `GuardOptions`.

        Returns:
            The reply, with its tool calls screened.

        Raises:
            InputError: If a message or option is invalid, or the prompt is too long.
            OverlayGuardError: If the marks cannot be applied, or the engine fails.
        """
        return self.batch([messages], **options)[0]

    def batch(
        self, conversations: Iterable[Conversation], **options: Unpack[GuardOptions]
    ) -> list[Reply]:
        """Run `chat` on many conversations together, and return the replies in the same order."""
        if not isinstance(conversations, Iterable):
            raise InputError(f"conversations must be a list, not {type(conversations).__name__}.")
        chats = [self._create_chat(messages, options, streams=False) for messages in conversations]
        with ExitStack() as stack:
            screeners = [
                _create_screener(stack.enter_context(chat), options.get("tool_policy"))
                for chat in chats
            ]
            first_replies = self.engine.batch([chat.request for chat in chats])
            replies = []
            for chat, screener, reply in zip(chats, screeners, first_replies, strict=True):
                first_chunk = screener.process_chunk(Chunk(reply.text, reply))
                chunks = map(chat.record_chunk, [first_chunk, *self._generate_chunks(screener)])
                replies += [chunk.reply for chunk in chunks if chunk.reply]
            return replies

    def stream(self, messages: Conversation, **options: Unpack[GuardOptions]) -> Iterator[Chunk]:
        """Run `chat`, yielding text as it is generated. The last chunk has the whole `reply`."""
        chat = self._create_chat(messages, options, streams=True)
        return self._stream_chunks(chat, options.get("tool_policy"))

    async def achat(self, messages: Conversation, **options: Unpack[GuardOptions]) -> Reply:
        """Run `chat` without blocking the event loop."""
        chat = self._create_chat(messages, options, streams=False)
        chunks = self._astream_chunks(chat, options.get("tool_policy"))
        (reply,) = [chunk.reply async for chunk in chunks if chunk.reply]
        return reply

    def astream(
        self, messages: Conversation, **options: Unpack[GuardOptions]
    ) -> AsyncIterator[Chunk]:
        """Run `stream` without blocking the event loop."""
        chat = self._create_chat(messages, options, streams=True)
        return self._astream_chunks(chat, options.get("tool_policy"))

    def _create_chat(
        self, messages: Conversation, options: GuardOptions, streams: bool
    ) -> TracedChat:
        chat_options = options.copy()
        try:
            if not isinstance(policy := chat_options.pop("tool_policy", None), ToolPolicy | None):
                raise InputError(f"tool_policy must be a ToolPolicy, not {type(policy).__name__}.")
            request = Request.parse(messages, chat_options)
        except OverlayGuardError as error:
            emit_event(RefusalEvent.from_error(error), self.on_event)
            raise
        return TracedChat(self.engine, request, streams, on_event=self.on_event)

    def _generate_chunks(self, screener: ReplyScreener) -> Generator[Chunk, None, None]:
        while request := screener.take_request():
            try:
                with closing(self.engine.stream(request)) as chunks:
                    yield from map(screener.process_chunk, chunks)
            except _FOLLOW_UP_ERRORS:
                if not screener.follow_up_count:
                    raise
                yield screener.abandon_follow_up()

    def _stream_chunks(self, chat: TracedChat, policy: ToolPolicy | None) -> Iterator[Chunk]:
        with chat:
            screener = _create_screener(chat, policy)
            with closing(self._generate_chunks(screener)) as chunks:
                yield from (chat.record_chunk(c) for c in chunks if c.reply or c.text)

    async def _astream_chunks(
        self, chat: TracedChat, policy: ToolPolicy | None
    ) -> AsyncIterator[Chunk]:
        async with aclosing(stream_screened_chunks(chat, self.engine.astream, policy)) as chunks:
            async for chunk in chunks:
                if chunk.reply or chunk.text:
                    yield chunk


def _create_screener(chat: TracedChat, policy: ToolPolicy | None) -> ReplyScreener:
    return ReplyScreener(chat.request, policy, chat.record_decision, chat.is_remote)


async def stream_screened_chunks(
    chat: TracedChat,
    astream: Callable[[Request], AsyncGenerator[Chunk, None]],
    tool_policy: ToolPolicy | None = None,
) -> AsyncGenerator[Chunk, None]:
    """Run one chat on an engine, with tracing, audit events and screening.

    Args:
        chat: The chat, which this function enters and exits.
        astream: The engine's `astream`. It is called again for each follow-up to withheld calls.
        tool_policy: The tool-call policy, if any.

    Yields:
        The engine's chunks, empty ones included. Only the last has a reply.
    """
    with chat:
        screener = _create_screener(chat, tool_policy)
        while request := screener.take_request():
            try:
                async with aclosing(astream(request)) as chunks:
                    async for chunk in chunks:
                        if chunk.reply and chunk.reply.tool_calls:
                            chunk = await asyncio.to_thread(screener.process_chunk, chunk)
                        else:
                            chunk = screener.process_chunk(chunk)
                        yield chat.record_chunk(chunk)
            except _FOLLOW_UP_ERRORS:
                if not screener.follow_up_count:
                    raise
                yield chat.record_chunk(screener.abandon_follow_up())
