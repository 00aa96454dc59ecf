"""Builds vLLM's configuration from a model, an adapter and vLLM's command-line arguments."""

import argparse
import hashlib
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn

import vllm
from vllm.entrypoints.cli.serve import run_headless
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from overlay_guard.engines.vllm import layers, validation
from overlay_guard.engines.vllm.marks import EXTENSION_KEY
from overlay_guard.errors import InputError, ModelError, OverlayGuardError
from overlay_guard.overlays import Adapter, AdapterSource


@dataclass(frozen=True, slots=True)
class LaunchConfig:
    arguments: argparse.Namespace
    config: Any
    """The `VllmConfig` that those arguments produce."""
    adapter: Adapter


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise InputError(f"Bad arguments for vLLM: {message}. Pass only its engine's options.")


def prepare_launch(
    model: str | os.PathLike[str], adapter: AdapterSource | None, dtype: Any, argv: Sequence[str]
) -> LaunchConfig:
    """Return the launch configuration, after every validation that needs no running engine."""
    validation.validate_version(vllm.__version__)
    arguments = _parse_arguments(model, dtype, argv)
    validation.validate_arguments(arguments)
    _set_environment(arguments)
    arguments.worker_cls = f"{__package__}.worker.OverlayWorker"
    arguments.scheduler_cls = f"{__package__}.scheduler.make_scheduler"
    if arguments.structured_outputs_config.backend == "auto":
        arguments.structured_outputs_config.backend = "guidance"
    if arguments.block_size is None and current_platform.is_cpu():
        arguments.block_size = 32  # Each turn reads the last one's unfinished block again.
    with convert_startup_errors():
        engine_arguments = vllm.AsyncEngineArgs.from_cli_args(arguments)
        config = engine_arguments.create_engine_config(
            UsageContext.OPENAI_API_SERVER, headless=arguments.headless
        )
    validation.validate_config(config)
    loaded = validation.load_compatible_adapter(config, adapter)
    sources = [adapter] if isinstance(adapter, str | os.PathLike) else adapter
    # This also keys vLLM's compile cache, which would otherwise serve a graph with no overlay.
    config.additional_config[EXTENSION_KEY] = arguments.additional_config[EXTENSION_KEY] = {
        "adapter": None if sources is None else [os.fspath(source) for source in sources],
        "digest": validation.compute_adapter_digest(loaded),
        "hooks": hashlib.sha256(Path(layers.__file__).read_bytes()).hexdigest(),
    }
    return LaunchConfig(arguments, config, loaded)


@contextmanager
def convert_startup_errors() -> Iterator[None]:
    """Convert an exception from vLLM's start-up to `ModelError`."""
    try:
        yield
    except OverlayGuardError:
        raise
    except Exception as error:  # vLLM raises errors of every class, assertions included.
        raise ModelError(f"vLLM cannot start: {error}") from error


def _parse_arguments(
    model: str | os.PathLike[str], dtype: Any, argv: Sequence[str]
) -> argparse.Namespace:
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"vLLM takes a model's name or directory, not {type(model).__name__}.")
    if isinstance(argv, str) or not all(isinstance(word, str) for word in argv):
        raise InputError(
            'vllm_arguments is a list of strings, such as ["--max-model-len", "4096"].'
        )
    fixed_arguments = {"model": os.fspath(model), "tokenizer_mode": "hf"}
    if dtype not in (None, "auto"):
        fixed_arguments["dtype"] = str(dtype).removeprefix("torch.")
    parser = vllm.AsyncEngineArgs.add_cli_args(_Parser(prog="vLLM"))
    parser.add_argument("--headless", action="store_true")
    fixed_argv = [f"--{name}={value}" for name, value in fixed_arguments.items()]
    arguments: argparse.Namespace = parser.parse_args([*fixed_argv, *argv])
    for name, value in fixed_arguments.items():
        if getattr(arguments, name) != value:
            raise InputError(
                f"vLLM's --{name.replace('_', '-')} is already set to {value}. Leave it out."
            )
    return arguments


def _set_environment(arguments: argparse.Namespace) -> None:
    """Set the variables that vLLM and its subprocesses read. Existing values are retained."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # Threads make forks unsafe.
    backends = (arguments.distributed_executor_backend, arguments.data_parallel_backend)
    if arguments.nnodes == 1 and not arguments.data_parallel_address and "ray" not in backends:
        # By default, vLLM's processes would listen for each other on the machine's public address.
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        if any(name == "lo" for _, name in socket.if_nameindex()):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def run_headless_node(
    model: str | PathLike[str],
    adapter: AdapterSource | None,
    dtype: str | None,
    vllm_arguments: Sequence[str],
) -> None:
    """Run a `--headless` node for the server in `vllm_arguments`, until a signal stops it."""
    arguments = prepare_launch(model, adapter, dtype, vllm_arguments).arguments
    # `run_headless` also reads these options of vLLM's API server, which the parser lacks.
    arguments.api_server_count, arguments.headless_client_handshake_address = 0, None
    with convert_startup_errors():
        run_headless(arguments)
