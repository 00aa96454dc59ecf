"""Refusals: prompts whose trust cannot be determined, and guards that protect nothing."""

import asyncio
import re
import threading
from collections.abc import Sequence
from contextlib import suppress

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.langchain.inputs import raise_paste_error
from overlay_guard.integrations.langchain.messages import PROMPT_ROLES, ParsedMessage
from overlay_guard.integrations.langchain.run_context import (
    ACTIVE_RUNS,
    MODEL_SOURCE,
    AmbiguousPart,
    PastedPart,
    RunNode,
    TaskPart,
    TrustRegistry,
    UnknownPart,
    iterate_strings,
)
from overlay_guard.integrations.langchain.trust_rules import UNKNOWN_SOURCE
from overlay_guard.integrations.text_index import Parts, find_matches, has_letters
from overlay_guard.spans import NX, Part

_PRINTED_BLOCK = re.compile(r"""['"]overlays['"]: \[['"][\w-]+['"]""")


def validate_prompt(
    registry: TrustRegistry, messages: Sequence[ParsedMessage], labels: Sequence[Parts]
) -> None:
    """Refuse a guarded prompt in which a mark might disable an instruction.

    Text of unknown origin is marked only as an earlier user turn, or as a field of `trusted_text`.

    Raises:
        UnprotectedError: With the message's index, the offset and the remedy.
    """
    if not any(isinstance(part, UnknownPart) for parts in labels for part in parts):
        return
    request_indexes = [
        index
        for index, (message, parts) in enumerate(zip(messages, labels, strict=True))
        if message.role == "user" and any(p.trusted and has_letters(p.text) for p in parts)
    ]
    for index, (message, parts) in enumerate(zip(messages, labels, strict=True)):
        offset = 0
        for part in parts:
            location = f"Message {index} ({message.role}) at offset {offset}"
            offset += len(part.text)
            if isinstance(part, PastedPart):
                raise_paste_error(f"{location} has a value that")
            if isinstance(part, AmbiguousPart):
                raise UnprotectedError(
                    f"{location} has text that is both the app's own and a document's. Build the "
                    'message with a template string, which labels by position: t"Use {context}".'
                )
            if not isinstance(part, UnknownPart) or message.role not in PROMPT_ROLES:
                continue
            is_data = message.role == "user" and bool(request_indexes)
            if isinstance(part, TaskPart):
                if not is_data:
                    raise UnprotectedError(
                        f"{location} is a tool argument that a model wrote after reading "
                        "untrusted text. Pass it as trusted(task) for this model to follow it, "
                        "or as untrusted(text) if it is data."
                    )
                continue
            is_earlier_turn = is_data and len(parts) == 1 and index < request_indexes[-1]
            if is_earlier_turn and part.source == UNKNOWN_SOURCE:
                continue
            if not _has_declared_fields(registry, message.text):
                raise UnprotectedError(f"{location} {_describe_unknown(registry, part)}")


def _has_declared_fields(registry: TrustRegistry, text: str) -> bool:
    """Return whether `trusted_text` declares all of the message's wording."""
    text = text.strip()
    for app in registry.app_texts:
        if any(constant in text for constant in app.declared_constants):
            return True
        for literals in app.declared_formats:
            stripped = [literal.strip() for literal in literals]
            is_bounded = text.startswith(stripped[0]) and text.endswith(stripped[-1])
            if is_bounded and any(stripped) and all(literal in text for literal in stripped):
                return True
    return False


def _describe_unknown(registry: TrustRegistry, part: Part) -> str:
    problem = "which could be an instruction or a document"
    for enclosing in registry.iterate_lineage():
        if part.source in enclosing.unknown_inputs:
            names = sorted(enclosing.default_inputs)
            owner = "OverlayMiddleware" if enclosing.config.is_middleware else "OverlayGuard"
            return (
                f"has the input {part.source!r}, {problem}. Give {owner} every key that has "
                "instructions or the user's request; all other inputs are then marked: "
                f"trusted_inputs={[*names, part.source]!r} if it is one of them, else "
                f"trusted_inputs={names!r}."
            )
    if part.source != UNKNOWN_SOURCE:
        return (
            f"has the template variable {part.source!r}, whose value is of unknown origin and "
            "could be an instruction or a document. Pass the value as trusted(value) or as "
            "untrusted(value)."
        )
    return (
        f"has {len(part.text)} characters of unknown origin, {problem}. Build the message with a "
        'template string, t"{trusted(instructions)} Use {data}", which marks each value that is '
        "not tagged trusted. For a prompt that is loaded at startup, trusted_text=[prompt] also "
        "works."
    )


def validate_tags_survived(labels: Sequence[Parts], messages: Sequence[ParsedMessage]) -> None:
    """Refuse a prompt in which a template or f-string printed `span.block()` as a dict."""
    for index, (message, parts) in enumerate(zip(messages, labels, strict=True)):
        for part in parts if message.role in PROMPT_ROLES else ():
            if not part.overlays and not part.trusted and _PRINTED_BLOCK.search(part.text):
                raise UnprotectedError(
                    f"Message {index} ({message.role}) contains a tagged block that was printed "
                    "as a dict, so its text would be unmarked. Wrap the app in "
                    "OverlayGuard(chain), under which templates accept tagged values."
                )


def validate_unguarded_prompt(node: RunNode, messages: Sequence[ParsedMessage]) -> None:
    """Refuse a call outside any guard if external text would reach the model unmarked."""
    validate_tags_survived([message.parts for message in messages], messages)
    state = node.state
    state.load_request_scope()
    own_texts = state.scope.get_queries() | (state.prior_texts or set())
    has_tags = any(
        message.role == "tool" or part.trusted or NX in part.overlays
        for message in messages
        for part in message.parts
    )
    is_fed = not has_tags and any(ancestor.has_retrieved for ancestor in node.iterate_lineage())
    for index, message in enumerate(messages):
        if message.role not in PROMPT_ROLES:
            continue
        text = " \0 ".join(p.text for p in message.parts if not (p.trusted or NX in p.overlays))
        remainder = text
        for own_text in sorted(own_texts, key=len, reverse=True) if state.external.records else ():
            if " " in own_text:
                remainder = remainder.replace(own_text, " \0 ")
        if is_fed or state.external.is_quoted_in(remainder) or _is_from_guarded_run(node, text):
            raise UnprotectedError(
                f"ChatOverlay is fed by a retriever, vector store, loader or tool outside any "
                f"guard, so message {index} ({message.role}) would be unmarked. "
                + _get_unguarded_remedy(node, text)
            )
        if state.prior_texts is None:  # A later document may copy this prompt.
            for ancestor in node.iterate_lineage():
                if ancestor.parent is None and ancestor is not node:
                    ancestor.inputs = [*iterate_strings(ancestor.inputs), text]


def _get_unguarded_remedy(node: RunNode, text: str) -> str:
    if _is_from_guarded_run(node, text):
        return "The call is in a thread without the run's context: pass the config to invoke()."
    if node.parent:
        return "Wrap the outermost chain, graph or agent in OverlayGuard(chain)."
    return 'Write the prompt as a template string: t"Context: {context}\\n{trusted(question)}".'


def _is_from_guarded_run(node: RunNode, text: str) -> bool:
    """Return whether a thread that inherited no context is sending a guarded run's prompt.

    That requires both the wording and a document of one active guard.
    """
    if node.parent or threading.current_thread() is threading.main_thread():
        return False
    with suppress(RuntimeError):
        if asyncio.current_task():
            return False
    for run in list(ACTIVE_RUNS.values()):
        if not (registry := run.own_registry):
            continue
        is_rendered = any(text is rendered for rendered in list(registry.rendered))
        if is_rendered and any(NX in part.overlays for part in registry.rendered[text]):
            return True
        indexes = [registry.external.index, *(app.instruction_index for app in registry.app_texts)]
        records = [registry.external.records.get(m) for _, m in find_matches(text, indexes)]
        if None in records and any(record and record.source != MODEL_SOURCE for record in records):
            return True
    return False


def validate_protection(registry: TrustRegistry) -> None:
    """Refuse a wrapper that has no untrusted text to mark."""
    config = registry.config
    if registry.has_protected or config.app_text.has_source or config.is_middleware:
        return
    if config.trusted_inputs is None and not registry.outer:
        raise UnprotectedError(
            "OverlayGuard protected nothing: this run had no marked text, retriever or tool. "
            "A bare string, 'question', 'input', 'query' and user messages are trusted. If an "
            "input is external text, pass it as untrusted(text); if none is, pass "
            f"trusted_inputs={sorted(registry.default_inputs) or ['question']!r}."
        )


def validate_finished_run(registry: TrustRegistry) -> None:
    """Refuse the result of a run in which the guard had no effect."""
    app_text = registry.config.app_text
    if registry.has_called_model:
        validate_protection(registry)
        if registry.unsent_overlays:
            raise UnprotectedError(
                f"An input was marked {min(registry.unsent_overlays)!r}, but the chain changed or "
                "dropped its text, so no model received that overlay. Make the change first, then "
                "call marked() on the result."
            )
    elif not registry.outer and registry.config.trusted_inputs is None:
        has_model = app_text.models or (registry.config.model and app_text.has_graph)
        if not has_model or (registry.has_retrieved and not app_text.has_graph):
            raise UnprotectedError(
                "OverlayGuard protected nothing: this run never called ChatOverlay, and it cannot "
                "see a raw API client. Call the model through ChatOverlay; if this run needs no "
                f"model, pass trusted_inputs={sorted(registry.default_inputs) or ['question']!r}."
            )
