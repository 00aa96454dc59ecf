"""Labels for a guard's input, and for the saved state that a graph adds to it."""

from collections.abc import Mapping
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import ensure_config
from langgraph.types import Command
from pydantic import BaseModel

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations.langchain.app_text import AppText, TrustedText, collect_app_text
from overlay_guard.integrations.langchain.messages import (
    PROMPT_ROLES,
    ParsedMessage,
    convert_spans_to_blocks,
    is_message_like,
    read_tagged_value,
)
from overlay_guard.integrations.langchain.run_context import (
    DEFAULT_TRUSTED_INPUTS,
    DOCUMENT_KEYS,
    HISTORY_KEYS,
    MODEL_SOURCE,
    VALUE_SOURCE,
    PastedPart,
    RunNode,
    RunState,
    TrustRegistry,
    UnknownPart,
    find_run,
    iterate_strings,
    iterate_values,
    to_records,
)
from overlay_guard.integrations.langchain.trust_digest import (
    DIGEST_KEY,
    add_digest,
    build_digest_fields,
    compute_digest,
    get_stored_source,
    has_valid_digest,
)
from overlay_guard.integrations.langchain.trust_rules import (
    FORMAT_INSTRUCTIONS,
    is_short_value,
    label_message,
    label_parameter,
    label_paste,
    label_tags,
    label_task,
    label_text,
    label_value,
)
from overlay_guard.integrations.request_scope import get_request_scope
from overlay_guard.integrations.text_index import (
    ExternalText,
    Parts,
    apply_tags,
    has_letters,
    iterate_leaves,
    join_text,
)
from overlay_guard.spans import NX, Part, Span

SAVED_SOURCE = "thread"


class InputReader:
    """Records the labels of a guard's input in its registry."""

    def __init__(self, node: RunNode, registry: TrustRegistry) -> None:
        self._node, self._registry = node, registry
        self._is_default = registry.config.trusted_inputs is None
        self._has_graph = registry.config.app_text.has_graph
        # An unguarded step may have mixed external text into this guard's input.
        self._prior_texts = node.state.prior_texts if node.parent else None
        self._fetched = ExternalText()
        for record in node.state.scope.iterate_records():
            self._fetched.add(*record)
        self._saved_texts = set() if registry.outer else _get_enclosing_thread_texts(node)
        node.state.has_unguarded_output |= bool(self._saved_texts)

    def read(self, value: Any) -> Any:
        """Return `value` with spans as plain text and, for a graph, digests on its messages."""
        has_trusted_inputs = bool(self._registry.trusted_inputs)
        if isinstance(value, Command):
            return replace(value, update=self.read(value.update), resume=self.read(value.resume))
        if isinstance(value, str) or read_tagged_value(value) is not None:
            return self._read_value(None, value, has_trusted_inputs)
        if isinstance(value, dict):
            fields = {name: self._read_field(str(name), item) for name, item in value.items()}
            return value if all(fields[name] is value[name] for name in value) else fields
        if _are_messages(value):
            return self._read_messages("messages", value, has_trusted_inputs)
        if isinstance(value, PromptValue):
            if not self._registry.outer:
                raise UnprotectedError(
                    "The input is a prompt that was formatted outside the guard, so its wording "
                    "cannot be told from its values. Wrap the template too: "
                    "OverlayGuard(prompt | llm)."
                )
            self._read_messages("input", value.to_messages(), is_trusted=True)
        elif (isinstance(value, BaseModel) or is_dataclass(value)) and type(value) is not Document:
            self.read(dict(getattr(value, "__dict__", {})))
        else:
            return self._read_value(None, value, is_trusted=False)
        return value

    def _read_field(self, name: str, value: Any) -> Any:
        is_listed = name in self._registry.trusted_inputs
        if name == "messages" and self._has_graph:
            value = add_user_roles(value)
        is_conversation = (
            is_listed
            or name == "messages"
            or any(name in app.placeholder_names for app in self._registry.app_texts)
            or any(isinstance(leaf, BaseMessage) for leaf in iterate_leaves(value))
        )
        if is_conversation and _are_messages(value):
            is_trusted = is_listed or (self._is_default and name not in DOCUMENT_KEYS)
            if is_trusted:
                self._registry.default_inputs.add(name)
            return self._read_messages(name, value, is_trusted)
        if is_listed:
            self._registry.default_inputs.add(name)
            if self._is_default and not isinstance(value, str) and not read_tagged_value(value):
                return self.read(value)  # A default key trusts a string, not nested data.
        return self._read_value(name, value, is_listed)

    def _read_value(self, name: str | None, value: Any, is_trusted: bool) -> Any:
        registry, source = self._registry, name or "input"
        tags = (Part(value),) if isinstance(value, str) else read_tagged_value(value)
        if isinstance(value, Document):
            self._node.add_fetched(to_records(value))
        elif tags is not None:
            parts = self._label_input(source, tags, is_trusted)
            self._record_input(parts, tags, is_trusted)
            if name and is_trusted and parts:
                registry.inputs[name] = parts
            return value if isinstance(value, str) else join_text(tags)
        elif type(value) in (list, tuple, dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            fields = {key: self._read_value(source, item, is_trusted) for key, item in items}
            registry.inputs.pop(source, None)
            if any(fields[key] is not value[key] for key in fields):
                return fields if isinstance(value, dict) else type(value)(fields.values())
            if is_trusted and all(map(self._is_trusted_leaf, iterate_leaves(value))):
                value_source = VALUE_SOURCE if self._node.parent else None
                registry.add_label((Part(str(value), source=value_source, trusted=True),))
        return value

    def _is_trusted_leaf(self, leaf: object) -> bool:
        if isinstance(leaf, str):
            return all(part.trusted for part in self._registry.labels.get(leaf, ()))
        return isinstance(leaf, int | float | None)

    def _label_input(self, name: str, tags: Parts, is_trusted: bool) -> Parts:
        is_delegated = self._registry.tool_depth > 0
        tags = label_tags(self._registry, tags, is_delegated)
        outer = self._registry.outer
        if outer and is_trusted and (labels := outer.labels.get(join_text(tags))):
            return apply_tags(labels, tags)
        segments = [
            (tag,)
            if tag.trusted or NX in tag.overlays
            else self._label_untagged(name, tag.text, is_trusted)
            for tag in tags
            if tag.text
        ]
        return apply_tags(tuple(part for parts in segments for part in parts), tags)

    def _label_untagged(self, name: str, text: str, is_trusted: bool) -> Parts:
        registry, external = self._registry, self._registry.external
        if text.strip() and FORMAT_INSTRUCTIONS.match(text.strip(), 0) == text.strip():
            return (Part(text, trusted=True),)
        if not is_trusted and (name in DOCUMENT_KEYS | HISTORY_KEYS or not self._is_default):
            return external.mark(text, name)
        if registry.outer:  # An inner guard never trusts more than the outer one.
            labels = label_value(registry.outer, name, text)
            return (label_task(registry, text) or labels) if labels[0].overlays else labels
        if not is_trusted:
            if parameter := label_parameter(registry, text):
                return (parameter,)
            if not has_letters(text):
                return (Part(text, (NX,), name),)
            # A single word occurs in fetched text by chance.
            is_fetched = text in external.records or (
                not is_short_value(text) and external.is_excerpt(text)
            )
            if is_fetched and text not in registry.state.scope.get_queries():
                return external.mark(text, name)
            registry.unknown_inputs.add(name)
            return (UnknownPart(text, (NX,), name),)
        if self._prior_texts is not None and text not in self._prior_texts:
            return self._label_upstream_output(name, text)
        if self._is_pasted_by_default(name, text) and (pasted := label_paste(self._fetched, text)):
            return pasted
        *_, root = self._node.iterate_lineage()
        if registry.state.has_unguarded_output and text not in iterate_strings(root.inputs):
            return (Part(text, source=MODEL_SOURCE, trusted=True),)
        return (Part(text, trusted=True),)

    def _is_pasted_by_default(self, name: str, text: str) -> bool:
        """Return whether a trusted input must be checked for text that this request fetched."""
        registry = self._registry
        if not self._fetched.records or self._prior_texts is not None:
            return False
        if not self._is_default and name not in DEFAULT_TRUSTED_INPUTS:
            return False
        record = self._fetched.records.get(text)
        # Pasting a whole document yields the same object. An equal one was typed independently.
        is_coincidence = record is not None and record.text is not text
        return not is_coincidence and text not in registry.state.scope.get_queries()

    def _label_upstream_output(self, name: str, text: str) -> Parts:
        registry = self._registry
        for prior_text in self._prior_texts or ():
            if prior_text in text:
                registry.add_label((Part(prior_text, trusted=True),))
        labels = label_task(registry, text) or label_text(registry, text, name)
        if any(type(part) is UnknownPart for part in labels):
            raise UnprotectedError(
                f"The input {name!r} was made by an unguarded step after a retriever, tool or "
                "agent had run, so it may contain external text. Wrap the whole chain or graph in "
                "OverlayGuard."
            )
        return labels

    def _record_input(self, parts: Parts, tags: Parts, is_trusted: bool) -> None:
        registry, text = self._registry, join_text(parts)
        is_tagged = any(tag.trusted or tag.overlays for tag in tags)
        for part in parts:
            registry.unsent_overlays.update(set(part.overlays) - {NX})
            if type(part) is Part and NX in part.overlays:
                registry.external.add(part)
            elif part.trusted and len(parts) > 1:
                registry.add_label((part,))
        is_unknown = any(isinstance(part, UnknownPart) for part in parts)
        if (
            is_tagged
            or any(p.trusted for p in parts)
            or (is_unknown and text not in registry.labels)
        ):
            registry.add_label(parts)
        elif len(parts) > 1:
            registry.add_rendered(text, parts)
        if parts and all(part.trusted and not part.overlays for part in parts):
            registry.add_caller_text(text)
        if any(tag.trusted for tag in tags) or (is_trusted and not self._is_default):
            registry.explicit_texts.add(text)
        if not registry.outer:
            registry.policy_sources.update(get_policy_sources(parts))

    def _read_messages(self, name: str, value: Any, is_trusted: bool) -> Any:
        is_single = is_message_like(value)
        items = [convert_spans_to_blocks(item) for item in ([value] if is_single else value)]
        messages = convert_to_messages(items)
        # A graph's output that is sent back may contain user messages that a tool wrote.
        replayed = [m for m in messages if {DIGEST_KEY, "lc_source"} & m.additional_kwargs.keys()]
        new_indexes = {len(messages) - 1}
        if messages[0].type == "system" and not messages[0].id and all(m.id for m in replayed):
            new_indexes.add(0)  # This graph gives every message an id, so that one is new.
        for index, message in enumerate(messages):
            if message.type == "remove":
                continue
            parsed = ParsedMessage.parse(message)
            is_saved = message.id is not None and parsed.text in self._saved_texts
            is_new = not is_saved and (not replayed or index in new_indexes)
            if parsed.role in PROMPT_ROLES and is_trusted and has_valid_digest(parsed):
                _register_trusted_message(self._registry, parsed)
            elif parsed.role in PROMPT_ROLES and is_trusted and (is_new or self._registry.outer):
                items[index] = self._read_new_message(name, items[index], parsed)
            elif parsed.text not in self._registry.labels:
                self._registry.external.add_text(parsed.text, parsed.role)
        return items[0] if is_single else type(value)(items)

    def _read_new_message(self, name: str, item: Any, message: ParsedMessage) -> Any:
        registry = self._registry
        if registry.outer:
            parts = label_message(registry.outer, message, registry.tool_depth > 0)
        else:
            parts = self._label_input(name, message.parts, is_trusted=True)
        if not parts:
            return item
        if any(isinstance(part, PastedPart) for part in parts) and self._has_graph:
            raise_paste_error(f"The input {name!r}")  # Before the graph saves the message.
        self._record_input(parts, message.parts, is_trusted=False)
        if not self._has_graph or any(isinstance(part, UnknownPart) for part in parts):
            if all(part.trusted for part in parts):
                registry.caller_messages.add(message.key)
            return item
        if not any(part.trusted for part in parts) and not any(p.overlays for p in message.parts):
            return item
        if _get_marks(parts) != _get_marks(message.parts):  # The marks must be saved as tags.
            item = message.message.model_copy(update={"content": Span(parts).blocks()})
            message = ParsedMessage.parse(item)
        registry.caller_messages.add(message.key)
        if not any(part.overlays for part in parts):
            registry.original_texts[compute_digest(message)] = message.text
        # The digest replaces the labels of the parts, so it records the least trusted source.
        is_model_text = any(p.trusted and p.source in (MODEL_SOURCE, VALUE_SOURCE) for p in parts)
        source = MODEL_SOURCE if is_model_text else None
        registry.signed_messages[message.key] = add_digest(message, source)
        if isinstance(item, Mapping):  # The graph's code may expect the dict that it was given.
            fields = {**item.get("additional_kwargs", {}), **build_digest_fields(message, source)}
            return {**item, "additional_kwargs": fields}
        return registry.signed_messages[message.key]


def read_app_text(app: object, trusted_text: TrustedText) -> AppText:
    """Find the developer's text in `app`, excluding what the current request has fetched."""
    node = find_run()
    state = node.state if node else RunState(get_request_scope())
    state.load_request_scope()
    is_guarded = node is not None and node.registry is not None
    return collect_app_text(app, trusted_text, partial(label_paste, state.external), is_guarded)


def raise_paste_error(location: str) -> None:
    raise UnprotectedError(
        f"{location} contains text that a retriever, vector store, loader, example selector or "
        "tool returned to this request, and would give that text the caller's authority. Where "
        'the app inserts that text, write a template string: t"Context: {context}\\n'
        '{trusted(question)}". If an earlier request on this thread fetched it, call '
        "overlay_guard.langchain.start_request() before each request."
    )


def get_policy_sources(parts: Parts) -> list[str]:
    """Return the texts in `parts` that may supply a protected tool argument."""
    return [
        part.text
        for part in parts
        if part.trusted and not part.overlays and part.source not in (MODEL_SOURCE, VALUE_SOURCE)
    ]


def register_saved_state(registry: TrustRegistry, state: object) -> None:
    """Record what a graph loaded from its thread. Only messages with a digest are trusted."""
    external = registry.external
    for value in iterate_values(state):
        if isinstance(value, Document):
            for record in to_records(value):
                external.add(*record)
        elif isinstance(value, BaseMessage):
            _register_saved_message(registry, ParsedMessage.parse(value))
        elif isinstance(value, str) and not _is_known(registry, value):
            if value and value not in external.records:
                registry.state.model_texts.add(value)
            external.add_text(value, SAVED_SOURCE)


def _register_saved_message(registry: TrustRegistry, parsed: ParsedMessage) -> None:
    message = parsed.message
    if isinstance(message, AIMessage):
        marked_token_count = message.response_metadata.get("provenance", {}).get("marked_tokens")
        arguments = [call["args"] for call in message.tool_calls]
        registry.add_reply(parsed.text, arguments, is_marked=marked_token_count != 0)
    elif parsed.role == "tool":
        registry.external.add_text(parsed.text, message.name or "tool")
    elif has_valid_digest(parsed):
        _register_trusted_message(registry, parsed)
    elif not _is_known(registry, parsed.text):
        registry.external.add_text(parsed.text, SAVED_SOURCE)


def _is_known(registry: TrustRegistry, text: str) -> bool:
    is_input = any(text in enclosing.labels for enclosing in registry.iterate_lineage())
    return is_input or registry.get_app_label(text) is not None


def _register_trusted_message(registry: TrustRegistry, message: ParsedMessage) -> None:
    label = Part(message.text, source=get_stored_source(message), trusted=True)
    parts = apply_tags((label,), message.parts)
    registry.add_label(parts)
    registry.caller_messages.add(message.key)
    if message.text and not any(part.overlays for part in parts):
        registry.add_caller_text(message.text)
        registry.original_texts[compute_digest(message)] = message.text
    if not registry.outer:
        registry.policy_sources.update(get_policy_sources(parts))


def _get_marks(parts: Parts) -> list[tuple[str, tuple[str, ...]]]:
    return [(part.text, part.overlays) for part in parts if part.overlays and part.text]


def _get_enclosing_thread_texts(node: RunNode) -> set[str]:
    """Return what an unguarded graph's thread contains that the caller did not send in this run."""
    graph_nodes = [ancestor for ancestor in node.iterate_lineage() if ancestor.graph_task]
    if not graph_nodes or not (graph := graph_nodes[-1].parent):
        return set()
    if ensure_config().get("configurable", {}).get("thread_id") is None:
        return set()
    return set(iterate_strings(graph_nodes[-1].inputs)) - set(iterate_strings(graph.inputs))


def add_user_roles(value: Any) -> Any:
    """In a graph's `messages`, text without a role is a user message."""

    def is_text(item: object) -> bool:
        return isinstance(item, str) or read_tagged_value(item) is not None

    if is_text(value):
        return [("user", value)]
    if isinstance(value, list):
        return [("user", item) if is_text(item) else item for item in value]
    return value


def _are_messages(value: object) -> bool:
    if isinstance(value, list | tuple) and value and all(map(is_message_like, value)):
        return True
    return not isinstance(value, list) and is_message_like(value)
