"""The core's errors as LangChain's model errors, which its retry and summarization code read."""

from collections.abc import Iterator
from contextlib import contextmanager

from langchain_core import exceptions

from overlay_guard import errors


class ContextOverflowError(errors.ContextLengthError, exceptions.ContextOverflowError):
    """The prompt exceeds the context window."""


class InvalidRequestError(errors.InputError, exceptions.ModelInvalidRequestError):
    """A message or option is invalid."""


class AuthenticationError(errors.ServerError, exceptions.ModelAuthenticationError):
    """The server rejected the API key."""


class PermissionDeniedError(errors.ServerError, exceptions.ModelPermissionDeniedError):
    """The server denied access."""


class NotFoundError(errors.ServerError, exceptions.ModelNotFoundError):
    """The server has no such model or route."""


class RateLimitError(errors.ServerError, exceptions.ModelRateLimitError):
    """The server is at capacity."""


class ServerConnectionError(errors.ServerError, exceptions.ModelConnectionError):
    """The server could not be reached, or stopped responding."""


class ServerAPIError(errors.ServerError, exceptions.ModelAPIError):
    """The server failed."""


_ERRORS_BY_STATUS: dict[int | None, type[errors.ServerError]] = {
    None: ServerConnectionError,
    401: AuthenticationError,
    403: PermissionDeniedError,
    404: NotFoundError,
    429: RateLimitError,
}


@contextmanager
def translate_errors() -> Iterator[None]:
    """Raise each core error again as a subclass that is also LangChain's class for it."""
    try:
        yield
    except exceptions.ModelError:
        raise
    except errors.ContextLengthError as error:
        raise ContextOverflowError(*error.args) from error
    except errors.InputError as error:
        raise InvalidRequestError(*error.args) from error
    except errors.ServerError as error:
        error_type = _ERRORS_BY_STATUS.get(error.status, ServerAPIError)
        raise error_type(str(error), error.status) from error
