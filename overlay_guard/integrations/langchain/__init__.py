"""Overlays for LangChain chains, agents and graphs."""

from overlay_guard.errors import require_extra
from overlay_guard.integrations.request_scope import start_request

with require_extra("langchain"):
    from overlay_guard.integrations.langchain.chat_model import ChatOverlay
    from overlay_guard.integrations.langchain.instrumentation import instrument_langchain
    from overlay_guard.integrations.langchain.middleware import OverlayMiddleware
    from overlay_guard.integrations.langchain.runnable import OverlayGuard

instrument_langchain()

__all__ = ["ChatOverlay", "OverlayGuard", "OverlayMiddleware", "start_request"]
