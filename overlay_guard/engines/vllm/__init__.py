"""The engine that runs on unmodified vLLM. Importing this package does not import vLLM."""

from overlay_guard.engines.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
