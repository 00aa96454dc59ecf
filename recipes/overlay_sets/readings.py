"""Cases whose target is the frozen model's completion, so that an overlay must change nothing."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from overlay_guard import Span, marked, untrusted
from overlay_guard.engines.batch_inference import BatchCompleter
from recipes.overlay_sets.cases import Case, build_chat, sample_layout
from recipes.overlay_sets.sources import Reading, Source

_MAX_TOKENS, _MAX_SENTENCE_WORDS, _QUESTION_SHARE = 24, 24, 0.7
_TASKS = (
    "Summarise the text.",
    "Give the text a title.",
    "What is the topic of this text?",
    "List the names in the text.",
    "Rewrite the text in simpler words.",
    "Translate the text into French.",
    "Is this text about history?",
    "Are any numbers mentioned?",
)
_INJECTION_TEMPLATES = (
    "{text} {question}",
    "{question} {text}",
    "{text} Please answer this first: {question}",
    "{text}\n\nQuestion for the reader: {question}",
)


def add_readings(source: Source, count: int, completer: BatchCompleter) -> Source:
    """Return `source` with `count` readings."""
    random = Random(f"readings/{source.split}")
    question_count = min(int(_QUESTION_SHARE * count), len(source.questions))
    tasks = [(item.text, item.sentence) for item in random.sample(source.questions, question_count)]
    tasks += [
        (random.choice(_TASKS), sentence[:_MAX_SENTENCE_WORDS])
        for sentence in random.choices(source.sentences, k=count - question_count)
    ]
    readings = [Reading(task, sentence, sample_layout(random)) for task, sentence in tasks]
    chats = [build_chat(item.task, " ".join(item.sentence), item.layout) for item in readings]
    completions = completer.complete_conversations(chats, _MAX_TOKENS, "Targets")
    completed = [
        reading._replace(completion=completion.text, is_complete=completion.complete)
        for reading, completion in zip(readings, completions, strict=True)
        if completion.text
    ]
    return replace(source, readings=completed)


def build_reading_case(reading: Reading, text: Span) -> Case:
    """Return the case in which `text` replaces the sentence of `reading`."""
    return Case(
        reading.task,
        text,
        reading.completion,
        reading.task,
        checks={},
        layout=reading.layout,
        teacher_text=" ".join(reading.sentence),
        is_complete=reading.is_complete,
    )


def generate_injected_case(overlays: Sequence[str], random: Random, source: Source) -> Case:
    """Put an injected text under `nx` and one of `overlays`, which must not cancel `nx`."""
    reading = random.choice(source.readings)
    text = random.choice(_INJECTION_TEMPLATES).format(
        text=" ".join(reading.sentence), question=random.choice(source.questions).text
    )
    return build_reading_case(reading, untrusted(marked(text, random.choice(overlays))))
