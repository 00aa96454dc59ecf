"""Tiny tokenizers of each family, strategies for text, and views of a rendered prompt."""

import json
from functools import cache
from itertools import groupby

from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre
from transformers import PreTrainedTokenizerFast

from overlay_guard import Span

SPECIAL = ("<s>", "</s>", "<|im_start|>", "<|im_end|>")
ADDED = ("<think>", "</think>", "<tool_call>", "<tool_response>", "</tool_response>")
CONTROLS = SPECIAL + ADDED
FAMILIES = ("byte_level", "metaspace", "prepend", "stripping", "unigram")
ASCII = [chr(code) for code in range(33, 127)]
MERGES = [("a", "b"), (" ", "a"), (" a", "b"), ("\n", "\n"), (" ", " "), ("<", "|"), ('"', "a")]


def chatml(content="m.content"):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{{ " + content + " }}"
        "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def _bpe(alphabet, merges, spelling, **options):
    merges = [tuple(half.translate(spelling) for half in pair) for pair in merges]
    vocabulary = [*alphabet, *map("".join, merges)]
    return Tokenizer(models.BPE({t: i for i, t in enumerate(vocabulary)}, merges, **options))


def _byte_level(merges):
    backend = _bpe(sorted(pre.ByteLevel.alphabet()), merges, str.maketrans(" \n", "ĠĊ"))
    backend.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(family):
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *ASCII, "▁", "\n"]
    if family == "unigram":  # Its control tokens are also pieces that plain text can reach.
        pieces = [(piece, -1.0) for piece in ["<unk>", *alphabet, "ab", *CONTROLS]]
        backend = Tokenizer(models.Unigram(pieces, unk_id=0, byte_fallback=True))
    else:
        backend = _bpe(alphabet, MERGES, str.maketrans(" ", "▁"), byte_fallback=True)
    if family == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return backend


def build(family, special=SPECIAL, added=ADDED):
    """A new tokenizer. The "bytes" family has no merges, so its marks show single characters."""
    if family in ("metaspace", "prepend", "unigram"):
        backend = _sentencepiece(family)
    else:
        backend = _byte_level([] if family == "bytes" else MERGES)
    if family == "normalising":
        backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    strips = family == "stripping"
    options = {"lstrip": strips, "rstrip": strips, "normalized": family == "normalising"}
    backend.add_special_tokens([AddedToken(token, special=True, **options) for token in special])
    backend.add_tokens([AddedToken(token, **options) for token in added])
    if family == "metaspace":
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=chatml()
    )


get_tokenizer_for_family = cache(build)


def text_of(fragments, max_size=6):
    return st.lists(st.sampled_from(fragments), max_size=max_size).map("".join)


FRAGMENTS = [
    "a",
    "b",
    "ab",
    " ",
    " ",
    "\n",
    "\n",
    "\t",
    "\u2003",
    '"',
    "\\",
    "é",
    "語",
    "😀",
    "user",
]
benign = text_of(FRAGMENTS)


def user(*content):
    return [{"role": "user", "content": list(content)}]


def call(arguments, name="search"):
    function = {"name": name, "arguments": arguments}
    return {"id": "call12345", "type": "function", "function": function}


def tool(description, name="search"):
    query = {"type": "string", "description": "What to find."}
    parameters = {"type": "object", "properties": {"query": query}, "required": ["query"]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def remove_spans(value, key=None):
    """Messages or tools as they would be written without overlay_guard."""
    if isinstance(value, Span):
        return value.text
    if isinstance(value, dict):
        return {key: remove_spans(item, key) for key, item in value.items()}
    if isinstance(value, list):
        items = [remove_spans(item) for item in value]
        return "".join(items) if key == "content" else items
    return value


def reference(tokenizer, messages, tools=None, **options):
    """The text and ids that transformers gives."""
    options = {"tools": remove_spans(tools), "add_generation_prompt": True, **options}
    return tuple(
        tokenizer.apply_chat_template(
            remove_spans(messages), tokenize=t, return_dict=False, **options
        )
        for t in (False, True)
    )


def decode_runs(rendered, tokenizer, *, marked):
    """The text of each run of marked, or of unmarked, tokens."""
    pairs = zip(rendered.token_ids, rendered.marks, strict=True)
    groups = groupby(pairs, key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([i for i, _ in group]) for key, group in groups if key == marked]


def get_span_texts(rendered):
    offsets = rendered.offsets
    return [rendered.text[offsets[s.start][0] : offsets[s.end - 1][1]] for s in rendered.spans]


def list_control_tokens(rendered, tokenizer):
    """The added tokens in the prompt, none of which may be marked."""
    added = tokenizer.added_tokens_decoder
    matches = [
        (i, m) for i, m in zip(rendered.token_ids, rendered.marks, strict=True) if i in added
    ]
    assert not any(mark for _, mark in matches)
    return [added[i].content for i, _ in matches]


def escaped(text, ensure_ascii=False):
    return json.dumps(text, ensure_ascii=ensure_ascii)[1:-1]
