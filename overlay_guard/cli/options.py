"""What the commands share: click classes, model and server options, and terminal output."""

from __future__ import annotations

import atexit
import gc
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from overlay_guard.errors import InputError, require_extra
from overlay_guard.guard import DEFAULT_MODEL, Guard
from overlay_guard.protocol.connection import KEY_VARIABLE
from overlay_guard.rendering.chat_template import validate_template_kwargs

if TYPE_CHECKING:
    from overlay_guard.engines.local import LocalEngine
    from overlay_guard.rendering import Rendered
    from overlay_guard.reply import MarkedRange

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# The readers report a missing or unreadable file, with exit status 1.
PATH = click.Path(path_type=Path, readable=False)
POSITIVE_INTEGER = click.IntRange(min=1)

# Control characters other than tab and newline, bidirectional overrides and invisible tags.
_CONTROL_CHARACTERS = re.compile(
    "[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\U000e0000-\U000e007f]"
)
_OPENING_BRACKET, _CLOSING_BRACKET = "⟦", "⟧"


class VariadicOption(click.Option):
    """An option of a `Command` that takes one or more values, as in `--data a.json b.json`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["multiple"] = True
        super().__init__(*args, **kwargs)

    def make_metavar(self, ctx: click.Context) -> str:
        return f"{super().make_metavar(ctx)}..."


class Command(click.Command):
    """A command that supports `VariadicOption`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Rewrite `--data a b` as `--data a --data b`: click's options have a fixed arity."""
        flags = {flag for p in self.params if isinstance(p, VariadicOption) for flag in p.opts}
        expanded: list[str] = []
        active_flag = None
        for index, argument in enumerate(args):
            if argument == "--":
                expanded += args[index:]
                break
            if argument.startswith("-"):
                active_flag = argument if argument in flags else None
            elif active_flag and expanded[-1] != active_flag:
                expanded.append(active_flag)
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


class Group(click.Group):
    """A group that lists its commands in definition order, and requires one of them."""

    command_class = Command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["no_args_is_help"] = False
        super().__init__(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` to a command, in order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def add_json_option(description: str = "Print JSON.") -> Decorator:
    """Return the decorator for `--json`, whose parameter is `as_json`."""
    return click.option("--json", "as_json", is_flag=True, help=description)


def _parse_template_kwargs(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        return validate_template_kwargs(json.loads(text))
    except InputError as error:
        raise click.BadParameter(str(error)) from None
    except (ValueError, RecursionError):
        example = '{"enable_thinking": false}'
        raise click.BadParameter(f"{text!r:.80} is not a JSON object like {example}.") from None


add_chat_template_option = click.option(
    "--chat-template-kwargs",
    metavar="JSON",
    callback=_parse_template_kwargs,
    help="Chat template arguments, as a JSON object. They override the adapter's.",
)
add_encoding_option = click.option(
    "--encoding", metavar="CODEC", help="Of text files, such as cp1252 or utf-16. [default: utf-8]"
)
add_base_model_options = combine_options(
    click.option("--model", metavar="MODEL", help=f"Name or directory. [default: {DEFAULT_MODEL}]"),
    click.option(
        "--device", metavar="DEVICE", help="Such as cpu or cuda:1. [default: CUDA if available]"
    ),
    click.option(
        "--dtype", metavar="DTYPE", help="bfloat16, float16 or float32. [default: by device]"
    ),
)
add_model_options = combine_options(
    add_base_model_options,
    click.option(
        "--adapter",
        multiple=True,
        metavar="ADAPTER",
        help="Directory, bundled name or repository; repeatable. [default: the model's own]",
    ),
)
add_server_options = combine_options(
    click.option("--server", metavar="URL", help="Use this overlay server, and load no model."),
    click.option("--api-key", metavar="KEY", help=f"The server's key. [default: ${KEY_VARIABLE}]"),
)


@dataclass(frozen=True, slots=True)
class ModelOptions:
    """The values of `add_model_options` and `add_server_options`. Unset options are falsy."""

    model: str | None = None
    adapter: Sequence[str] = ()
    device: str | None = None
    dtype: str | None = None
    server: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @property
    def model_name(self) -> str:
        """`--model`, or the default model."""
        return DEFAULT_MODEL if self.model is None else self.model

    @property
    def adapters(self) -> list[str] | None:
        """The `--adapter` values, or None to select the model's bundled adapter."""
        return list(self.adapter) or None

    def load_engine(self) -> LocalEngine:
        """Load the model and its adapters in this process.

        Raises:
            OverlayGuardError: If the `local` extra, the model or an adapter cannot be loaded.
        """
        gc.disable()  # Loading creates long-lived objects, so collections only delay startup.
        try:
            with require_extra("local"):
                from overlay_guard.engines.local import LocalEngine

            _configure_progress_bars()
            return LocalEngine.load(self.model_name, self.adapters, self.device, self.dtype)
        finally:
            gc.freeze()
            # Shutdown does not collect frozen objects, and Triton's bindings would print a leak
            # report for theirs.
            atexit.register(gc.unfreeze)
            gc.enable()

    def load_guard(self) -> Guard:
        """Return a remote guard if `--server` is set, and a local guard otherwise.

        Raises:
            InputError: If options for a local model and for a server are mixed.
        """
        if self.server is None:
            if self.api_key:
                raise InputError("--api-key is for a server. Name one with --server URL.")
            return Guard(self.load_engine())
        for name in ("adapter", "device", "dtype"):
            if getattr(self, name):
                raise InputError(f"The server chooses the {name}. Drop --{name} or --server.")
        api_key = self.api_key or next(iter(get_environment_api_keys()), None)
        return Guard.remote(self.server, api_key, model=self.model)


def _configure_progress_bars() -> None:
    """Hide transformers' weight-loading bar, and show download bars only on a terminal."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ and not are_progress_bars_disabled():
        disable_progress_bar()  # This also disables the hub's bars.
        if sys.stderr.isatty():
            enable_progress_bars()


def get_environment_api_keys() -> list[str]:
    """Return the whitespace-separated keys in `OVERLAY_GUARD_API_KEY`."""
    return os.environ.get(KEY_VARIABLE, "").split()


def parse_overlay_descriptions(values: Iterable[str]) -> dict[str, str]:
    """Map each name in a repeated `--overlay NAME[=DESCRIPTION]` to its description.

    Raises:
        InputError: If a name occurs twice.
    """
    descriptions: dict[str, str] = {}
    for value in values:
        name, _, description = (part.strip() for part in value.partition("="))
        if name in descriptions:
            raise InputError(f"--overlay names {name!r:.80} twice. Give each overlay once.")
        descriptions[name] = description
    return descriptions


def escape_control_characters(text: str) -> str:
    """Escape the characters that a terminal would execute, or that reorder or hide text."""
    return _CONTROL_CHARACTERS.sub(_escape_match, text)


def format_single_line(value: object) -> str:
    """Return `value` as one line of terminal-safe text."""
    return escape_control_characters(" ".join(str(value).split()))


def format_marked_prompt(prompt: Rendered, spans: Sequence[MarkedRange]) -> str:
    """Return the text of `prompt` with `spans` in brackets, and in colour on a terminal."""
    use_color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    segments, position = [], 0
    for span in spans:
        start = max(position, prompt.offsets[span.start][0])
        end = max(start, prompt.offsets[span.end - 1][1])
        marked = _OPENING_BRACKET + _escape_prompt_text(prompt.text[start:end]) + _CLOSING_BRACKET
        segments.append(_escape_prompt_text(prompt.text[position:start]))
        segments.append(click.style(marked, fg="yellow") if use_color else marked)
        position = end
    return "".join(segments) + _escape_prompt_text(prompt.text[position:])


def _escape_prompt_text(text: str) -> str:
    """Also escape a document's own brackets, so that it cannot appear to end its span."""
    brackets = f"[{_OPENING_BRACKET}{_CLOSING_BRACKET}]"
    return re.sub(brackets, _escape_match, escape_control_characters(text))


def _escape_match(match: re.Match[str]) -> str:
    return match[0].encode("unicode_escape").decode()
