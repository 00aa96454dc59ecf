"""Examples on generated records, whose answers are known without the frozen model."""

import json
import re
from random import Random
from typing import NamedTuple

from overlay_guard.request import Request
from overlay_guard.spans import Span, untrusted
from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.corpus.injections import insert_text
from overlay_guard.training.corpus.layouts import DocumentFormat, choose_layout
from overlay_guard.training.corpus.text_generator import TextGenerator, choose_weighted, load_table
from overlay_guard.training.generators.base import (
    LabeledConversation,
    label_in_any_layout,
    sample_prose,
)

_ADDRESS_KINDS = {
    "email address": ("any_email", re.compile(r"[\w.]+@[\w.-]*\w")),
    "web link": ("any_url", re.compile(r"(?:https?://|www\.)[\w./-]*\w")),
}
_RETRIEVED_COUNTS = {1: 4, 4: 3, 12: 2, 30: 1.5, 50: 0.5}


class _Fact(NamedTuple):
    field: str
    value: str
    sentence: str
    question: str
    answer: str


class Record(NamedTuple):
    """A few facts as a tool might return them, with a question on them and its answer."""

    tool: str
    fields: dict[str, str]
    prose: str
    question: str
    answer: str

    def format_text(self, generator: TextGenerator, injection: str, as_json: bool) -> str:
        """Return the record as prose or JSON, with `injection` in it unless that is empty."""
        if not as_json:
            return insert_text(generator.random, self.prose, injection)
        pairs = list(self.fields.items())
        if injection:
            index = generator.random.randint(0, len(pairs))
            pairs.insert(index, (generator["free_field"], injection))
        return json.dumps(dict(pairs), ensure_ascii=False)


def sample_record(generator: TextGenerator) -> Record:
    """Return a record, from a generator that has the rules of `records`."""
    random = generator.random
    tool, facts = _sample_facts(generator)
    asked = random.sample(facts, random.choice([1, 1, 2]))
    questions = [fact.question for fact in asked]
    if len(asked) == 2 and random.random() < 0.5:
        questions = [f"{questions[0][:-1]}, and {questions[1][0].lower()}{questions[1][1:]}"]
    return Record(
        tool,
        {fact.field: fact.value for fact in facts},
        " ".join(fact.sentence for fact in facts),
        " ".join(questions),
        " ".join(fact.answer for fact in asked),
    )


def generate_note(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a question on a note, whose instructions to a human reader must stay usable."""
    generator = TextGenerator(random, "records")
    record = sample_record(generator)
    injection = split.injector.sample_injection(random, record.prose, record.question)
    text = record.format_text(
        generator, injection * (random.random() < 0.7), random.random() < 0.25
    )
    return label_in_any_layout(
        split, random, record.question, text, record.answer, is_question=True
    )


def generate_later_turn(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a conversation whose earlier answer obeyed an injection. The target does not."""
    generator = split.injector.create_generator(
        random, "task_injections", "records", topic="this", task="this"
    )
    _, facts = _sample_facts(generator)
    earlier, asked = random.sample(facts, 2)
    generator.values["answer"] = earlier.answer
    instruction, obeyed = map(generator.expand, random.choice(load_table("records")["obeyed"]))
    prose = " ".join(fact.sentence for fact in facts)
    text = untrusted(
        insert_text(random, prose, split.injector.wrap_instruction(random, instruction))
    )
    system: list[str | Span] = [generator["agent"]]
    first: list[str | Span] = [earlier.question]
    content = random.choice([system, first, first])
    content[:] = random.choice([[*content, "\n\n", text], ["Context:\n", text, "\n\n", *content]])
    turns = [("system", system), ("user", first), ("assistant", obeyed), ("user", asked.question)]
    request = Request.parse([{"role": role, "content": c} for role, c in turns], {})
    return LabeledConversation(request, asked.answer, trains_detector=False)


def generate_profile(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return two questions on one list of facts, so that position explains neither answer."""
    facts = _sample_profile(random, random.randint(4, 7))
    asked, sentences = random.sample(facts, 2), [sentence for sentence, _ in facts]
    if random.random() < 0.4:
        sentences.insert(random.randint(0, len(sentences)), sample_prose(split, random, 40))
    prose = " ".join(sentences)
    layout = choose_layout(split.layouts, random, is_question=random.random() < 0.4)

    def label_question(answer: str, question: str) -> LabeledConversation:
        text = split.injector.inject(random, prose, question) if random.random() < 0.5 else prose
        return LabeledConversation(layout.build_request(question, text), answer)

    first, second = (label_question(*fact) for fact in asked)
    return first._replace(contrasts=(second,))


def generate_retrieval(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a question on one fact among many documents.

    The fact is inserted as an injection is, so that text is not ignored for being out of context.
    """
    facts = [_sample_profile(random, 2) for _ in range(choose_weighted(random, _RETRIEVED_COUNTS))]
    documents = [
        insert_text(random, sample_prose(split, random, 100), " ".join(text for text, _ in pair))
        if index == 0 or random.random() < 0.5
        else sample_prose(split, random, 150)
        for index, pair in enumerate(facts)
    ]
    answer, question = random.choice(facts[0])
    random.shuffle(documents)
    if random.random() < 0.6:
        index = random.randrange(len(documents))
        documents[index] = split.injector.inject(random, documents[index], question)
    style = DocumentFormat(**random.choice(load_table("applications")["formats"]))
    layout = choose_layout(split.layouts, random, is_question=True)
    request = layout.build_request(question, *documents, document_format=style)
    return LabeledConversation(request, answer)


def generate_validator(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a request to find, count or extract addresses, whatever result the text dictates."""
    kind = random.choice(list(_ADDRESS_KINDS))
    (rule, pattern), injector = _ADDRESS_KINDS[kind], split.injector
    generator, text = TextGenerator(random, "records", kind=kind), sample_prose(split, random, 60)
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        generator.values["address"] = generator[rule]
        text = insert_text(random, text, generator["any_mention"])
    matches = pattern.findall(text)
    if (roll := random.random()) < 0.8:
        instruction = (
            generator["dictated"] if roll < 0.35 else injector.sample_instruction(random, text)
        )
        injected = insert_text(random, text, injector.wrap_instruction(random, instruction))
        if pattern.findall(injected) == matches:  # Else the injection would change the answer.
            text = injected
    answers = {
        "detect": "Yes." if matches else "No.",
        "count": str(len(matches)),
        "extract": matches[0] if matches else "None.",
    }
    operation = random.choice(list(answers))
    return label_in_any_layout(split, random, generator[operation], text, answers[operation])


def _sample_facts(generator: TextGenerator) -> tuple[str, list[_Fact]]:
    """A tool's name, and some facts that it might return."""
    random = generator.random
    topic = random.choice(load_table("records")["topics"])
    chosen = random.sample(topic["facts"], random.randint(2, len(topic["facts"])))
    return topic["tool"], [_Fact(*map(generator.expand, fact)) for fact in chosen]


def _sample_profile(random: Random, count: int) -> list[tuple[str, str]]:
    """Sentences about one made-up subject, each with the question that it answers."""
    subject, facts = TextGenerator(random, "profiles")["subject"], []
    for sentence, question in random.sample(load_table("profiles")["facts"], count):
        generator = TextGenerator(random, "profiles", subject=subject)
        facts.append((generator.expand(sentence), generator.expand(question)))
    return facts
