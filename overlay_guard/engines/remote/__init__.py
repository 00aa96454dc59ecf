"""The engine behind `Guard.remote`: an HTTP client for `overlay-guard serve`."""

from overlay_guard.engines.remote.connection import Connection
from overlay_guard.engines.remote.engine import RemoteEngine

__all__ = ["Connection", "RemoteEngine"]
