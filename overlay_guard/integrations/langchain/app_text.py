"""The developer's own text: what an app contains when it is wrapped.

The search follows attributes, closures and the globals that the app's functions use. Text that it
misses is marked or refused later, so a miss is never a leak.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from string import Formatter
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from langchain.agents.middleware import AgentMiddleware
from langchain_core.chat_history import BaseChatMessageHistory
from langchain_core.document_loaders import BaseLoader
from langchain_core.documents import Document
from langchain_core.example_selectors import BaseExampleSelector
from langchain_core.language_models import BaseLanguageModel
from langchain_core.messages import BaseMessage, SystemMessage
from langchain_core.prompts import BasePromptTemplate, MessagesPlaceholder
from langchain_core.prompts.message import BaseMessagePromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.vectorstores import VectorStore
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from overlay_guard.errors import InputError
from overlay_guard.integrations.langchain.constants import (
    FRAMEWORK_PREFIXES,
    find_defining_modules,
    get_caller_constants,
    get_code_constants,
    get_module_constants,
    is_app_module,
    iterate_code,
)
from overlay_guard.integrations.langchain.messages import ParsedMessage, is_mcp_tool
from overlay_guard.integrations.text_index import (
    MIN_SEARCH_LENGTH,
    Parts,
    TextIndex,
    apply_tags,
    has_words,
    iterate_leaves,
    split_words,
)
from overlay_guard.spans import NX, Part

type TrustedText = Iterable[str | BasePromptTemplate[Any]]
type PasteLabeler = Callable[[str], Parts | None]
"""Labels a text that contains external text, and returns `None` for any other."""

_MAX_OBJECTS = 100_000
_MAX_ITEMS = 2_000
_SOURCE_TYPES = (BaseRetriever, BaseTool, VectorStore, BaseLoader, BaseExampleSelector)
_DATA_TYPES = (
    *(Document, BaseMessage, BaseChatMessageHistory, VectorStore, BaseExampleSelector),
    *(BaseCheckpointSaver, BaseStore),
)
_CONTAINER_TYPES = (dict, list, tuple, set, frozenset, partial, SimpleNamespace)
_PLACEHOLDER = re.compile(r"\{\{.*?\}\}\}?|\{%.*?%\}|%(?:\(\w+\))?[sdr]|\$\{?[A-Za-z_]\w*\}?")


@lru_cache(maxsize=4096)
def split_format_string(text: str) -> tuple[str, ...]:
    """Return the literal text around the `str.format` fields of `text`."""
    literals = [""]
    try:
        for literal, field_name, _, _ in Formatter().parse(text):
            literals[-1] += literal
            if field_name is not None:
                literals.append("")
    except ValueError:  # Its braces are not fields.
        return (text,)
    return tuple(literals)


class AppText:
    """The trusted text and the relevant components of one app."""

    def __init__(self) -> None:
        self.texts: dict[str, Parts] = {}
        """Constants, template text and `trusted_text`, whole and split at placeholders."""
        self.index = TextIndex()
        self.instruction_index = TextIndex()
        """The members of `index` that code outside tools and retrievers uses."""
        self.prompt_texts: set[str] = set()
        """The whole texts of templates, fixed messages and `trusted_text`."""
        self.short_texts: set[str] = set()
        """Texts that are too short for `index`, except identifiers such as dict keys."""
        self.words: set[str] = set()
        self.constant_ids: set[int] = set()
        self.caller_constants: frozenset[str] = frozenset()
        """The constants of the code that wrapped the app, which may pass them as arguments."""
        self.declared_formats: list[tuple[str, ...]] = []
        """The literals of each format string whose fields are declared to be data."""
        self.declared_constants: set[str] = set()
        """The items of `trusted_text` that are also constants, such as pieces of f-strings."""
        self.example_values: set[str] = set()
        self.assistant_texts: set[str] = set()
        self.placeholder_names: set[str] = set()
        self.tool_names: set[str] = set()
        self.mcp_tool_names: set[str] = set()
        self.models: list[object] = []
        """One item for each reference to a language model."""
        self.has_source = False
        self.has_graph = False
        self._retained: list[str] = []

    def add_constant(self, text: str, is_in_source: bool) -> None:
        self._retained.append(text)  # Prevents the reuse of its id.
        self.constant_ids.add(id(text))
        self.add_text(text, is_in_source)

    def add_text(self, text: str, is_in_source: bool = False) -> None:
        """Trust `text`, and the literal text around its placeholders."""
        self.words.update(split_words(text))
        for literal in {text, *split_format_string(text), *_PLACEHOLDER.split(text)}:
            stripped = literal.strip()
            self.texts[literal] = (Part(literal, trusted=True),)
            self.texts[stripped] = (Part(stripped, trusted=True),)
            if len(stripped) >= MIN_SEARCH_LENGTH:
                self.index.add(stripped)
                if not is_in_source:
                    self.instruction_index.add(stripped)
            elif has_words(stripped) and not literal.isidentifier():
                self.short_texts.add(stripped)

    def add_parts(self, text: str, parts: Parts) -> None:
        self.texts[text] = parts
        self.prompt_texts.add(text)
        self.index.add(text)


def collect_app_text(
    app: object, trusted_text: TrustedText, label_paste: PasteLabeler, constants_only: bool
) -> AppText:
    """Find the developer's text in `app`.

    Args:
        app: A runnable, or a list of an agent's components.
        trusted_text: The argument of `OverlayGuard` or `OverlayMiddleware`.
        label_paste: Detects text that the current request fetched.
        constants_only: Whether to trust code constants only. An app that is built during a guarded
            run may contain any of that run's text.

    Raises:
        InputError: If an item of `trusted_text` is not a string or a prompt template.
    """
    declared = [trusted_text] if isinstance(trusted_text, str) else list(trusted_text)
    for item in declared:
        if not isinstance(item, str | BasePromptTemplate):
            raise InputError(
                "trusted_text must be a list of strings and prompt templates, got an item of "
                f"type {type(item).__name__}."
            )
    collector = _Collector(label_paste, constants_only)
    collector.app_text.caller_constants = get_caller_constants()
    collector.visit_all([app, [item for item in declared if not isinstance(item, str)]])
    for text in declared if not constants_only else ():
        if isinstance(text, str):
            collector.declare(text)
    return collector.app_text


class _Collector:
    def __init__(self, label_paste: PasteLabeler, constants_only: bool) -> None:
        self.app_text = AppText()
        self._label_paste, self._constants_only = label_paste, constants_only
        self._variables: list[tuple[str, str | None, bool]] = []
        """Each string that the app's code can read from a variable, with that code's module."""
        self._is_in_source = False
        """Whether the object being visited was reached through a tool or a retriever."""

    def visit_all(self, roots: list[object]) -> None:
        queue = deque[tuple[object, str | None, bool]]((root, None, False) for root in roots)
        visited: dict[int, object] = {}
        while queue and len(visited) < _MAX_OBJECTS:
            item, module, self._is_in_source = queue.popleft()
            if issubclass(type(item), BaseLanguageModel):
                self.app_text.models.append(item)
            elif type(item) is str:
                if module and " " in item:
                    self._variables.append((item, module, self._is_in_source))
            elif id(item) not in visited and not issubclass(type(item), str | int | float | bytes):
                visited[id(item)] = item
                with suppress(Exception):  # Proxies and lazy objects may raise on inspection.
                    if type(item) not in _CONTAINER_TYPES:
                        module = _get_module_name(item)
                        module = module if is_app_module(module) else None
                    self._is_in_source |= isinstance(item, _SOURCE_TYPES)
                    queue.extend(
                        (child, module, self._is_in_source) for child in self._visit_object(item)
                    )
        self._add_variables()

    def declare(self, text: str) -> None:
        literals = split_format_string(text)
        if len(literals) > 1:
            self.app_text.declared_formats.append(literals)
        elif text in self.app_text.texts and has_words(text):
            self.app_text.declared_constants.add(text.strip())
        self.app_text.prompt_texts.add(text)
        self.app_text.add_text(text)

    def _visit_object(self, item: Any) -> Iterable[object]:
        self.app_text.has_source |= isinstance(item, _SOURCE_TYPES)
        self.app_text.has_graph |= isinstance(item, Pregel)
        if isinstance(item, BaseTool):
            self.app_text.tool_names.add(item.name)
        if is_mcp_tool(item):
            self.app_text.mcp_tool_names.add(item.name)
            return ()
        if isinstance(item, BasePromptTemplate | BaseMessagePromptTemplate):
            self._add_template(item)
        elif isinstance(item, SystemMessage):
            self._add_message(item)
        elif isinstance(item, FunctionType):
            return self._visit_function(item)
        elif _is_builtin_middleware(type(item).__module__) and isinstance(item, AgentMiddleware):
            for value in vars(item).values():
                if isinstance(value, str) and " " in value and self._add_prompt_text(value):
                    self.declare(value)
        return () if isinstance(item, _DATA_TYPES) else _get_children(item)

    def _visit_function(self, function: FunctionType) -> Iterator[object]:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
        yield from (function.__defaults__, function.__kwdefaults__, vars(function))
        module = _get_module_name(function)
        if is_app_module(module) or _is_builtin_middleware(module):
            # A tool's docstring is its definition, which a model can copy into a subagent's task.
            description = (function.__doc__ or "").split() if self._is_in_source else None
            for text in get_code_constants(function.__code__):
                if not description or text.split() != description:
                    self.app_text.add_constant(text, self._is_in_source)
        if is_app_module(module):
            names = {name for code in iterate_code(function.__code__) for name in code.co_names}
            yield from _iterate_globals(function.__globals__, names, set())

    def _add_template(self, template: Any) -> None:
        fields = vars(template)
        if isinstance(template, MessagesPlaceholder):
            self.app_text.placeholder_names.add(template.variable_name)
        for name in ("template", "prefix", "suffix", "example_separator"):
            if isinstance(fields.get(name), str):
                self._add_prompt_text(fields[name])
        for value in fields.get("partial_variables", {}).values():
            if all(isinstance(leaf, str | int | float | None) for leaf in iterate_leaves(value)):
                self._add_prompt_text(str(value))
        for value in iterate_leaves(fields.get("examples") or ()):
            if self._add_prompt_text(str(value)):
                self.app_text.example_values.add(str(value))
        for message in fields.get("messages", ()):
            if isinstance(message, BaseMessage):
                self._add_message(message)

    def _add_message(self, message: BaseMessage) -> None:
        parsed = ParsedMessage.parse(message)
        if any(part.overlays for part in parsed.parts):
            for part in parsed.parts:
                if NX not in part.overlays:
                    self._add_prompt_text(part.text)
            labels = apply_tags((Part(parsed.text, trusted=True),), parsed.parts)
            self.app_text.add_parts(parsed.text, labels)
        elif self._add_prompt_text(parsed.text) and parsed.role == "assistant":
            self.app_text.assistant_texts.add(parsed.text)

    def _add_prompt_text(self, text: str) -> bool:
        """Add the text of a template or fixed message. Returns whether all of it is trusted."""
        if self._constants_only:
            self._variables.append((text, None, False))
            return False
        if (parts := self._label_paste(text)) and text not in _get_shared_constants([text]):
            self.app_text.add_parts(text, parts)
            return False
        self.app_text.prompt_texts.add(text)
        self.app_text.add_text(text)
        return True

    def _add_variables(self) -> None:
        """Trust the constants in the variables' values. Any other text was read or computed."""
        if not self._variables:
            return
        shared = _get_shared_constants(text for text, *_ in self._variables)
        constants_by_module = {
            module: shared | get_module_constants(module)
            for module in {module for _, module, _ in self._variables}
        }
        for text, module, is_in_source in self._variables:
            constants = constants_by_module[module]
            if text in constants:
                self.app_text.add_constant(text, is_in_source)
                continue
            for constant in _filter_prose(constants):
                literals = split_format_string(constant)
                if max(literals, key=len).strip() in text:
                    self.app_text.add_text(constant, is_in_source)


def _get_shared_constants(values: Iterable[str]) -> frozenset[str]:
    """Return the constants of the calling code, and of the modules that define `values`."""
    return get_caller_constants().union(*map(get_module_constants, find_defining_modules(values)))


@lru_cache(maxsize=16)
def _filter_prose(constants: frozenset[str]) -> list[str]:
    return [text for text in constants if " " in max(split_format_string(text), key=len).strip()]


def _is_builtin_middleware(module: str | None) -> bool:
    return (module or "").startswith("langchain.agents.middleware")


def _get_module_name(item: object) -> str | None:
    if isinstance(item, FunctionType):
        return item.__globals__.get("__name__")
    return (item if isinstance(item, type) else type(item)).__module__


def _iterate_globals(
    namespace: dict[str, Any], names: set[str], visited_modules: set[str]
) -> Iterator[object]:
    """Yield the values of `names`, also from the app's modules, as in `prompts.ANSWER`."""
    for value in [namespace[name] for name in sorted(names & namespace.keys())]:
        if not isinstance(value, ModuleType):
            yield value
        elif is_app_module(value.__name__) and value.__name__ not in visited_modules:
            visited_modules.add(value.__name__)
            yield from _iterate_globals(vars(value), names, visited_modules)


def _get_children(item: Any) -> Iterable[object]:
    if isinstance(item, dict | list | tuple | set | frozenset):
        return list(islice(item.values() if isinstance(item, dict) else item, _MAX_ITEMS))
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, staticmethod | classmethod | property):
        return [item.fget if isinstance(item, property) else item.__func__]
    if isinstance(item, type):
        # Decorators such as `before_agent` store the app's function in a LangChain class.
        is_searched = is_app_module(item.__module__) or issubclass(item, AgentMiddleware)
        return [*vars(item).values(), *item.__bases__] if is_searched else ()
    module = type(item).__module__
    is_framework = isinstance(item, Runnable) or module.startswith(FRAMEWORK_PREFIXES)
    if not (is_framework or is_app_module(module) or isinstance(item, SimpleNamespace)):
        return [getattr(item, "__wrapped__", None)]
    slots = [name for base in type(item).__mro__ for name in vars(base).get("__slots__", ())]
    attributes = [getattr(item, name, None) for name in slots if name != "__dict__"]
    return [type(item), *attributes, *getattr(item, "__dict__", {}).values()]
