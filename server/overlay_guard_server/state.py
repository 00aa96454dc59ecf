"""The state of a running server: its engine, readiness and request slots."""

from __future__ import annotations

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from overlay_guard.audit import AuditEvent
from overlay_guard.errors import ContextLengthError, OutOfMemoryError, OverlayGuardError
from overlay_guard.protocol.responses import ServedModel, get_error_code
from overlay_guard_server.audit_log import AuditLog
from overlay_guard_server.auth import Authenticator
from overlay_guard_server.errors import APIError, report_internal_error
from overlay_guard_server.metrics import Metrics
from overlay_guard_server.scheduling import RequestScheduler, reduce_interpreter_pauses
from overlay_guard_server.settings import Settings

if TYPE_CHECKING:
    from overlay_guard.engines.model import ModelEngine

_OVERFLOW_PREFIX = "This model's maximum context length is"
_DEFAULT_MODEL_NAMES = ("", "auto", "default")
"""Names that select the first model. OpenAI's clients require a model name."""


class SlotPool:
    """Limits the requests in flight, so that one API key cannot exclude another.

    Half of `capacity` is reserved for the keys in equal shares, and any key may use the rest.

    Args:
        capacity: The total number of slots.
        key_count: The number of API keys, or 0 if the server has none.
        max_per_key: An additional limit on the slots of one key.
    """

    def __init__(self, capacity: int, key_count: int, max_per_key: int | None) -> None:
        key_count = max(key_count, 1)
        self._reserved_per_key = min(max(capacity // (2 * key_count), 1), capacity // key_count)
        self._shared_capacity = capacity - key_count * self._reserved_per_key
        self.max_per_key = min(
            max_per_key or capacity, self._reserved_per_key + self._shared_capacity
        )
        self._counts: Counter[str] = Counter()

    @property
    def in_flight(self) -> int:
        """The number of slots in use."""
        return self._counts.total()

    @contextmanager
    def acquire_slots(self, key_digest: str, slot_count: int = 1) -> Iterator[None]:
        """Hold `slot_count` slots for one key, or raise a 429 `APIError`."""
        counts = self._counts + Counter({key_digest: slot_count})
        shared_count = sum(max(count - self._reserved_per_key, 0) for count in counts.values())
        if shared_count > self._shared_capacity or counts[key_digest] > self.max_per_key:
            message = (
                f"No request slot is free, and this caller has {self._counts[key_digest]} "
                "requests in flight. Retry shortly."
            )
            raise APIError(429, "queue_full", message)
        self._counts[key_digest] += slot_count
        try:
            yield
        finally:
            self._counts[key_digest] -= slot_count


class ServerState:
    """The state that all requests share. Only `record_event` may be called off the event loop."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.authenticator = Authenticator(settings.api_keys)
        self.metrics = Metrics()
        self.slots = SlotPool(
            settings.max_requests,
            len(self.authenticator.key_indices),
            settings.max_requests_per_key,
        )
        self.scheduler = RequestScheduler(
            len(self.authenticator.key_indices), settings.max_requests
        )
        self._resources = ExitStack()
        self._engine: ModelEngine | None = None
        self._models: dict[str, ServedModel] = {}
        self._audit_log = (
            AuditLog(settings.audit_log, self.metrics.dropped_audit_events)
            if settings.audit_log
            else None
        )
        self.metrics.in_flight.set_function(lambda: self.slots.in_flight)
        self.metrics.ready.set_function(lambda: bool(self._engine and self._engine.is_alive))

    async def start(self, engine: ModelEngine) -> None:
        """Run the self-test on `engine`, then become ready."""
        # Imported here because it loads torch, which would delay opening the port.
        from overlay_guard.overlays.protection_check import validate_overlays_change_output

        await asyncio.to_thread(
            validate_overlays_change_output, engine.adapter_config, engine.batch
        )
        await asyncio.to_thread(engine.warm_up)
        self._resources.enter_context(reduce_interpreter_pauses())
        names = self.settings.names or (engine.model_name,)
        self._models = {name: _describe_model(engine, name) for name in names}
        self._engine = engine

    def close(self) -> None:
        """Stop the parser thread and flush the audit log."""
        self.scheduler.close()
        self._resources.close()
        if self._audit_log:
            self._audit_log.close()

    def check_alive(self) -> None:
        """Raise a 503 `APIError` if the engine has failed permanently."""
        if self._engine and not self._engine.is_alive:
            raise APIError(503, "engine_stopped", "The engine has stopped. Restart the server.")

    def get_engine(self) -> ModelEngine:
        """Return the engine, or raise a 503 `APIError` if it is loading or has failed."""
        self.check_alive()
        if self._engine is None:
            raise APIError(503, "not_ready", "The model is still loading. Wait for /ready.")
        return self._engine

    def list_models(self) -> list[ServedModel]:
        """Return one entry per served name, or raise as `get_engine` does."""
        self.get_engine()
        return [*self._models.values()]

    def get_model(self, name: str | None, status_if_unknown: int = 400) -> ServedModel:
        """Return the served model that `name` selects, ignoring case and the owner prefix.

        Raises:
            APIError: With `status_if_unknown`, if no name given at start-up matches.
        """
        models, lowercase_name = self.list_models(), (name or "").lower()
        if name in self._models:
            return self._models[name]
        for model in models:
            model_id = model.id.lower()
            if lowercase_name in (*_DEFAULT_MODEL_NAMES, model_id, model_id.rpartition("/")[2]):
                return model
        raise APIError(
            status_if_unknown,
            "model_not_found",
            f"This server runs only the model {' or '.join(self._models)}. Set model to that or "
            "'default', or start the server with --served-model-name and the name that you send.",
        )

    def record_event(self, key_digest: str | None, event: AuditEvent) -> None:
        """Write `event` to the audit log, if there is one."""
        if self._audit_log:
            self._audit_log.write_event(event, self.authenticator.key_indices.get(key_digest or ""))

    def convert_error(self, error: Exception) -> APIError:
        """Return the `APIError` to send for `error`."""
        if isinstance(error, APIError):
            return error
        try:
            self.check_alive()
        except APIError as engine_error:  # The request is not at fault if the engine has failed.
            return engine_error
        if not isinstance(error, OverlayGuardError):
            return report_internal_error(error)
        code, message = get_error_code(error), str(error)
        if isinstance(error, ContextLengthError) and self._engine:
            # LiteLLM searches the message for OpenAI's wording, and ChatOpenAI for the code.
            if _OVERFLOW_PREFIX not in message:
                message = f"{_OVERFLOW_PREFIX} {self._engine.context_window} tokens. {message}"
            message += f" ({code})"
        status = 503 if isinstance(error, OutOfMemoryError) else 400
        return APIError(status, code, message)


def _describe_model(engine: ModelEngine, name: str) -> ServedModel:
    adapter = engine.adapter_config
    template = adapter.chat_template or engine.tokenizer.chat_template
    base = (adapter.fingerprint, engine.dtype_name, type(engine).__name__, template)
    # Appended only if present, so that the digests in existing answer caches stay valid.
    template_kwargs = (adapter.chat_template_kwargs,) if adapter.chat_template_kwargs else ()
    return ServedModel(
        id=name,
        created=int(time.time()),
        overlays=adapter.overlays,
        adapter=adapter.name,
        adapter_sha256=adapter.weights_sha256,
        base_sha256=hashlib.sha256(repr(base + template_kwargs).encode()).hexdigest(),
        context_window=engine.context_window,
    )
