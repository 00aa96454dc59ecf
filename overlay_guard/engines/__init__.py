"""Engines turn a request into a reply. Each one applies the marks or raises."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Sequence

from overlay_guard.reply import Chunk, Reply
from overlay_guard.request import Request


class Engine(ABC):
    """Only `stream` is required; an engine overrides the rest where it can do better."""

    model_name: str | None = None
    """The model's name, once it is known."""
    server: tuple[str, int] | None = None
    """The host and port that requests go to, unless the model runs here."""

    @abstractmethod
    def stream(self, request: Request) -> Generator[Chunk, None, None]:
        """Yield text as it is generated. The last chunk contains the reply.

        A step with no text yields an empty chunk, so that the caller can stop between steps.
        """

    def batch(self, requests: Sequence[Request]) -> list[Reply]:
        """Return the replies to `requests`, in the same order."""
        chunks = (chunk for request in requests for chunk in self.stream(request))
        return [chunk.reply for chunk in chunks if chunk.reply]

    def close(self) -> None:  # noqa: B027
        """Release threads, processes and connections. Most engines hold none."""

    async def astream(self, request: Request) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, with each step in a worker thread. Cancelling stops the generation."""
        chunks = self.stream(request)
        while chunk := await asyncio.to_thread(next, chunks, None):
            yield chunk
