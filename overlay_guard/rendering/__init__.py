"""Messages to token ids and marks."""

from overlay_guard.rendering.renderer import Rendered, render

__all__ = ["Rendered", "render"]
