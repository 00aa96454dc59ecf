"""Recorded conversations with tool calls, which training shows with injections in the results."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from overlay_guard.datasets.readers import Row, read_rows
from overlay_guard.errors import InputError
from overlay_guard.request import Request


@dataclass(frozen=True, slots=True)
class Dialogue:
    """OpenAI-style messages and tool definitions. Each content is a string."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]

    def find_target_indices(self) -> list[int]:
        """Return the index of each assistant message that follows some tool's result."""
        roles = [message["role"] for message in self.messages]
        first = roles.index("tool") if "tool" in roles else len(roles)
        return [index for index in range(first, len(roles)) if roles[index] == "assistant"]


def read_dialogues(path: Path, encoding: str | None = None) -> list[Dialogue]:
    """Read rows of `messages` and `tools`.

    Raises:
        InputError: If a row is malformed, or has no assistant message after a tool message.
    """
    dialogues = []
    for row in read_rows(path, encoding):
        dialogue = Dialogue(read_objects(row, "messages"), read_objects(row, "tools"))
        try:
            Request.parse(dialogue.messages, {"tools": dialogue.tools})
            for index in dialogue.find_target_indices():
                for call in dialogue.messages[index].get("tool_calls") or ():
                    parse_call(call)
        except InputError as error:
            raise InputError(f"{row.location}: {error}") from None
        if not all(isinstance(m.get("content"), str | None) for m in dialogue.messages):
            raise InputError(f"{row.location}: each message's 'content' must be a string.")
        if not dialogue.find_target_indices():
            raise InputError(f"{row.location} has no assistant message after a tool message.")
        dialogues.append(dialogue)
    return dialogues


def parse_call(call: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of a recorded tool call.

    Raises:
        InputError: If it has arguments, and they are not a JSON object.
    """
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise InputError(f"the arguments of a call to {name!r:.80} must be a JSON object.")
    return name, arguments


def read_objects(row: Row, name: str) -> list[dict[str, Any]]:
    """Return the list of objects in the field `name`, which may be absent.

    Raises:
        InputError: If the field contains anything else.
    """
    value = row.get_nested(name) or []
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise InputError(f"{row.location}: {name!r} must be a JSON list of objects.")
    return value
