"""The server's audit log: one JSON object per line."""

import json
import queue
import sys
import threading
from contextlib import suppress
from pathlib import Path

from prometheus_client import Counter

from overlay_guard.audit import AuditEvent
from overlay_guard.errors import ServerError

MAX_PENDING_EVENTS = 10_000
_CLOSE_TIMEOUT_SECONDS = 5


class AuditLog:
    """Writes events on a background thread, so that a blocked pipe cannot block the event loop.

    Args:
        path: The file to append to, or `-` for standard output.
        dropped_events: Counts the events lost to a full queue or a failed write.

    Raises:
        ServerError: If `path` cannot be opened.
    """

    def __init__(self, path: str, dropped_events: Counter) -> None:
        self._dropped_events = dropped_events
        try:
            # Unbuffered, so that a blocked write holds no lock that interpreter shutdown needs.
            self._file = (
                open(sys.stdout.fileno(), "wb", buffering=0, closefd=False)  # noqa: SIM115
                if path == "-"
                else Path(path).open("ab", buffering=0)  # noqa: SIM115
            )
        except OSError as error:
            raise ServerError(
                f"Cannot open audit_log={path!r}: {error}. Pass a writable file to --audit-log."
            ) from error
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._write_lines, name="overlay-guard-audit", daemon=True
        )
        self._thread.start()

    def write_event(self, event: AuditEvent, key_index: int | None) -> None:
        """Queue `event`, with the index of the caller's key in `Settings.api_keys`."""
        if self._lines.qsize() >= MAX_PENDING_EVENTS:
            self._dropped_events.inc()
        else:
            self._lines.put(f"{json.dumps(event.to_dict() | {'key_index': key_index})}\n".encode())

    def close(self) -> None:
        """Write the queued events and close the file."""
        self._lines.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _write_lines(self) -> None:
        with suppress(OSError), self._file:
            for line in iter(self._lines.get, None):
                try:
                    while line:
                        line = line[self._file.write(line) :]
                except OSError:
                    self._dropped_events.inc()
