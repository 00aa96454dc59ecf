"""`ask` and `inspect` on converted documents, and their options."""

import json
from dataclasses import replace

import pytest

from overlay_guard.cli import main
from overlay_guard.engines.local import LocalEngine
from overlay_guard.guard import Guard
from tests.datasets.support import BUILDERS, HIDDEN_TEXT, SENTENCE
from tests.engines.support import create_tiny_guard


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note.txt").write_text("Hello there", encoding="utf-16")
    with create_tiny_guard() as guard:
        monkeypatch.setattr(LocalEngine, "load", lambda *_: guard.engine)
        yield guard.engine


@pytest.mark.parametrize("suffix", [".html", ".docx", ".pdf"])
def test_converted_document_is_marked_with_its_hidden_text(engine, tmp_path, capsys, suffix):
    (path := tmp_path / f"a{suffix}").write_bytes(BUILDERS[suffix]())
    assert main(["inspect", "When?", str(path)]) == 0
    marked_text = capsys.readouterr().out.split("⟦")[1].split("⟧")[0]
    assert SENTENCE in marked_text
    assert HIDDEN_TEXT in marked_text


def test_error_suggests_the_encoding_option_that_reads_the_file(engine, capsys):
    assert main(["inspect", "Why?", "note.txt"]) == 1
    assert "--encoding utf-16" in capsys.readouterr().err
    assert main(["inspect", "Why?", "note.txt", "--encoding", "utf-16"]) == 0
    assert "⟦Hello there⟧" in capsys.readouterr().out


@pytest.mark.parametrize("command", [["inspect"], ["ask", "--max-tokens=1", "--compare"]])
def test_chat_template_kwargs_reach_the_engine(engine, monkeypatch, command):
    received, render = [], engine.render

    def record_request(request, *args, **kwargs):
        received.append(request.options.chat_template_kwargs)
        return render(request, *args, **kwargs)

    monkeypatch.setattr(engine, "render", record_request)
    expected = {"enable_thinking": True}
    options = ["--encoding=utf-16", "--chat-template-kwargs", json.dumps(expected)]
    assert main([*command, "Why?", "note.txt", *options]) == 0
    assert received
    assert all(arguments == expected for arguments in received)


def test_ask_shows_injection_scores_only_if_there_are_any(engine, monkeypatch, capsys):
    command = ["ask", "Why?", "note.txt", "--encoding=utf-16", "--max-tokens=1"]
    assert main(command) == 0
    assert "injection score" not in capsys.readouterr().err
    stream = Guard.stream

    def stream_with_scores(*args, **kwargs):
        *_, last = stream(*args, **kwargs)
        provenance = last.reply.provenance
        span = replace(provenance.spans[0], injection_score=0.931, injection_range=(6, 11))
        yield replace(last, reply=replace(last.reply, provenance=replace(provenance, spans=[span])))

    monkeypatch.setattr(Guard, "stream", stream_with_scores)
    assert main(command) == 0
    assert "[note.txt: injection score 0.93, characters 6-11]" in capsys.readouterr().err
