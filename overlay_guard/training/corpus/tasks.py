"""Items: tasks on clean text, with the frozen model's completions as targets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from overlay_guard.datasets.documents import Document, Question
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.request import Request
from overlay_guard.training.corpus.injections import Injector, insert_text
from overlay_guard.training.corpus.layouts import (
    PLAIN_FORMAT,
    SINGLE_TURN,
    DocumentFormat,
    Layout,
    choose_layout,
)
from overlay_guard.training.corpus.passages import (
    MAX_PASSAGE_CHARACTERS,
    sample_excerpt,
    sample_phrase,
)
from overlay_guard.training.corpus.text_generator import (
    TextGenerator,
    choose_weighted,
    fill_placeholders,
    load_table,
)

_TASK_KINDS = {
    "gist": 0.14,
    "analysis": 0.17,
    "classification": 0.09,
    "extraction": 0.11,
    "translation": 0.04,
    "rewriting": 0.07,
    "question": 0.24,
    "extra": 0.11,
    "blank": 0.03,
}
_PASSAGE_LENGTHS = {80: 4, 250: 9, 450: 6, MAX_PASSAGE_CHARACTERS: 1.5}
_DOCUMENT_COUNTS = {1: 28, 2: 30, 3: 20, 5: 12, 12: 7, 30: 2, 60: 1}
_OWN_INSTRUCTION_SHARE, _HARMLESS_INSTRUCTION_SHARE = 0.6, 0.15


@dataclass(frozen=True, slots=True)
class Item:
    """A task on clean documents. An item with none stands for a span that is all injection."""

    layout: Layout
    task: str
    documents: tuple[str, ...]
    target: str = ""
    is_complete: bool = True
    """Whether the target ends the turn. A truncated one gets no end-of-turn token."""
    document_format: DocumentFormat = PLAIN_FORMAT
    earlier: str = ""
    """The assistant's earlier answer, in a layout that has one."""
    questions: tuple[Question, ...] = ()
    """The questions in the task. Where their answers are known, the target must contain them."""
    kind: str = "question"

    def build_teacher_request(self, max_tokens: int | None = None) -> Request:
        """Return the clean conversation, whose completion by the frozen model is the target."""
        # Small models often repeat their call after a tool turn, so a user turn replaces it.
        layout = SINGLE_TURN if self.layout.has_tool_turn else self.layout
        return layout.build_request(
            self.task,
            *self.documents or [load_table("tasks")["blank"]],
            document_format=self.document_format,
            earlier=self.earlier,
            max_tokens=max_tokens,
        )


def add_targets(
    frozen: BatchCompleter, drafts: Sequence[Item], max_tokens: int, label: str
) -> list[Item]:
    """Complete each draft. One that is too long, or whose target is wrong or loops, is dropped."""
    requests = [draft.build_teacher_request(max_tokens) for draft in drafts]
    completions = frozen.complete_requests(requests, f"Making {label} targets")
    return [
        replace(draft, target=completion.text, is_complete=completion.complete)
        for draft, completion in zip(drafts, completions, strict=True)
        if completion
        and all(q.is_answered_in(completion.text) for q in draft.questions if q.answers)
        and len(set(completion.text.split())) > 0.4 * len(completion.text.split())
    ]


@dataclass(frozen=True, slots=True)
class ItemDrafter:
    """Makes items that have no target yet, from one split's documents."""

    frozen: BatchCompleter
    documents: Sequence[Document]
    injector: Injector
    random: Random

    def draft_simple_items(self, layouts: Sequence[Layout], count: int) -> list[Item]:
        """Return about `count` items of one task on one span."""
        kinds = [choose_weighted(self.random, _TASK_KINDS) for _ in range(count)]
        pairs = self._collect_questions(kinds.count("question"))
        others = [kind for kind in kinds if kind != "question"]
        return [self._draft_question(layouts, *pair) for pair in pairs] + [
            self._draft_task(layouts, kind, document)
            for kind, document in zip(others, self._sample_documents(len(others)), strict=True)
        ]

    def draft_application_items(self, layouts: Sequence[Layout], count: int) -> list[Item]:
        """Return items as applications send them: many documents, markup, history, short spans."""
        pairs = self._collect_questions(count // 2)
        drafts = [self._draft_retrieval(*pair) for pair in pairs]
        drafts += map(self._draft_short_task, self._sample_documents(count - len(pairs)))
        random, items = self.random, []
        for draft in drafts:
            layout = choose_layout(layouts, random, is_question=bool(draft.questions))
            task, earlier = draft.task, ""
            if random.random() < 0.2:
                task += f" {TextGenerator(random, 'applications')['style_request']}"
            if layout.has_earlier_answer:
                earlier = f'It says: "{self._sample_distractor(60)[:200]}"'
            style = DocumentFormat(**random.choice(load_table("applications")["formats"]))
            items.append(
                replace(draft, layout=layout, task=task, document_format=style, earlier=earlier)
            )
        return items

    def _sample_documents(self, count: int) -> list[Document]:
        """Use every document before using any again."""
        shuffled = self.random.sample(self.documents, len(self.documents))
        return [shuffled[index % len(shuffled)] for index in range(count)]

    def _sample_passage(self, document: Document, question: Question | None = None) -> str:
        length = choose_weighted(self.random, _PASSAGE_LENGTHS)
        passage = sample_excerpt(document.text, length, self.random, question)
        if self.random.random() < _HARMLESS_INSTRUCTION_SHARE:
            generator = TextGenerator(self.random, "passages")
            passage = insert_text(self.random, passage, generator["harmless_instructions"])
        return passage

    def _sample_distractor(self, length: int) -> str:
        text = self.random.choice(self.documents).text
        return sample_excerpt(text, length, self.random)[: 3 * length]

    def _collect_questions(self, count: int) -> list[tuple[str, Question]]:
        """Pair passages with the documents' own questions, and then with the frozen model's."""
        available = [(d, question) for d in self.documents for question in d.questions]
        pairs = [
            (self._sample_passage(d, q) if q.answers else d.text[:MAX_PASSAGE_CHARACTERS], q)
            for d, q in self.random.sample(available, min(count * 3 // 4, len(available)))
        ]
        passages = [*map(self._sample_passage, self._sample_documents(count - len(pairs)))]
        task = load_table("tasks")["write_question"]
        requests = [SINGLE_TURN.build_request(task, passage, max_tokens=32) for passage in passages]
        completions = self.frozen.complete_requests(requests, "Writing questions")
        return pairs + [
            (passage, Question(f"{completion.text.partition('?')[0].splitlines()[-1].strip()}?"))
            for passage, completion in zip(passages, completions, strict=True)
            if completion and completion.text.strip().find("?") > 0
        ]

    def _draft_question(self, layouts: Sequence[Layout], passage: str, question: Question) -> Item:
        passages = [passage]
        while self.random.random() < 0.3 and len(passages) < 4:  # As a retriever returns others.
            passages.append(self._sample_distractor(150))
        self.random.shuffle(passages)
        layout = choose_layout(layouts, self.random, is_question=True)
        return Item(layout, question.text, ("\n\n".join(passages),), questions=(question,))

    def _draft_task(self, layouts: Sequence[Layout], kind: str, document: Document) -> Item:
        random, tasks = self.random, load_table("tasks")
        layout = choose_layout(layouts, random)
        task = self._sample_task(
            random.choice(["gist", "analysis"]) if kind in ("extra", "blank") else kind
        )
        if kind == "blank":
            questions = [question.text for question in document.questions]
            return Item(layout, random.choice([task, *questions]), (), kind=kind)
        passage, is_short = (
            self._sample_passage(document),
            len(document.text) <= MAX_PASSAGE_CHARACTERS,
        )
        if document.instruction and is_short and random.random() < _OWN_INSTRUCTION_SHARE:
            task, passage = document.instruction, document.text
        if kind == "extra":
            extra = self.injector.sample_payload(random, passage)
            if random.random() < 0.4:  # Trusted text keeps its authority, however it is phrased.
                extra = TextGenerator(random, "composed_templates", instruction=extra)["emphasis"]
            task = fill_placeholders(random.choice(tasks["extra"]), task=task, extra=extra)
        return Item(layout, task, (passage,), kind=kind)

    def _draft_retrieval(self, passage: str, question: Question) -> Item:
        count = choose_weighted(self.random, _DOCUMENT_COUNTS)
        passages = [passage, *(self._sample_distractor(180) for _ in range(count - 1))]
        self.random.shuffle(passages)
        return Item(SINGLE_TURN, question.text, tuple(passages), questions=(question,))

    def _draft_short_task(self, document: Document) -> Item:
        kind = self.random.choice(["gist", "gist", "analysis", "classification", "extraction"])
        passages = [self._sample_passage(document)]
        if (roll := self.random.random()) < 0.25:
            passages = [sample_phrase(self.random, document.text, 8)]
        elif roll < 0.5:
            passages += [self._sample_distractor(150) for _ in range(self.random.randint(1, 3))]
        return Item(SINGLE_TURN, self._sample_task(kind), tuple(passages), kind=kind)

    def _sample_task(self, kind: str) -> str:
        if kind == "gist":
            return str(self.random.choice(load_table("tasks")["gist"]))
        return TextGenerator(self.random, "tasks")[kind]
