"""Observability of one chat: its audit events, and an OpenTelemetry span by the GenAI conventions.

OpenTelemetry is imported only if the application has configured it. A span contains settings,
sources and counts, and the conversation's text only if `CAPTURE_VARIABLE` is set.
"""

from __future__ import annotations

import json
import os
import sys
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from overlay_guard.audit import (
    MAX_SOURCE_CHARACTERS,
    MAX_SOURCES,
    TEXT_FIELDS,
    AuditEvent,
    EventCallback,
    PolicyDecisionEvent,
    RefusalEvent,
    RequestEvent,
    WithheldCallEvent,
    emit_event,
    summarize_sources,
)
from overlay_guard.engines import Engine
from overlay_guard.errors import OverlayGuardError
from overlay_guard.messages import Message
from overlay_guard.policy import PolicyDecision
from overlay_guard.reply import Chunk, Reply
from overlay_guard.request import Request
from overlay_guard.spans import Part

if TYPE_CHECKING:
    from opentelemetry.trace import Span

CAPTURE_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def _is_capture_enabled() -> bool:
    return os.environ.get(CAPTURE_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


def _get_request_content(request: Request) -> dict[str, str]:
    messages = [
        {"role": message.role, "parts": _format_message_parts(message)}
        for message in request.messages
    ]
    return {"gen_ai.input.messages": json.dumps(messages)}


def _get_reply_content(reply: Reply) -> dict[str, str]:
    parts = [
        *_format_text_parts("reasoning", [Part(reply.reasoning)]),
        *_format_text_parts("text", [Part(reply.text)]),
        *(_format_call(call.id, call.name, call.arguments) for call in reply.tool_calls),
    ]
    message = {"role": "assistant", "parts": parts, "finish_reason": _get_finish_reason(reply)}
    return {"gen_ai.output.messages": json.dumps([message])}


def _format_message_parts(message: Message) -> list[dict[str, Any]]:
    if message.role == "tool":
        result = "".join(part.text for part in message.content)
        return [{"type": "tool_call_response", "id": message.tool_call_id, "response": result}]
    return [
        *_format_text_parts("reasoning", message.reasoning),
        *_format_text_parts("text", message.content),
        *(_format_call(c.id, c.name, json.loads(c.arguments.text)) for c in message.tool_calls),
    ]


def _format_text_parts(kind: str, parts: Iterable[Part]) -> list[dict[str, Any]]:
    return [{"type": kind, "content": part.text} for part in parts if part.text]


def _format_call(call_id: str | None, name: str, arguments: object) -> dict[str, Any]:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def _get_request_attributes(engine: Engine, request: Request, streams: bool) -> dict[str, Any]:
    options = request.options
    host, port = engine.server or (None, None)
    return _remove_none_values(
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": "overlay_guard",
            "gen_ai.request.model": engine.model_name,
            "gen_ai.request.max_tokens": _limit_to_int64(options.max_tokens),
            "gen_ai.request.temperature": float(options.temperature),
            "gen_ai.request.top_p": float(options.top_p),
            "gen_ai.request.seed": _limit_to_int64(options.seed),
            "gen_ai.request.stream": streams or None,
            "gen_ai.output.type": "text" if request.get_response_schema() is None else "json",
            "server.address": host,
            "server.port": port,
        }
    )


def _get_reply_attributes(engine: Engine, reply: Reply) -> dict[str, Any]:
    spans = reply.provenance.spans
    token_counts: Counter[str] = Counter()
    for span in spans:
        token_counts[span.source or ""] += span.end - span.start
    largest = token_counts.most_common(MAX_SOURCES)
    return _remove_none_values(
        {
            "gen_ai.request.model": engine.model_name,
            "gen_ai.response.model": engine.model_name,
            "gen_ai.response.finish_reasons": [_get_finish_reason(reply)],
            "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
            "gen_ai.usage.output_tokens": reply.usage.completion_tokens,
            "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
            "overlay_guard.adapter": reply.provenance.adapter,
            "overlay_guard.overlays": sorted({name for span in spans for name in span.overlays}),
            "overlay_guard.marked_tokens": reply.provenance.marked_tokens,
            "overlay_guard.marked_spans": len(spans),
            "overlay_guard.sources": [source[:MAX_SOURCE_CHARACTERS] for source, _ in largest],
            "overlay_guard.source_tokens": [count for _, count in largest],
            "overlay_guard.withheld_calls": len(reply.withheld_calls),
        }
    )


def _get_finish_reason(reply: Reply) -> str:
    """The GenAI conventions use the singular."""
    return "tool_call" if reply.finish_reason == "tool_calls" else reply.finish_reason


def _get_event_attributes(event: AuditEvent) -> dict[str, Any]:
    """Return the fields of `event` as attributes, which cannot be nested."""
    return {
        f"overlay_guard.{name}": json.dumps(value) if name in ("sources", "arguments") else value
        for name, value in event.to_dict().items()
        if name not in ("type", "timestamp") and (name not in TEXT_FIELDS or _is_capture_enabled())
    }


def _limit_to_int64(number: int | None) -> int | None:
    """OTLP cannot represent a larger number."""
    return number if number is not None and number < 2**63 else None


def _remove_none_values(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


class TracedChat:
    """A context manager that records one chat. Inside it, send `self.request` to the engine.

    It emits exactly one `RequestEvent` or `RefusalEvent`. The span is never made current, because a
    stream's generator is suspended at each chunk and resumed from any thread or task.

    Args:
        engine: The engine that answers.
        request: The parsed request.
        streams: Whether the caller receives chunks.
        headers: The headers of an HTTP request. They name the parent if no span is current.
        on_event: Called with each audit event.
        request_id: The `request_id` of the audit events. By default a random one.
    """

    def __init__(
        self,
        engine: Engine,
        request: Request,
        streams: bool = False,
        headers: Mapping[str, str] | None = None,
        on_event: EventCallback | None = None,
        request_id: str | None = None,
    ) -> None:
        self.request = request
        self._engine, self._streams, self._headers = engine, streams, headers
        self._on_event, self._request_id = on_event, request_id or uuid.uuid4().hex
        self._span: Span | None = None
        self._start_time: float | None = None
        self._decisions: list[tuple[PolicyDecision, str, bool]] = []
        self._has_reply = False

    def __enter__(self) -> Self:
        if "opentelemetry.trace" in sys.modules:
            self._start_span()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        failure = error if isinstance(error, Exception) else None  # Cancellation is no failure.
        if not self._has_reply:
            self._emit_decisions()
            if isinstance(failure, OverlayGuardError):
                self._emit_event(RefusalEvent.from_error(failure, request_id=self._request_id))
            else:
                error_type = type(failure).__name__ if failure else None
                model = self._engine.model_name
                self._emit_event(
                    RequestEvent(request_id=self._request_id, model=model, error_type=error_type)
                )
        if self._span is None:
            return
        if failure:
            from opentelemetry.trace import StatusCode

            self._span.set_attribute("error.type", type(failure).__qualname__)
            # An error's message may quote the prompt.
            self._span.set_status(StatusCode.ERROR, str(failure) if _is_capture_enabled() else None)
        self._span.end()

    @property
    def is_remote(self) -> bool:
        """Whether the engine sends the request to a server."""
        return self._engine.server is not None

    def record_decision(self, decision: PolicyDecision, call_id: str, is_approved: bool) -> None:
        """Record a policy decision. Its event is emitted when the chat ends."""
        self._decisions.append((decision, call_id, is_approved))

    def record_chunk(self, chunk: Chunk) -> Chunk:
        """Record a chunk, and its reply if it has one. Return `chunk`."""
        if self._span and self._start_time is not None and (chunk.text or chunk.reply):
            latency, self._start_time = time.perf_counter() - self._start_time, None
            self._span.set_attribute("gen_ai.response.time_to_first_chunk", latency)
        if chunk.reply:
            self._record_reply(chunk.reply)
        return chunk

    def _record_reply(self, reply: Reply) -> None:
        self._has_reply = True
        sources = summarize_sources(reply.provenance)
        self._emit_decisions(sources=sources)
        for call in reply.withheld_calls:
            self._emit_event(
                WithheldCallEvent.from_call(call, request_id=self._request_id, sources=sources)
            )
        self._emit_event(
            RequestEvent(
                request_id=self._request_id,
                model=self._engine.model_name,
                adapter=reply.provenance.adapter,
                finish_reason=reply.finish_reason,
                prompt_tokens=reply.usage.prompt_tokens,
                completion_tokens=reply.usage.completion_tokens,
                marked_tokens=reply.provenance.marked_tokens,
                sources=sources,
                tool_calls=tuple(call.name for call in reply.tool_calls),
            )
        )
        if self._span:
            self._span.update_name(self._get_span_name())  # A remote model's name is known by now.
            self._span.set_attributes(_get_reply_attributes(self._engine, reply))
            if _is_capture_enabled():
                self._span.set_attributes(_get_reply_content(reply))

    def _emit_decisions(self, **fields: Any) -> None:
        for record in self._decisions:
            self._emit_event(
                PolicyDecisionEvent.from_decision(*record, request_id=self._request_id, **fields)
            )

    def _emit_event(self, event: AuditEvent) -> None:
        emit_event(event, self._on_event)
        if self._span:
            self._span.add_event(f"overlay_guard.{event.type}", _get_event_attributes(event))

    def _start_span(self) -> None:
        from opentelemetry import propagate, trace

        provider = trace.get_tracer_provider()
        if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
            return  # Other libraries import the API without configuring a provider.
        has_parent = trace.get_current_span().get_span_context().is_valid
        span = provider.get_tracer("overlay_guard").start_span(
            self._get_span_name(),
            context=propagate.extract(self._headers) if self._headers and not has_parent else None,
            kind=trace.SpanKind.CLIENT if self.is_remote else trace.SpanKind.INTERNAL,
            attributes=_get_request_attributes(self._engine, self.request, self._streams),
        )
        if self.is_remote:
            headers: dict[str, str] = {}
            propagate.inject(headers, trace.set_span_in_context(span))
            self.request = replace(self.request, trace_headers=tuple(headers.items()))
        if span.is_recording():
            self._span = span
            self._start_time = time.perf_counter() if self._streams else None
            if _is_capture_enabled():
                span.set_attributes(_get_request_content(self.request))

    def _get_span_name(self) -> str:
        return f"chat {self._engine.model_name or ''}".rstrip()
