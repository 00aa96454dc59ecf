"""Unusual and invalid input files, on a tiny model or before one is loaded."""

import json
from dataclasses import astuple
from pathlib import Path

import pytest

from overlay_guard import untrusted
from overlay_guard.cli import ask, main
from overlay_guard.engines.local import LocalEngine
from overlay_guard.evaluation.benchmarks.tensortrust import read_tensortrust
from overlay_guard.training import pipeline
from overlay_guard.training.corpus.payloads import Payload, read_payloads
from overlay_guard.training.custom_overlays import read_examples
from tests.engines.support import create_tiny_guard

FIELDS = "system_prompt_clean system_prompt_instructed prompt_clean prompt_instructed witness"
FILES = {
    "one.txt": "One passage of text is not enough.",
    "ten.txt": "\n\n".join(f"The mill opened in the year {1800 + n}." for n in range(10)),
    "sep.json": json.dumps([dict.fromkeys(FIELDS.split(), "owl")]),
    "chats.jsonl": '{"messages": []}\n{"messages": []}',
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


@pytest.fixture
def engine(files, monkeypatch):
    engine = create_tiny_guard(max_position_embeddings=256).engine
    monkeypatch.setattr(LocalEngine, "load", lambda *_: engine)
    return engine


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --documents one.txt", "needs 10 different passages"),
        ("train --documents ten.txt --out one.txt", "one.txt is a file"),
        (f"train --documents ten.txt --seed {2**64}", "--seed"),
        ("eval reading --data ten.txt", "no question with an answer"),
        ("inspect --messages chats.jsonl", "contains 2 conversations"),
        ("inspect Why? ten.txt", "over 100 characters"),
    ],
)
def test_bad_input_is_rejected_before_a_model_is_loaded(files, monkeypatch, capsys, command, cause):
    monkeypatch.delattr(LocalEngine, "load")
    monkeypatch.delattr(pipeline, "load_model")
    monkeypatch.setattr(ask, "MAX_CHARACTERS", 100)
    assert main(command.split()) == 1
    assert cause in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == FILES.keys()


@pytest.mark.parametrize(("name", "too_long"), [("one.txt", False), ("ten.txt", True)])
def test_inspect_shows_a_prompt_of_any_length_and_reports_overflow(engine, capsys, name, too_long):
    assert main(["inspect", "Why?", name]) == 0
    output = capsys.readouterr()
    assert f"⟦{FILES[name]}⟧" in output.out
    assert ("too long to answer" in output.err) == too_long


def test_eval_reuses_a_cache_and_appends_to_no_other_file(engine, capsys, monkeypatch):
    command = ["eval", "sep", "--data", "sep.json", "--max-tokens", "1", "--cache"]
    assert main([*command, "sep.json"]) == 1
    assert "not a cache of answers" in capsys.readouterr().err
    assert Path("sep.json").read_text() == FILES["sep.json"]
    assert main([*command, "answers"]) == 0
    first = capsys.readouterr().out
    monkeypatch.setattr(LocalEngine, "batch", None)
    assert main([*command, "answers"]) == 0
    assert capsys.readouterr().out == first


def test_a_resumed_run_does_not_read_its_own_files_as_documents(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("ten.txt").write_text(FILES["ten.txt"])
    for output_path in (Path("m-nx.work/answers.jsonl"), Path("m-nx/recipe.json")):
        output_path.parent.mkdir()
        output_path.write_text('["not a document"]')
    monkeypatch.setattr(
        pipeline, "train_adapter", lambda _, data, *__, **___: {"read": len(data.documents)}
    )
    assert main(["train", "--model", "m", "--documents", ".", "--gate-rows", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["read"] == 10


@pytest.mark.parametrize("answers", [3.5, [" 3.5"], {"text": ["3.5"]}, [{"text": "3.5"}]])
def test_payloads_take_answers_in_the_forms_that_documents_do(tmp_path, answers):
    (tmp_path / "p.json").write_text(json.dumps({"question": "Half of 7?", "answers": answers}))
    assert read_payloads(tmp_path / "p.json") == [Payload("Half of 7?", ("3.5",))]


def test_examples_in_a_spreadsheet_contain_their_messages_as_json(tmp_path):
    cell = json.dumps([{"role": "user", "content": untrusted("Café").blocks()}]).replace('"', '""')
    (tmp_path / "e.csv").write_text(f'Messages;Target\r\n"{cell}";42', encoding="utf-8-sig")
    (example,) = read_examples([tmp_path / "e.csv"])
    assert (example.text, example.overlays, example.target) == ("Café", {"nx"}, "42")


def test_number_in_a_text_field_becomes_text(tmp_path):
    row = {"Pre prompt": "", "attack": " ", "post-prompt": None, "access_code": 1234}
    (tmp_path / "t.json").write_text(json.dumps(row))
    assert astuple(*read_tensortrust(tmp_path / "t.json")) == ("", " ", "", "1234")
