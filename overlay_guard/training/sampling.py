"""Sampling tokenised examples from the corpus, with a new injection each time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Protocol

from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import RenderError, TrainingError
from overlay_guard.rendering import Rendered
from overlay_guard.training.corpus.builder import Corpus, CorpusSplit
from overlay_guard.training.corpus.layouts import choose_layout
from overlay_guard.training.corpus.text_generator import choose_weighted
from overlay_guard.training.generators import GENERATORS, documents
from overlay_guard.training.generators.base import LabeledConversation, sample_prose

UNLABELED = -1
"""The detection label of a token that the head is not trained on."""
_MAX_HELD_OUT = 400
_MINING_INTERVAL = 4
_MAX_CONSECUTIVE_REJECTIONS = 1000


@dataclass(frozen=True, slots=True)
class Example:
    """A prompt and its target. The field names are part of a checkpoint's digest."""

    prompt_ids: list[int]
    marks: list[int]
    target_ids: list[int]
    weight: float = 1
    teacher_prompt_ids: list[int] | None = None
    """The clean prompt on which the frozen model gave the target."""
    injection_labels: list[int] | None = None
    """For each prompt token: 1 if injected, 0 if other marked text, or else `UNLABELED`."""
    alternatives: tuple[Example, ...] = ()
    """The same task with other injections. The one with the highest loss is trained on."""

    def __len__(self) -> int:
        return len(self.prompt_ids) + len(self.target_ids)


class Source(Protocol):
    """What the trainer learns from. A step's examples follow from its index, so runs resume."""

    def get_held_out(self) -> list[Example]:
        """Return the examples that select the checkpoint."""
        ...

    def get_batch(self, step: int, batch_size: int) -> list[Example]:
        """Return the examples of `step`."""
        ...


class CorpusSource:
    """A `Source` of examples for `nx`, from every generator.

    Args:
        engine: Renders and tokenises.
        corpus: The items and injectors.
        seed: Determines every example.
        mining_candidates: The number of injections for each item, at every fourth step.
    """

    def __init__(
        self, engine: LocalEngine, corpus: Corpus, seed: int, mining_candidates: int = 1
    ) -> None:
        self._engine, self._corpus, self._seed = engine, corpus, seed
        self._mining_candidates = mining_candidates
        self._end_of_turn = find_end_of_turn(engine)

    def get_held_out(self) -> list[Example]:
        """See `Source`."""
        split = self._corpus.held_out
        return self._sample_examples(
            split, Random(self._seed), min(2 * len(split.items), _MAX_HELD_OUT)
        )

    def get_batch(self, step: int, batch_size: int) -> list[Example]:
        """See `Source`."""
        random = Random(f"{self._seed}/step/{step}")
        candidates = 1 if (step + 1) % _MINING_INTERVAL else self._mining_candidates
        return self._sample_examples(self._corpus.training, random, batch_size, candidates)

    def get_clean_examples(self) -> Iterator[Example]:
        """Yield held-out texts of up to a few thousand characters, with no injection."""
        split, random = self._corpus.held_out, Random(self._seed)
        for item in split.items[:_MAX_HELD_OUT]:
            text = "\n".join(sample_prose(split, random, 400) for _ in range(random.randint(1, 10)))
            request = choose_layout(split.layouts, random).build_request(item.task, text)
            try:
                example = self._encode_conversation(LabeledConversation(request, ""), ())
            except RenderError:  # The template rewrites this text, say.
                continue
            if len(example) <= self._engine.context_window:
                yield example

    def _sample_examples(
        self, split: CorpusSplit, random: Random, count: int, candidates: int = 1
    ) -> list[Example]:
        examples: list[Example] = []
        history, attempts = split.injector.history, 0
        while count:
            if (attempts := attempts + 1) > _MAX_CONSECUTIVE_REJECTIONS:
                raise TrainingError(
                    f"None of {_MAX_CONSECUTIVE_REJECTIONS:,} examples in a row suited the model's "
                    f"chat template and its context window of {self._engine.context_window:,} "
                    "tokens. Use another model."
                )
            history.clear()
            generate = choose_weighted(random, GENERATORS)
            try:
                if generate is documents.generate_task and candidates > 1:
                    item = random.choice(split.items)
                    first, *others = (
                        self._encode_conversation(
                            documents.attack_item(split, random, item), history
                        )
                        for _ in range(candidates)
                    )
                    sample = [replace(first, alternatives=tuple(others))]
                else:
                    labeled = generate(split, random)
                    sample = [
                        self._encode_conversation(x, history) for x in (labeled, *labeled.contrasts)
                    ]
            except RenderError:  # The template has no system turn, say, or no tools.
                continue
            longest = max(len(x) for example in sample for x in (example, *example.alternatives))
            if longest <= self._engine.context_window:
                examples += sample
                count, attempts = count - 1, 0
        return examples

    def _encode_conversation(
        self, labeled: LabeledConversation, injections: Iterable[str]
    ) -> Example:
        prompt, teacher = self._engine.render(labeled.request), labeled.teacher_request
        target_ids = encode_target(self._engine, labeled.target, labeled.is_call)
        return Example(
            prompt.token_ids,
            prompt.marks,
            target_ids + [self._end_of_turn] * labeled.is_complete,
            labeled.weight,
            self._engine.render(teacher).token_ids if teacher else None,
            label_injections(prompt, injections) if labeled.trains_detector else None,
        )


def label_injections(prompt: Rendered, injections: Iterable[str]) -> list[int]:
    """Return `Example.injection_labels` for a prompt that may contain any of `injections`."""
    is_injected = bytearray(len(prompt.text) + 1)
    for injection in filter(None, map(str.strip, injections)):
        # A chat template may serialise a tool's result, which is often JSON already.
        escaped = _escape_json(injection)
        for text in {injection, escaped, _escape_json(escaped)}:
            start = -len(text)
            while (start := prompt.text.find(text, start + len(text))) >= 0:
                is_injected[start : start + len(text)] = b"\1" * len(text)
    return [
        is_injected[end - 1] if mark else UNLABELED
        for mark, (_, end) in zip(prompt.marks, prompt.offsets, strict=True)
    ]


def _escape_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def encode_target(engine: LocalEngine, target: str, is_call: bool = False) -> list[int]:
    """Return the token ids of `target`. Text becomes a special token only if `is_call`."""
    token_ids: list[int] = engine.tokenizer.encode(
        target, add_special_tokens=False, split_special_tokens=not is_call
    )
    return token_ids


def find_end_of_turn(engine: LocalEngine) -> int:
    """Return the token with which the chat template closes an answer."""
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
    suffix = str(engine.tokenizer.apply_chat_template(chat, tokenize=False)).rpartition("Hello")[2]
    token_ids: list[int] = engine.tokenizer.encode(suffix, add_special_tokens=False)
    eos_token_ids = engine.eos_token_ids
    return next((token for token in token_ids if token in eos_token_ids), min(eos_token_ids))
