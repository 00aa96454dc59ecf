"""The overlay server: OpenAI-compatible APIs over any `ModelEngine`."""

from overlay_guard_server.server import Server
from overlay_guard_server.settings import Settings

__all__ = ["Server", "Settings"]
