"""Argument parsing that click does not provide, and the options of `serve`."""

import re
from unittest.mock import Mock

import click
import pytest

from overlay_guard.cli import main, root_group, serve
from overlay_guard.cli.options import Command, VariadicOption
from overlay_guard.errors import ModelError
from overlay_guard_server import Settings


@pytest.mark.parametrize(
    ("argv", "data", "positionals"),
    [
        ("--data a b --rows 1 c", ("a", "b"), ("c",)),
        ("c --data a --data b d", ("a", "b", "d"), ("c",)),
        ("--data=a c", ("a",), ("c",)),
        ("--data a -- b --data", ("a",), ("b", "--data")),
    ],
)
def test_variadic_option_takes_values_up_to_the_next_option(argv, data, positionals):
    parameters = [VariadicOption(["--data"]), click.Option(["--rows"])]
    command = Command("test", params=[*parameters, click.Argument(["positionals"], nargs=-1)])
    values = command.make_context("test", argv.split()).params
    assert (values["data"], values["positionals"]) == (data, positionals)


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_every_command_prints_help(flag, capsys):
    for name in root_group.commands:
        assert main([name, flag]) == 0
        assert capsys.readouterr().out.startswith(f"Usage: overlay-guard {name} ")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tensor-parallel-size=2"], "no option --tensor-parallel-size.*--engine vllm"),
        (["--engine", "vllm", "--device", "cpu"], "Drop --device"),
        (["--host", "0.0.0.0"], "API key"),
        (["--api-key", ""], "API key"),
        (["--model", "/no/such/directory"], "Cannot load"),
    ],
)
def test_serve_reports_why_it_cannot_start(options, cause, capfd, monkeypatch):
    monkeypatch.delenv("OVERLAY_GUARD_API_KEY", raising=False)
    assert main(["serve", "--port", "0", *options]) == 1
    assert re.search(cause, capfd.readouterr().err)


def test_serve_options_become_settings(monkeypatch):
    monkeypatch.setattr(serve, "_run_server", run_server := Mock())
    monkeypatch.setenv("OVERLAY_GUARD_API_KEY", "b c")
    argv = "serve --port 0 --api-key a --allow-unmarked --max-requests-per-key 3"
    assert main(argv.split()) == 0
    assert Settings(**run_server.call_args.args[-1]) == Settings(
        port=0, api_keys=("a", "b", "c"), allow_unmarked=True, max_requests_per_key=3, audit_log="-"
    )


def test_serve_passes_unknown_options_to_vllm_unchanged(monkeypatch):
    load = Mock(side_effect=ModelError("stop"))
    monkeypatch.setattr("overlay_guard.engines.vllm.VllmEngine.load", load)
    vllm_argv = ["-tp", "2", "-cc.cudagraph_mode=NONE", "--max-model-len", "99"]
    own_argv = ["--port", "0", "--model", "m", "--adapter", "a", "--adapter", "b"]
    assert main(["serve", "--engine", "vllm", *vllm_argv[:2], *own_argv, *vllm_argv[2:]]) == 1
    load.assert_called_once_with("m", ["a", "b"], None, vllm_arguments=vllm_argv)
