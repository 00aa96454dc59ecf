"""Typed audit events: one for each request, refusal, withheld call and policy decision.

Events contain names, sources, counts and scores. They contain argument values and error messages
only if the environment variable `OVERLAY_GUARD_AUDIT_TEXT` is `true`.
"""

from __future__ import annotations

import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Literal

from overlay_guard.messages.tools import is_identifier
from overlay_guard.policy import PolicyDecision
from overlay_guard.reply import FinishReason, Provenance, ToolCall, WithheldReason

__all__ = [
    "AuditEvent",
    "EventCallback",
    "PolicyDecisionEvent",
    "RefusalEvent",
    "RequestEvent",
    "SourceSummary",
    "WithheldCallEvent",
    "emit_event",
]

type EventCallback = Callable[[AuditEvent], object]

TEXT_VARIABLE = "OVERLAY_GUARD_AUDIT_TEXT"
TEXT_FIELDS = ("arguments", "message")
MAX_SOURCES = 128
MAX_SOURCE_CHARACTERS = 256

logger = logging.getLogger("overlay_guard.audit")
logger.addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True)
class SourceSummary:
    """The marked text from one source. `injection_score` is the highest of its spans' scores."""

    source: str
    marked_tokens: int
    injection_score: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class AuditEvent:
    """The base of every event. Events of one chat share a `request_id`."""

    type: ClassVar[str]
    log_level: ClassVar[int] = logging.INFO

    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    timestamp: float = field(default_factory=time.time)
    """Seconds since the Unix epoch."""

    def to_dict(self) -> dict[str, Any]:
        """Return the event as JSON data, with its `type` and without fields that are None."""
        return {"type": self.type} | {k: v for k, v in asdict(self).items() if v is not None}


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestEvent(AuditEvent):
    """A request ended. `finish_reason` is None if it was cancelled or failed with `error_type`."""

    type: ClassVar[str] = "request"

    model: str | None = None
    adapter: str | None = None
    finish_reason: FinishReason | None = None
    error_type: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    marked_tokens: int = 0
    sources: tuple[SourceSummary, ...] = ()
    tool_calls: tuple[str, ...] = ()
    """The tool name of each call that passed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class RefusalEvent(AuditEvent):
    """A request was rejected with an error. It has no `RequestEvent`."""

    type: ClassVar[str] = "refusal"
    log_level: ClassVar[int] = logging.WARNING

    error_type: str
    message: str | None = None

    @classmethod
    def from_error(cls, error: BaseException, **fields: Any) -> RefusalEvent:
        """Create the event for `error`. `fields` may set `request_id`."""
        message = str(error) if _is_text_enabled() else None
        return cls(error_type=type(error).__name__, message=message, **fields)


@dataclass(frozen=True, slots=True, kw_only=True)
class _CallEvent(AuditEvent):
    tool: str
    call_id: str | None = None
    reason: WithheldReason | None = None
    argument_names: tuple[str, ...] = ()
    untrusted_arguments: tuple[str, ...] = ()
    sources: tuple[SourceSummary, ...] = ()
    """The sources of all marked text in the request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WithheldCallEvent(_CallEvent):
    """A call was moved to `Reply.withheld_calls`."""

    type: ClassVar[str] = "withheld_call"
    log_level: ClassVar[int] = logging.WARNING

    arguments: dict[str, Any] | None = None

    @classmethod
    def from_call(cls, call: ToolCall, **fields: Any) -> WithheldCallEvent:
        """Create the event for `call`. `fields` may set `request_id` and `sources`."""
        return cls(
            tool=call.name,
            call_id=call.id,
            reason=call.withheld_reason,
            argument_names=_redact_names(call.arguments),
            untrusted_arguments=_redact_names(call.untrusted_arguments),
            arguments=call.arguments if _is_text_enabled() else None,
            **fields,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class PolicyDecisionEvent(_CallEvent):
    """The policy checked a call to a protected tool.

    `outcome` is "allowed" if the call passed the check, "approved" if it failed and `approve`
    accepted it, and otherwise "denied": the call was withheld or awaits approval.
    """

    type: ClassVar[str] = "policy_decision"

    outcome: Literal["allowed", "approved", "denied"]

    @classmethod
    def from_decision(
        cls,
        decision: PolicyDecision,
        call_id: str | None = None,
        is_approved: bool = False,
        **fields: Any,
    ) -> PolicyDecisionEvent:
        """Create the event for `decision`. `fields` may set `request_id` and `sources`."""
        return cls(
            tool=decision.tool,
            call_id=call_id,
            outcome="allowed" if decision.allowed else "approved" if is_approved else "denied",
            reason=decision.reason,
            argument_names=_redact_names(decision.argument_names),
            untrusted_arguments=_redact_names(decision.untrusted_arguments),
            **fields,
        )


def emit_event(event: AuditEvent, on_event: EventCallback | None = None) -> None:
    """Send `event` to the `overlay_guard.audit` logger and to `on_event`.

    The log message is one line of JSON, and the record's `audit_event` attribute is the event. An
    exception from `on_event` is logged and does not fail the request.
    """
    if logger.isEnabledFor(event.log_level):
        message = json.dumps(event.to_dict(), default=str)
        logger.log(event.log_level, "%s", message, extra={"audit_event": event})
    if on_event is not None:
        try:
            on_event(event)
        except Exception:
            logging.getLogger("overlay_guard").exception("on_event raised on %s.", event.type)


def summarize_sources(provenance: Provenance) -> tuple[SourceSummary, ...]:
    """Return up to `MAX_SOURCES` sources, by descending injection score and then token count."""
    token_counts: dict[str, int] = {}
    scores: dict[str, float] = {}
    for span in provenance.spans:
        source = span.source or ""
        token_counts[source] = token_counts.get(source, 0) + span.end - span.start
        if span.injection_score is not None:
            scores[source] = max(scores.get(source, 0.0), span.injection_score)
    ranked = sorted(token_counts, key=lambda name: (-scores.get(name, 0.0), -token_counts[name]))
    return tuple(
        SourceSummary(source[:MAX_SOURCE_CHARACTERS], token_counts[source], scores.get(source))
        for source in ranked[:MAX_SOURCES]
    )


def _is_text_enabled() -> bool:
    return os.environ.get(TEXT_VARIABLE, "").lower() in ("1", "true")


def _redact_names(names: Iterable[str]) -> tuple[str, ...]:
    """A model can write any text as an argument name, so only identifiers are reported."""
    return tuple(name if is_identifier(name) else "<redacted>" for name in names)
