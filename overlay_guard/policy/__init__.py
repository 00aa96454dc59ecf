"""The tool-call policy: an allowlist that holds even if the model is fully hijacked."""

from overlay_guard.policy.context import PolicyContext
from overlay_guard.policy.tool_policy import PolicyDecision, ToolPolicy

__all__ = ["PolicyContext", "PolicyDecision", "ToolPolicy"]
