"""Finding the arguments of a call whose values can only have come from marked text.

A normalized match in marked text reports a value, and only an exact match in trusted text clears
it. Otherwise `bob@mail.example.com` in a document would pass as the user's `bob.mail@example.com`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from overlay_guard.policy import PolicyContext
from overlay_guard.policy.context import iterate_scalars
from overlay_guard.screening.normalization import NormalizedText, PhraseSet

_SEGMENT = re.compile(r"""[^\s,;<>()\[\]"']+""")
_URL_SYNTAX = re.compile(r"://|[:=?&]")
_ADDRESS = re.compile(r"\w@\w|://|\w\w\.[a-z]{2}|\d{6}")


def find_marked_arguments(
    arguments: Mapping[str, Any], marked_text: NormalizedText, context: PolicyContext
) -> tuple[str, ...]:
    """Return the names of the `arguments` with a value in `marked_text` and not in `context`."""
    if not marked_text.text:
        return ()
    values = {
        name: [NormalizedText(value) for value in set(_iterate_untrusted_values(argument, context))]
        for name, argument in arguments.items()
    }
    phrases = PhraseSet(value.letters for group in values.values() for value in group)
    matches = phrases.find_all(marked_text)
    return tuple(
        name
        for name, group in values.items()
        if any(
            value.letters in matches if value.letters else value.text in marked_text.text
            for value in group
        )
    )


def iterate_enum_values(node: object) -> Iterator[str]:
    """Yield the unmarked `enum` values in parsed tool definitions."""
    if isinstance(node, Mapping):
        if isinstance(options := node.get("enum"), list):
            yield from (str(option) for option in options if isinstance(option, str | int | float))
        node = [child for key, child in node.items() if key != "enum" or isinstance(child, Mapping)]
    if isinstance(node, list | tuple):
        for child in node:
            yield from iterate_enum_values(child)


def _iterate_untrusted_values(argument: Any, context: PolicyContext) -> Iterator[str]:
    """Yield strings and numbers at any depth, and the addresses and long numbers inside strings."""
    trusted_values = context.trusted_values
    for value in iterate_scalars(argument, is_declared_key=str.isidentifier):
        if isinstance(value, bool) or value in trusted_values or not (text := str(value).strip()):
            continue
        yield text
        for address in _find_addresses(text):
            if address not in trusted_values:
                yield address
                components = _find_addresses(_URL_SYNTAX.sub(" ", address))
                yield from (item for item in components if item not in trusted_values)


def _find_addresses(text: str) -> list[str]:
    return [item.rstrip(".:!?") for item in _SEGMENT.findall(text) if _ADDRESS.search(item)]
