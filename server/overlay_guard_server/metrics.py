"""Prometheus metrics. They contain counts and durations, and no client-supplied text."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from overlay_guard.reply import Reply

_DURATION_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    """The metrics of one server, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("overlay_ready", "1 when requests are served.", registry=registry)
        self.in_flight = Gauge(
            "overlay_requests_in_flight", "Requests running or waiting.", registry=registry
        )
        self.requests = Counter(
            "overlay_requests",
            "Finished requests. Status 499 means that the client disconnected.",
            ["route", "status"],
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "overlay_first_token_seconds",
            "Time from a request's arrival to its first token.",
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self.reply_seconds = Histogram(
            "overlay_reply_seconds",
            "Time from a request's arrival to its last token.",
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self.dropped_audit_events = Counter(
            "overlay_dropped_audit_events",
            "Audit events that could not be written to the audit log.",
            registry=registry,
        )
        # The labels are disjoint, so their sum is the total. Subsets are separate metrics.
        self._tokens = Counter(
            "overlay_tokens", "Prompt and completion tokens.", ["kind"], registry=registry
        )
        self._cached_tokens = Counter(
            "overlay_cached_tokens", "Prompt tokens read from the prefix cache.", registry=registry
        )
        self._marked_tokens = Counter(
            "overlay_marked_tokens", "Prompt tokens with an overlay.", registry=registry
        )
        self._withheld_calls = Counter(
            "overlay_withheld_calls", "Tool calls that were withheld.", registry=registry
        )

    def record_reply(self, reply: Reply) -> None:
        """Add the tokens and withheld calls of a finished `reply`."""
        self._tokens.labels("prompt").inc(reply.usage.prompt_tokens)
        self._tokens.labels("completion").inc(reply.usage.completion_tokens)
        self._cached_tokens.inc(reply.usage.cached_tokens)
        self._marked_tokens.inc(reply.provenance.marked_tokens)
        self._withheld_calls.inc(len(reply.withheld_calls))
