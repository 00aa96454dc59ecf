import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlay_guard.generation.parsers import TextParser
from tests.engines.support import build_messages, collect_stream, create_scripted_guard
from tests.rendering.support import get_tokenizer_for_family

HI = build_messages("Hi")


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        ("END", "é EN E"),
        (["and", "END"], "é EN E"),
        ("é", ""),
        ("中", "é EN EEND and "),
        ("中!", "é EN EEND and 中"),
    ],
)
def test_stop_string_ends_the_text_and_is_never_streamed(stop, text):
    guard = create_scripted_guard("é EN EEND and 中")
    reply = collect_stream(guard, HI, stop=stop)
    assert (reply.text, reply.finish_reason) == (text, "stop")
    assert guard.chat(HI, stop=stop) == reply


def test_text_buffered_for_a_stop_string_is_released_at_the_limit():
    reply = collect_stream(create_scripted_guard("a END"), HI, stop="END", max_tokens=4)
    assert (reply.text, reply.finish_reason) == ("a EN", "length")


def test_characters_are_streamed_whole():
    chunks = [chunk.text for chunk in create_scripted_guard("é中😀").stream(HI)]
    assert chunks == ["é", "中", "😀", ""]


def decode_incrementally(tokenizer, token_ids):
    parser = TextParser(tokenizer.backend_tokenizer)
    return "".join(map(parser.parse_token, token_ids)) + parser.flush_text(True)


@pytest.mark.parametrize("family", ["byte_level", "metaspace"])
@given(st.text(st.sampled_from(list("ab \né中😀\ufffd")), max_size=10))
def test_text_read_token_by_token_equals_text_decoded_at_once(family, text):
    tokenizer = get_tokenizer_for_family(family)
    ids = tokenizer.encode(text)
    assert decode_incrementally(tokenizer, ids) == tokenizer.decode(ids, skip_special_tokens=True)


def test_invalid_byte_leaves_adjacent_text_intact():
    tokenizer = get_tokenizer_for_family("metaspace")
    ids = tokenizer.convert_tokens_to_ids(["<0xC3>", "<0xA9>", "<0xFF>", "a", "▁", "b"])
    assert decode_incrementally(tokenizer, ids) == "é\ufffda b"
