"""What the LlamaIndex and Haystack integrations share: wrappers, runs and the paste check."""

import json
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache, wraps
from inspect import iscoroutinefunction
from typing import Any

from overlay_guard.audit import RefusalEvent, emit_event
from overlay_guard.errors import UnprotectedError
from overlay_guard.guard import Guard
from overlay_guard.integrations.request_scope import (
    RequestScope,
    get_request_scope,
    instrument_threads,
)
from overlay_guard.integrations.tagged_string import has_marks
from overlay_guard.integrations.text_index import ExternalText, iterate_leaves
from overlay_guard.reply import Reply
from overlay_guard.spans import NX, Part

UNLOCATED_SOURCE = "overlay_guard:unlocated"
"""The source of a rendered template whose values could not be located. It is always refused."""

_LIBRARY_PACKAGES = frozenset({*sys.stdlib_module_names, "jinja2", "overlay_guard", "pydantic"})

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')

MISSING_ATTRIBUTES: list[str] = []
"""The qualified names that an integration relies on, and that the installed framework lacks."""


class Run:
    """The outermost framework call in progress, such as one query or one pipeline run.

    Attributes:
        trusted_texts: The strings that the caller passed, and what a model wrote without having
            read marked text. Any other string in the run was produced by a component.
        marked_outputs: What a model wrote after it had read marked text.
    """

    def __init__(self, caller_texts: Iterable[object] = ()) -> None:
        self.trusted_texts = {t for t in caller_texts if isinstance(t, str) and not has_marks(t)}
        self.marked_outputs: set[str] = set()


CURRENT_RUN = ContextVar[Run | None]("overlay_guard_framework_run", default=None)
WORKFLOW_SCOPE = ContextVar[tuple[RequestScope, bool] | None](
    "overlay_guard_workflow_scope", default=None
)
"""The records that the steps of one workflow run share, and whether this step adds to them."""


@cache
def instrument_thread_pools() -> None:
    """Make a work item part of the run that submits it, and return its records to the caller."""

    def submit_in_run(submit: Any, executor: Any, function: Any, /, *args: Any, **kw: Any) -> Any:
        if (run := CURRENT_RUN.get()) is None or type(executor) is not ThreadPoolExecutor:
            return submit(executor, function, *args, **kw)

        def call_in_run() -> Any:
            with CURRENT_RUN.set(run):
                return function(*args, **kw)

        return submit(executor, call_in_run)

    instrument_threads()
    wrap_method(ThreadPoolExecutor, "submit", submit_in_run)


def record_outputs(reply: Reply) -> None:
    """Add a reply's text, its JSON strings and its calls' arguments to the current run."""
    if run := CURRENT_RUN.get():
        outputs = [reply.text, *(call.arguments for call in reply.tool_calls)]
        for literal in _JSON_STRING.findall(reply.text):
            with suppress(ValueError):
                outputs.append(json.loads(literal))
        texts = run.marked_outputs if reply.provenance.marked_tokens else run.trusted_texts
        texts.update(output for output in iterate_leaves(outputs) if isinstance(output, str))


def is_called_by_app(package: str, accessor_names: Collection[str]) -> bool:
    """Return whether the app's code, and not a library, called the caller of this function.

    Args:
        package: The prefix of the framework's package names.
        accessor_names: Library functions that only forward the call, and so are skipped.
    """
    frame = sys._getframe(1).f_back
    while frame:
        name = frame.f_globals.get("__name__", "").partition(".")[0]
        if not (name.startswith(package) or name in _LIBRARY_PACKAGES):
            return True
        if frame.f_code.co_name not in accessor_names:
            break
        frame = frame.f_back
    return False


def record_fetched_text(texts: Iterable[tuple[str, str]], queries: Iterable[str] = ()) -> None:
    """Record text that the app's code holds as plain strings in this request.

    Args:
        texts: `(text, source)` pairs.
        queries: The caller's text. It stays trusted if one of `texts` copies it, unless it quotes
            text that the request fetched earlier.
    """
    scope = get_request_scope()
    scope.add([], ())  # Discards the records of a completed request.
    if queries := list(queries):
        fetched = _load_fetched_text()
        queries = [query for query in queries if not fetched.is_quoted_in(query)]
    records = [(Part(text, (NX,), source), None) for text, source in texts if text]
    scope.add([*records], queries)
    if (shared := WORKFLOW_SCOPE.get()) and shared[1]:
        shared[0].add([*records], queries)


def _get_scopes() -> list[RequestScope]:
    shared = WORKFLOW_SCOPE.get()
    return [get_request_scope(), shared[0]] if shared else [get_request_scope()]


def get_queries() -> set[str]:
    """Return the caller's text that this request passed to a retriever or a builder."""
    return {query for scope in _get_scopes() for query in scope.get_queries()}


def _load_fetched_text() -> ExternalText:
    fetched = ExternalText()
    for scope in _get_scopes():
        for record, _ in scope.iterate_records():
            fetched.add(record)
    return fetched


def validate_messages(messages: Sequence[Mapping[str, Any]], package: str, remedy: str) -> None:
    """Check that no system or user message contains fetched text that has no tag.

    Args:
        messages: OpenAI-shaped messages whose content is a `Span`.
        package: The framework's package name.
        remedy: The framework's way to keep documents separate, for the error message.

    Raises:
        UnprotectedError: If the framework's version is unsupported, a template's values were not
            located, or fetched text was pasted.
    """
    if missing := [name for name in MISSING_ATTRIBUTES if name.startswith(package)]:
        raise UnprotectedError(
            f"The installed {package} has no {missing[0]}, so its documents cannot be marked. "
            f"Upgrade overlay-guard, or install an earlier release of {package}."
        )
    fetched, queries = _load_fetched_text(), get_queries()
    get_request_scope().complete()
    scopes, prompt = _get_scopes(), [(item["role"], item["content"]) for item in messages]
    # A tool result may repeat a message that was accepted earlier in the same conversation.
    prefixes = (s.last_prompt for s in scopes if s.last_prompt == prompt[:-1][: len(s.last_prompt)])
    accepted_count = max(map(len, prefixes), default=0)
    untagged: list[tuple[int, int, str]] = []
    for index, message in enumerate(messages[accepted_count:], start=accepted_count):
        offset = 0
        for part in message["content"].parts:
            if part.source == UNLOCATED_SOURCE:
                raise UnprotectedError(
                    f"messages[{index}], offset {offset}: the template transforms its values or "
                    "was made by another component, so their positions are unknown. Use a fixed "
                    "template that prints each value unchanged."
                )
            is_tagged = part.overlays or part.trusted or part.text in queries
            if message["role"] in ("system", "developer", "user") and not is_tagged:
                untagged.append((index, offset, part.text))
            offset += len(part.text)
    if not fetched.is_quoted_in("\n".join(text for *_, text in untagged)):
        for scope in scopes:
            scope.last_prompt = [*prompt]
        return
    index, offset, text = next((u for u in untagged if fetched.is_quoted_in(u[2])), untagged[0])
    starts = (text.find(record[:32]) for record in fetched.records)
    offset += min((start for start in starts if start >= 0), default=0)
    raise UnprotectedError(
        f"messages[{index}], offset {offset}: a plain string contains text from a document or "
        f"tool that this request read. {remedy}"
    )


@contextmanager
def audit_refusals(guard: Guard) -> Iterator[None]:
    """Emit an audit event for an `UnprotectedError` that is raised before `guard` is called."""
    try:
        yield
    except UnprotectedError as error:
        emit_event(RefusalEvent.from_error(error), guard.on_event)
        raise


def build_call(call_id: str | None, name: str, arguments: object) -> dict[str, Any]:
    """Return an item of an OpenAI-shaped message's `tool_calls`."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_metadata(reply: Reply) -> dict[str, Any]:
    """Return the fields of `reply` that the frameworks' message types have no attribute for."""
    provenance, usage = reply.provenance, reply.usage
    metadata = {
        "finish_reason": reply.finish_reason,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
        },
        "provenance": {
            "adapter": provenance.adapter,
            "marked_tokens": provenance.marked_tokens,
            "spans": [
                {name: getattr(span, name) for name in span.__slots__} for span in provenance.spans
            ],
        },
        "marked_arguments": {call.id: list(call.marked_arguments) for call in reply.tool_calls},
        "withheld_calls": [asdict(call) for call in reply.withheld_calls],
    }
    if reply.logprobs is not None:
        metadata["logprobs"] = [asdict(logprob) for logprob in reply.logprobs]
    return metadata


def require_attribute(owner: Any, name: str) -> bool:
    """Return whether `owner.name` exists. If not, the framework's model refuses every request."""
    if not (is_present := hasattr(owner, name)):
        prefix = f"{owner.__module__}." if isinstance(owner, type) else ""
        MISSING_ATTRIBUTES.append(f"{prefix}{owner.__name__}.{name}")
    return is_present


class ObservedField:
    """A descriptor that records a text field when the app's code, and not a library, reads it."""

    def __init__(
        self,
        owner: type,
        name: str,
        package: str,
        accessor_names: Collection[str],
        get_source: Callable[[Any], str | None],
    ) -> None:
        self._name, self._class_attributes = name, dict(vars(owner))
        self._package, self._accessor_names, self._get_source = package, accessor_names, get_source
        setattr(owner, name, self)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        try:
            value = (self._class_attributes if instance is None else vars(instance))[self._name]
        except KeyError:
            raise AttributeError(self._name) from None
        if instance is not None and is_called_by_app(self._package, self._accessor_names):
            leaves = (getattr(leaf, "text", leaf) for leaf in iterate_leaves(value))
            texts = [leaf for leaf in leaves if isinstance(leaf, str)]
            if texts and (source := self._get_source(instance)):
                record_fetched_text([(text, source) for text in texts])
        return value

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = value


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace the function `owner.name` with one that calls `wrapper(original, *arguments)`."""
    if not require_attribute(owner, name):
        return
    original = getattr(owner, name)

    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    async def await_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    replacement = await_wrapper if iscoroutinefunction(original) else call_wrapper
    setattr(owner, name, wraps(original)(replacement))
