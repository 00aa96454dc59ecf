"""`OverlayGuard`: the wrapper for a chain, agent or graph."""

from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from uuid import UUID

from langchain_core.runnables import Runnable, RunnableBinding, RunnableConfig
from langchain_core.runnables.graph import Graph
from langchain_core.runnables.utils import ConfigurableFieldSpec
from langgraph.types import StateSnapshot

from overlay_guard.errors import InputError, UnprotectedError
from overlay_guard.integrations.langchain.app_text import TrustedText
from overlay_guard.integrations.langchain.chat_model import ChatOverlay
from overlay_guard.integrations.langchain.inputs import InputReader, read_app_text
from overlay_guard.integrations.langchain.model_replacement import ModelReplacer
from overlay_guard.integrations.langchain.persistence import needs_saved_state, restore_inputs
from overlay_guard.integrations.langchain.run_context import (
    GuardConfig,
    RunNode,
    parse_trusted_inputs,
    require_run,
)
from overlay_guard.integrations.langchain.validation import validate_finished_run

_GRAPH_METHODS = ("get_state", "get_state_history", "update_state")


class OverlayGuard(Runnable[Any, Any]):
    """Run a chain, agent or graph so that only its developer's and its caller's text instruct it.

    Args:
        chain: Any runnable. It is not changed.
        model: Replaces the chain's models. Without it, the chain must use `ChatOverlay` or a
            local `ChatHuggingFace`.
        trusted_inputs: The input keys that have instructions or the user's request. All other
            inputs are then marked. By default `question`, `input`, `query` and `messages`.
        trusted_text: Prompts that are loaded at run time, with their `{fields}`.

    Raises:
        InputError: If an argument is invalid.
    """

    def __init__(
        self,
        chain: Runnable[Any, Any],
        *,
        model: ChatOverlay | None = None,
        trusted_inputs: Iterable[str] | None = None,
        trusted_text: TrustedText = (),
    ) -> None:
        if not isinstance(chain, Runnable):
            raise InputError(
                f"chain must be a runnable, got {type(chain).__name__}. "
                "Compile a graph first, or wrap a function in RunnableLambda."
            )
        self.chain: Runnable[Any, Any] = ModelReplacer(model).replace(chain)
        app_text = read_app_text(self.chain, trusted_text)
        steps = getattr(self.chain, "steps", [self.chain])
        has_model_step = any(
            isinstance(step.bound if isinstance(step, RunnableBinding) else step, ChatOverlay)
            for step in steps
        )
        self._guard_config = GuardConfig(
            app_text,
            parse_trusted_inputs(trusted_inputs),
            model,
            has_one_model_call=has_model_step and len(app_text.models) == 1,
        )

    @contextmanager
    def _guard_run(
        self, input: Any, run_id: UUID, config: RunnableConfig, saved: StateSnapshot | None
    ) -> Iterator[tuple[Any, RunnableConfig, RunNode]]:
        node = require_run(run_id)
        with node.record_refusal():
            registry = node.start_guard(self._guard_config)
            try:
                reader = InputReader(node, registry)
                value = reader.read(input)
                yield value, restore_inputs(registry, reader, config, saved), node
            except Exception as error:
                if not isinstance(error, UnprotectedError):
                    node.raise_refusal()  # A swallowed refusal may have caused the error.
                raise
            node.raise_refusal()
            validate_finished_run(registry)

    def _needs_saved_state(self, input: Any, config: RunnableConfig) -> bool:
        return needs_saved_state(self.chain, input, config, self._guard_config.trusted_inputs)

    def _get_saved_state(self, input: Any, config: RunnableConfig) -> Any:
        return self.get_state(config) if self._needs_saved_state(input, config) else None

    async def _aget_saved_state(self, input: Any, config: RunnableConfig) -> Any:
        return await self.aget_state(config) if self._needs_saved_state(input, config) else None

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        def run(_: Any, run_manager: Any, config: RunnableConfig) -> Any:
            saved = self._get_saved_state(input, config)
            with self._guard_run(input, run_manager.run_id, config, saved) as (value, config, _):
                return self.chain.invoke(value, config, **kwargs)

        return self._call_with_config(run, input, config)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async def run(_: Any, run_manager: Any, config: RunnableConfig) -> Any:
            saved = await self._aget_saved_state(input, config)
            with self._guard_run(input, run_manager.run_id, config, saved) as (value, config, _):
                return await self.chain.ainvoke(value, config, **kwargs)

        return await self._acall_with_config(run, input, config)

    def stream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        def run(_: Any, run_manager: Any, config: RunnableConfig) -> Iterator[Any]:
            saved = self._get_saved_state(input, config)
            with self._guard_run(input, run_manager.run_id, config, saved) as (value, config, node):
                for chunk in self.chain.stream(value, config, **kwargs):
                    node.raise_refusal()
                    yield chunk

        return self._transform_stream_with_config(iter([input]), run, config)

    def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async def iterate_inputs() -> AsyncIterator[Any]:
            yield input

        async def run(_: Any, run_manager: Any, config: RunnableConfig) -> AsyncIterator[Any]:
            saved = await self._aget_saved_state(input, config)
            with self._guard_run(input, run_manager.run_id, config, saved) as (value, config, node):
                async for chunk in self.chain.astream(value, config, **kwargs):
                    node.raise_refusal()
                    yield chunk

        return self._atransform_stream_with_config(iterate_inputs(), run, config)

    @property
    def InputType(self) -> Any:
        return self.chain.InputType

    @property
    def OutputType(self) -> Any:
        return self.chain.OutputType

    @property
    def config_specs(self) -> list[ConfigurableFieldSpec]:
        return self.chain.config_specs

    def get_input_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.chain.get_input_schema(config)

    def get_output_schema(self, config: RunnableConfig | None = None) -> Any:
        return self.chain.get_output_schema(config)

    def get_graph(self, config: RunnableConfig | None = None) -> Graph:
        return self.chain.get_graph(config)

    def __getattr__(self, name: str) -> Any:
        """Forward a graph's state methods, but no method that would run the chain."""
        if name.removeprefix("a") in _GRAPH_METHODS:
            return getattr(self.chain, name)
        raise AttributeError(f"'OverlayGuard' object has no attribute {name!r}")
