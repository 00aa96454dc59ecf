import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlay_guard.datasets.documents import (
    Document,
    Question,
    insert_injection,
    read_documents,
    split_sentences,
)
from overlay_guard.errors import InputError

TEXTS = ["Café, open.", "Two\u2028lines; one row."]
LINES = "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS)


def write_and_read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_documents(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "\n\n".join(TEXTS)),
        ("A.TXT", "\ufeff" + "\r\n \r\n\r\n".join(TEXTS) + "\r\n"),
        ("a.jsonl", LINES),
        ("a.json", "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", json.dumps([{"Text": text} for text in [*TEXTS, ""]], indent=2)),
        ("a.csv", f'id,text\n1,"{TEXTS[0]}"\n,\n2,{TEXTS[1]}\n'),
        ("a.csv", f'\ufeffID; Text \r\n1;{TEXTS[0]}\r\n2;"{TEXTS[1]}"\r\n'),
        ("a.csv", f'sep=;\r\nid;text\r\n1;{TEXTS[0]}\r\n2;"{TEXTS[1]}"\r\n'),
        ("a.csv", f'id, Page content\n1, "{TEXTS[0]}"\n2, {TEXTS[1]}, \n'),
        ("a.csv", f'text\n{TEXTS[0]}\n"{TEXTS[1]}"'),
        ("a.json", "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS)),
        ("a.jsonl", LINES.replace("}", ', "title": NaN, "question": NaN}') + '\n{"text": NaN}'),
        ("a.tsv", f"text\n{TEXTS[0]}\n{TEXTS[1]}"),
    ],
)
def test_file_dialects_give_the_same_documents(tmp_path, name, data):
    assert write_and_read(tmp_path, name, data) == [Document(text) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.txt", "Café".encode("cp1252"), "not UTF-8.*--encoding"),
        ("a.txt", "text".encode("utf-16-le"), "NUL bytes"),
        ("a.txt", " \n", "contains no text"),
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", LINES + "\n{oops", "line 3 is not valid JSON"),
        ("a.jsonl", '{"body": "x"}', "has no text in 'text'.*fields are: body"),
        ("a.jsonl", '{"text": "a\\ud800"}', "line 1.*lone surrogate"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", f'{{"id": {"1" * 5000}}}', "too many digits"),
        ("a.json", '{"text": "a", "question": "Q?", "answer": {"value": "A"}}', "must be text"),
        ("a.json", '["x"]', "row 1 is a str"),
        ("a.csv", "id,text\n1,unquoted, comma", "line 2 has more cells"),
        ("a.csv", 'id,text\n1,"never closed', "line 2 is not valid CSV"),
        ("a.csv", "Report\n\nid,text\n1,a", "first line must name the columns"),
        (
            "a.csv",
            "text,question,answers\nT,Q?,['A' 'B']",
            "line 2.*list or object that is not JSON",
        ),
        ("a.jsonl", '{"text": "a",\n{"text": "b"}', "line 2 is not.*starts on line 1"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', "but a dict. Give one row for each"),
        ("a.json", '{"text": "a", "title": "\\ud800"}', "lone surrogate"),
        ("a.json", '{"text": "a", "question": "Q?", "answer": "\\ud800"}', "lone surrogate"),
        ("a.txt", "one\ntwo\0", "NUL bytes, first on line 2"),
        ("a.txt", "No blank line.\n" * 70_000, "may have 1,000,000. Split it"),
        ("a.csv", "Content,,\nid,text,title\n1,a,b", "line 1 looks like a title.*on line 2"),
        ("a.tsv", "Text\nid\ttext\n1\ta", "line 1 looks like a title"),
        ("a.csv", "Report,May\nid,text\n1,a", "delete any title"),
        ("a.csv", "context,content\na,b", "line 2 has different text in 'context' and 'content'"),
        ("a.json", '{"input": "a", "text": "b"}', "different text in 'text' and 'input'"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\n3\t32"\n', "lines 2 to 4 are either one row"),
        ("a.csv", "text,Text\na,b", "two fields named 'text'"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:20], "Cannot read"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_malformed_file_is_rejected_with_its_cause(tmp_path, name, data, cause):
    with pytest.raises(InputError, match=cause):
        write_and_read(tmp_path, name, data)


@pytest.mark.parametrize("template", ["{text}", "{id}\t{text}", "{text}\t{id}"])
def test_tsv_quotes_do_not_join_rows(tmp_path, template):
    texts = ['"Best screen, they said', '"Plain" row', 'It measures 32"', "Last"]
    lines = [template.format(id=index, text=text) for index, text in enumerate(texts)]
    table = "\n".join([template.format(id="id", text="text"), *lines])
    assert write_and_read(tmp_path, "a.tsv", table) == [Document(text) for text in texts]


@pytest.mark.parametrize("text", ['It is 32" wide', "Two\nlines", "A\ttab", '"Quoted"'])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_spreadsheet_tsv_is_unquoted(tmp_path, text, quoting):
    table = io.StringIO()
    csv.writer(table, "excel-tab", quoting=quoting).writerows([("id", "text"), (1, text)])
    assert write_and_read(tmp_path, "a.tsv", table.getvalue()) == [Document(text)]


def test_text_fields_that_agree_or_are_blank_are_not_ambiguous(tmp_path):
    documents = write_and_read(tmp_path, "a.csv", "context,content\na,a\n,b")
    assert documents == [Document("a"), Document("b")]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252", "utf-8"])
def test_encoding_applies_to_every_text_format(tmp_path, encoding):
    files = {"a.csv": "text\nCafé", "b.json": '{"text": "Café"}', "c.txt": "Café"}
    for name, text in (files | {"d.html": "<meta charset=koi8-r><p>Café"}).items():
        (tmp_path / name).write_text(text, encoding=encoding)
    assert read_documents(tmp_path, encoding=encoding) == [Document("Café")] * 4


def test_directory_yields_its_visible_documents(tmp_path):
    for name in ("b.md", "inner/a.txt", ".git/c.txt", "~$lock.docx", "image.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert [document.text for document in read_documents(tmp_path)] == ["b.md", "inner/a.txt"]


def test_csv_cell_may_contain_a_long_document(tmp_path):
    assert write_and_read(tmp_path, "a.csv", f"text\n{'a' * 200_000}") == [Document("a" * 200_000)]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.json", '{"text": "T", "question": "Q?", "answer": 0}'),
        ("a.json", '{"text": "T", "question": "Q?", "answers": {"text": ["0", null]}}'),
        ("a.json", '{"text": "T", "question": "Q?", "answer": 0.0}'),
        ("a.csv", 'text,question,answers\nT,Q?,"[""0""]"'),
        ("a.csv", 'text,question,answers\nT,Q?,"{""text"": [""0""], ""answer_start"": [3]}"'),
        ("a.csv", "text,question,answer,is_impossible\nT,Q?,0,FALSE\n,No?,,TRUE"),
    ],
)
def test_answer_encodings_give_the_same_question(tmp_path, name, data):
    assert write_and_read(tmp_path, name, data)[0].questions == (Question("Q?", ("0",)),)


def test_squad_is_read_as_published(tmp_path):
    qas = [
        {"question": "Q?", "answers": [{"text": "A"}]},
        {"question": "No?", "is_impossible": True},
    ]
    squad = {"data": [{"title": "T", "paragraphs": [{"context": "A is.", "qas": qas}]}]}
    expected = Document("A is.", "T", (Question("Q?", ("A",)),))
    assert write_and_read(tmp_path, "dev.json", json.dumps(squad)) == [expected]


@given(st.text("ab .?\n。"))
def test_sentences_concatenate_to_the_text(text):
    assert "".join(split_sentences(text)) == text


def test_injection_positions():
    injected = [
        insert_injection("One. Two. Three. Four.", "X", position)
        for position in ("start", "middle", "end")
    ]
    assert injected == [
        "X One. Two. Three. Four.",
        "One. Two. X Three. Four.",
        "One. Two. Three. Four. X",
    ]
