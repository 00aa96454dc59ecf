"""Tokenises a prompt so that its escaped character ranges yield no control token."""

import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

from overlay_guard.rendering.encoders import Encoder, Offsets, Tokens

_END = itemgetter(1)


def tokenize(encoder: Encoder, text: str, escaped_ranges: Offsets) -> Tokens:
    """Return ids and offsets. `escaped_ranges` are sorted, disjoint character ranges."""
    return encoder.encode_escaped(text, escaped_ranges) or tokenize_and_repair(
        encoder, text, escaped_ranges
    )


def tokenize_and_repair(encoder: Encoder, text: str, escaped_ranges: Offsets) -> Tokens:
    """Tokenise once, then again each segment between control tokens that contains a forged one.

    Tokenizers split at control tokens first, so tokenising one segment again changes no other.
    """
    ids, offsets = encoder.encode(text)
    # Under NFC a leading accent can merge with the last character of the template's own token.
    accents = [
        (start, start + 1) for start, _ in escaped_ranges if unicodedata.combining(text[start])
    ]
    safe_ids: list[int] = []
    safe_offsets: Offsets = []
    first = start = 0
    has_forged_token = False
    for index in [*_find_control_indices(encoder, ids), len(ids)]:
        is_control = index < len(ids)
        end, resume = offsets[index] if is_control else (len(text), len(text))
        if is_control:
            offsets[index] = _trim_range(text, end, resume)
            if _overlaps_range(escaped_ranges, *offsets[index]):
                has_forged_token = True
                continue
        if has_forged_token or _overlaps_range(accents, start, end):
            segment_ids, segment_offsets = _retokenize_segment(
                encoder, text, escaped_ranges, start, end
            )
            safe_ids += segment_ids
            safe_offsets += segment_offsets
            first = index
        safe_ids += ids[first : index + 1]
        safe_offsets += offsets[first : index + 1]
        first, start, has_forged_token = index + 1, resume, False
    return safe_ids, safe_offsets


def _retokenize_segment(
    encoder: Encoder, text: str, escaped_ranges: Offsets, start: int, end: int
) -> Tokens:
    """Tokenise a segment as plain text, except real control tokens that a forged one hid."""
    ids: list[int] = []
    offsets: Offsets = []

    def add_plain(start: int, end: int) -> None:
        plain_ids, plain_offsets = encoder.encode_plain(text[start:end], first=start == 0)
        ids.extend(plain_ids)
        offsets.extend((start + left, start + right) for left, right in plain_offsets)

    position = start
    for gap_start, gap_end in _iterate_gaps(escaped_ranges, start, end):
        gap_ids, gap_offsets = encoder.encode(text[gap_start:gap_end])
        for index in _find_control_indices(encoder, gap_ids):
            left, right = (gap_start + offset for offset in gap_offsets[index])
            add_plain(position, left)
            ids.append(gap_ids[index])
            offsets.append(_trim_range(text, left, right))
            position = right
    add_plain(position, end)
    return ids, offsets


def _find_control_indices(encoder: Encoder, ids: list[int]) -> list[int]:
    control_ids = encoder.control_ids
    return [index for index, token in enumerate(ids) if token in control_ids]


def _trim_range(text: str, start: int, end: int) -> tuple[int, int]:
    """Return a control token's range without the whitespace that lstrip or rstrip included."""
    body = text[start:end].lstrip()
    return (end - len(body), end - len(body) + len(body.rstrip())) if body else (start, end)


def _overlaps_range(ranges: Offsets, start: int, end: int) -> bool:
    index = bisect_right(ranges, start, key=_END)
    return index < len(ranges) and ranges[index][0] < end


def _iterate_gaps(ranges: Offsets, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yield the complement of `ranges` between `start` and `end`."""
    index = bisect_right(ranges, start, key=_END)
    while start < end:
        left, right = ranges[index] if index < len(ranges) else (end, end)
        if start < left:
            yield start, min(left, end)
        start, index = right, index + 1
