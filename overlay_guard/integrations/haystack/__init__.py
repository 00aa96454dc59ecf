"""Haystack: `OverlayChatGenerator`. Importing this package instruments Haystack's builders."""

from overlay_guard.errors import require_extra

with require_extra("haystack"):
    from overlay_guard.integrations.haystack.generator import OverlayChatGenerator
    from overlay_guard.integrations.haystack.instrumentation import instrument_haystack

__all__ = ["OverlayChatGenerator"]

instrument_haystack()
