"""Placeholders that pass through a chat template in place of text it must not read.

A placeholder contains the index of its text, and a probe that shows how the template
escaped it. Whitespace at the edge of a span gets a placeholder made of whitespace, so a template
trims it exactly where it would have trimmed the original.
"""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from itertools import product
from typing import Literal, NamedTuple

from overlay_guard.errors import RenderError
from overlay_guard.spans import Part

type Escape = Callable[[str], str]
type Side = Literal["left", "right"]
type Segment = tuple[str, int | None]
"""Text, and the index of its part in `Placeholders.parts`. None is ordinary whitespace."""


def _escape_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _escape_ascii_json(text: str) -> str:
    return json.dumps(text)[1:-1]


def _escape_repr(text: str) -> str:
    """Escape as `repr` does for a string with both kinds of quote, as the probe has."""
    return repr(text + "'\"")[1:-4]


def _compose_escapes(first: Escape, second: Escape) -> Escape:
    return lambda text: second(first(text))


def _encode_as_whitespace(number: int) -> str:
    return f"{number:b}".replace("0", "\t").replace("1", "\x1f")


_ESCAPES = (str, _escape_json, _escape_ascii_json, _escape_repr)
_ALL_ESCAPES = (
    *_ESCAPES,
    *(_compose_escapes(*pair) for pair in product((_escape_json, _escape_ascii_json), repeat=2)),
)

# Marked text never reaches the patterns below, so it cannot imitate a placeholder. The nonce keeps
# unmarked text from doing so. It is all digits so that a placeholder can also be a JSON number.
NONCE = str(10**17 + secrets.randbelow(9 * 10**17))
_PROBE = "aA \n\"'\\<&é"
_TEXT = rf"{NONCE}(\d{{8}})(.{{0,64}}?){NONCE}"
_TEXT_ESCAPES = {"": str} | {escape(_PROBE): escape for escape in _ALL_ESCAPES}

_BLANK_HEAD = "\x1f" * 12 + _encode_as_whitespace(secrets.randbits(40)) + "\u2003"
_BLANK_ESCAPES = {escape(_BLANK_HEAD): escape for escape in _ALL_ESCAPES}
_BLANK = rf"({'|'.join(map(re.escape, _BLANK_ESCAPES))})([^ ]+) (?:\x1f|\\+u001f|\\x1f)"
_BLANK_DIGITS = str.maketrans("\tt\x1ff", "0011", "\\ux01")
_BLANK_REMAINS = re.compile(r"\x1f{8}|(?:u001f\\+){8}|(?:%1F){8}")

_TEXT_ONLY = re.compile(_TEXT, re.DOTALL)
_TEXT_OR_BLANK = re.compile(f"{_TEXT}|{_BLANK}", re.DOTALL)


class PlaceholderValue(NamedTuple):
    """The text that one placeholder replaces."""

    segments: list[Segment]
    is_blank: bool
    required: str | None
    """The text's location in the request, or None if the template may omit it."""


class TemplateOutput(NamedTuple):
    """A template's output: `literals[i]` precedes `occurrences[i]`, and a literal ends it."""

    literals: list[str]
    occurrences: list[tuple[int, Escape]]
    """The index of a value, and the escaping that the template gave it there."""


class Placeholders:
    """The placeholders of one pass through a template."""

    def __init__(self, expose: Side | None = None) -> None:
        self.expose = expose
        """Also write hidden whitespace out on this side of its placeholder, to see what is cut."""
        self.parts: list[Part] = []
        self.values: list[PlaceholderValue] = []
        self.open_sides: set[Side] = set()
        """The sides from which a template could reach some hidden whitespace."""

    def hide_text(
        self, parts: Sequence[Part], required: str | None, *, hide_all: bool = False
    ) -> str:
        """Join parts into the string that the template sees, with the marked ones hidden."""
        if not hide_all and not any(part.overlays for part in parts):
            return "".join(part.text for part in parts)
        converted: list[str] = []
        whitespace: list[Segment] = []
        previous, has_hidden_whitespace = None, False
        for part in parts:
            owner = self._register_part(part) if hide_all or part.overlays else None
            body = part.text.lstrip()
            if leading_whitespace := part.text[: len(part.text) - len(body)]:
                whitespace.append((leading_whitespace, owner))
                has_hidden_whitespace |= owner is not None
            if not body:
                continue
            stripped_text = body.rstrip()
            if (
                has_hidden_whitespace
                and owner is not None
                and previous is not None
                and not hide_all
            ):
                # No trim can reach between two spans, so one placeholder serves for both.
                self.values[-1].segments.extend((*whitespace, (stripped_text, owner)))
            else:
                location = required if part.overlays else None
                converted.append(
                    self._hide_whitespace(whitespace, previous, owner)
                    if has_hidden_whitespace
                    else _join_segments(whitespace)
                )
                converted.append(
                    stripped_text
                    if owner is None
                    else self._create_placeholder(stripped_text, owner, location, _PROBE)
                )
            whitespace = (
                [(body[len(stripped_text) :], owner)] if len(stripped_text) < len(body) else []
            )
            previous, has_hidden_whitespace = owner, bool(whitespace) and owner is not None
        return "".join(converted) + (
            self._hide_whitespace(whitespace, previous, None)
            if has_hidden_whitespace
            else _join_segments(whitespace)
        )

    def hide_key(self, part: Part, required: str) -> str:
        """Hide a dict key. These placeholders sort in the order in which they were made."""
        return (
            self._create_placeholder(part.text, self._register_part(part), required, _PROBE)
            if part.text
            else ""
        )

    def hide_number(self, part: Part, required: str) -> int:
        """Hide the text of a number behind another number."""
        return int(self._create_placeholder(part.text, self._register_part(part), required, ""))

    def split_output(self, output: str) -> TemplateOutput:
        """Find the placeholders in a template's output."""
        if not self.values:
            return TemplateOutput([output], [])
        has_blanks = any(value.is_blank for value in self.values)
        pattern = _TEXT_OR_BLANK if has_blanks else _TEXT_ONLY
        fields, step = pattern.split(output), pattern.groups + 1
        literals, occurrences = fields[::step], []
        for position in range(1, len(fields), step):
            if fields[position]:
                index, escape = int(fields[position]), _TEXT_ESCAPES.get(fields[position + 1])
            else:
                bits = fields[position + 3].translate(_BLANK_DIGITS)
                index = -1 if bits.strip("01") else int(bits, 2)
                escape = _BLANK_ESCAPES[fields[position + 2]]
            if escape is None or not 0 <= index < len(self.values):
                raise _create_rewrite_error()
            occurrences.append((index, escape))
        rest = "".join(literals)
        if NONCE in rest or (has_blanks and _BLANK_REMAINS.search(rest)):
            raise _create_rewrite_error()
        return TemplateOutput(literals, occurrences)

    def _register_part(self, part: Part) -> int:
        self.parts.append(part)
        return len(self.parts) - 1

    def _create_placeholder(self, text: str, owner: int, required: str | None, probe: str) -> str:
        self.values.append(PlaceholderValue([(text, owner)], False, required))
        return f"{NONCE}{len(self.values) - 1:08}{probe}{NONCE}"

    def _hide_whitespace(
        self, segments: list[Segment], before: int | None, after: int | None
    ) -> str:
        """Hide a whole run of whitespace of which some is marked, as a trim takes the whole run."""
        text = _join_segments(segments)
        if before is None:
            self.open_sides.add("left")
        if after is None:
            self.open_sides.add("right")
        self.values.append(PlaceholderValue(segments, True, None))
        placeholder = f"{_BLANK_HEAD}{_encode_as_whitespace(len(self.values) - 1)} \x1f"
        return text * (self.expose == "left") + placeholder + text * (self.expose == "right")


def _join_segments(segments: list[Segment]) -> str:
    return "".join([text for text, _ in segments])


def _create_rewrite_error() -> RenderError:
    return RenderError(
        "The chat template cuts or rewrites marked text, so its position in the prompt is not "
        "certain. Pass a chat_template that writes it as it is, trimmed or through tojson."
    )
