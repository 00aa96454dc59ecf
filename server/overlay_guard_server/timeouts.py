"""Header and write timeouts, which uvicorn does not provide."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

from overlay_guard_server import limits


class TimeoutProtocol(H11Protocol):
    """Aborts a connection that sends its headers too slowly or stops reading its response.

    The application sees an aborted connection as a client disconnect, which releases its slot.
    """

    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any unsent byte pauses writing, so the write timeout also covers the end of a response.
        transport.set_write_buffer_limits(high=0)
        self._update_header_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._header_timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        self._update_header_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(limits.WRITE_TIMEOUT_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()
        super().resume_writing()

    def _update_header_timer(self) -> None:
        """Run the timer unless a request is being handled or the keep-alive timer is running.

        It therefore also limits the remaining body of a request that was rejected early.
        """
        if (self.cycle and not self.cycle.response_complete) or self.timeout_keep_alive_task:
            if self._header_timer:
                self._header_timer.cancel()
            self._header_timer = None
        elif self._header_timer is None:
            self._header_timer = self.loop.call_later(
                limits.HEADER_TIMEOUT_SECONDS, self.transport.abort
            )
