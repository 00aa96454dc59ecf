"""Server configuration."""

from dataclasses import dataclass, field

from overlay_guard.errors import InputError


@dataclass(frozen=True, slots=True)
class Settings:
    """The configuration of a `Server`.

    Args:
        host: The address to listen on. A non-loopback address requires `api_keys`.
        port: The port to listen on. 0 selects a free port.
        api_keys: The accepted bearer tokens. Each has its own prefix cache.
        names: The model names that clients may use. Defaults to the engine's `model_name`.
        max_requests: The maximum number of running and waiting requests.
        max_body_bytes: The maximum size of a request body.
        drain_seconds: How long running requests may continue after shutdown starts.
        allow_unmarked: Whether to answer requests that contain no marked text.
        max_requests_per_key: The maximum number of running and waiting requests of one API key.
            With None, a key may use every slot that is not reserved for another key.
        audit_log: The file to which audit events are appended as JSON lines, `-` for standard
            output, or None for no JSON log.

    Raises:
        InputError: If a limit is less than 1.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    names: tuple[str, ...] = ()
    max_requests: int = 256
    max_body_bytes: int = 4 * 2**20
    drain_seconds: int = 60
    allow_unmarked: bool = False
    max_requests_per_key: int | None = None
    audit_log: str | None = None

    def __post_init__(self) -> None:
        for name in ("max_requests", "max_body_bytes", "max_requests_per_key"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be >= 1, got {value!r}.")
