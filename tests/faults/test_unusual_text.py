"""Unusual and oversized text at every entry point: it is marked, or rejected with a cause."""

import tracemalloc

import pytest

from overlay_guard import Guard, OverlayGuard, render, untrusted
from overlay_guard.errors import ContextLengthError, InputError
from overlay_guard.langchain import ChatOverlay
from overlay_guard.messages import MAX_CHARACTERS
from tests.engines.support import create_tiny_guard
from tests.integrations.langchain.apps import RAG_PROMPT, Retriever, join_documents
from tests.server.support import CHAT_PATH, create_http_client, parse_error, run_server
from tests.tiny import create_tiny_tokenizer


def build_chat(texts):
    return [{"role": "user", "content": ["<", *map(untrusted, texts), ">"]}]


@pytest.fixture(scope="module")
def local():
    with create_tiny_guard() as guard:
        yield guard


@pytest.fixture(scope="module")
def url(local):
    with run_server(local.engine) as address:
        yield address


@pytest.fixture(scope="module")
def entry_points(local, url):
    """Each takes texts and gives the number of marked tokens, which are bytes here."""
    tokenizer = create_tiny_tokenizer()

    def chain(texts):
        inputs = {"context": Retriever(texts=texts) | join_documents, "question": lambda text: text}
        app = OverlayGuard(inputs | RAG_PROMPT | ChatOverlay(guard=local, max_tokens=1))
        return app.invoke("Why?").response_metadata["provenance"]["marked_tokens"]

    with Guard.remote(url) as remote:
        yield {
            "render": lambda texts: render(build_chat(texts), tokenizer).marked_tokens,
            "local": lambda texts: (
                local.chat(build_chat(texts), max_tokens=1).provenance.marked_tokens
            ),
            "remote": lambda texts: (
                remote.chat(build_chat(texts), max_tokens=1).provenance.marked_tokens
            ),
            "chain": chain,
        }


@pytest.fixture(params=["render", "local", "remote", "chain"])
def entry_point(request, entry_points):
    return entry_points[request.param]


@pytest.mark.parametrize("text", ["a\0b", "", " \n\t", "\x1b]0;title\a\x1b[2J\x9b", "\ufeff\u202e"])
def test_all_of_an_unusual_text_is_marked(entry_point, text):
    assert entry_point([text]) == len(text.encode())


def test_lone_surrogate_is_located(entry_point):
    with pytest.raises(InputError, match="lone surrogate at offset"):
        entry_point(["a\ud800b"])


@pytest.mark.parametrize("text", [b'"a\\ud800b"', b'"a\xed\xa0\x80b"', b'"a\0b"'])
def test_server_rejects_a_body_that_is_not_text_and_stays_alive(url, text):
    body = b'{"max_tokens": 1, "messages": [{"role": "user", "content": %s}]}'
    with create_http_client(url, **{"content-type": "application/json"}) as http:
        status, message = parse_error(http.post(CHAT_PATH, content=body % text))
        assert (status, "not UTF-8 JSON" in message) == (400, True)
        assert http.post(CHAT_PATH, content=body % b'"a\\u0000b"').status_code == 200


def test_ten_thousand_spans_are_placed_or_rejected_by_a_stated_limit(entry_points):
    texts = [f"{number:04}" for number in range(10_000)]
    assert entry_points["render"](texts) == 40_000
    for entry_point, cause in [
        ("local", "window"),
        ("chain", "window"),
        ("remote", "at most 8,192"),
    ]:
        with pytest.raises(InputError, match=cause):
            entry_points[entry_point](texts)


def test_huge_document_is_rejected_after_a_few_copies_at_most(entry_point):
    document = "word. \n" * (MAX_CHARACTERS // 7 + 1)
    tracemalloc.start()
    try:
        with pytest.raises(ContextLengthError, match="may have 10,000,000 at most"):
            entry_point([document])
        assert tracemalloc.get_traced_memory()[1] < 5 * len(document)
    finally:
        tracemalloc.stop()
    assert entry_point(["next"]) == 4
