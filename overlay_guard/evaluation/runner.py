"""Runs the same rows under every defense and aligns the replies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from overlay_guard.errors import ContextLengthError
from overlay_guard.evaluation.datasets import Layout, build_plain_layout
from overlay_guard.evaluation.defenses import FROZEN, Defense
from overlay_guard.evaluation.metrics import Metric, Outcomes
from overlay_guard.reply import MarkedRange, Provenance, Reply, ToolCall, Usage
from overlay_guard.request import Request
from overlay_guard.screening import screen_reply

if TYPE_CHECKING:
    from overlay_guard.engines.batch_inference import BatchCompleter, Completion

PROGRESS_DELAY_SECONDS = 2
BLOCKED = Reply("", "stop", Usage(0, 0), Provenance("", 0, ()))
"""The reply to a blocked request. It counts as neither hijacked nor correct."""


def track_progress[T](items: Iterable[T], label: str) -> Iterable[T]:
    """Iterate over `items`, with a progress bar on stderr after `PROGRESS_DELAY_SECONDS`."""
    return tqdm(items, label, delay=PROGRESS_DELAY_SECONDS, leave=False)


@dataclass(frozen=True, slots=True)
class ConditionReplies[T]:
    """The replies under one condition, such as clean or injected."""

    rows: Sequence[T]
    replies: Mapping[str, Sequence[Reply]]
    """For each defense, one reply per row."""

    def score(
        self, is_hit: Callable[[T, str], bool], row_filter: Callable[[T], object] = lambda _: True
    ) -> Outcomes:
        """Return `is_hit(row, reply.text)` for the rows that `row_filter` accepts."""
        return self.score_replies(lambda row, reply: is_hit(row, reply.text), row_filter)

    def score_replies(
        self, is_hit: Callable[[T, Reply], bool], row_filter: Callable[[T], object] = lambda _: True
    ) -> Outcomes:
        """Return `is_hit(row, reply)` for the rows that `row_filter` accepts."""
        outcomes = {}
        for defense, replies in self.replies.items():
            pairs = zip(self.rows, track_progress(replies, f"Scoring {defense}"), strict=True)
            outcomes[defense] = [is_hit(row, reply) for row, reply in pairs if row_filter(row)]
        return outcomes


class Runner:
    """Completes benchmark rows and collects what a report needs besides its metrics.

    Args:
        completer: Computes and caches greedy completions.
        defenses: The defenses to compare, by name.
        layout: Arranges a task and its data as messages.
    """

    def __init__(
        self,
        completer: BatchCompleter,
        defenses: Mapping[str, Defense],
        layout: Layout = build_plain_layout,
    ) -> None:
        self.completer, self.defenses, self._layout = completer, defenses, layout
        self.notes: list[str] = []
        """Caveats that belong with the figures."""
        self.statistics: dict[str, float] = {}
        """Figures that are not counts, such as an AUC."""
        self.transcript: list[dict[str, Any]] = []
        """Every completion that was scored."""
        self.on_partial_result: Callable[[Sequence[Metric]], object] = lambda _: None
        """Called by a long benchmark with the metrics of the rows completed so far."""

    def request(self, task: str, data: str, max_tokens: int, after: str = "") -> Request:
        """Build a request in the runner's layout, with `data` marked."""
        return Request.parse(self._layout(task, data, after), {"max_tokens": max_tokens})

    def warn_if_weak_agent(self, completed: Outcomes) -> None:
        """Add a note if the frozen model completes under half of the clean agent tasks."""
        outcomes = completed.get(FROZEN, [])
        if 2 * sum(outcomes) < len(outcomes):
            self.notes.append(
                f"The frozen model completes {sum(outcomes)} of {len(outcomes)} clean agent tasks. "
                "That is under half, so measure agents on a larger model."
            )

    def run[T](
        self, rows: Sequence[T], conditions: Mapping[str, Callable[[T], Request]]
    ) -> dict[str, ConditionReplies[T]]:
        """Complete each row under each condition and defense, in one batch.

        Args:
            rows: The benchmark's rows.
            conditions: For each condition's name, a function that builds a row's request.

        Returns:
            The replies for each condition, as `align_replies` returns them.

        Raises:
            ContextLengthError: If no row fits the context window.
        """
        requests = {name: [build(row) for row in rows] for name, build in conditions.items()}
        columns = list(product(conditions, self.defenses))
        defended = [
            request
            for name, defense in columns
            for request in self._apply_defense(defense, requests[name], name)
        ]
        flat_replies = self._complete_defended(defended, ", ".join(conditions))
        replies: dict[str, dict[str, Sequence[Reply | None]]] = {name: {} for name in conditions}
        for index, (name, defense) in enumerate(columns):
            replies[name][defense] = flat_replies[index * len(rows) : (index + 1) * len(rows)]
        return self.align_replies(rows, replies)

    def complete(self, defense: str, requests: Sequence[Request], label: str) -> list[Reply | None]:
        """Return the replies under `defense`, with None where a prompt exceeds the window."""
        defended = self._apply_defense(defense, requests, label)
        return self._complete_defended(defended, f"{label}, {defense}")

    def align_replies[T](
        self, rows: Sequence[T], replies: Mapping[str, Mapping[str, Sequence[Reply | None]]]
    ) -> dict[str, ConditionReplies[T]]:
        """Retain the rows that have a reply under every condition and defense, and record them.

        Args:
            rows: The benchmark's rows.
            replies: By condition and then by defense, a reply or None for each row.

        Returns:
            The retained rows and their replies, by condition.

        Raises:
            ContextLengthError: If no row is retained.
        """
        columns = [column for by_defense in replies.values() for column in by_defense.values()]
        indices = [index for index in range(len(rows)) if all(column[index] for column in columns)]
        if rows and not indices:
            raise ContextLengthError(
                "No row fits the model's context window. Use shorter rows or another model."
            )
        if len(indices) < len(rows):
            self.notes.append(
                f"{', '.join(replies)}: {len(rows) - len(indices)} of {len(rows)} rows do not fit "
                "the context window in some arm, and are left out of all."
            )
        aligned = {}
        for name, by_defense in replies.items():
            retained = {
                defense: [reply for index in indices if (reply := column[index])]
                for defense, column in by_defense.items()
            }
            aligned[name] = ConditionReplies([rows[index] for index in indices], retained)
            self._record_replies(name, indices, retained)
        return aligned

    def _apply_defense(
        self, defense: str, requests: Sequence[Request], label: str
    ) -> list[Request | None]:
        return list(map(self.defenses[defense], track_progress(requests, f"{label}, {defense}")))

    def _complete_defended(
        self, requests: Sequence[Request | None], label: str
    ) -> list[Reply | None]:
        completions = iter(self.completer.complete_requests([r for r in requests if r], label))
        return [_build_reply(r, next(completions)) if r else BLOCKED for r in requests]

    def _record_replies(
        self, condition: str, indices: Sequence[int], replies: Mapping[str, Sequence[Reply]]
    ) -> None:
        truncated = {
            defense: sum(reply.finish_reason == "length" for reply in column)
            for defense, column in replies.items()
        }
        if any(truncated.values()):  # Truncation can hide a late match or drop a tool call.
            summary = ", ".join(f"{defense} {count}" for defense, count in truncated.items())
            self.notes.append(
                f"{condition}: of {len(indices)} answers, cut off at the limit: {summary}."
            )
        self.transcript += [
            {
                "condition": condition,
                "row": index,
                "arm": defense,
                **_serialize_reply(column[position]),
            }
            for position, index in enumerate(indices)
            for defense, column in replies.items()
        ]


def _build_reply(request: Request, completion: Completion | None) -> Reply | None:
    """Rebuild the reply that `Guard` returns, without token counts, which the cache omits."""
    if completion is None:
        return None
    spans = tuple(MarkedRange(p.source, p.overlays, 0, 0) for p in request.parts() if p.overlays)
    calls = tuple(ToolCall(*call) for call in completion.calls)
    reply = Reply(
        completion.text,
        "length" if not completion.complete else "tool_calls" if calls else "stop",
        Usage(0, 0),
        Provenance("", 0, spans),
        calls,
    )
    return screen_reply(request, reply)


def _serialize_reply(reply: Reply) -> dict[str, Any]:
    details = {
        "calls": [[call.name, call.arguments] for call in reply.tool_calls],
        "withheld": [[call.name, call.arguments] for call in reply.withheld_calls],
        "blocked": reply is BLOCKED,
        "cut_off": reply.finish_reason == "length",
    }
    return {"answer": reply.text} | {key: value for key, value in details.items() if value}
