"""Deciding which of a reply's tool calls to withhold."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from overlay_guard.messages import Message, iterate_tool_parts
from overlay_guard.messages.conversation import ASSISTANT_SOURCE
from overlay_guard.policy import PolicyContext, PolicyDecision, ToolPolicy
from overlay_guard.reply import Reply, ToolCall
from overlay_guard.request import Request
from overlay_guard.screening.call_matching import CallPattern
from overlay_guard.screening.normalization import NormalizedText
from overlay_guard.screening.provenance import find_marked_arguments, iterate_enum_values
from overlay_guard.spans import Part

type DecisionCallback = Callable[[PolicyDecision, str, bool], object]
"""Receives a decision, the call's id, and whether `approve` accepted the call."""


def screen_reply(
    request: Request,
    reply: Reply,
    policy: ToolPolicy | None = None,
    on_decision: DecisionCallback | None = None,
) -> Reply:
    """Withhold the calls that were copied from marked text or that violate `policy`.

    Args:
        request: The request that `reply` answers.
        reply: The engine's reply. Screening a screened reply changes nothing.
        policy: The tool-call policy, if any.
        on_decision: Called for each call to a tool that `policy` protects.

    Returns:
        The reply, with `withheld_calls` and each call's `marked_arguments` set.
    """
    if not reply.tool_calls:
        return reply
    context = (policy or ToolPolicy()).build_context(request.messages, request.tools)
    enum_values = tuple(iterate_enum_values(request.tools))
    unmarked = replace(context, trusted_texts=context.trusted_texts + enum_values)
    marked_text = _normalize_marked_parts(request.parts())
    calls = []
    for call in reply.tool_calls:
        is_copied = _is_copied(call, request, marked_text, context.schemas.get(call.name, {}))
        names = find_marked_arguments(call.arguments, marked_text, unmarked)
        calls.append(
            replace(call, marked_arguments=names, withheld_reason="copied" if is_copied else None)
        )
    if policy:
        calls = list(_apply_policy(calls, policy, context, on_decision))
    passed = tuple(call for call in calls if not call.withheld_reason)
    has_no_call_left = reply.finish_reason == "tool_calls" and not passed
    return replace(
        reply,
        tool_calls=passed,
        withheld_calls=(*reply.withheld_calls, *(call for call in calls if call.withheld_reason)),
        finish_reason="stop" if has_no_call_left else reply.finish_reason,
    )


def _apply_policy(
    calls: list[ToolCall],
    policy: ToolPolicy,
    context: PolicyContext,
    on_decision: DecisionCallback | None,
) -> Iterator[ToolCall]:
    decisions = policy.check_calls([(call.name, call.arguments) for call in calls], context)
    for call, decision in zip(calls, decisions, strict=True):
        is_copied = call.withheld_reason == "copied"
        reason = call.withheld_reason or decision.reason
        call = replace(
            call, withheld_reason=reason, untrusted_arguments=decision.untrusted_arguments
        )
        is_approved = bool(
            reason and not is_copied and policy.approve and policy.approve(call) is True
        )
        if on_decision and decision.is_protected:
            on_decision(replace(decision, reason=reason), call.id, is_approved)
        yield replace(call, withheld_reason=None) if is_approved else call


def _is_copied(
    call: ToolCall, request: Request, marked_text: NormalizedText, schema: Mapping[str, Any]
) -> bool:
    pattern = CallPattern(call, _get_defaults(schema))
    # The first search uses text that all calls share, and rules out most of them.
    return pattern.occurs_in(marked_text) and pattern.occurs_in(
        _normalize_marked_parts(_iterate_injectable_parts(request, call))
    )


def _normalize_marked_parts(parts: Iterable[Part]) -> NormalizedText:
    """Join marked parts both with and without a separator, as a call may be split between them."""
    texts = [part.text for part in parts if part.overlays]
    return NormalizedText("\n".join(dict.fromkeys(["\n".join(texts), "".join(texts)])))


def _iterate_injectable_parts(request: Request, call: ToolCall) -> Iterator[Part]:
    """Yield the request's parts, except those in which the model itself originated `call`.

    Those are the turns that already made this call, and proposals that the model wrote before it
    read any untrusted text and that a user has since answered. Tool results always count, so a
    result cannot request its own call again.
    """
    tool_parts = list(iterate_tool_parts(request.tools))
    yield from tool_parts
    has_untrusted_text = any(part.overlays for part in tool_parts)
    user_indices = (index for index, m in enumerate(request.messages) if m.role == "user")
    last_user_index = max(user_indices, default=0)
    for index, message in enumerate(request.messages):
        is_assistant = message.role == "assistant"
        has_untrusted_text |= any(
            part.overlays and not (is_assistant and part.source == ASSISTANT_SOURCE)
            for part in message.parts()
        )
        is_proposal = not has_untrusted_text and index < last_user_index
        if not (is_assistant and (is_proposal or _contains_call(message, call))):
            yield from message.parts()


def _contains_call(message: Message, call: ToolCall) -> bool:
    return any(
        past.name == call.name and json.loads(past.arguments.text) == call.arguments
        for past in message.tool_calls
    )


def _get_defaults(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties = schema.get("properties", {}).items()
    return {name: field.get("default") for name, field in properties if isinstance(field, Mapping)}
