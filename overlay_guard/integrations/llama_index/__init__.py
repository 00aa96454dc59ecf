"""LlamaIndex: `OverlayLLM`. Importing this package instruments LlamaIndex's prompt classes."""

from overlay_guard.errors import require_extra

with require_extra("llama-index"):
    from overlay_guard.integrations.llama_index.instrumentation import instrument_llama_index
    from overlay_guard.integrations.llama_index.llm import OverlayLLM

__all__ = ["OverlayLLM"]

instrument_llama_index()
