import shlex

import click
import pytest

from overlay_guard.cli import root_group
from tests.docs.pages import PAGES, get_command_lines

COMMAND_LINES = [line for page in PAGES for line in get_command_lines(page)]


@pytest.mark.parametrize("command_line", COMMAND_LINES)
def test_documented_command_parses(command_line):
    command, argv = root_group, shlex.split(command_line, comments=True)
    while isinstance(command, click.Group) and not argv[0].startswith("-"):
        command = command.commands[argv.pop(0)]
    # A command caches its help flags from its first context, so that needs the root's settings.
    parent = click.Context(root_group, **root_group.context_settings)
    parameters = command.make_context(command.name, list(argv), parent).params
    assert not parameters.get("vllm_arguments") or "vllm" in argv
