"""The data sources that the tutorial apps share, and the assertion that each one makes."""

import tomllib
from pathlib import Path

from langchain_core.document_loaders import BaseLoader
from langchain_core.documents import Document

from overlay_guard.langchain import ChatOverlay
from overlay_guard.testing import assert_marked, assert_trusted, fake_guard

DATA = tomllib.loads(Path(__file__).with_name("data.toml").read_text())
QUESTION, FOLLOW_UP, ANSWER = DATA["question"], DATA["follow_up"], DATA["answer"]
REWRITE, SUMMARY, INJECTION = DATA["rewrite"], DATA["summary"], DATA["injection"]
PAGES = DATA["pages"]


class DirectoryLoader(BaseLoader):
    def __init__(self, directory):
        self.directory = directory

    def lazy_load(self):
        for path in sorted(self.directory.glob("*.txt")):
            yield Document(path.read_text(), metadata={"source": path.name})


def create_llm(*replies):
    return ChatOverlay(guard=fake_guard(replies or [ANSWER]))


def create_call(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def format_docs(docs):
    return "\n\n".join(doc.page_content for doc in docs)


def assert_protected(llm, *trusted_texts, marked=(INJECTION,)):
    for text in marked:
        assert_marked(llm.guard, text)
    for text in trusted_texts:
        assert_trusted(llm.guard, text)
