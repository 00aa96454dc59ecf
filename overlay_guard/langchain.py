"""The public import path of the LangChain integration."""

from overlay_guard.integrations.langchain import (
    ChatOverlay,
    OverlayGuard,
    OverlayMiddleware,
    start_request,
)

__all__ = ["ChatOverlay", "OverlayGuard", "OverlayMiddleware", "start_request"]
