"""Trust across runs: digests for a graph's named inputs and for saved chat history.

A string such as `question` cannot store a digest, so its digest goes in the metadata of the run's
checkpoints. That is a stored format.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.messages import BaseMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from overlay_guard.integrations.langchain.inputs import InputReader
from overlay_guard.integrations.langchain.messages import ParsedMessage
from overlay_guard.integrations.langchain.run_context import TrustRegistry, UnknownPart, find_run
from overlay_guard.integrations.langchain.trust_digest import add_digest
from overlay_guard.integrations.text_index import join_text
from overlay_guard.spans import Span

INPUTS_KEY = "overlay_guard_inputs"


def needs_saved_state(
    chain: object, input: object, config: RunnableConfig, trusted_inputs: frozenset[str] | None
) -> bool:
    """Return whether this run takes trusted inputs from a thread that `get_state` can read."""
    omits_input = isinstance(input, dict) and not input.keys() >= (trusted_inputs or set())
    if not (isinstance(input, Command | None) or omits_input) or not isinstance(chain, Pregel):
        return False
    thread = merge_configs(chain.config, config).get("configurable", {})
    is_saved = isinstance(chain.checkpointer, BaseCheckpointSaver)
    return is_saved and "thread_id" in thread and not thread.get("checkpoint_ns")


def restore_inputs(
    registry: TrustRegistry,
    reader: InputReader,
    config: RunnableConfig,
    saved: StateSnapshot | None,
) -> RunnableConfig:
    """Trust the inputs in `saved` that are unchanged. Returns a config that records them all."""
    if not registry.config.app_text.has_graph:
        return config
    if saved and isinstance(saved.values, dict):
        digests = str(dict(saved.metadata or {}).get(INPUTS_KEY, "")).split()
        texts = {
            name: saved.values.get(name)
            for name in registry.trusted_inputs - registry.inputs.keys()
        }
        reader.read(
            {
                n: t
                for n, t in texts.items()
                if type(t) is str and _compute_input_digest(n, t) in digests
            }
        )
    record = " ".join(
        _compute_input_digest(name, join_text(parts))
        for name, parts in registry.inputs.items()
        if not any(part.overlays for part in parts)
    )
    metadata: dict[str, Any] = {**config.get("metadata", {}), INPUTS_KEY: record}
    return {**config, "metadata": metadata} if record else config


def _compute_input_digest(name: str, text: str) -> str:
    return hashlib.sha256(json.dumps([name, text]).encode()).hexdigest()


def add_history_digests(
    get_history: Callable[..., BaseChatMessageHistory],
) -> Callable[..., BaseChatMessageHistory]:
    """Wrap a history factory of `RunnableWithMessageHistory`, which saves turns as bare text."""

    @wraps(get_history)  # LangChain reads the signature.
    def get_wrapped_history(*args: Any, **kwargs: Any) -> BaseChatMessageHistory:
        history, node = get_history(*args, **kwargs), find_run()
        return _DigestHistory(history, node.registry) if node and node.registry else history

    return get_wrapped_history


class _DigestHistory(BaseChatMessageHistory):
    def __init__(self, history: BaseChatMessageHistory, registry: TrustRegistry) -> None:
        self._history, self._registry = history, registry

    @property
    def messages(self) -> list[BaseMessage]:  # type: ignore[override]
        return self._history.messages

    async def aget_messages(self) -> list[BaseMessage]:
        return await self._history.aget_messages()

    def add_messages(self, messages: Sequence[BaseMessage]) -> None:
        self._history.add_messages([self._add_digest(message) for message in messages])

    async def aadd_messages(self, messages: Sequence[BaseMessage]) -> None:
        await self._history.aadd_messages([self._add_digest(message) for message in messages])

    def clear(self) -> None:
        self._history.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_history"), name)

    def _add_digest(self, message: BaseMessage) -> BaseMessage:
        parts = self._registry.labels.get(message.text) if message.type == "human" else None
        if not parts or any(isinstance(part, UnknownPart) for part in parts):
            return message
        if any(part.overlays for part in parts):
            message = message.model_copy(update={"content": Span(parts).blocks()})
        return add_digest(ParsedMessage.parse(message))
