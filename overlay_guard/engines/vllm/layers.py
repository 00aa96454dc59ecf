"""Layer hooks that apply an adapter to vLLM's model, and are compiled with it."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from overlay_guard.engines.vllm.marks import Runs, decode_marks
from overlay_guard.errors import AdapterError
from overlay_guard.overlays import Adapter


class StepMarks:
    """The marks of the tokens in one step. They stay at one address, as CUDA graphs need."""

    def __init__(self, max_tokens: int, device: torch.device) -> None:
        self.tensor = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        self._is_clear = True

    def fill(self, segments: Iterable[tuple[Runs, int, int]]) -> None:
        """Take each request's runs, first position and number of tokens, in batch order."""
        staged, row = None, 0
        for runs, start, count in segments:
            if runs and (marks := decode_marks(runs, start, start + count)) is not None:
                if staged is None:  # Never reused: the last step's copy may still be under way.
                    staged = torch.zeros_like(
                        self.tensor, device="cpu", pin_memory=self.tensor.is_cuda
                    )
                staged[row : row + count] = torch.from_numpy(marks)
            row += count
        if staged is not None:
            self.tensor.copy_(staged, non_blocking=True)
        elif not self._is_clear:
            self.tensor.zero_()
        self._is_clear = staged is None


class _AdapterHook:
    """A pre-hook for one decoder layer. torch.compile traces it."""

    def __init__(self, layer: nn.Module, index: int, adapter: Adapter, marks: torch.Tensor) -> None:
        # From the class, as offloading replaces a layer's own `forward` with a wrapper.
        self._names = list(inspect.signature(type(layer).forward).parameters)[1:]
        self._index, self._adapter, self._marks = index, adapter, marks
        self._hidden_size = adapter.config.hidden_size

    def __call__(
        self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = {**dict(zip(self._names, args, strict=False)), **kwargs}
        hidden, residual = arguments["hidden_states"], arguments.get("residual")
        # vLLM's own layers take [tokens, hidden], and those of transformers [1, tokens, hidden].
        if hidden.ndim > 3 or hidden.shape[-1] != self._hidden_size:
            raise AdapterError(
                "This model's layers do not take one vector a token, so an overlay cannot be "
                "applied. Use another model."
            )
        # vLLM's own layers leave the previous layer's output to be added to the residual.
        stream = (hidden if residual is None else hidden + residual).flatten(0, -2)
        delta = self._compute_delta(stream, self._marks.narrow(0, 0, stream.shape[0]))
        updated = hidden + delta.view_as(hidden)
        if "hidden_states" in kwargs:
            return args, {**kwargs, "hidden_states": updated}
        position = self._names.index("hidden_states")
        return (*args[:position], updated, *args[position + 1 :]), kwargs

    def _compute_delta(self, stream: torch.Tensor, marks: torch.Tensor) -> torch.Tensor:
        """A CPU skips unmarked steps. On a GPU, a branch would wait for the device."""

        def compute_delta() -> torch.Tensor:
            delta: torch.Tensor = self._adapter(self._index, stream, marks)
            return delta

        def create_zero_delta() -> torch.Tensor:
            return stream.new_zeros(stream.shape)

        if not marks.is_cpu:
            return compute_delta()
        if not torch.compiler.is_compiling():  # `torch.cond` would start a compiler.
            return compute_delta() if marks.any() else create_zero_delta()
        selected: torch.Tensor = torch.cond(marks.any(), compute_delta, create_zero_delta)
        return selected


def attach_adapter(
    model: nn.Module, num_layers: int, adapter: Adapter, marks: torch.Tensor
) -> None:
    """Register a pre-hook on each adapted decoder layer, or raise `AdapterError`."""
    stacks = [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList)
        and len(module) == num_layers
        and name.endswith((".layers", ".h"))
        and not any(tower in name for tower in ("vision", "visual", "audio"))
    ]
    if len(stacks) != 1:
        raise AdapterError(
            f"{type(model).__name__} is not a plain stack of decoder layers, so an overlay cannot "
            "attach to it. Use a decoder-only chat model."
        )
    for index in adapter.config.layers:
        layer = stacks[0][index]
        if not isinstance(layer, nn.Identity):  # A placeholder for another pipeline stage.
            adapter.move_layer(index, marks.device)
            hook = _AdapterHook(layer, index, adapter, marks)
            layer.register_forward_pre_hook(hook, with_kwargs=True)
