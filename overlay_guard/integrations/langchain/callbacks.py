"""The callback handler that follows every LangChain run in the process.

It builds the run tree, records retriever and tool results, and stops other models under a guard.
LangChain's configure hook installs it, so `callbacks=[]` on an inner call does not remove it.
"""

import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from string.templatelib import Template
from typing import Any
from uuid import UUID

from langchain_core.agents import AgentAction
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, convert_to_messages
from langchain_core.tracers.context import register_configure_hook
from langgraph.types import Command

from overlay_guard.errors import InputError, UnprotectedError
from overlay_guard.integrations.langchain.inputs import register_saved_state
from overlay_guard.integrations.langchain.messages import ParsedMessage, is_message_like
from overlay_guard.integrations.langchain.run_context import (
    ACTIVE_RUNS,
    MODEL_SOURCE,
    RunNode,
    RunState,
    find_run,
    iterate_strings,
    iterate_values,
    to_records,
    track_documents,
)
from overlay_guard.integrations.langchain.trust_digest import has_valid_digest
from overlay_guard.integrations.request_scope import Record, get_request_scope
from overlay_guard.spans import NX, Part, Span

MODEL_TYPE = "overlay-guard"
MIDDLEWARE_KEY = "overlay_guard_middleware"
"""The key in an agent's state whose value identifies its `OverlayMiddleware`."""
MIDDLEWARE_ENTRY_POINTS = weakref.WeakValueDictionary[str, Callable[[RunNode], object]]()
"""For each value of `MIDDLEWARE_KEY`, the function that puts a node's agent under guard."""

_HOOK_NODE_NAME = re.compile(r".*\.(before|after)_(model|agent)")


class GuardCallbackHandler(BaseCallbackHandler):
    # Without these, LangChain would log our errors and continue, or call us too late.
    raise_error = True
    run_inline = True

    def _start_run(self, event: dict[str, Any], **fields: Any) -> RunNode:
        task = (event.get("metadata") or {}).get("langgraph_checkpoint_ns")
        parent = find_run(event.get("parent_run_id"))
        state = parent.state if parent else RunState(get_request_scope())
        node = RunNode(parent, state, graph_task=task, **fields)
        key = str(event["run_id"])
        if isinstance(event["run_id"], UUID):  # The run's manager keeps this object alive.
            node.finalizer = weakref.ref(event["run_id"], lambda _: ACTIVE_RUNS.pop(key, None))
        ACTIVE_RUNS[key] = node
        return node

    def _end_run(self, *outcome: Any, **event: Any) -> RunNode | None:
        if node := ACTIVE_RUNS.pop(str(event["run_id"]), None):
            node.finalizer = None
            if not node.parent and node.state.has_called_model:
                node.state.scope.complete()
        return node

    def _finish_root(self, node: RunNode) -> None:
        """Pass what an outermost run fetched to the request, which may paste it into a prompt."""
        if node.parent is None:
            node.raise_refusal()
            if node.state.fetched_records and not node.state.has_called_model:
                queries = [text for text in iterate_strings(node.inputs) if len(text) < 10_000]
                node.state.scope.add(node.state.fetched_records, queries)

    def on_chain_start(self, serialized: Any, inputs: Any, **event: Any) -> None:
        node, name = self._start_run(event, inputs=inputs), event.get("name") or ""
        if not node.parent:
            _add_documents(node, _find_documents(inputs))
        elif isinstance(inputs, dict) and _HOOK_NODE_NAME.fullmatch(name):
            key = inputs.get(MIDDLEWARE_KEY)
            if isinstance(key, str) and (enter := MIDDLEWARE_ENTRY_POINTS.get(key)):
                enter(node)
        has_thread = (event.get("metadata") or {}).get("thread_id") is not None
        is_node = node.parent and node.graph_task != node.parent.graph_task and name != "__start__"
        if has_thread and is_node and (registry := node.registry) and not registry.has_read_state:
            with suppress(InputError):  # The model call reports an unsupported message.
                register_saved_state(registry, inputs)
            registry.has_read_state = True

    def on_chain_end(self, outputs: Any, **event: Any) -> None:
        if not (node := self._end_run(**event)):
            return
        _add_documents(node, _find_documents(outputs))
        if node.parent and (registry := node.own_registry) and not registry.outer:
            node.parent.save_prior_texts().update(registry.caller_texts.values())
        self._finish_root(node)

    def on_retriever_start(self, serialized: Any, query: str, **event: Any) -> None:
        self._start_run(event, inputs=query).state.queries.update(iterate_strings(query))

    def on_retriever_end(self, documents: Sequence[Document], **event: Any) -> None:
        if not (node := self._end_run(**event)):
            return
        node.add_fetched([])
        _add_documents(node, _find_documents(documents))
        if registry := node.registry:
            for enclosing in registry.iterate_lineage():
                enclosing.has_retrieved |= bool(documents)
        elif documents:
            owner = next(n for n in node.iterate_lineage() if n.tool_name or not n.parent)
            owner.has_retrieved = True
        self._finish_root(node)

    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> None:
        name, call_id = (serialized or {}).get("name") or "tool", event.get("tool_call_id")
        if (parent := find_run(event.get("parent_run_id"))) and call_id:
            with parent.record_refusal():
                if call_id in parent.state.unapproved_calls:
                    raise UnprotectedError(
                        f"A subagent's call to {name} needs approval under approve=, and that "
                        "subagent cannot request it. Give it middleware=[OverlayMiddleware()]."
                    )
        inputs = event.get("inputs") or input_str
        node = self._start_run(event, inputs=inputs, tool_name=name, is_tool_call=bool(call_id))
        if node.parent and call_id:
            _add_call_arguments(node, inputs)

    def on_agent_action(self, action: AgentAction, **event: Any) -> None:
        if node := find_run(event["run_id"]):
            _add_call_arguments(node, action.tool_input)

    def on_tool_end(self, output: Any, **event: Any) -> None:
        if node := self._end_run(**event):
            node.add_fetched(get_tool_records(output, node.tool_name or "tool"))
            self._finish_root(node)

    def on_chat_model_start(self, serialized: Any, messages: Any, **event: Any) -> None:
        if parent := find_run(event.get("parent_run_id")):
            is_overlay = event.get("invocation_params", {}).get("_type") == MODEL_TYPE
            with parent.record_refusal():
                if parent.registry and not is_overlay:
                    name = (serialized or {}).get("name") or "This model"
                    raise UnprotectedError(
                        f"{name} cannot apply overlays, so it was stopped before any request. "
                        "Pass model=ChatOverlay(guard=...) to OverlayGuard or OverlayMiddleware, "
                        "or build that step with ChatOverlay."
                    )
        self._start_run(event).state.has_called_model = True

    def on_llm_start(self, serialized: Any, prompts: Any, **event: Any) -> None:
        self.on_chat_model_start(serialized, prompts, **event)

    def on_llm_end(self, response: Any, **event: Any) -> None:
        if (node := self._end_run(**event)) and not node.registry:
            node.state.has_unguarded_output = True

    on_llm_error = on_chain_error = on_tool_error = on_retriever_error = _end_run


def _find_documents(value: object) -> list[Document]:
    """Return the documents in a list, or in a dict's lists."""
    lists = value.values() if isinstance(value, dict) else [value]
    return [
        item
        for items in lists
        if isinstance(items, list | tuple) and items and isinstance(items[0], Document)
        for item in items
        if isinstance(item, Document)
    ]


def _add_documents(node: RunNode, documents: list[Document]) -> None:
    records = node.state.external.records
    if new_documents := [d for d in documents if vars(d)["page_content"] not in records]:
        node.add_fetched([record for document in new_documents for record in to_records(document)])
        track_documents(new_documents)


def _add_call_arguments(node: RunNode, arguments: object) -> None:
    """Record a tool's arguments as marked, unless a guard saw an unmarked prompt produce them."""
    registry = node.registry
    texts = set(iterate_strings(arguments))
    if not registry:
        *_, root = node.iterate_lineage()
        node.save_prior_texts().difference_update(texts - set(iterate_strings(root.inputs)))
    for text in texts:
        node.state.call_arguments.add(text)
        node.state.model_texts.add(text)
        if not (registry and text in registry.labels):
            node.state.external.add_text(text, MODEL_SOURCE)


def get_tool_records(output: Any, source: str) -> list[Record]:
    """Return the text in a tool's result, except what the tool tagged as trusted."""
    records: list[Record] = []
    for value in _iterate_results(output):
        if isinstance(value, Document):
            records += to_records(value)
        elif isinstance(value, str):
            records.append((Part(value, (NX,), source), None))
        elif isinstance(value, BaseMessage):
            with suppress(InputError):  # The model call reports an unsupported message.
                message = ParsedMessage.parse(value)
                if not has_valid_digest(message) and not any(p.trusted for p in message.parts):
                    records.append((Part(message.text, (NX,), source), None))
    if isinstance(output, dict | list) and records:
        records[0] = records[0][0], output  # Its keys and numbers are printed with its strings.
    return records


def _iterate_results(output: Any) -> Iterator[object]:
    for result in output if isinstance(output, list) else [output]:
        if isinstance(result, Command):
            update = result.update if isinstance(result.update, dict) else {}
            messages = update.get("messages", [])
            for item in messages if isinstance(messages, list) else [messages]:
                yield from convert_to_messages([item]) if is_message_like(item) else [item]
        elif not isinstance(result, Span | Template):
            yield from iterate_values(result)
            yield from iterate_values(getattr(result, "artifact", None))


_HANDLER = GuardCallbackHandler()
HOOK = ContextVar[BaseCallbackHandler | None]("overlay_guard", default=_HANDLER)
register_configure_hook(HOOK, inheritable=True)
