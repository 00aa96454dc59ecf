"""`overlay-guard serve`: an OpenAI-compatible server for one model and its overlays."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import click

from overlay_guard.cli.options import (
    POSITIVE_INTEGER,
    Decorator,
    ModelOptions,
    add_model_options,
    get_environment_api_keys,
)
from overlay_guard.errors import InputError, ServerError, require_extra
from overlay_guard.protocol.connection import KEY_VARIABLE

if TYPE_CHECKING:
    from overlay_guard.engines.model import ModelEngine


class _Terminated(BaseException):
    """Raised on SIGTERM. Like KeyboardInterrupt, it passes through `except Exception`."""


def _add_limit_option(flag: str, description: str) -> Decorator:
    return click.option(flag, type=POSITIVE_INTEGER, metavar="N", help=description)


@click.command(
    "serve",
    # click would read the "h" in a vLLM option such as -cc.cudagraph_mode as the flag -h.
    context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    epilog="With --engine vllm, all other options go to vLLM, such as --tensor-parallel-size 2.",
)
@add_model_options
@click.option("--engine", type=click.Choice(["local", "vllm"]), default="local", show_default=True)
@click.option("--host", help="Any but loopback needs an API key. [default: 127.0.0.1]")
@click.option("--port", type=click.IntRange(0, 65535), help="0 takes a free port. [default: 8000]")
@click.option(
    "--api-key",
    "api_keys",
    multiple=True,
    metavar="KEY",
    help=f"Repeatable, and added to ${KEY_VARIABLE}. Each key has its own prefix cache.",
)
@click.option(
    "--served-model-name",
    "names",
    multiple=True,
    metavar="NAME",
    help="The model name that clients send; repeatable. [default: --model]",
)
@_add_limit_option("--max-requests", "Running and queued requests together. [default: 256]")
@_add_limit_option("--max-requests-per-key", "The same, for one API key. [default: a fair share]")
@_add_limit_option("--max-body-bytes", "Largest request body. [default: 4194304]")
@_add_limit_option("--drain-seconds", "Time for requests to finish after SIGTERM. [default: 60]")
@click.option("--allow-unmarked", is_flag=True, help="Answer requests that contain no marked text.")
@click.option(
    "--audit-log",
    default="-",
    metavar="FILE",
    help="Append audit events here as JSON Lines. [default: -, which is stdout]",
)
@click.argument("vllm_arguments", metavar="[VLLM_OPTION]...", nargs=-1, type=click.UNPROCESSED)
def serve_model(
    model: str | None,
    adapter: Sequence[str],
    device: str | None,
    dtype: str | None,
    engine: str,
    api_keys: Sequence[str],
    vllm_arguments: Sequence[str],
    **settings: Any,
) -> None:
    """Start an OpenAI-compatible server."""
    if "-h" in vllm_arguments:
        print(click.get_current_context().get_help())
        return
    if engine == "local" and vllm_arguments:
        raise InputError(
            f"serve has no option {vllm_arguments[0].partition('=')[0]}. "
            "See `overlay-guard serve --help`; vLLM's own options need --engine vllm."
        )
    if engine == "vllm" and device:
        raise InputError("vLLM chooses its own devices. Drop --device; set CUDA_VISIBLE_DEVICES.")
    options = ModelOptions(model, adapter, device, dtype)
    if "--headless" in vllm_arguments:  # A worker node of a multi-node vLLM deployment.
        with require_extra("vllm"):
            from overlay_guard.engines.vllm.launcher import run_headless_node

        run_headless_node(options.model_name, options.adapters, dtype, list(vllm_arguments))
        return
    settings = {name: value for name, value in settings.items() if value is not None}
    settings["api_keys"] = (*api_keys, *get_environment_api_keys())
    _run_server(engine, options, vllm_arguments, settings)


def _run_server(
    engine_name: str, options: ModelOptions, vllm_arguments: Sequence[str], settings: dict[str, Any]
) -> None:
    with require_extra("vllm" if engine_name == "vllm" else "server"):
        from overlay_guard_server import Server, Settings

    # `cleanup` exits after the server, which needs the engine to drain its requests.
    with suppress(_Terminated), ExitStack() as cleanup, Server(Settings(**settings)) as server:
        previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        print(f"Loading {options.model_name}. Listening on {server.url}", file=sys.stderr)
        engine = cleanup.enter_context(closing(_load_engine(engine_name, options, vllm_arguments)))
        server.serve(engine)
        print(f"Ready: the playground is at {server.url}/, the API under /v1.", file=sys.stderr)
        while server.is_running and engine.is_alive:
            time.sleep(0.5)
        raise ServerError("The engine or its server has stopped. See the log above, and restart.")


def _load_engine(
    engine_name: str, options: ModelOptions, vllm_arguments: Sequence[str]
) -> ModelEngine:
    if engine_name == "local":
        return options.load_engine()
    with require_extra("vllm"):
        from overlay_guard.engines.vllm import VllmEngine

    return VllmEngine.load(
        options.model_name, options.adapters, options.dtype, vllm_arguments=list(vllm_arguments)
    )


def _handle_sigterm(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second SIGTERM must not interrupt draining.
    raise _Terminated
