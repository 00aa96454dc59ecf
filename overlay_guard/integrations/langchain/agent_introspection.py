"""Reads the arguments of the `create_agent` call that is building an agent.

A middleware hook sees the system prompt only after other middleware may have added documents to
it, so the fixed one is read from the call frame. This is not a public API of LangChain. If a
release breaks it, the system prompt is refused until it is given as `trusted_text`.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from langchain.agents import create_agent


def get_create_agent_arguments() -> Mapping[str, Any] | None:
    """Return the arguments of the enclosing `create_agent` call, or `None` outside one."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not inspect.unwrap(create_agent).__code__:
        frame = frame.f_back
    return frame.f_locals if frame else None
