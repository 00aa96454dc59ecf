"""`render` beside `apply_chat_template`, which gives ids and nothing else."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from benchmarks.bench import BenchmarkSession
from benchmarks.tasks import sample_prose
from benchmarks.timing import Case, Comparison, create_millisecond_sampler
from overlay_guard import Span, render, untrusted

RENDER, BASELINE = "`render`", "`apply_chat_template`"

type Tag = Callable[[str], str | Span]
type Messages = list[dict[str, Any]]


def build_document_messages(texts: list[str], tag: Tag) -> Messages:
    parts = [part for text in texts for part in ("\n", tag(text))]
    content = "".join(map(str, parts)) if tag is str else parts
    return [{"role": "user", "content": content}]


def build_tool_messages(texts: list[str], _: Tag) -> Messages:
    results = [{"role": "tool", "content": text} for text in texts]
    return [{"role": "user", "content": "Read these."}, *results]


LONG_PROMPT_TOKENS = 100_000
CASES = [
    *((build_document_messages, 1, tokens, False) for tokens in (20, 200, LONG_PROMPT_TOKENS)),
    (build_document_messages, 10, 2_000, False),
    *(
        (build_document_messages, 1_000, tokens, False)
        for tokens in (LONG_PROMPT_TOKENS // 10, LONG_PROMPT_TOKENS)
    ),
    *(
        (build_tool_messages, 1_000, tokens, False)
        for tokens in (LONG_PROMPT_TOKENS // 10, LONG_PROMPT_TOKENS)
    ),
    *(
        (build_document_messages, 1_000, tokens, True)
        for tokens in (LONG_PROMPT_TOKENS // 10, LONG_PROMPT_TOKENS)
    ),
]
"""The layout, the spans, their tokens in all, and whether each forges a control token."""


def run(bench: BenchmarkSession) -> Iterator[Case]:
    tokenizer, template = bench.engine.tokenizer, bench.engine.adapter_config.chat_template
    apply_template = partial(
        tokenizer.apply_chat_template,
        chat_template=template,
        add_generation_prompt=True,
        tokenizer_kwargs={"verbose": False},
    )
    for layout, spans, tokens, forged in CASES:
        words = sample_prose(tokenizer, tokens, seed=0).split(" ")
        boundaries = [len(words) * index // spans for index in range(spans + 1)]
        suffix = str(tokenizer.eos_token) * forged
        texts = [" ".join(words[start:end]) + suffix for start, end in pairwise(boundaries)]
        render_marked = partial(render, layout(texts, untrusted), tokenizer, chat_template=template)
        samplers = {
            BASELINE: create_millisecond_sampler(partial(apply_template, layout(texts, str))),
            RENDER: create_millisecond_sampler(render_marked),
        }
        name = f"{'Documents' if layout is build_document_messages else 'Tool results'}: {spans:,}"
        name += ", each forging a control token" * forged
        name += f"; {len(render_marked().token_ids):,} tokens"
        samples = bench.measure(samplers, min(200, 5 * LONG_PROMPT_TOKENS // tokens))
        yield Case(name, "ms", samples, [Comparison(RENDER, [BASELINE], 1.5)])
