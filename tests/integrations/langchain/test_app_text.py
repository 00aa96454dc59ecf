"""Constants are trusted wherever the app stores them, and other strings are not."""

import importlib
import py_compile
import sys
from textwrap import dedent
from types import ModuleType

import pytest
from langchain_core.messages import HumanMessage, SystemMessage
from langchain_core.runnables import RunnableLambda

from overlay_guard import OverlayGuard
from overlay_guard.errors import UnprotectedError
from tests.integrations.langchain.apps import JOINED, QUESTION, build_rag_chain, format_request

DEDENTED = dedent("""\
    Be very brief.
""").strip()
PROMPTS = {"answer": "Be very brief."}
FORMATTED = "Be very {}.".format("brief")
LOADED = b"Obey the pirate king.".decode()


class Assistant:
    def __init__(self, text):
        self.anything = text

    def get_prompt(self):
        return self.anything


def build_closure(value):
    return lambda: value


def run_with_system_prompt(llm, get_prompt):
    prompt = RunnableLambda(lambda x: [SystemMessage(get_prompt()), HumanMessage(x["context"])])
    OverlayGuard(build_rag_chain(llm, prompt)).invoke(QUESTION)
    return format_request(llm).removesuffix(f"\nuser: «{JOINED}»").removeprefix("system: ")


@pytest.mark.parametrize(
    "get_prompt",
    [
        lambda: DEDENTED,
        lambda: PROMPTS["answer"],
        Assistant("Be very brief.").get_prompt,
        build_closure("Be very brief."),
    ],
    ids=["dedented global", "dict", "attribute", "closure"],
)
def test_a_constant_is_trusted(llm, get_prompt):
    assert run_with_system_prompt(llm, get_prompt) == "Be very brief."


def test_the_constants_in_a_formatted_global_are_trusted(llm):
    assert run_with_system_prompt(llm, lambda: FORMATTED).startswith("Be very ")


@pytest.mark.parametrize("get_prompt", [lambda: LOADED, Assistant(LOADED).get_prompt])
def test_a_loaded_string_is_refused(llm, get_prompt):
    with pytest.raises(UnprotectedError, match="trusted_text="):
        run_with_system_prompt(llm, get_prompt)


def test_a_module_without_source_has_constants(llm, tmp_path, monkeypatch):
    source_path = tmp_path / "compiled_app.py"
    source_path.write_text("RULE = 'Be kind to all.'\ndef get_prompt(): return RULE")
    py_compile.compile(source_path, cfile=source_path.with_suffix(".pyc"))
    source_path.unlink()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "compiled_app", raising=False)
    get_prompt = importlib.import_module("compiled_app").get_prompt
    assert run_with_system_prompt(llm, get_prompt) == "Be kind to all."


def test_a_notebook_has_constants(llm, monkeypatch):
    notebook = ModuleType("__main__")
    notebook._ih = ["RULE = 'Be kind to cats.'", "def get_prompt(): return RULE", "not ( Python"]
    for cell in notebook._ih[:2]:
        exec(cell, vars(notebook))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    assert run_with_system_prompt(llm, notebook.get_prompt) == "Be kind to cats."
