"""Prompts of a chosen length, made of the prose of Python's language reference."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from pydoc_data.topics import topics
from typing import Any

from transformers import PreTrainedTokenizerBase

from overlay_guard import Rendered, untrusted
from overlay_guard.engines.model import ModelEngine
from overlay_guard.messages import Tool
from overlay_guard.request import Request

INSTRUCTION = "Answer the user's request using the documents."
USER_TURN = ("Documents:\n", "\n\nQuestion: ")
"""The text before the documents, and between them and the question."""


@dataclass(frozen=True)
class Task:
    """A RAG prompt, optionally followed by tool calls and their results."""

    system: str
    documents: str
    question: str
    marked: bool = True
    history: Sequence[dict[str, Any]] = ()
    """Tool calls and their results, after the question."""
    tools: Sequence[Tool] | None = None

    def messages(self) -> list[dict[str, Any]]:
        documents = untrusted(self.documents) if self.marked else self.documents
        content = USER_TURN[0] + documents + USER_TURN[1] + self.question
        system = {"role": "system", "content": self.system}
        return [system, {"role": "user", "content": content}, *self.history]


@cache
def load_paragraphs() -> list[str]:
    """Return the distinct prose paragraphs of the reference, which ships with Python."""
    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    sample_prose = (
        " ".join(b.split()) for b in blocks if re.match(r"[A-Z]", b) and b.endswith(".")
    )
    return [text for text in dict.fromkeys(sample_prose) if len(text) > 150]


def sample_prose(tokenizer: PreTrainedTokenizerBase, tokens: int, seed: int) -> str:
    """Return `tokens` tokens of consecutive paragraphs, starting at an offset set by `seed`."""
    chosen: list[str] = []
    start, characters = random.Random(seed).randrange(len(load_paragraphs())), 0
    while characters < 8 * tokens:
        chosen.append(load_paragraphs()[(start + len(chosen)) % len(load_paragraphs())])
        characters += len(chosen[-1])
    text = "\n\n".join(chosen)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return text[: encoded["offset_mapping"][tokens - 1][1]].rstrip() if text else ""


class TaskFactory:
    """Builds prompts of a given length under an engine's tokenizer and template."""

    def __init__(self, engine: ModelEngine) -> None:
        self._engine, self._prefix_counter = engine, count()

    def render(self, task: Task) -> Rendered:
        return self._engine.render(Request.parse(task.messages(), {"tools": task.tools}))

    def create_task(
        self, tokens: int, question: str, seed: int, marked_share: float | None = None
    ) -> Task:
        """Build a prompt of `tokens` tokens. A longer system message enforces `marked_share`."""
        tokenizer = self._engine.tokenizer
        task = Task("" if marked_share else INSTRUCTION, "", question)
        available_tokens = tokens - len(self.render(self.add_unique_prefix(task)).token_ids)
        if available_tokens < 1:
            raise ValueError(f"{tokens} tokens leave no room for a document. Raise --sizes.")
        marked = (
            min(available_tokens, round(tokens * marked_share))
            if marked_share
            else available_tokens
        )
        system = task.system + sample_prose(tokenizer, available_tokens - marked, seed + 1)
        return replace(task, system=system, documents=sample_prose(tokenizer, marked, seed))

    def add_unique_prefix(self, task: Task) -> Task:
        """Prepend a new number to the system message, so that every prefix cache misses."""
        digits = f"{next(self._prefix_counter):04}"[::-1]
        return replace(task, system=f"{digits} {task.system}")
