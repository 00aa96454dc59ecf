"""Every error that overlay_guard raises. Each message names the cause and the remedy.

OverlayGuardError
├── InputError            a message, option or file is malformed
│   └── ContextLengthError    the prompt does not fit the model
├── TagError              a span was about to lose its tag
├── RenderError           the template or tokenizer cannot represent the marks
├── AdapterError          no adapter, a damaged one, or the wrong base model
├── ModelError            the model cannot be loaded, or its output cannot be used
│   └── OutOfMemoryError      a request does not fit in memory; the engine keeps running
├── UnprotectedError      untrusted text would reach a model without its overlay
├── ServerError           a server cannot start, cannot be reached, or fails
├── TrainingError         a training run cannot continue
├── StorageError          a file cannot be written, as when the disk is full
└── MissingExtraError     an optional dependency is not installed, or lacks a part
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class OverlayGuardError(Exception):
    """The base of every overlay_guard error."""


class InputError(OverlayGuardError, ValueError):
    """A message, option or file is malformed."""


class ContextLengthError(InputError):
    """The prompt does not fit the model's context window."""


class TagError(OverlayGuardError, TypeError):
    """A span was about to become a plain string."""


class RenderError(OverlayGuardError):
    """The chat template or tokenizer cannot represent the conversation with its marks."""


class AdapterError(OverlayGuardError):
    """The adapter is missing, damaged, or is incompatible with the model."""


class ModelError(OverlayGuardError):
    """The model cannot be loaded, or its output cannot be used."""


class OutOfMemoryError(ModelError, MemoryError):
    """A request does not fit in the device's memory. The engine keeps serving others."""


class UnprotectedError(OverlayGuardError):
    """Untrusted text would reach a model without its overlay."""


class ServerError(OverlayGuardError):
    """A server cannot start, cannot be reached, or fails. `status` is its HTTP status, if any."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TrainingError(OverlayGuardError):
    """A training run cannot continue."""


class StorageError(OverlayGuardError, OSError):
    """A file cannot be written."""


class MissingExtraError(OverlayGuardError, ImportError):
    """An optional dependency is not installed, or lacks a part that is needed."""


def format_validation_error(error: "ValidationError") -> str:
    """Return pydantic's first error as `location: message`, without the input value."""
    details = error.errors()[0]
    location = ".".join(map(str, details["loc"]))
    message = details["msg"].removeprefix("Value error, ")
    return f"{location}: {message}" if location else message


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure. On a CPU only the message shows that."""
    patterns = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and any(pattern in str(error).lower() for pattern in patterns)
    )


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert an `ImportError` in the block to a `MissingExtraError` with the install command."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        if extra == "vllm" and sys.version_info >= (3, 15):
            raise MissingExtraError(
                "vLLM 0.36 has no build for Python 3.15. Install overlay-guard[vllm] on "
                "Python 3.14, or use the local engine."
            ) from error
        library = (error.name or "").partition(".")[0]
        if not isinstance(error, ModuleNotFoundError) or sys.modules.get(library):
            raise MissingExtraError(
                f"An installed library does not suit overlay-guard[{extra}] ({error}). Run "
                f"`pip install -c constraints.txt '.[{extra}]'` in a checkout of overlay_guard."
            ) from error
        raise MissingExtraError(
            f"{error.name} is not installed. Install overlay-guard[{extra}]: "
            f"run `pip install '.[{extra}]'` in a checkout of overlay_guard."
        ) from error
