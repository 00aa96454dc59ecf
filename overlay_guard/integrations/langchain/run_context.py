"""The tree of active LangChain runs, and what each guard knows about the text in its run."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, is_dataclass
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.documents import Document
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langchain_core.runnables.config import var_child_runnable_config
from pydantic import BaseModel

from overlay_guard.audit import RefusalEvent, emit_event
from overlay_guard.errors import InputError, UnprotectedError
from overlay_guard.guard import Guard
from overlay_guard.integrations.langchain.app_text import AppText
from overlay_guard.integrations.request_scope import Record, RequestScope
from overlay_guard.integrations.text_index import (
    MIN_SEARCH_LENGTH,
    ExternalText,
    Parts,
    TextIndex,
    iterate_leaves,
    join_text,
)
from overlay_guard.policy import ToolPolicy
from overlay_guard.spans import NX, Part, Span

DEFAULT_TRUSTED_INPUTS = frozenset({"question", "input", "query", "messages"})
DOCUMENT_KEYS = frozenset(
    {"context", "document", "documents", "doc", "docs", "text"}
    | {"article", "email", "page", "passage", "review", "transcript"}
)
"""Input keys and template variables that are marked unless `trusted_inputs` has them."""
HISTORY_KEYS = frozenset({"chat_history", "history"})
"""Keys whose text, unless it is a list of messages, has earlier answers and is marked."""
MODEL_SOURCE = "assistant"
"""The source of model-written text. Even if it is unmarked, it never satisfies a tool policy."""

VALUE_SOURCE = "value"
"""The source of a number or other value that is unmarked although a tool or a model may have
chosen it. It satisfies no tool policy."""

ACTIVE_RUNS: dict[str, RunNode] = {}
FETCHED_DOCUMENTS = WeakValueDictionary[int, Document]()
"""Live documents that a source returned, by id. Reading one adds it to the reader's request."""


class UnknownPart(Part):
    """Text of unknown origin. Validation decides whether it is marked or refused."""

    __slots__ = ()


class TaskPart(UnknownPart):
    """A tool argument that a model wrote after it had read marked text."""

    __slots__ = ()


class PastedPart(UnknownPart):
    """Trusted text that contains an excerpt of external text. It is always refused."""

    __slots__ = ()


class AmbiguousPart(UnknownPart):
    """Text that is both the developer's and a document's. It is always refused."""

    __slots__ = ()


@dataclass(frozen=True)
class GuardConfig:
    """The settings of a wrapper or middleware, fixed before any run."""

    app_text: AppText
    trusted_inputs: frozenset[str] | None
    model: BaseChatModel | None = None
    tool_policy: ToolPolicy | None = None
    is_middleware: bool = False
    has_one_model_call: bool = False
    """If that call protects nothing, the run can be refused before the call is sent."""


def parse_trusted_inputs(trusted_inputs: Iterable[str] | None) -> frozenset[str] | None:
    if trusted_inputs is None:
        return None
    names = [trusted_inputs] if isinstance(trusted_inputs, str) else list(trusted_inputs)
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"trusted_inputs must be a list of input names, such as ['question'], got {names!r}."
        )
    return frozenset(names)


@dataclass(eq=False)
class RunState:
    """What all the runs under one outermost run share."""

    scope: RequestScope
    external: ExternalText = field(default_factory=ExternalText)
    fetched_records: list[Record] = field(default_factory=list)
    """What unguarded runs fetched. The request scope receives them at the end."""
    prior_texts: set[str] | None = None
    """The unguarded runs' text before the first fetch, or `None` before that fetch."""
    queries: set[str] = field(default_factory=set)
    """What retrievers and vector stores were asked for."""
    call_arguments: set[str] = field(default_factory=set)
    model_texts: set[str] = field(default_factory=set)
    """What models wrote, and the strings in a thread's saved state, which they may have written."""
    has_unguarded_output: bool = False
    """A model has answered outside any guard, or an unguarded graph has loaded saved state."""
    unguarded_conversation: list[dict[str, Any]] | None = None
    """The last prompt that was sent outside any guard and any tool."""
    unapproved_calls: set[str] = field(default_factory=set)
    """Ids of protected calls by subagents that have no middleware to request approval."""
    has_called_model: bool = False
    refusal: UnprotectedError | None = None

    def load_request_scope(self) -> None:
        for record in self.scope.iterate_records():
            self.external.add(*record)


class TrustRegistry:
    """The labels of the text that one guard has seen in one run."""

    def __init__(self, config: GuardConfig, node: RunNode) -> None:
        self.config, self.state, self.outer = config, node.state, node.registry
        self.external = self.state.external
        self.app_texts: list[AppText] = [config.app_text]
        names = config.trusted_inputs
        self.trusted_inputs = DEFAULT_TRUSTED_INPUTS if names is None else names
        self.labels: dict[str, Parts] = {}
        """Inputs, and replies to unmarked prompts."""
        self.rendered: dict[str, Parts] = {}
        """The outputs of prompt templates."""
        self.index = TextIndex()
        """The keys of `labels` and `rendered`."""
        self.short_texts: set[str] = set()
        self.inputs: dict[str, Parts] = {}
        self.caller_texts: dict[str, str] = {}
        """The caller's trusted texts, by their stripped and case-folded form."""
        self.caller_messages: set[tuple[str, str]] = set()
        self.signed_messages: dict[tuple[str, str], BaseMessage] = {}
        """The caller's new messages as a graph must save them, by role and text."""
        self.original_texts: dict[str, str] = {}
        """The caller's messages by trust digest, which identifies them after an edit."""
        self.explicit_texts: set[str] = set()
        """Inputs that a tag or `trusted_inputs` trusts, as opposed to the default."""
        self.unknown_inputs: set[str] = set()
        self.default_inputs: set[str] = set()
        self.unmarked_replies: list[str] = []
        self.policy_sources: set[str] = set()
        self.unsent_overlays: set[str] = set()
        self.has_called_model = self.has_protected = self.has_retrieved = False
        self.has_read_state = False
        self.tool_depth = node.tool_depth
        if self.outer:
            self.app_texts += self.outer.app_texts

    def iterate_lineage(self) -> Iterator[TrustRegistry]:
        yield self
        if self.outer:
            yield from self.outer.iterate_lineage()

    def get_app_label(self, text: str) -> Parts | None:
        return next((app.texts[text] for app in self.app_texts if text in app.texts), None)

    def add_label(self, parts: Parts) -> None:
        """Record the labels of a text. An explicit overlay on the same text is never replaced."""
        text = join_text(parts)
        earlier = self.labels.get(text, ())
        if text and not any(p.overlays and not isinstance(p, UnknownPart) for p in earlier):
            self._add_entry(self.labels, text, parts)

    def add_rendered(self, text: str, parts: Parts) -> None:
        earlier = self.rendered.get(text)
        # A document that copies a whole trusted message must not remove that message's trust.
        if text and not (earlier and all(part.trusted for part in earlier)):
            self._add_entry(self.rendered, text, parts)

    def add_caller_text(self, text: str) -> None:
        self.caller_texts[text.strip().casefold()] = text

    def add_reply(self, text: str, arguments: object, is_marked: bool) -> None:
        """Record model output. It can repeat its prompt, so it is only as trusted as the prompt."""
        values = [leaf for leaf in iterate_leaves(arguments) if isinstance(leaf, str)]
        self.state.call_arguments.update(values)
        with suppress(ValueError, RecursionError):
            fields = iterate_leaves(json.loads(text) if text.startswith("{") else ())
            values += [leaf for leaf in fields if isinstance(leaf, str)]
        for value in filter(None, [text, *values]):
            self.state.model_texts.add(value)
            if is_marked:
                self.external.add_text(value, MODEL_SOURCE)
                continue
            for registry in self.iterate_lineage():
                registry.unmarked_replies.append(value)
                if value not in registry.labels and value not in self.external.records:
                    registry.add_label((Part(value, source=MODEL_SOURCE, trusted=True),))

    def _add_entry(self, table: dict[str, Parts], text: str, parts: Parts) -> None:
        table[text] = parts
        if len(parts) == 1 and (stripped := text.strip()) != text and stripped:
            (part,) = parts
            text = stripped
            table.setdefault(text, (type(part)(text, part.overlays, part.source, part.trusted),))
        if len(text) >= MIN_SEARCH_LENGTH:
            self.index.add(text)
        elif parts[0].source != MODEL_SOURCE:  # A one-word reply occurs in other text by chance.
            self.short_texts.add(text)


@dataclass(eq=False, slots=True)
class RunNode:
    """A chain, tool, retriever or model that is running."""

    parent: RunNode | None
    state: RunState
    inputs: object = None
    tool_name: str | None = None
    is_tool_call: bool = False
    """A model chose this tool's arguments."""
    graph_task: str | None = None
    """Shared by all the runs within one execution of a graph node."""
    own_registry: TrustRegistry | None = None
    has_retrieved: bool = False
    """An unguarded retriever returned documents. Set on the nearest tool, or else the root."""
    finalizer: object = None
    """Removes the node if LangChain abandons the run, as it does a cancelled retriever."""

    def iterate_lineage(self) -> Iterator[RunNode]:
        node: RunNode | None = self
        while node:
            yield node
            node = node.parent

    @property
    def registry(self) -> TrustRegistry | None:
        return self.own_registry or (self.parent.registry if self.parent else None)

    @property
    def tool_depth(self) -> int:
        return sum(node.is_tool_call for node in self.iterate_lineage())

    def start_guard(self, config: GuardConfig) -> TrustRegistry:
        """Put this run and its descendants under a guard."""
        self.state.load_request_scope()
        self.own_registry = TrustRegistry(config, self)
        return self.own_registry

    def add_fetched(self, records: list[Record]) -> None:
        """Record what a retriever, vector store, loader, example selector or tool returned."""
        if registry := self.registry:
            for enclosing in registry.iterate_lineage():
                enclosing.has_protected = True
        elif records:
            self.save_prior_texts()
            self.state.fetched_records += records
        for record in records:
            self.state.external.add(*record)

    def save_prior_texts(self) -> set[str]:
        """Remember an unguarded run's text, before external text can be mixed into it."""
        if self.state.prior_texts is None:
            inputs = [node.inputs for node in self.iterate_lineage() if not node.is_tool_call]
            self.state.prior_texts = set(iterate_strings(inputs))
        return self.state.prior_texts

    def raise_refusal(self) -> None:
        if self.state.refusal:
            raise self.state.refusal

    @contextmanager
    def record_refusal(self, guard: Guard | None = None) -> Iterator[None]:
        """Audit and remember a refusal, so that no fallback or retry turns it into an answer."""
        self.raise_refusal()
        try:
            yield
        except UnprotectedError as error:
            if self.state.refusal is None:
                self.state.refusal = error
                self.state.scope.complete()
                guard = guard or self._find_guard()
                emit_event(RefusalEvent.from_error(error), guard.on_event if guard else None)
            raise

    def _find_guard(self) -> Guard | None:
        for registry in self.registry.iterate_lineage() if self.registry else ():
            for model in [registry.config.model, *registry.config.app_text.models]:
                if isinstance(guard := getattr(model, "guard", None), Guard):
                    return guard
        return None


def find_run(run_id: UUID | None = None) -> RunNode | None:
    """Return the run with `run_id`, or else the run that the calling code is inside."""
    if run_id and (node := ACTIVE_RUNS.get(str(run_id))):
        return node
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    return ACTIVE_RUNS.get(str(getattr(callbacks, "parent_run_id", None)))


def require_run(run_id: UUID | None = None) -> RunNode:
    if node := find_run(run_id):
        return node
    raise UnprotectedError(
        "The guard is not inside a LangChain run. Run the app with invoke, batch, stream or their "
        "async forms, and do not call its steps or hooks directly."
    )


def iterate_values(value: object) -> Iterator[Any]:
    """Yield the strings, spans, messages and documents in data that may be large or cyclic."""
    queue, visited = [value], set()
    for item in queue:
        if id(item) in visited:  # The queue keeps every item alive, so no id is reused.
            continue
        visited.add(id(item))
        if isinstance(item, str | Span | BaseMessage | Document):
            yield item
        elif isinstance(item, BaseModel) or is_dataclass(item):
            queue.append(getattr(item, "__dict__", None))
        elif isinstance(item, dict | list | tuple):
            children = list(item.values() if isinstance(item, dict) else item)
            queue += (child for child in children if not isinstance(child, int | float))


def iterate_strings(value: object) -> Iterator[str]:
    """Yield the text in `value`, except that of documents, tool results and model replies."""
    for item in iterate_values(value):
        if isinstance(item, Span):
            yield from (part.text for part in item.parts)
        elif not isinstance(item, Document | ToolMessage | AIMessage):
            yield item if isinstance(item, str) else str(item.text)


def track_documents(documents: Iterable[Document]) -> None:
    for document in documents:
        FETCHED_DOCUMENTS[id(document)] = document


def to_records(document: Document) -> list[Record]:
    """Return a document's content and its longer metadata values as marked parts."""
    fields = vars(document)
    metadata = fields["metadata"]
    source = str(metadata.get("source") or fields["id"] or "document")
    printed = ("Document id", fields["id"], "metadata", metadata, "page_content")
    values = [v for v in metadata.values() if isinstance(v, str) and v.count(" ") >= 2]
    return [
        (Part(fields["page_content"], (NX,), source), printed),
        *((Part(value, (NX,), source), None) for value in values),
    ]
