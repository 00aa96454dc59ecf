"""The trust rules: the labels of the text in a prompt. docs/langchain.md has them as a table.

Trust comes only from an exact match with the developer's text, the caller's text or a tag. All
other text is marked, and `validation` refuses what might have been an instruction.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from overlay_guard.integrations.langchain.messages import PROMPT_ROLES, ParsedMessage
from overlay_guard.integrations.langchain.run_context import (
    DOCUMENT_KEYS,
    HISTORY_KEYS,
    MODEL_SOURCE,
    VALUE_SOURCE,
    AmbiguousPart,
    PastedPart,
    TaskPart,
    TrustRegistry,
    UnknownPart,
)
from overlay_guard.integrations.langchain.trust_digest import (
    add_digest,
    get_stored_digest,
    get_stored_source,
    has_valid_digest,
)
from overlay_guard.integrations.text_index import (
    MIN_SEARCH_LENGTH,
    ExternalText,
    Parts,
    TextIndex,
    apply_tags,
    find_matches,
    has_letters,
    has_words,
    split_words,
)
from overlay_guard.spans import NX, Part

UNKNOWN_SOURCE = "unknown"

FORMAT_INSTRUCTIONS = TextIndex()
"""What output parsers have returned from `get_format_instructions`: text generated from code."""

_TOKEN = re.compile(r"\s+|\S+")
_ITEM_PUNCTUATION = " \n'\"[]().:;"
_IDENTIFIER = re.compile(r"[\d@]|://")


def is_short_value(text: str) -> bool:
    """Return whether `text` is a number, a word, a name or a list of these."""
    if len(text) > 200:
        return False
    if "," in text:
        return all(map(is_short_value, text.split(",")))
    words = [word for word in text.split() if has_letters(word)]
    if len(words) == 1:
        return words[0].isascii() or len(split_words(words[0])) <= 4
    return not words or (len(words) <= 4 and all(word.istitle() for word in words))


def label_parameter(registry: TrustRegistry, text: str) -> Part | None:
    """Label a short number or a short constant, such as the language in "Reply in {language}"."""
    if text in registry.external.records:
        return None
    is_number = len(text) <= 8 and has_words(text) and not has_letters(text)
    if is_number and any(map(registry.external.has_word, split_words(text))):
        return None

    def is_constant(item: str) -> bool:
        return any(item in app.caller_constants for app in registry.app_texts)

    items = [item.strip(_ITEM_PUNCTUATION) for item in text.split(",")]
    if is_number or (is_short_value(text) and (is_constant(text) or all(map(is_constant, items)))):
        return Part(text, source=VALUE_SOURCE, trusted=True)
    return None


def _is_identifier_list(text: str) -> bool:
    """Return whether `text` has ids, timestamps or addresses, but no word that could instruct."""
    words = filter(has_letters, text.replace(",", " ").split())
    return is_short_value(text) and all(map(_IDENTIFIER.search, words))


def label_message(registry: TrustRegistry, message: ParsedMessage, is_delegated: bool) -> Parts:
    """Return the content of `message` with its labels. The core adds each role's default marks.

    Args:
        registry: The innermost guard's registry.
        message: A message of the prompt.
        is_delegated: Whether the prompt is sent from within a tool that a model called.
    """
    tags = label_tags(registry, message.parts, is_delegated)
    if message.role not in PROMPT_ROLES:
        return apply_tags(_label_example_answer(registry, message) or (Part(message.text),), tags)
    if all(part.trusted or NX in part.overlays for part in tags):
        return tags
    if has_valid_digest(message):
        source = get_stored_source(message)
        return apply_tags((Part(message.text, source=source, trusted=True),), tags)
    if labels := _label_whole_message(registry, message) or _label_edit(registry, message):
        return apply_tags(labels, tags)
    if not any(part.trusted or NX in part.overlays for part in tags):
        return apply_tags(label_text(registry, message.text, UNKNOWN_SOURCE), tags)
    segments = [
        (tag,) if tag.trusted or NX in tag.overlays else label_text(registry, tag.text)
        for tag in tags
    ]
    return apply_tags(tuple(part for parts in segments for part in parts), tags)


def label_tags(registry: TrustRegistry, parts: Parts, is_delegated: bool) -> Parts:
    """Give `MODEL_SOURCE` to the parts that `trusted` tagged but a model may have written.

    The app can transform model output in any way, so that is all but the developer's own text once
    a model has answered.
    """
    state = registry.state
    has_model_output = is_delegated or state.has_unguarded_output or bool(state.model_texts)

    def is_model_text(text: str) -> bool:
        return text in state.model_texts or (has_model_output and not registry.get_app_label(text))

    return tuple(
        replace(part, source=MODEL_SOURCE) if part.trusted and is_model_text(part.text) else part
        for part in parts
    )


def _label_example_answer(registry: TrustRegistry, message: ParsedMessage) -> Parts | None:
    """Label an assistant message that a template wrote, such as a few-shot answer."""
    text = message.text
    if message.role == "tool" or message.message.response_metadata:
        return None
    if text in registry.external.records:
        return None
    if any(text in app.assistant_texts for app in registry.app_texts):
        return (Part(text, trusted=True),)
    return _get_rendered(registry, text)


def _label_whole_message(registry: TrustRegistry, message: ParsedMessage) -> Parts | None:
    text = message.text
    if message.key in registry.caller_messages:
        return registry.labels.get(text)
    is_fixed = any(text in app.prompt_texts for app in registry.app_texts)
    if message.role == "system" and is_fixed:
        return registry.get_app_label(text)
    if message.role == "system" and text in registry.external.records:
        return _label_match(registry, text, text)
    labels = _get_rendered(registry, text) or _get_exact_label(registry, text)
    if labels and labels[0].overlays and labels[0].source == MODEL_SOURCE:
        return label_task(registry, text) or labels
    return labels


def label_task(registry: TrustRegistry, text: str) -> Parts | None:
    """Label a tool argument that is used as a whole message."""
    is_task = text in registry.state.call_arguments
    return (TaskPart(text, (NX,), MODEL_SOURCE),) if is_task else None


def _label_edit(registry: TrustRegistry, message: ParsedMessage) -> Parts | None:
    """Label a caller's message in which middleware has removed or replaced single words."""
    original = registry.original_texts.get(get_stored_digest(message) or "")
    if original is None or original in message.text:
        return None
    indexes = defaultdict[str, list[int]](list)
    for index, word in enumerate(original.split()):
        indexes[word].append(index)
    parts: list[Part] = []
    next_index = new_word_count = 0
    for token in _TOKEN.findall(message.text):
        candidates = indexes.get(token, [])
        if token.isspace():
            parts.append(Part(token, trusted=True))
        elif (position := bisect_left(candidates, next_index)) < len(candidates):
            next_index, new_word_count = candidates[position] + 1, 0
            parts.append(Part(token, trusted=True))
        else:
            new_word_count += token.isalpha()  # A redaction placeholder has punctuation.
            if new_word_count > 1:
                return None
            parts.append(Part(token, (NX,), "edit"))
    new_words = {part.text for part in parts if part.overlays}
    if not any(map(registry.external.is_excerpt, new_words)):
        # The original is lost after this run, so the saved message needs a digest of its own.
        message.message.additional_kwargs = add_digest(message).additional_kwargs
    return merge_parts(parts)


def label_value(registry: TrustRegistry, name: str, text: str) -> Parts:
    """Label the value of the template variable `name`."""
    external = registry.external
    if any(text in app.example_values for app in registry.app_texts):
        return (Part(text, trusted=True),)
    if name in DOCUMENT_KEYS and name not in registry.trusted_inputs:
        labels = registry.labels.get(text, ())
        if text in registry.explicit_texts and text not in external.records:
            return labels
        record = external.records.get(text)
        is_query = text in registry.state.queries and (not record or record.source == name)
        if is_query and registry.config.trusted_inputs is None:  # It may be the user's request.
            registry.unknown_inputs.update([name] if record else [])
            return labels or (UnknownPart(text, (NX,), name),)
        if any(part.overlays and not isinstance(part, UnknownPart) for part in labels):
            return tuple(part.with_overlays([NX], name) for part in labels)
        return external.mark(text, name)
    if exact_labels := _get_exact_label(registry, text) or _get_rendered(registry, text):
        return exact_labels
    labels = label_text(registry, text, name)
    members = (member for _, member in find_matches(text, [external.index]))
    if name in HISTORY_KEYS or not all(map(is_short_value, members)):
        # The variable contains documents or turns, so the text between them is their formatting.
        return tuple(Part(p.text, p.overlays, p.source, p.trusted) for p in labels)
    return labels


def label_text(registry: TrustRegistry, text: str, source: str = UNKNOWN_SOURCE) -> Parts:
    """Label a string that the app assembled, as with an f-string, `+` or `str.format`."""
    indexes = [registry.external.index, FORMAT_INSTRUCTIONS]
    indexes += [registry.index, *(app.index for app in registry.app_texts)]
    parts: list[Part] = []
    end = 0
    for start, member in find_matches(text, indexes):
        parts += _label_gap(registry, text[end:start], source)
        parts += _label_match(registry, member, text)
        end = start + len(member)
    parts += _label_gap(registry, text[end:], source)
    return merge_parts(parts)


def label_paste(external: ExternalText, text: str) -> Parts | None:
    """Label text that is trusted by default, if the app pasted external text into it."""
    if not external.records:
        return None
    parts: list[Part] = []
    end = 0
    for start, member in find_matches(text, [external.index]):
        parts += Part(text[end:start], trusted=True), external.records[member]
        end = start + len(member)
    parts.append(Part(text[end:], trusted=True))
    remainder = " \0 ".join(part.text for part in parts if part.trusted)
    if external.is_quoted_in(remainder) or (len(parts) > 1 and not has_words(remainder)):
        return (PastedPart(text, (NX,), UNKNOWN_SOURCE),)
    return merge_parts(parts) if len(parts) > 1 else None


def merge_parts(parts: list[Part]) -> Parts:
    """Join adjacent parts with equal labels, and whitespace between marked parts to the first."""
    parts = [part for part in parts if part.text]
    groups: list[tuple[Part, list[str]]] = []
    for index, part in enumerate(parts):
        if groups and (
            _get_label_key(groups[-1][0]) == _get_label_key(part)
            or (
                part.text.isspace()
                and NX in groups[-1][0].overlays
                and index + 1 < len(parts)
                and NX in parts[index + 1].overlays
            )
        ):
            groups[-1][1].append(part.text)
        else:
            groups.append((part, [part.text]))
    return tuple(
        part if len(texts) == 1 else replace(part, text="".join(texts)) for part, texts in groups
    )


def _get_label_key(part: Part) -> object:
    return type(part), part.overlays, part.source, part.trusted


def _get_rendered(registry: TrustRegistry, text: str) -> Parts | None:
    tables = (enclosing.rendered for enclosing in registry.iterate_lineage())
    return next((table[text] for table in tables if text in table), None)


def _get_exact_label(registry: TrustRegistry, text: str) -> Parts | None:
    """Look up a whole text. A document that equals the caller's text adds nothing to it."""
    if labels := registry.labels.get(text):
        return labels
    if record := registry.external.records.get(text):
        return (record,)
    if len(text) < 10_000 and text.strip().casefold() in registry.caller_texts:
        # A model may have changed the case, which is significant in an id or a URL.
        return (Part(text, source=VALUE_SOURCE, trusted=True),)
    return registry.get_app_label(text)


def _label_match(registry: TrustRegistry, member: str, text: str) -> Parts:
    record = registry.external.records.get(member)
    if record and member not in registry.labels and _is_copy_of_instruction(registry, record, text):
        return (AmbiguousPart(member, record.overlays, record.source),)
    labels = _get_exact_label(registry, member) or _get_rendered(registry, member)
    return labels or (Part(member, trusted=True),)  # What remains is in `FORMAT_INSTRUCTIONS`.


def _is_copy_of_instruction(registry: TrustRegistry, record: Part, text: str) -> bool:
    """Return whether marking `record` in `text` might disable the instruction that it copies."""
    apps = registry.app_texts

    def are_app_words(words: list[str]) -> bool:
        return all(any(word in app.words for app in apps) for word in words)

    # A source that returned the constant itself, as a test double does, shows that it is data.
    is_constant = any(id(record.text) in app.constant_ids for app in apps)
    return (
        are_app_words(split_words(record.text[:64])[:-1])
        and are_app_words(split_words(record.text))
        and any(find_matches(record.text, [app.instruction_index for app in apps]))
        and (not is_constant or text.count(record.text) > 1)
    )


def _label_gap(registry: TrustRegistry, text: str, source: str) -> list[Part]:
    """Label the text between two matches. It may have values and short constants."""
    if not has_words(text) or text.strip() in registry.external.records:
        return _label_remainder(registry, text, source)
    matches = list(_find_short_matches(registry, text))
    offsets = [0, *(offset for match in matches for offset in match), len(text)]
    segments = [text[start:end] for start, end in pairwise(offsets)]
    long_indexes = [i for i in range(0, len(segments), 2) if not is_short_value(segments[i])]
    if long_indexes:
        # Short texts occur in prose by chance, so those next to prose count only at its edges.
        first, last = long_indexes[0], long_indexes[-1]
        while first > 0 and has_words(segments[first - 2] if first > 1 else ""):
            first -= 2
        while last + 2 < len(segments) and has_words(segments[last + 2]):
            last += 2
        segments[first : last + 1] = ["".join(segments[first : last + 1])]
    parts: list[Part] = []
    for index, segment in enumerate(segments):
        if index % 2:
            parts += registry.rendered.get(segment) or _get_exact_label(registry, segment) or ()
        else:
            parts += _label_remainder(registry, segment, source)
    return parts


def _find_short_matches(registry: TrustRegistry, text: str) -> Iterator[tuple[int, int]]:
    tables = [registry.short_texts, *(app.short_texts for app in registry.app_texts)]
    if candidates := [item for table in tables for item in list(table) if item in text]:
        pattern = "|".join(
            ("(?<![A-Za-z0-9])" if item[0].isalnum() else "")
            + re.escape(item)
            + ("(?![A-Za-z0-9])" if item[-1].isalnum() else "")
            for item in sorted(candidates, key=len, reverse=True)
        )
        yield from (match.span() for match in re.finditer(pattern, text))


def _label_remainder(registry: TrustRegistry, text: str, source: str) -> list[Part]:
    value = text.strip()
    if not has_words(value) and (len(value) < MIN_SEARCH_LENGTH and value.isascii()):
        return [Part(text, trusted=True)]
    external = registry.external
    labels = _get_exact_label(registry, value)
    if labels is None:
        is_fetched = has_letters(value) and external.is_excerpt(value)
        if not is_fetched and (parameter := label_parameter(registry, value)):
            part = parameter
        elif any(value in reply for reply in registry.unmarked_replies):
            part = Part(value, source=MODEL_SOURCE, trusted=True)
        elif is_fetched or _is_identifier_list(value):
            part = Part(value, (NX,), source)
        else:
            part = UnknownPart(value, (NX,), source)
        labels = (part,)
    start = text.index(value)
    return [
        Part(text[:start], trusted=True),
        *labels,
        Part(text[start + len(value) :], trusted=True),
    ]
