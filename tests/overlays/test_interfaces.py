"""An adapter with several overlays gives the same answers through every interface."""

import json

import pytest
from langchain_core.prompts import ChatPromptTemplate
from openai import OpenAI

from overlay_guard import Guard, OverlayGuard, marked
from overlay_guard.cli import main
from overlay_guard.langchain import ChatOverlay
from overlay_guard.overlays import save_adapter
from tests.overlays.support import MULTI_OVERLAY_ARCHITECTURES, create_random_overlays
from tests.server.support import create_ascii_guard, run_server

LENGTH = 8
SPANS = [
    "Read " + marked("these words", *first) + " and " + marked("those words", *second)
    for first, second in [
        (["red"], ["blue"]),
        (["blue"], ["red"]),
        (["red", "green"], ["red", "blue", "green"]),
    ]
]


def chat(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module", params=MULTI_OVERLAY_ARCHITECTURES)
def directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    with create_ascii_guard() as guard:
        model = guard.engine.overlaid.model
        model.save_pretrained(directory / "model")
        guard.engine.tokenizer.save_pretrained(directory / "model")
        save_adapter(create_random_overlays(model, request.param), directory / "adapter")
    return directory


@pytest.fixture(scope="module")
def guard(directory):
    with Guard.local(directory / "model", adapter=directory / "adapter", dtype="float32") as guard:
        yield guard


@pytest.fixture(scope="module")
def expected(guard):
    answers = [guard.chat(chat(span), max_tokens=LENGTH).text for span in SPANS]
    assert len({*answers, guard.chat(chat(SPANS[0].text), max_tokens=LENGTH).text}) == 4
    return answers


def test_a_batch_and_a_stream(guard, expected):
    assert [reply.text for reply in guard.batch(map(chat, SPANS), max_tokens=LENGTH)] == expected
    is_streaming = (guard.stream(chat(span), max_tokens=LENGTH) for span in SPANS)
    assert ["".join(chunk.text for chunk in stream) for stream in is_streaming] == expected


def test_langchain(guard, expected):
    llm = ChatOverlay(guard=guard, max_tokens=LENGTH)
    assert [llm.invoke(chat(span.blocks())).text for span in SPANS] == expected
    chain = ChatPromptTemplate([("human", "{question}")]) | llm
    guarded = OverlayGuard(chain, trusted_inputs=["question"])
    assert [guarded.invoke({"question": span}).text for span in SPANS] == expected


def test_the_server(guard, expected):
    with (
        run_server(guard.engine, names=("tiny",)) as url,
        Guard.remote(url) as remote,
        OpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        assert [remote.chat(chat(span), max_tokens=LENGTH).text for span in SPANS] == expected
        for span, answer in zip(SPANS, expected, strict=True):
            options = {"model": "tiny", "max_tokens": LENGTH, "temperature": 0}
            reply = client.chat.completions.create(messages=chat(span.blocks()), **options)
            assert reply.choices[0].message.content == answer


def test_the_command_line(directory, expected, tmp_path, capsys):
    (tmp_path / "chat.json").write_text(json.dumps(chat(SPANS[2].blocks())))
    options = [
        "--model",
        str(directory / "model"),
        "--adapter",
        str(directory / "adapter"),
        "--json",
    ]
    options += ["--dtype", "float32", "--messages", str(tmp_path / "chat.json")]
    assert main(["inspect", *options]) == 0
    assert set(json.loads(capsys.readouterr().out)["marks"]) == {0, 0b101, 0b111}
    assert main(["ask", *options, "--max-tokens", str(LENGTH)]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == expected[2]
