"""The server lifecycle: listening, readiness and graceful shutdown."""

from __future__ import annotations

import asyncio
import socket
import threading
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Self

import uvicorn

from overlay_guard.errors import ServerError
from overlay_guard.protocol.connection import KEY_VARIABLE, is_loopback
from overlay_guard_server.app import create_app
from overlay_guard_server.settings import Settings
from overlay_guard_server.state import ServerState
from overlay_guard_server.timeouts import TimeoutProtocol

if TYPE_CHECKING:
    from overlay_guard.engines.model import ModelEngine

_KEEP_ALIVE_SECONDS = 75
"""Longer than the idle timeout of clients and load balancers, so that they close first."""


class Server:
    """A context manager that listens on a background thread and drains requests on exit.

    The port opens first, so that `/health` responds while the caller loads an engine for `serve`.

    Args:
        settings: The server's configuration.

    Raises:
        InputError: If an API key is malformed.
        ServerError: If the address cannot be used, or is not loopback and there is no API key.
    """

    def __init__(self, settings: Settings) -> None:
        self._state = ServerState(settings)
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                create_app(self._state),
                log_level="warning",
                access_log=False,
                lifespan="off",
                ws="none",
                http=TimeoutProtocol,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=settings.drain_seconds,
            )
        )
        self._listener = _create_listener(settings)
        host, port = self._listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run_uvicorn()),
            name="overlay-guard-server",
            daemon=True,
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()

    @property
    def is_running(self) -> bool:
        """Whether the server's thread is running."""
        return self._thread.is_alive()

    def serve(self, engine: ModelEngine) -> None:
        """Run the self-test on `engine`, then accept requests. The caller closes the engine.

        Raises:
            UnprotectedError: If an overlay does not change the model's output.
        """
        asyncio.run_coroutine_threadsafe(self._state.start(engine), self._loop.result()).result()

    async def _run_uvicorn(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        with self._listener, closing(self._state):
            await self._uvicorn.serve([self._listener])


def _create_listener(settings: Settings) -> socket.socket:
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(
            settings.host or "0.0.0.0", settings.port, type=socket.SOCK_STREAM
        )[0]
        if not settings.api_keys and not is_loopback(str(address[0])):
            raise ServerError(
                f"Other machines could reach {address[0]}, so the server needs an API key. "
                f"Set {KEY_VARIABLE} or pass --api-key."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise ServerError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}. "
            "Choose another with --host or --port."
        ) from error
    # asyncio sets TCP_NODELAY only on a socket whose protocol is IPPROTO_TCP.
    return socket.socket(family, socket_type, protocol, listener.detach())
