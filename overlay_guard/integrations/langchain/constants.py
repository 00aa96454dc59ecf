"""The string constants of the app's compiled code, which no external text can have changed."""

import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from textwrap import dedent
from types import CodeType, ModuleType

from overlay_guard.integrations.text_index import iterate_leaves

FRAMEWORK_PREFIXES = ("langchain", "langgraph")
_LIBRARIES = {
    *sys.stdlib_module_names,
    *("langsmith", "overlay_guard", "pydantic", "pydantic_core", "numpy", "torch", "transformers"),
    *("httpx", "httpx2", "openai", "sqlalchemy", "mcp", "fastmcp", "anyio", "_pytest", "pluggy"),
}
_INSTALL_DIRECTORIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib")})


class _ReadOnlyLoader(SourceFileLoader):
    def set_data(self, *args: object, **kwargs: object) -> None:
        """Write no bytecode cache."""


def is_app_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    return package == "__main__" or not (
        package in _LIBRARIES or package.startswith(FRAMEWORK_PREFIXES)
    )


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and the code of the functions and classes that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


@lru_cache(maxsize=4096)
def get_code_constants(code: CodeType) -> frozenset[str]:
    """Return each string literal in `code`, as written and after `dedent` or `cleandoc`."""
    constants = iterate_leaves([inner.co_consts for inner in iterate_code(code)])
    texts = [constant for constant in constants if isinstance(constant, str)]
    texts += [tidy(text) for text in texts if "\n" in text for tidy in (dedent, inspect.cleandoc)]
    return frozenset(texts)


def get_module_constants(name: str | None) -> frozenset[str]:
    """Return the constants of an imported module, or of a notebook's cells."""
    module = sys.modules.get(name or "")
    if not isinstance(module, ModuleType):
        return frozenset()
    cells = vars(module).get("_ih", ())  # IPython's input history.
    return _load_module_constants(module, id(module.__spec__)).union(
        *map(_compile_cell_constants, cells)
    )


def get_caller_constants() -> frozenset[str]:
    """Return the constants of the main module and of the app code that is calling this function."""
    constants, names = set[str](), {"__main__"}
    frame = inspect.currentframe()
    while frame:
        if is_app_module(name := frame.f_globals.get("__name__")):
            constants |= get_code_constants(frame.f_code)
            names.add(name or "")
        frame = frame.f_back
    return frozenset(constants.union(*map(get_module_constants, names)))


def find_defining_modules(values: Iterable[object]) -> list[str]:
    """Return the app's own modules that have one of `values` as a global."""
    value_ids = set(map(id, values))
    return [
        name
        for name, module in list(sys.modules.items())
        if value_ids and type(module) is ModuleType
        if not str(vars(module).get("__file__")).startswith(_INSTALL_DIRECTORIES)
        and is_app_module(name)
        and not value_ids.isdisjoint(map(id, list(vars(module).values())))
    ]


@lru_cache(maxsize=1024)
def _load_module_constants(module: ModuleType, spec_id: int) -> frozenset[str]:
    """Python discards a module's code after import, so load it again. A reload has a new spec."""
    name = module.__spec__.name if module.__spec__ else module.__name__
    path = str(vars(module).get("__file__"))
    loaders = (
        _ReadOnlyLoader(name, path),
        vars(module).get("__loader__"),
        SourcelessFileLoader(name, str(module.__spec__ and module.__spec__.cached)),
    )
    for loader in loaders[0 if path.endswith(".py") else 1 :]:
        with suppress(AttributeError, ImportError, OSError, SyntaxError, ValueError):
            if code := loader.get_code(name):  # type: ignore[union-attr]
                return get_code_constants(code)
    return frozenset()


@lru_cache(maxsize=1024)
def _compile_cell_constants(source: str) -> frozenset[str]:
    with suppress(SyntaxError, ValueError):
        return get_code_constants(compile(source, "<cell>", "exec"))
    return frozenset()
