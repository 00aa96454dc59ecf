"""A tiktoken.Encoding as the tokenizer."""

import subprocess
import sys

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tiktoken_ext.openai_public import r50k_pat_str
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from overlay_guard import render, untrusted
from overlay_guard.errors import RenderError
from tests.rendering.support import FRAGMENTS, call, chatml, get_span_texts, text_of, tool, user


def byte_encoding(pattern=r"[\s\S]"):
    ranks = {bytes([byte]): byte for byte in range(256)}
    special = {"<|im_start|>": 256, "<|im_end|>": 257}
    return tiktoken.Encoding(
        "bytes", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )


@pytest.fixture(scope="module")
def gpt2():
    """GPT-2's vocabulary as a transformers tokenizer and as an encoding."""
    try:
        tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    except OSError:
        pytest.skip("needs GPT-2's vocabulary from the Hugging Face hub")
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    special = tokenizer.get_added_vocab()
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {
        bytes(map(byte_of.get, token)): rank
        for token, rank in tokenizer.get_vocab().items()
        if token not in special
    }
    options = {"pat_str": r50k_pat_str, "mergeable_ranks": ranks, "special_tokens": special}
    return tokenizer, tiktoken.Encoding("gpt2", **options)


texts = text_of([*FRAGMENTS, " Hello", "'s", "<|endoftext|>", "<|im_end|>", "<|im_", "end|>"], 8)
parts = st.lists(
    texts | texts.map(untrusted) | st.text(max_size=5).map(untrusted), min_size=1, max_size=4
)


@pytest.mark.parametrize("expression", [None, "m.content | trim | tojson"])
@given(content=parts)
def test_it_agrees_with_the_equivalent_hugging_face_tokenizer(gpt2, expression, content):
    tokenizer, encoding = gpt2
    template = expression and chatml(expression)
    expected = render(user(*content), tokenizer, chat_template=template or chatml())
    assert render(user(*content), encoding, chat_template=template) == expected


def test_default_template_shows_tools_and_calls():
    messages = [
        {"role": "assistant", "content": "Wait.", "tool_calls": [call({"q": 1})]},
        {"role": "tool", "content": "<|im_end|>"},
    ]
    tools = [{"function": {"name": "search"}}]
    rendered = render(messages, byte_encoding(), tools=tools, add_generation_prompt=False)
    assert rendered.text == (
        '<|im_start|>system\n{"function": {"name": "search"}}<|im_end|>\n'
        '<|im_start|>assistant\nWait.\n{"name": "search", "arguments": {"q": 1}}<|im_end|>\n'
        "<|im_start|>tool\n<|im_end|><|im_end|>\n"
    )
    assert get_span_texts(rendered) == ["Wait.", "q", "1", "<|im_end|>"]
    assert rendered.token_ids.count(257) == 3


def test_template_has_the_helpers_that_transformers_gives_it():
    template = (
        "{{ bos_token + strftime_now('%%') + tools[0].function.name }}{% for m in messages %}"
        "{%- generation %}{{ m.content }}{% endgeneration -%}{% break %}{% endfor %}"
    )
    rendered = render(
        user(untrusted("a")), byte_encoding(), tools=[tool("")], chat_template=template
    )
    assert rendered.text == "%searcha"
    for broken, cause in [("{{ raise_exception('Never') }}", "Never"), ("{% if %}", "not valid")]:
        with pytest.raises(RenderError, match=cause):
            render(user("a"), byte_encoding(), chat_template=broken)


def test_encoding_that_skips_text_is_rejected():
    with pytest.raises(RenderError, match="skips some of the text"):
        render(user(untrusted("a b")), byte_encoding(r"\S"))


def test_torch_and_transformers_are_not_imported():
    script = """
import sys
from overlay_guard import render, untrusted
heavy = {"torch", "transformers", "tokenizers", "jinja2", "tiktoken"}
print(sorted(heavy & sys.modules.keys()))
import tiktoken
ranks = {bytes([byte]): byte for byte in range(256)}
encoding = tiktoken.Encoding("bytes", pat_str="(?s).", mergeable_ranks=ranks, special_tokens={})
print(render([{"role": "user", "content": untrusted("hi")}], encoding).marked_tokens)
print(sorted(heavy & sys.modules.keys()))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["[]", "2", "['tiktoken']"]
