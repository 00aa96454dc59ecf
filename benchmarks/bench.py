"""State that the rows share: settings, the engine, and a server that starts on first use."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.processes import run_server_process
from benchmarks.tasks import TaskFactory
from benchmarks.timing import Sampler, sample_interleaved
from overlay_guard import Guard
from overlay_guard.engines.loading import select_dtype
from overlay_guard.engines.local import LocalEngine
from overlay_guard.guard import DEFAULT_MODEL

COMMAND = (sys.executable, "-m", "overlay_guard.cli")
_CASE_SECONDS = 180


class SkippedError(Exception):
    """Raised by a row whose hardware or software is unavailable."""


@dataclass(frozen=True)
class Settings:
    """The command-line options."""

    model: str = DEFAULT_MODEL
    adapter: Sequence[str] | None = None
    device: str | None = None
    dtype: str | None = None
    sizes: Sequence[int] = (200, 2_000, 7_000)
    rounds: int | None = None
    llama_server: str = "llama-server"
    output: Path = Path("benchmarks.work")
    compile_backend: str = "inductor"
    brief: bool = False
    no_compile: bool = False
    baseline_dtypes: Sequence[str] = ()
    llama_types: Sequence[str] = ("F16", "BF16")


class BenchmarkSession:
    """One benchmark run: loads the engine, takes samples and collects notes."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._notes: list[str] = []
        self._resources = ExitStack()
        self.engine = LocalEngine.load(
            settings.model, settings.adapter, settings.device, settings.dtype
        )
        self._resources.callback(self.engine.close)
        self.guard, self.tasks = Guard(self.engine), TaskFactory(self.engine)
        self.device: torch.device = self.engine.overlaid.model.device
        self.dtype = str(self.engine.overlaid.model.dtype).removeprefix("torch.")
        self.native_dtype = str(select_dtype(settings.dtype, self.device)).removeprefix("torch.")
        """float32 if the engine runs bfloat16 weights with its own kernels, else `dtype`."""
        self.baseline_dtypes = [
            *dict.fromkeys(settings.baseline_dtypes or (self.dtype, self.native_dtype))
        ]

    def load_model(self, dtype: str | None = None) -> PreTrainedModel:
        """Load a separate copy of the model for a baseline, without the engine's hooks."""
        model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
            self.settings.model, dtype=dtype or self.native_dtype
        )
        torch.nn.Module.to(model, self.device)
        return model

    def get_adapter_arguments(self) -> list[str]:
        """Return the `--adapter` arguments for a subprocess."""
        return [f"--adapter={adapter}" for adapter in self.settings.adapter or ()]

    def get_model_arguments(self) -> list[str]:
        """Return the arguments that make a subprocess load the same model and adapter."""
        placement = ["--device", str(self.device), "--dtype", self.dtype]
        return ["--model", self.settings.model, *placement, *self.get_adapter_arguments()]

    @cached_property
    def remote(self) -> Guard:
        """A client of `overlay-guard serve`, which runs in a process of its own."""
        url = self._resources.enter_context(
            run_server_process([*COMMAND, "serve", *self.get_model_arguments()])
        )
        return self._resources.enter_context(Guard.remote(url))

    def measure(
        self,
        samplers: Mapping[str, Sampler],
        rounds: int,
        *,
        warm_up: int = 1,
        alternate: bool = True,
    ) -> dict[str, list[float]]:
        """Call `sample_interleaved`. `--rounds` overrides `rounds` and the time limit."""
        if self.settings.rounds:
            return sample_interleaved(samplers, self.settings.rounds, warm_up, alternate)
        return sample_interleaved(samplers, rounds, warm_up, alternate, _CASE_SECONDS)

    def add_note(self, line: str) -> None:
        """Add a line under the current row's table."""
        print(line, file=sys.stderr)
        self._notes.append(line)

    def pop_notes(self) -> list[str]:
        """Return and clear the current row's notes."""
        notes, self._notes = self._notes, []
        return notes

    def close(self) -> None:
        self._resources.close()


def select_round_count(size: int, short: int, medium: int, long: int) -> int:
    """Return `short`, `medium` or `long` rounds, for a prompt of `size` tokens."""
    return short if size < 1_000 else medium if size < 4_000 else long
