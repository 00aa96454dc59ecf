"""The engine that runs a transformers model in this process."""

from overlay_guard.engines.local.engine import LocalEngine

__all__ = ["LocalEngine"]
