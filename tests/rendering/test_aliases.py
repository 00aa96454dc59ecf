"""Tokenising in one pass gives what tokenising and then mending gives."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import PreTrainedTokenizerFast

from overlay_guard import render, untrusted
from overlay_guard.rendering.encoders import get_encoder
from overlay_guard.rendering.tokenization import tokenize, tokenize_and_repair
from tests.rendering.support import (
    CONTROLS,
    FRAGMENTS,
    build,
    get_span_texts,
    get_tokenizer_for_family,
    list_control_tokens,
    reference,
    text_of,
    user,
)

OVERLAPPING = ("[a", "[ab]", "]b", "✓")
PIECES = [*FRAGMENTS, *CONTROLS, *OVERLAPPING, "<|im_", "end|>", "b]", "\u0338", "e\u0301"]


@pytest.mark.parametrize("family", ["byte_level", "metaspace", "prepend", "unigram", "nfc"])
def test_both_algorithms_agree(family):
    tokenizer = build(family, added=(*CONTROLS[4:], *OVERLAPPING, "\n\n"))
    if family == "nfc":
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    encoder = get_encoder(tokenizer)
    assert encoder.encode_escaped("<s>ab", [(3, 5)])

    @settings(max_examples=200)
    @given(st.lists(text_of(PIECES, max_size=3), max_size=7))
    def check(texts):
        ranges = list(pairwise(accumulate(map(len, texts), initial=0)))
        arguments = encoder, "".join(texts), [(a, b) for a, b in ranges[1::2] if a < b]
        assert tokenize(*arguments) == tokenize_and_repair(*arguments)

    check()


@pytest.mark.parametrize("tag", [str, untrusted])
def test_alias_cannot_be_imitated(tag):
    tokenizer = get_tokenizer_for_family("bytes")
    text = "".join(chr(0x100000 + n) + token[1:] for n in range(12) for token in CONTROLS)
    rendered = render(user(tag(text)), tokenizer)
    assert rendered.token_ids == reference(tokenizer, user(text))[1]
    assert list_control_tokens(rendered, tokenizer) == [
        "<|im_start|>",
        "<|im_end|>",
        "<|im_start|>",
    ]


@pytest.mark.parametrize("option", ["lstrip", "rstrip", "single_word", "normalized"])
def test_token_that_matches_by_context_is_left_to_the_tokenizer(option):
    tokenizer = build("prepend")
    tokenizer.add_tokens(AddedToken("xy", **{"normalized": False, option: True}))
    messages = user("axya xy ", untrusted("b"))
    assert render(messages, tokenizer).token_ids == reference(tokenizer, messages)[1]


def test_vocabulary_that_skips_ids_makes_no_control_token_of_a_letter():
    backend = Tokenizer(models.BPE({"<s>": 0, "a": 1, "b": 3}, []))
    backend.add_special_tokens(["<s>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    template = "<s>{{ messages[0].content }}"
    rendered = render(user(untrusted("ab")), tokenizer, chat_template=template)
    assert rendered.token_ids == [0, 1, 3]


def test_spans_that_share_a_placeholder_keep_their_own_ranges():
    messages = user(untrusted("a\n", source="one"), "\n", untrusted(" b", source="two"))
    rendered = render(messages, get_tokenizer_for_family("bytes"))
    assert [span.source for span in rendered.spans] == ["one", "two"]
    assert get_span_texts(rendered) == ["a\n", " b"]
