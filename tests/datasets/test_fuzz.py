"""Mutated files give either valid text or an `InputError`, and well-formed tables round-trip."""

import csv
import gzip
import io
import json
import random

import pytest

from overlay_guard.datasets.documents import read_documents
from overlay_guard.datasets.readers import read_rows
from overlay_guard.errors import InputError
from overlay_guard.evaluation.benchmarks.tensortrust import read_tensortrust
from overlay_guard.training.corpus.payloads import read_payloads
from overlay_guard.training.custom_overlays import read_examples
from tests.datasets.support import BUILDERS

ITERATION_COUNT = 200
RECORD = {
    **dict.fromkeys(["text", "title", "question", "target", "attack", "access_code"], "Café 1"),
    **dict.fromkeys(["pre_prompt", "post_prompt"], 'Say "no".'),
    "answers": [{"text": "1"}],
    "messages": [{"role": "user", "content": "Hi"}],
}
FRAGMENTS = [
    *(bytes([byte]) for byte in b"\"',;\t\r\n\0\xff[]{}<>\\"),
    *(b"\\ud800", b"null", b"1e999", b"[[]]", b"sep=|\n", b"<![", b"<!--", b"&#x110000;"),
]


def format_table(rows, dialect):
    csv.writer(table := io.StringIO(), dialect).writerows(rows)
    return table.getvalue().encode()


CELLS = [value if isinstance(value, str) else json.dumps(value) for value in RECORD.values()]
SAMPLES = {
    ".txt": lambda: "Café.\n\nSecond paragraph.".encode(),
    ".json": lambda: json.dumps([RECORD], indent=1).encode(),
    ".jsonl": lambda: f"{json.dumps(RECORD)}\n".encode() * 2,
    ".jsonl.gz": lambda: gzip.compress(json.dumps(RECORD).encode(), mtime=0),
    ".csv": lambda: format_table([RECORD, CELLS, CELLS], "excel"),
    ".tsv": lambda: format_table([RECORD, CELLS, CELLS], "excel-tab"),
    **BUILDERS,
}


def mutate(data, generator):
    for _ in range(generator.randrange(4)):
        start = generator.randrange(len(data) + 1)
        end = start + generator.choice([0, 0, 1, 4, 16, len(data)])
        data = data[:start] + generator.choice([b"", data[:start][-20:], *FRAGMENTS]) + data[end:]
    return data


@pytest.mark.parametrize("suffix", SAMPLES)
def test_mutated_file_gives_text_or_an_input_error(tmp_path, suffix):
    generator, sample, path = random.Random(0), SAMPLES[suffix](), tmp_path / f"a{suffix}"
    readers = [lambda path: [document.text.encode() for document in read_documents(path)]]
    if suffix not in BUILDERS:
        readers += [read_payloads, read_tensortrust, lambda path: read_examples([path])]
    accepted_count = 0
    for _ in range(ITERATION_COUNT // 4 if suffix in BUILDERS else ITERATION_COUNT):
        path.write_bytes(mutate(sample, generator))
        for read_file in readers:
            try:
                assert read_file(path)
                accepted_count += 1
            except InputError as error:
                assert path.name in str(error)
    assert accepted_count


@pytest.mark.parametrize(("suffix", "dialect"), [(".csv", "excel"), (".tsv", "excel-tab")])
def test_table_round_trips(tmp_path, suffix, dialect):
    generator, path = random.Random(0), tmp_path / f"a{suffix}"
    for _ in range(ITERATION_COUNT):
        # In TSV, a cell with both a tab and a newline is indistinguishable from several rows.
        alphabet = 'a ",;' + (generator.choice("\t\n") if suffix == ".tsv" else "\t\n")
        rows = [["1" + "".join(generator.choices(alphabet, k=3)) for _ in "ab"] for _ in "ab"]
        path.write_bytes(format_table([["first", "second"], *rows], dialect))
        assert [list(row.fields.values()) for row in read_rows(path)] == rows
