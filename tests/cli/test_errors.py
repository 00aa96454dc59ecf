"""A failing command prints one line and returns a status. Control characters are escaped."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch

from overlay_guard import cli
from overlay_guard.cli import ask, main
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import ModelError
from tests.engines.support import create_scripted_guard
from tests.formats.support import STORED, save_base

ESCAPES = "\x1b]0;title\a\x1b[2J\r\x9b\u202e"


@pytest.fixture
def note(tmp_path, monkeypatch):
    """A file, and a model that answers with escape codes."""
    engine = create_scripted_guard(ESCAPES).engine
    monkeypatch.setattr(LocalEngine, "load", lambda *_: engine)
    monkeypatch.chdir(tmp_path)
    Path("note").write_text(f"A {ESCAPES} note", encoding="utf-8")


@pytest.mark.parametrize(
    "command",
    ["ask Why? note", "ask Why? note --compare", "ask Why? note --json", "inspect Why? note"],
)
def test_escape_codes_in_documents_and_replies_are_escaped(note, capsys, command):
    assert main(command.split()) == 0
    output = capsys.readouterr().out
    assert "]0;title" in output
    assert output.replace("\n", "").isprintable()


def test_non_utf8_file_name_becomes_a_valid_source():
    assert ask._get_source_label(Path(os.fsdecode(b"caf\xe9.txt"))) == "caf\ufffd.txt"


@pytest.mark.parametrize(
    "command",
    [
        [],
        ["ask"],
        ["inspect", "Why?"],
        ["eval", "sep", "--rows=0"],
        ["demo", ESCAPES],
        ["ask", "Why?", "note", "--compair"],
        ["demo", "--chat-template-kwargs", "{"],
        ["demo", "--chat-template-kwargs", "[]"],
        ["adapters", "import", "a.pt", "--base=m", "--out=o", "--set=x", "--overlays", "a"],
    ],
)
def test_usage_error_is_one_line(command, capsys):
    assert main(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()
    assert line.endswith("--help`.")


@pytest.mark.parametrize("allocate", [lambda: bytearray(2**60), lambda: torch.empty(2**58)])
def test_running_out_of_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr(ask.ask_question, "callback", lambda **_: allocate())
    assert main(["ask", "Why?", "note"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in line


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("text", ["", '{"model_type": "llama", "vocab_size": "many"}'])
def test_damaged_model_directory_is_named(tmp_path, capsys, name, text):
    save_base(tmp_path)
    (tmp_path / "base" / name).write_text(text)
    model = [f"--model={tmp_path / 'base'}", f"--adapter={STORED / 'format_2' / 'mlp'}"]
    assert main(["ask", "Why?", __file__, *model]) == 1
    assert f"Cannot load {tmp_path / 'base'}" in capsys.readouterr().err.splitlines()[-1]


def test_model_with_a_missing_weight_is_rejected(tmp_path):
    save_base(tmp_path)
    weights = safetensors.torch.load_file(path := tmp_path / "base" / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    with pytest.raises(ModelError, match=r"lack 1 of the model's weights, such as model\.norm"):
        LocalEngine.load(path.parent, STORED / "format_2" / "mlp")


@pytest.mark.parametrize(("error", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 141)])
def test_interrupt_and_closed_pipe_have_their_own_status(monkeypatch, error, status):
    monkeypatch.setattr(ask.ask_question, "callback", Mock(side_effect=error))
    monkeypatch.setattr(cli, "_discard_stdout", Mock())
    assert main(["ask", "Why?", "note"]) == status


def test_output_that_cannot_be_written_is_one_line(tmp_path):
    code = (
        "import resource, sys; from overlay_guard.cli import ask, main; "
        "ask.ask_question.callback = lambda **_: print('An answer'); "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); sys.exit(main(['ask', 'Why?', 'a']))"
    )
    with (tmp_path / "out").open("w") as output_file:
        result = subprocess.run(
            [sys.executable, "-c", code], stdout=output_file, stderr=subprocess.PIPE
        )
    (line,) = result.stderr.decode().splitlines()
    assert (result.returncode, line.endswith("File too large")) == (1, True)


def test_inspect_marks_a_conversation_as_the_server_would(note, capsys):
    parts = [{"type": "text", "text": "ours"}, {"type": "text", "text": "web"}]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "tool", "content": parts, "trusted": [0]},
    ]
    Path("note").write_text(json.dumps(messages, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert main(["inspect", "--messages", "note"]) == 0
    assert re.search(r"ours\s*⟦\s*web⟧", capsys.readouterr().out)
    Path("note").write_text('[{"role": "bot", "content": "Hi"}]')
    assert main(["inspect", "--messages", "note"]) == 1
    assert "note: messages[0]: the role" in capsys.readouterr().err
