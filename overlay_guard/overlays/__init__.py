"""Adapter modules, their files, and attaching them to a frozen model."""

from overlay_guard.overlays.adapter import Adapter
from overlay_guard.overlays.composition import stack_adapters
from overlay_guard.overlays.config import AdapterConfig, DetectorConfig
from overlay_guard.overlays.detector import InjectionDetector, compute_window_logits, score_span
from overlay_guard.overlays.model import OverlaidModel
from overlay_guard.overlays.storage import AdapterSource, find_adapter, load_adapter, save_adapter

__all__ = [
    "Adapter",
    "AdapterConfig",
    "AdapterSource",
    "DetectorConfig",
    "InjectionDetector",
    "OverlaidModel",
    "compute_window_logits",
    "find_adapter",
    "load_adapter",
    "save_adapter",
    "score_span",
    "stack_adapters",
]
