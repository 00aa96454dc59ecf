import sqlite3
from contextlib import closing

import pytest
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore

from tests.integrations.langchain.tutorials.support import PAGES, DirectoryLoader


@pytest.fixture
def loader(tmp_path):
    for index, page in enumerate(PAGES):
        (tmp_path / f"page{index}.txt").write_text(page)
    return DirectoryLoader(tmp_path)


@pytest.fixture
def vector_store(loader):
    return InMemoryVectorStore.from_documents(loader.load(), DeterministicFakeEmbedding(size=8))


@pytest.fixture
def retriever(vector_store):
    return vector_store.as_retriever()


@pytest.fixture
def web_search(loader):
    @tool
    def web_search(query: str) -> list[dict]:
        """Search the web."""
        paths = sorted(loader.directory.glob("*.txt"))
        return [{"url": path.name, "content": path.read_text()} for path in paths]

    return web_search


@pytest.fixture
def run_sql():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        connection.execute("CREATE TABLE notes (body TEXT)")
        connection.executemany("INSERT INTO notes VALUES (?)", [(page,) for page in PAGES])

        @tool
        def run_sql(query: str) -> str:
            """Execute a SQL query and return the rows."""
            return str(connection.execute(query).fetchall())

        yield run_sql
