"""One call of `ChatOverlay`: its prompt is labelled and validated, and its reply is recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from langchain_core.messages import AIMessageChunk, BaseMessage, message_chunk_to_message
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

from overlay_guard.audit import PolicyDecisionEvent, emit_event, summarize_sources
from overlay_guard.guard import Guard
from overlay_guard.integrations.langchain.inputs import get_policy_sources
from overlay_guard.integrations.langchain.messages import (
    PROMPT_ROLES,
    ParsedMessage,
    build_last_chunk,
    to_options,
)
from overlay_guard.integrations.langchain.run_context import (
    RunNode,
    RunState,
    TrustRegistry,
    find_run,
)
from overlay_guard.integrations.langchain.trust_rules import label_message
from overlay_guard.integrations.langchain.validation import (
    validate_prompt,
    validate_protection,
    validate_unguarded_prompt,
)
from overlay_guard.integrations.request_scope import get_request_scope
from overlay_guard.integrations.text_index import Parts
from overlay_guard.messages import parse_messages, parse_tools
from overlay_guard.policy import PolicyContext
from overlay_guard.reply import Chunk, Reply
from overlay_guard.spans import Part

APPROVAL_KEY = "approval_required"
"""In `response_metadata`: the untrusted arguments of each call that needs approval, by call id."""

_MARKED_MESSAGE = {"role": "tool", "content": "-"}
"""Tells a policy that an earlier model may have read marked text."""


class ModelCall:
    """The request for the guard, as `messages` and `options`.

    Raises:
        UnprotectedError: If the prompt is refused.
    """

    def __init__(
        self,
        guard: Guard,
        messages: list[BaseMessage],
        arguments: Mapping[str, Any],
        run_id: UUID | None,
    ) -> None:
        self._guard, self._arguments = guard, arguments
        self._node = node = find_run(run_id) or RunNode(None, RunState(get_request_scope()))
        self._registry = registry = node.registry
        apps = registry.app_texts if registry else []
        self.options = to_options(arguments, {name for app in apps for name in app.mcp_tool_names})
        parsed = [ParsedMessage.parse(message) for message in messages]
        with node.record_refusal(guard):
            if registry:
                labels = self._label_messages(registry, parsed)
            else:
                validate_unguarded_prompt(node, parsed)
                labels = [message.parts for message in parsed]
        self.messages = [m.to_openai(parts) for m, parts in zip(parsed, labels, strict=True)]
        if not registry:
            self._inherit_unguarded_conversation()

    def _inherit_unguarded_conversation(self) -> None:
        """Give a subagent's policy its supervisor's text, because a model wrote its task."""
        state = self._node.state
        if not self._node.tool_depth:
            state.unguarded_conversation = self.messages
        elif policy := self.options.get("tool_policy"):
            parent_messages = state.unguarded_conversation or [_MARKED_MESSAGE]
            self.options["tool_policy"] = policy.for_subagent(parent_messages)

    def _label_messages(
        self, registry: TrustRegistry, messages: Sequence[ParsedMessage]
    ) -> list[Parts]:
        is_delegated = self._node.tool_depth > 0
        labels = [label_message(registry, message, is_delegated) for message in messages]
        # One forced tool is structured output, and brings in no external text.
        has_tools = bool(self.options["tools"]) and not isinstance(
            self.options["tool_choice"], dict
        )
        validate_prompt(registry, messages, labels)
        parts = [part for content in labels for part in content]
        overlays = {name for part in parts for name in part.overlays}
        is_protective = has_tools or any(p.overlays or not p.trusted for p in parts if p.text)
        for enclosing in registry.iterate_lineage():
            enclosing.has_called_model = True
            enclosing.has_protected |= is_protective or registry.has_protected
            enclosing.unsent_overlays -= overlays
            if enclosing.config.has_one_model_call:
                validate_protection(enclosing)
            if approval_policy := enclosing.config.tool_policy:  # Its tools may be a subagent's.
                tools = parse_tools(self.options["tools"])
                replace(approval_policy, allow_missing_tools=True).validate_tools(tools)
        for message, content in zip(messages, labels, strict=True):
            if message.role in PROMPT_ROLES:
                registry.policy_sources.update(get_policy_sources(content))
        if policy := self.options.get("tool_policy"):
            sources = [{"role": "user", "content": text} for text in self._get_policy_sources()]
            marked = [_MARKED_MESSAGE] if self._has_read_marked_text() else []
            parent_messages = [*sources, *marked] or [{"role": "user", "content": ""}]
            self.options["tool_policy"] = policy.for_subagent(parent_messages)
        return [
            tuple(p if type(p) is Part else Part(p.text, p.overlays, p.source) for p in content)
            for content in labels
        ]

    def _get_policy_sources(self) -> list[str]:
        lineage = self._registry.iterate_lineage() if self._registry else ()
        return [text for registry in lineage for text in list(registry.policy_sources)]

    def _has_read_marked_text(self) -> bool:
        """Return whether an earlier model in this run may have passed on marked text."""
        is_parent_unguarded = self._registry is not None and any(
            registry.tool_depth and not registry.outer
            for registry in self._registry.iterate_lineage()
        )
        state = self._node.state
        return is_parent_unguarded or state.has_unguarded_output or bool(state.external.records)

    def convert_chunk(self, chunk: Chunk) -> ChatGenerationChunk:
        if (reply := chunk.reply) is None:
            return ChatGenerationChunk(message=AIMessageChunk(content=chunk.text))
        message = build_last_chunk(reply, chunk.text, self._arguments)
        is_marked = bool(reply.provenance.spans or reply.provenance.marked_tokens)
        if registry := self._registry:
            if reply.tool_calls and any(r.config.tool_policy for r in registry.iterate_lineage()):
                message.response_metadata[APPROVAL_KEY] = self._check_calls(registry, reply)
            registry.add_reply(reply.text, [call.arguments for call in reply.tool_calls], is_marked)
        elif is_marked and self._node.parent:  # A later guard must not trust this reply.
            self._node.save_prior_texts()
        return ChatGenerationChunk(message=message)

    def convert_reply(self, reply: Reply) -> ChatResult:
        message = message_chunk_to_message(self.convert_chunk(Chunk(reply.text, reply)).message)
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _check_calls(self, registry: TrustRegistry, reply: Reply) -> dict[str, list[str]]:
        """Check the calls against the `approve=` of this agent and of every agent above it."""
        context = PolicyContext.from_messages(
            parse_messages(self.messages), parse_tools(self.options["tools"])
        )
        context = replace(
            context,
            trusted_texts=tuple(self._get_policy_sources()),
            has_marked_text=context.has_marked_text or self._has_read_marked_text(),
        )
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        sources = summarize_sources(reply.provenance)
        denied: dict[str, list[str]] = {}
        for enclosing in registry.iterate_lineage():
            policy = enclosing.config.tool_policy
            decisions = policy.check_calls(calls, context) if policy else []
            for call, decision in zip(reply.tool_calls, decisions, strict=False):
                if decision.is_protected:
                    event = PolicyDecisionEvent.from_decision(decision, call.id, sources=sources)
                    emit_event(event, self._guard.on_event)
                if not decision.allowed:
                    denied[call.id] = list(decision.untrusted_arguments)
        if not registry.config.is_middleware or self._node.tool_depth > registry.tool_depth:
            self._node.state.unapproved_calls.update(denied)
        return denied
