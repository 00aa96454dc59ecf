"""File writes that leave the previous contents intact after a crash or a full disk."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from overlay_guard.errors import OverlayGuardError, StorageError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into a `StorageError` that names `path`."""
    try:
        yield
    except OverlayGuardError:
        raise
    except OSError as error:
        raise StorageError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free disk space or choose another path, and run again."
        ) from error


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the contents of `path` with `data`, or raise `StorageError`.

    If two processes write one path at once, one may fail, but their bytes never mix.
    """
    partial = path.with_name(f"{path.name}.{uuid4().hex[:8]}.partial")
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale_file in path.parent.glob(f"{glob.escape(path.name)}.*.partial"):
            stale_file.unlink(missing_ok=True)
        try:
            _write_and_sync(partial, "xb", data)
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()


def append_bytes(path: Path, data: bytes) -> None:
    """Append `data` to `path` and sync it, or raise `StorageError`.

    A failure may leave a prefix of `data` at the end of the file, which readers must tolerate.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_and_sync(path, "ab", data)


def _write_and_sync(path: Path, mode: str, data: bytes) -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        if path.is_file():  # A device, such as /dev/null, cannot be synced.
            os.fsync(file.fileno())
