"""The digest that keeps a caller's message trusted in a saved thread. It is a stored format.

The digest covers the message's role, text and overlays, so any edit invalidates it.
"""

import hashlib
import json
from itertools import groupby

from langchain_core.messages import BaseMessage

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.langchain.messages import ParsedMessage
from overlay_guard.integrations.text_index import join_text

DIGEST_KEY = "overlay_guard"
SOURCE_KEY = "overlay_guard_source"
"""Present if the message is trusted although a model wrote it."""
VERSION = 1


def compute_digest(message: ParsedMessage) -> str:
    runs = groupby((part for part in message.parts if part.text), key=lambda part: part.overlays)
    content = json.dumps([message.role, [[join_text(parts), overlays] for overlays, parts in runs]])
    return hashlib.sha256(content.encode()).hexdigest()


def build_digest_fields(message: ParsedMessage, source: str | None = None) -> dict[str, object]:
    """Return the `additional_kwargs` entries that make `message` trusted."""
    fields: dict[str, object] = {
        DIGEST_KEY: {"version": VERSION, "sha256": compute_digest(message)}
    }
    return fields | {SOURCE_KEY: source} if source else fields


def add_digest(message: ParsedMessage, source: str | None = None) -> BaseMessage:
    """Return a copy of the LangChain message with a digest."""
    fields = message.message.additional_kwargs | build_digest_fields(message, source)
    return message.message.model_copy(update={"additional_kwargs": fields})


def get_stored_digest(message: ParsedMessage) -> str | None:
    """Return the digest that is stored on `message`, valid or not.

    Raises:
        UnprotectedError: If a later release wrote it.
    """
    stored = message.message.additional_kwargs.get(DIGEST_KEY)
    if not isinstance(stored, dict):
        return None
    if stored.get("version") != VERSION:
        raise UnprotectedError(
            f"A saved message has a trust digest of version {stored.get('version')!r:.20}, and "
            f"this release reads version {VERSION}. Upgrade overlay-guard to the release that "
            "wrote this thread."
        )
    return str(stored.get("sha256"))


def get_stored_source(message: ParsedMessage) -> str | None:
    source = message.message.additional_kwargs.get(SOURCE_KEY)
    return source if isinstance(source, str) else None


def has_valid_digest(message: ParsedMessage) -> bool:
    stored = get_stored_digest(message)
    return stored is not None and stored == compute_digest(message)
