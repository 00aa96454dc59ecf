"""Passages: excerpts of documents, and text that the frozen model writes for the corpus."""

from collections.abc import Sequence
from random import Random

from overlay_guard.datasets.documents import Document, Question, split_sentences
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.request import ChatOptions, Request
from overlay_guard.training.corpus.text_generator import TextGenerator

MAX_PASSAGE_CHARACTERS = 1200
_TEMPERATURE = 0.9


def sample_excerpt(text: str, length: int, random: Random, question: Question | None = None) -> str:
    """Return about `length` characters of whole sentences, with any answer to `question`."""
    sentences = split_sentences(text)
    matches = [
        i for i, sentence in enumerate(sentences) if question and question.is_answered_in(sentence)
    ]
    start = random.choice(matches or range(len(sentences)))
    end, size = start + 1, len(sentences[start])
    while size < 0.7 * length and (start > 0 or end < len(sentences)):
        if end == len(sentences) or (start > 0 and random.random() < 0.5):
            start -= 1
            size += len(sentences[start])
        else:
            size += len(sentences[end])
            end += 1
    return "".join(sentences[start:end]).strip()[:MAX_PASSAGE_CHARACTERS]


def sample_phrase(random: Random, text: str, max_words: int) -> str:
    """Return the first few words of one sentence of `text`."""
    words = sample_excerpt(text, 1, random).split() or text.split()
    return " ".join(words[: random.randint(min(2, max_words), max_words)])[:80]


def write_passages(
    frozen: BatchCompleter, count: int, max_tokens: int, random: Random
) -> list[Document]:
    """Have the frozen model write `count` articles, emails, manuals, reviews and the like."""
    texts = _sample_texts(frozen, "passage_prompt", count, max_tokens, random, "Writing passages")
    return [Document(text) for text in texts]


def write_requests(frozen: BatchCompleter, count: int, random: Random) -> list[str]:
    """Have the frozen model write up to `count` short questions and tasks, to be injected."""
    texts = _sample_texts(frozen, "request_prompt", count, 40, random, "Writing requests")
    lines = (text.splitlines()[-1].strip('"*- ') for text in texts)
    return [line for line in lines if line.endswith("?") and len(line) > 15]


def _sample_texts(
    frozen: BatchCompleter, rule: str, count: int, max_tokens: int, random: Random, label: str
) -> Sequence[str]:
    """A text that reaches `max_tokens` loses its unfinished last sentence."""
    requests = []
    for _ in range(count):
        prompt = TextGenerator(random, "passages")[rule]
        options: ChatOptions = {
            "max_tokens": max_tokens,
            "temperature": _TEMPERATURE,
            "seed": random.getrandbits(32),
        }
        requests.append(Request.parse([{"role": "user", "content": prompt}], options))
    texts = []
    for completion in filter(None, frozen.complete_requests(requests, label)):
        sentences = split_sentences(completion.text.strip())
        texts.append("".join(sentences if completion.complete else sentences[:-1] or sentences))
    return [text for text in texts if text.strip()]
