"""`OverlayMiddleware`: the guard for `create_agent`, with approval of protected tool calls."""

import secrets
import threading
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypedDict, get_type_hints

from langchain.agents.middleware import (
    AgentMiddleware,
    HumanInTheLoopMiddleware,
    InterruptOnConfig,
    ModelRequest,
)
from langchain.agents.middleware.types import PrivateStateAttr, ToolCallRequest
from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.tools import BaseTool
from langgraph.managed.base import ManagedValue

from overlay_guard.errors import InputError
from overlay_guard.integrations.langchain.agent_introspection import get_create_agent_arguments
from overlay_guard.integrations.langchain.app_text import AppText, TrustedText
from overlay_guard.integrations.langchain.callbacks import MIDDLEWARE_ENTRY_POINTS, MIDDLEWARE_KEY
from overlay_guard.integrations.langchain.chat_model import ChatOverlay
from overlay_guard.integrations.langchain.inputs import InputReader, read_app_text
from overlay_guard.integrations.langchain.messages import ParsedMessage
from overlay_guard.integrations.langchain.model_call import APPROVAL_KEY
from overlay_guard.integrations.langchain.model_replacement import ModelReplacer
from overlay_guard.integrations.langchain.run_context import (
    GuardConfig,
    RunNode,
    TrustRegistry,
    find_run,
    parse_trusted_inputs,
    require_run,
)
from overlay_guard.integrations.langchain.trust_digest import has_valid_digest
from overlay_guard.policy import ToolPolicy

type ToolReference = str | BaseTool | Callable[..., Any]


class OverlayMiddleware(HumanInTheLoopMiddleware[Any, Any, Any]):
    """Guard an agent, so that only its developer's text and its caller's messages instruct it.

    Args:
        model: Replaces every other model that the agent calls.
        approve: Tools whose calls wait for approval, through LangGraph's interrupt, unless every
            argument value is in the caller's or the developer's text. A `ToolPolicy` selects
            arguments and allows other values. It also applies to subagents. The agent needs a
            checkpointer.
        trusted_inputs: As for `OverlayGuard`, for an agent whose state has other keys.
        trusted_text: Prompts that are loaded at run time, with their `{fields}`.

    Raises:
        InputError: If an argument is invalid, or `approve` names a tool that the agent lacks.
    """

    def __init__(
        self,
        model: ChatOverlay | None = None,
        *,
        approve: ToolPolicy | Iterable[ToolReference] = (),
        trusted_inputs: Iterable[str] | None = None,
        trusted_text: TrustedText = (),
    ) -> None:
        super().__init__({})
        self._replacer = ModelReplacer(model)
        self._trusted_text = [trusted_text] if isinstance(trusted_text, str) else [*trusted_text]
        self._components: list[object] = []
        names = parse_trusted_inputs(trusted_inputs)
        self._config = GuardConfig(
            self._read_app_text(),
            names if names is None else names | {"messages"},
            model,
            _parse_approve(approve),
            is_middleware=True,
        )
        self.interrupt_on = _ApprovalConfigs(self._config.tool_policy)
        self._lock = threading.Lock()
        key = secrets.token_hex(8)
        self.state_schema = _add_middleware_key(key, self.state_schema)
        MIDDLEWARE_ENTRY_POINTS[key] = self._entry_point = self._guard_agent

    def _read_app_text(self) -> AppText:
        app_text = read_app_text(self._components, self._trusted_text)
        app_text.has_graph = True
        return app_text

    @property
    def tools(self) -> Sequence[BaseTool]:  # type: ignore[override]
        """No tools. `create_agent` reads this once, which is when the agent is inspected."""
        if arguments := get_create_agent_arguments():
            prompt, tools = arguments.get("system_prompt"), arguments.get("tools") or ()
            others = [item for item in arguments.get("middleware", ()) if item is not self]
            is_text = not isinstance(prompt, SystemMessage | None)
            system_message = SystemMessage(prompt) if is_text else prompt
            self._components += [system_message, arguments.get("model"), list(tools), others]
            self._config = replace(self._config, app_text=self._read_app_text())
            self._validate_approved_tools(tools, others)
        return ()

    def _validate_approved_tools(self, tools: Iterable[object], others: Sequence[object]) -> None:
        if any(map(_wraps_tool_calls, others)):  # Such middleware can run tools that it adds later.
            return
        added_tools = [tool for item in others for tool in getattr(item, "tools", ())]
        names = {*map(_get_tool_name, [*tools, *added_tools]), *self._config.app_text.tool_names}
        if unknown := self.interrupt_on.keys() - names:
            raise InputError(f"approve= names {min(unknown)!r}, but the agent has no such tool.")

    def _guard_agent(self, node: RunNode) -> TrustRegistry:
        """Put the agent that `node` belongs to under guard. After a resume, any node is first."""
        agent = next(run for run in node.iterate_lineage() if run.graph_task != node.graph_task)
        with self._lock, agent.record_refusal():
            if agent.own_registry:
                return agent.own_registry
            registry = agent.start_guard(self._config)
            InputReader(agent, registry).read(agent.inputs)
            return registry

    def _enter_run(self) -> TrustRegistry:
        return self._entry_point(require_run())

    def before_agent(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        """Save the caller's new messages with their trust digests."""
        signed_messages = self._enter_run().signed_messages
        updates = [
            signed_messages[message.key].model_copy(update={"id": message.message.id})
            for message in map(ParsedMessage.parse, state["messages"])
            if message.key in signed_messages and not has_valid_digest(message)
        ]
        return {"messages": updates} if updates else None

    def _replace_model(self, request: ModelRequest[Any]) -> ModelRequest[Any]:
        self._enter_run()
        with self._lock:
            return request.override(model=self._replacer.replace(request.model))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        return handler(self._replace_model(request))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        return await handler(self._replace_model(request))

    def after_model(self, state: Any, runtime: Any) -> dict[str, Any] | None:
        self._enter_run()
        return super().after_model(state, runtime)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        self._enter_run()
        return super().wrap_tool_call(request, handler)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        self._enter_run()
        return await super().awrap_tool_call(request, handler)


class _ApprovalConfigs(dict[str, InterruptOnConfig]):
    """The tools that need approval: this agent's, and those of the agents that called it."""

    def __init__(self, policy: ToolPolicy | None) -> None:
        self._review = InterruptOnConfig(
            allowed_decisions=["approve", "edit", "reject"],
            description=_describe_call,
            when=lambda r: _get_untrusted_arguments(r.tool_call, r.state) is not None,
        )
        super().__init__(dict.fromkeys(_get_protected_tools(policy), self._review))

    def __missing__(self, name: str) -> InterruptOnConfig:
        return self._review

    def get(self, name: str, default: Any = None) -> Any:
        registry = node.registry if (node := find_run()) else None
        policies = [r.config.tool_policy for r in registry.iterate_lineage()] if registry else []
        is_inherited = any(name in _get_protected_tools(policy) for policy in policies)
        return self._review if name in self or is_inherited else default


def _parse_approve(approve: Any) -> ToolPolicy | None:
    if isinstance(approve, ToolPolicy):
        return approve
    tools = [approve] if isinstance(approve, str | BaseTool) or callable(approve) else list(approve)
    return ToolPolicy(dict.fromkeys(map(_get_tool_name, tools), "*")) if tools else None


def _get_protected_tools(policy: ToolPolicy | None) -> list[str]:
    return [*policy.trusted_arguments, *policy.allowed_values] if policy else []


def _get_tool_name(tool: object) -> str:
    return str(getattr(tool, "name", None) or getattr(tool, "__name__", tool))


def _wraps_tool_calls(middleware: object) -> bool:
    hooks = ("wrap_tool_call", "awrap_tool_call")
    return any(
        getattr(type(middleware), hook) is not getattr(AgentMiddleware, hook) for hook in hooks
    )


def _add_middleware_key(key: str, base_schema: Any) -> Any:
    """Return a state schema that shows `key` to the callback handler as each node starts.

    That guards the hooks that run before ours. A managed value is neither saved nor returned.
    """

    class Key(ManagedValue[str]):
        @staticmethod
        def get(scratchpad: object) -> str:
            return key

    fields = get_type_hints(base_schema, include_extras=True)
    fields[MIDDLEWARE_KEY] = Annotated[str, PrivateStateAttr, Key]
    return TypedDict("OverlayState", fields)  # type: ignore[operator]


def _get_untrusted_arguments(tool_call: Any, state: Any) -> list[str] | None:
    """Return the arguments for which a call needs approval, or `None` if the policy allowed it."""
    message = next(m for m in reversed(state["messages"]) if isinstance(m, AIMessage))
    metadata, call_id = message.response_metadata, tool_call["id"]
    if call_id not in metadata.get("marked_arguments", {}):
        return list(tool_call["args"])  # ChatOverlay did not make this call, so it is unchecked.
    if APPROVAL_KEY not in metadata:  # An earlier release saved this message.
        return list(metadata["marked_arguments"][call_id]) or None
    denied: dict[str, list[str]] = metadata[APPROVAL_KEY]
    return denied.get(call_id)


def _describe_call(tool_call: Any, state: Any, runtime: Any) -> str:
    if names := _get_untrusted_arguments(tool_call, state):
        return (
            f"{tool_call['name']} would use values that are not in the caller's or the developer's "
            f"text: {', '.join(names)}."
        )
    return f"{tool_call['name']} would repeat an earlier call."
