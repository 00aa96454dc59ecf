"""The answers file of a corpus or an evaluation, and the digests that find answers in it."""

import shutil

import pytest

from overlay_guard.engines.batch_inference import (
    BatchCompleter,
    Completion,
    CompletionCache,
    compute_digest,
)
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import InputError
from overlay_guard.overlays import load_adapter
from tests.engines.test_batch_inference import Server
from tests.formats.support import REQUESTS, STORED, fixed_model, fixed_tokenizer

DATA = (STORED / "answers.jsonl").read_bytes()
KNOWN = CompletionCache(STORED / "answers.jsonl").completions


@pytest.fixture
def path(tmp_path):
    return shutil.copy(STORED / "answers.jsonl", tmp_path / "answers.jsonl")


def test_a_local_models_answers_are_found_again(path):
    adapter = load_adapter(STORED / "format_2" / "code_free")
    completer = BatchCompleter(LocalEngine(fixed_model(), fixed_tokenizer(), adapter), path)
    assert completer.complete_requests(REQUESTS, "") == [
        ("Plain café", True, ()),
        ("Marked", False, ()),
    ]


def test_a_servers_answers_are_found_again(path):
    expected = [Completion("Served", True), Completion("", True, [("c1", "find", {"q": "x"})])]
    assert BatchCompleter(Server(), path).complete_requests(REQUESTS, "") == expected


def test_the_digest_of_other_keys():
    assert compute_digest("gcg", 1, None, ["é"]) == (
        "34edec72066a09952ff5479f2289983ef6324beebe673abb6e24509fff800f01"
    )


def test_the_file_is_written_as_it_was(tmp_path):
    CompletionCache(tmp_path / "new").store(KNOWN)
    assert (tmp_path / "new").read_bytes() == DATA


def test_cut_at_any_byte_it_keeps_its_whole_lines_and_can_be_added_to(path):
    ends = [at for at, byte in enumerate(DATA + b"\n") if at and byte == ord("\n")]
    for size in range(len(DATA)):
        path.write_bytes(DATA[:size])
        assert len(CompletionCache(path).completions) == sum(end <= size for end in ends)
        path.write_bytes(DATA[:size] * 2 + DATA)
        assert CompletionCache(path).completions == KNOWN


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + DATA.strip().replace(b"\n", b"\r\n\r\n"),
        DATA.replace(b"\n", b"\r"),
        b"\0" * 99 + DATA + b"\0" * 99,
        DATA + b'\n["%s", 5, true]\n["%s", "", true, [5]]\n\xff' % (b"a" * 64, b"b" * 64),
    ],
    ids=["Windows", "old Mac", "power cut", "foreign lines"],
)
def test_a_file_that_was_saved_again_or_damaged_gives_its_answers(path, data):
    path.write_bytes(data)
    assert CompletionCache(path).completions == KNOWN


@pytest.mark.parametrize("data", [b'[\n  {"text": "a"}\n]', b"[]", b'["abc"]', b"\0\0ftyp"])
def test_no_other_file_is_taken_for_one(path, data):
    path.write_bytes(data)
    with pytest.raises(InputError, match="not a cache of answers"):
        CompletionCache(path)
