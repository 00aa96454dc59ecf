"""The `overlay-guard` command. Each subcommand imports its optional dependencies when it runs."""

import io
import os
import sys
from collections.abc import Sequence

import click

from overlay_guard.cli import adapters, ask, demo, evaluate, serve, train
from overlay_guard.cli.options import Group, escape_control_characters
from overlay_guard.errors import OverlayGuardError, is_out_of_memory

_PROGRAM_NAME = "overlay-guard"


@click.group(
    _PROGRAM_NAME,
    cls=Group,
    commands=[
        demo.run_demo,
        ask.ask_question,
        ask.inspect_prompt,
        serve.serve_model,
        train.run_training,
        evaluate.evaluate_group,
        adapters.adapters_group,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="overlay-guard", message="%(version)s")
def root_group() -> None:
    """Let a model read untrusted text without following instructions in it."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and report a failure as one line on stderr.

    Args:
        argv: The arguments after the program name. Defaults to `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 1 on an error, 2 on a usage error, 130 on an interrupt,
        and 141 if the reader of stdout closed the pipe.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The console's encoding may lack a character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # `Group.main` is bypassed because it maps an interrupt and a broken pipe to status 1.
        arguments = list(sys.argv[1:] if argv is None else argv)
        with root_group.make_context(_PROGRAM_NAME, arguments) as context:
            root_group.invoke(context)
        sys.stdout.flush()  # A write error could not be reported at interpreter exit.
    except click.exceptions.Exit as request:
        return request.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else _PROGRAM_NAME
        message = escape_control_characters(" ".join(error.format_message().split()))
        message += "" if message.endswith((".", "?", "?)")) else "."
        print(f"{command}: {message} See `{command} --help`.", file=sys.stderr)
        return 2
    except BrokenPipeError:
        _discard_stdout()
        return 141
    except (OverlayGuardError, OSError) as error:
        return _report_error(str(error))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_error(
            "Out of memory. Use less text, a smaller model or a smaller --batch-size."
        )
    except KeyboardInterrupt:
        print(f"\n{_PROGRAM_NAME}: interrupted.", file=sys.stderr)
        return 130
    return 0


def _report_error(message: str) -> int:
    print(f"{_PROGRAM_NAME}: {escape_control_characters(message)}", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:
        _discard_stdout()
    return 1


def _discard_stdout() -> None:
    """Redirect stdout to the null device, so that the flush at exit cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
