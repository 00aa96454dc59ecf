"""Validation of OpenAI-shaped messages and tool definitions, and their default marks."""

from overlay_guard.messages.conversation import (
    MAX_CHARACTERS,
    Conversation,
    Message,
    PastCall,
    Role,
    accept_trust_claims,
    parse_messages,
    separate_text_blocks,
    validate_size,
)
from overlay_guard.messages.tools import (
    MAX_DEPTH,
    Tool,
    get_parameter_schemas,
    iterate_tool_parts,
    mark_tool_definition,
    parse_tools,
    validate_identifier,
)

__all__ = [
    "MAX_CHARACTERS",
    "MAX_DEPTH",
    "Conversation",
    "Message",
    "PastCall",
    "Role",
    "Tool",
    "accept_trust_claims",
    "get_parameter_schemas",
    "iterate_tool_parts",
    "mark_tool_definition",
    "parse_messages",
    "parse_tools",
    "separate_text_blocks",
    "validate_identifier",
    "validate_size",
]
