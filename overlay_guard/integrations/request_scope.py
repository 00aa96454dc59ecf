"""What the current request has fetched outside any guarded run.

A request is an asyncio task, a WSGI call, a thread pool's work item, or else a thread. It sees its
own records, those of the code that started it and those of the threads that it waited for, and
never those of another request.
"""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any
from weakref import WeakKeyDictionary, ref

from overlay_guard.messages import MAX_CHARACTERS
from overlay_guard.spans import Part

type Record = tuple[Part, object]
"""A marked part, and the data that may be printed with it."""

_WSGI_KEY = "overlay_guard.request"


class _WsgiRequest:
    """Identifies one WSGI call. It is stored in the call's `environ`."""


class RequestScope:
    """The records of one request. Beyond the size of the largest prompt, the oldest are dropped."""

    def __init__(self, owner: object, parent: RequestScope | None) -> None:
        self._owner = ref(owner)
        self._is_work_item = isinstance(owner, Future)
        self._wsgi_thread = threading.current_thread() if type(owner) is _WsgiRequest else None
        self._parent: RequestScope | None = parent
        if parent and not parent._records:
            self._parent = parent._parent
        self._records: dict[str, Record] = {}
        self._queries: set[str] = set()
        self._loaded_texts: set[str] = set()
        self._used_texts: set[str] = set()
        """The records that existed when the last prompt was sent or refused."""
        self.last_prompt: list[object] = []
        """The messages that last passed the paste check of LlamaIndex or Haystack."""
        self._character_count = 0
        self._lock = threading.RLock()

    @property
    def is_expired(self) -> bool:
        """A pool's thread keeps its context between work items, so a finished item's is stale."""
        owner = self._owner()
        return self._is_work_item and (not isinstance(owner, Future) or owner.done())

    def add(self, records: list[Record], queries: Iterable[str], is_loaded: bool = False) -> None:
        """Add what a fetch returned. The first fetch after a prompt starts a new request.

        Args:
            records: The fetched text.
            queries: Text that the app had before the fetch, which a document may copy.
            is_loaded: Whether a document loader made the fetch.
        """
        with self._lock:
            if self._used_texts:
                self._remove_texts(self._used_texts)
                self._queries = set()
            self._queries.update(query for query in queries if query not in self._records)
            self._loaded_texts.update(part.text for part, _ in records if is_loaded)
            self.extend(records)

    def extend(self, records: Iterable[Record]) -> None:
        """Add the text of a document that the request has read."""
        with self._lock:
            for part, fields in records:
                self._used_texts.discard(part.text)
                if part.text not in self._records:
                    self._records[part.text] = part, fields
                    self._character_count += len(part.text)
            if self._character_count > 2 * MAX_CHARACTERS:
                self._queries = set()
                for text in list(self._records):
                    if self._character_count - len(text) >= MAX_CHARACTERS:
                        self._remove_texts([text])

    def add_results(self, worker: RequestScope) -> None:
        """Add what a finished `worker` fetched and did not put in a prompt of its own."""
        with worker._lock:
            records = [r for text, r in worker._records.items() if text not in worker._used_texts]
            queries, loaded_texts = set(worker._queries), set(worker._loaded_texts)
        if records:
            with self._lock:
                self.add(records, queries)
                self._loaded_texts |= loaded_texts & self._records.keys()

    def complete(self) -> None:
        """Note that a prompt was sent or refused."""
        with self._lock:
            self._used_texts = set(self._records)

    def remove_loaded(self) -> None:
        """Remove what loaders returned, because it was loaded for an index and not a prompt."""
        self._remove_texts(self._loaded_texts)

    def clear(self) -> None:
        self._remove_texts(self._records)
        self._queries = set()

    def _remove_texts(self, texts: Iterable[str]) -> None:
        with self._lock:
            for text in list(texts):
                del self._records[text]
                self._loaded_texts.discard(text)
                self._used_texts.discard(text)
                self._character_count -= len(text)

    def iterate_records(self) -> Iterator[Record]:
        yield from list(self._records.values())
        if self._parent:
            yield from self._parent.iterate_records()

    def get_queries(self) -> set[str]:
        return self._queries | (self._parent.get_queries() if self._parent else set())


_SCOPE = ContextVar[RequestScope | None]("overlay_guard_request_scope", default=None)
_WORKER_SCOPES = WeakKeyDictionary[object, RequestScope]()
"""The scope of each work item and thread, for the code that waits for it."""


def get_request_scope() -> RequestScope:
    """Return the current request's scope, creating it on first use."""
    scope, owner = _SCOPE.get(), _get_owner()
    # A streamed WSGI response runs on the same thread, after the application has returned.
    if scope and (scope._owner() is owner or scope._wsgi_thread is owner):
        return scope
    if scope and scope._wsgi_thread and type(owner) is _WsgiRequest:
        scope = scope._parent
    scope = RequestScope(owner, None if scope is None or scope.is_expired else scope)
    _SCOPE.set(scope)
    if isinstance(owner, Future | threading.Thread):
        with suppress(TypeError):  # A subclass may be unhashable.
            _WORKER_SCOPES[owner] = scope
    return scope


def start_request() -> None:
    """Forget what the current thread or task has fetched, because a new request starts.

    Call it at the top of a loop that serves several users on one thread, such as a queue consumer.
    Asyncio tasks, WSGI calls and thread pool items are separate requests without it.
    """
    _SCOPE.set(None)


@cache
def instrument_threads() -> None:
    """Pass what a thread fetched to the code that waits for it, which may receive any of it."""
    get_result, join, submit = Future.result, threading.Thread.join, ThreadPoolExecutor.submit

    @wraps(get_result)
    def get_result_and_receive(self: Future[Any], timeout: float | None = None) -> Any:
        result = get_result(self, timeout)
        _receive_results(self)
        return result

    @wraps(join)
    def join_and_receive(self: threading.Thread, timeout: float | None = None) -> None:
        join(self, timeout)
        _receive_results(self)

    @wraps(submit)  # type: ignore[arg-type]
    def submit_and_subscribe(self: ThreadPoolExecutor, /, *args: Any, **kwargs: Any) -> Any:
        future = submit(self, *args, **kwargs)
        if _get_current_task():  # The event loop, and not the awaiting task, calls `result`.
            scope = get_request_scope()
            future.add_done_callback(lambda done: _receive_results(done, scope))
        return future

    Future.result = get_result_and_receive  # type: ignore[method-assign]
    threading.Thread.join = join_and_receive  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_and_subscribe  # type: ignore[method-assign,assignment]


def _receive_results(worker: object, receiver: RequestScope | None = None) -> None:
    with suppress(TypeError):  # A subclass may be unhashable.
        if (scope := _WORKER_SCOPES.get(worker)) and scope._records:
            (receiver or get_request_scope()).add_results(scope)


def _get_current_task() -> object:
    with suppress(RuntimeError):  # No event loop is running.
        return asyncio.current_task()
    return None


def _get_owner() -> object:
    if task := _get_current_task():
        return task
    thread, frame = threading.current_thread(), inspect.currentframe()
    while frame:
        code = frame.f_code
        if code.co_qualname == "_WorkItem.run":  # In `concurrent.futures.thread`.
            return getattr(frame.f_locals.get("self"), "future", thread)
        if code.co_argcount in (2, 3):
            environ_name, last_name = code.co_varnames[code.co_argcount - 2 : code.co_argcount]
            environ = frame.f_locals.get(environ_name) if last_name == "start_response" else None
            if isinstance(environ, dict):  # The signature of PEP 3333.
                return environ.setdefault(_WSGI_KEY, _WsgiRequest())
        frame = frame.f_back
    return thread
