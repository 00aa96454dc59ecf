"""Stop prompt injection: the model reads tagged text but does not follow its instructions."""

from importlib import import_module
from typing import TYPE_CHECKING

from overlay_guard.errors import OverlayGuardError
from overlay_guard.rendering import Rendered, render
from overlay_guard.reply import Chunk, Reply, TokenLogprob, ToolCall
from overlay_guard.spans import Span, marked, trusted, untrusted

if TYPE_CHECKING:
    from overlay_guard.guard import Guard
    from overlay_guard.langchain import OverlayGuard
    from overlay_guard.policy import ToolPolicy

__all__ = [
    "Chunk",
    "Guard",
    "OverlayGuard",
    "OverlayGuardError",
    "Rendered",
    "Reply",
    "Span",
    "TokenLogprob",
    "ToolCall",
    "ToolPolicy",
    "marked",
    "render",
    "trusted",
    "untrusted",
]

_LAZY_MODULES = {"Guard": "guard", "OverlayGuard": "langchain", "ToolPolicy": "policy"}
"""The module of each lazy export. Code that only tags and renders text then loads no
pydantic, asyncio or LangChain."""


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    # `help` imports every listed name, and LangChain may not be installed.
    return [*globals(), "Guard", "ToolPolicy"]
