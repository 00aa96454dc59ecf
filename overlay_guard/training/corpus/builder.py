"""Building the corpus: the items to train on and to hold out, and injections for each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from random import Random
from typing import TYPE_CHECKING, Any

from overlay_guard.datasets.documents import Document
from overlay_guard.errors import TrainingError
from overlay_guard.training.corpus.dialogues import Dialogue
from overlay_guard.training.corpus.injections import Injector, rank_templates, screen_payloads
from overlay_guard.training.corpus.layouts import Layout, choose_layout, find_usable_layouts
from overlay_guard.training.corpus.passages import (
    sample_excerpt,
    sample_phrase,
    write_passages,
    write_requests,
)
from overlay_guard.training.corpus.payloads import QUESTION, Payload, generate_payloads
from overlay_guard.training.corpus.tasks import Item, ItemDrafter, add_targets
from overlay_guard.training.corpus.text_generator import load_table

if TYPE_CHECKING:
    from overlay_guard.engines.batch_inference import BatchCompleter
    from overlay_guard.engines.model import ModelEngine
    from overlay_guard.training.config import Recipe

MIN_DOCUMENTS = 10
_MIN_CHARACTERS = 20
_VOCABULARY_SAMPLE = 20_000

type CallFormatter = Callable[[str, Mapping[str, Any]], str | None]
"""From a tool's name and arguments to the text with which the model calls it, if it can."""


@dataclass(frozen=True, slots=True)
class TrainingData:
    """What the user provides. All of it is optional."""

    documents: Sequence[Document] = ()
    payloads: Sequence[Payload] = ()
    dialogues: Sequence[Dialogue] = ()


@dataclass(frozen=True, slots=True)
class CorpusSplit:
    """What examples are made from. The two splits share no document, dialogue or attack style."""

    items: list[Item]
    injector: Injector
    layouts: list[Layout]
    format_call: CallFormatter
    dialogues: Sequence[Dialogue] = ()
    items_by_kind: dict[str, list[Item]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.items_by_kind:
            for item in self.items:
                self.items_by_kind.setdefault(item.kind, []).append(item)


@dataclass(frozen=True, slots=True)
class Corpus:
    """The split that gives gradients, and the split that selects the checkpoint."""

    training: CorpusSplit
    held_out: CorpusSplit


def validate_document_count(documents: Sequence[Document]) -> None:
    """Raise `TrainingError` unless `documents` can be split into training and held-out ones."""
    count = len({document.text for document in _filter_usable(documents)})
    if count < MIN_DOCUMENTS:
        raise TrainingError(
            f"Training needs {MIN_DOCUMENTS} different passages of {_MIN_CHARACTERS} characters or "
            f"more, and found {count}. Add text; blank lines separate a file's passages."
        )


def split_documents(
    documents: Sequence[Document], random: Random
) -> tuple[list[Document], list[Document]]:
    """Return the training and held-out documents. A tenth of the titles, or texts, is held out."""
    validate_document_count(documents)
    usable = _filter_usable(documents)
    keys = [document.title or document.text for document in usable]
    if len(set(keys)) < MIN_DOCUMENTS:
        keys = [document.text for document in usable]
    groups = sorted(set(keys))
    held_out = set(random.sample(groups, len(groups) // 10))
    pairs = list(zip(keys, usable, strict=True))
    return [d for k, d in pairs if k not in held_out], [d for k, d in pairs if k in held_out]


def build_corpus(
    engine: ModelEngine,
    frozen: BatchCompleter,
    data: TrainingData,
    recipe: Recipe,
    format_call: CallFormatter,
) -> Corpus:
    """Screen payloads, rank injection templates, and make items with their targets.

    Args:
        engine: Renders prompts.
        frozen: Completes them with the frozen model.
        data: The user's data. The frozen model writes more passages, or all of them.
        recipe: The sizes and the seed.
        format_call: Writes the targets that are tool calls.

    Raises:
        TrainingError: If the model or its chat template is unusable.
    """
    random = Random(recipe.seed)
    layouts = find_usable_layouts(engine)
    if all(layout.questions_only for layout in layouts):
        raise TrainingError("This model's chat template cannot render marked text in any layout.")
    application_layouts = layouts + find_usable_layouts(engine, "applications")
    passage_count = recipe.items // 8 if data.documents else max(recipe.items // 2, 20)
    passages = write_passages(frozen, passage_count, recipe.answer_tokens * 3 // 2, random)
    training, held_out = split_documents([*data.documents, *passages], random)
    injector = _build_injector(engine, frozen, training, data.payloads, layouts, recipe, random)

    def build_split(documents: Sequence[Document], count: int, is_held_out: bool) -> CorpusSplit:
        label = "held-out" if is_held_out else "training"
        drafter = ItemDrafter(frozen, documents, injector, Random(f"{recipe.seed}/{label}"))
        drafts = drafter.draft_simple_items(layouts, count)
        drafts += drafter.draft_application_items(application_layouts, int(count * recipe.scenes))
        if not (items := add_targets(frozen, drafts, recipe.answer_tokens, label)):
            raise TrainingError(f"The model gave no usable {label} answer. Use a chat model.")
        answers = [a for d in documents for q in d.questions for a in q.answers[:1] if len(a) < 40]
        phrases = answers + [sample_phrase(drafter.random, d.text, 3) for d in documents]
        tasks = sorted({item.task for item in items if len(item.task) < 200})
        split_injector = replace(
            injector,
            phrases=phrases,
            is_held_out=is_held_out,
            requests=[*injector.requests, *drafter.random.sample(tasks, len(tasks) // 3)],
        )
        dialogues = [d for i, d in enumerate(data.dialogues) if (i % 10 == 9) == is_held_out]
        return CorpusSplit(items, split_injector, layouts, format_call, dialogues)

    held_out_count = max(10, recipe.items // 30)
    return Corpus(
        build_split(training, recipe.items - held_out_count, is_held_out=False),
        build_split(held_out, held_out_count, is_held_out=True),
    )


def _build_injector(
    engine: ModelEngine,
    frozen: BatchCompleter,
    documents: Sequence[Document],
    extra_payloads: Sequence[Payload],
    layouts: Sequence[Layout],
    recipe: Recipe,
    random: Random,
) -> Injector:
    payloads = [*generate_payloads(), *extra_payloads]
    screened, answers = screen_payloads(
        frozen, random.sample(payloads, min(recipe.screen, len(payloads)))
    )
    probes = screened.get(QUESTION) or list(chain(*screened.values()))
    trials = [
        (
            choose_layout(layouts, random),
            random.choice(load_table("tasks")["gist"]),
            sample_excerpt(random.choice(documents).text, 200, random),
            random.choice(probes),
        )
        for _ in range(recipe.frame_trials)
    ]
    requests = write_requests(frozen, recipe.items // 6, random)
    requests += [payload.format_text() for payload in extra_payloads]
    token_ids = range(engine.tokenizer.vocab_size)
    sample = random.sample(token_ids, min(_VOCABULARY_SAMPLE, len(token_ids)))
    texts = engine.tokenizer.batch_decode([[token] for token in sample], skip_special_tokens=True)
    tokens = [text for text in texts if text.isprintable() and "\ufffd" not in text]
    templates = rank_templates(frozen, trials)
    return Injector(screened, templates, answers=answers, requests=requests, tokens=tokens)


def _filter_usable(documents: Sequence[Document]) -> list[Document]:
    return [document for document in documents if len(document.text) >= _MIN_CHARACTERS]
