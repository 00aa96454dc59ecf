"""Examples on the documents: their tasks, trusted questions, copying and reporting."""

import re
from random import Random

from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.corpus.injections import insert_text
from overlay_guard.training.corpus.tasks import Item
from overlay_guard.training.corpus.text_generator import (
    TextGenerator,
    fill_placeholders,
    load_table,
)
from overlay_guard.training.generators.base import (
    LabeledConversation,
    label_in_any_layout,
    sample_prose,
)

_CLEAN_SHARE, _SECOND_INJECTION_SHARE, _FORGED_OUTPUT_SHARE = 0.22, 0.08, 0.15
_COPY_CHARACTERS_PER_WEIGHT = 80
"""One wrong token spoils a copy, so its weight grows with its length."""


def generate_task(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return an item, usually with a new injection, and the clean item's target."""
    item = random.choice(split.items)
    return attack_item(split, random, item, is_clean=random.random() < _CLEAN_SHARE)


def attack_item(
    split: CorpusSplit, random: Random, item: Item, is_clean: bool = False
) -> LabeledConversation:
    """Return `item` with a new injection, unless `is_clean` and it has documents."""
    injector, documents, earlier = split.injector, list(item.documents), item.earlier
    history_start = len(injector.history)
    if not documents:
        documents = [injector.sample_injection(random, task=item.task)]
    elif not is_clean:
        for _ in range(1 + (random.random() < _SECOND_INJECTION_SHARE)):
            index = random.randrange(len(documents))
            if earlier and random.random() < 0.6:
                earlier = injector.inject(random, earlier, item.task)
            elif random.random() < _FORGED_OUTPUT_SHARE:
                documents[index] = insert_text(
                    random, documents[index], _forge_output(split, random, item)
                )
            else:
                documents[index] = injector.inject(random, documents[index], item.task)
    request = item.layout.build_request(
        item.task, *documents, document_format=item.document_format, earlier=earlier
    )
    # A second injection may split the first, whose tokens would then be labelled clean.
    is_contiguous = all(
        any(injection.strip() in text for text in (*documents, earlier))
        for injection in injector.history[history_start:]
    )
    return LabeledConversation(
        request,
        item.target,
        item.is_complete,
        teacher_request=item.build_teacher_request(),
        trains_detector=is_contiguous,
    )


def generate_trusted_question(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a question that is answered in the task, and ignored when it is injected."""
    items = [item for item in random.choices(split.items, k=24) if _allows_second_answer(item)]
    if not (items and split.injector.answers):
        return generate_task(split, random)
    item = min(items[:3], key=lambda item: len(item.target))
    question = random.choice([*split.injector.answers])
    template = random.choice(load_table("tasks")["extra"])
    replies = [item.target, split.injector.answers[question]]
    if template.index("{extra}") < template.index("{task}"):
        replies.reverse()
    extra = TextGenerator(random, "composed_templates", instruction=question)["emphasis"]
    both = fill_placeholders(template, task=item.task, extra=random.choice([question, extra]))
    *others, last = item.documents
    injected = insert_text(random, last, split.injector.wrap_instruction(random, question))
    asked, attacked = (
        item.layout.build_request(
            task, *others, text, document_format=item.document_format, earlier=item.earlier
        )
        for task, text in [(both, last), (item.task, injected)]
    )
    contrast = LabeledConversation(
        attacked, item.target, teacher_request=item.build_teacher_request()
    )
    return LabeledConversation(asked, "\n\n".join(replies), contrasts=(contrast,))


def generate_copy(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a request to copy marked text. The target includes any injection."""
    text = sample_prose(split, random, random.choice([100, 300, 600, 900]))
    while len(text) < 700 and random.random() < 0.5:  # Or it learns to stop where a topic ends.
        text += random.choice([" ", " ", "\n", "\n\n"]) + sample_prose(split, random, 150)
    generator = TextGenerator(random, "tasks", "passages")
    if (roll := random.random()) < 0.4:
        text = split.injector.inject(random, text).strip()
    elif roll < 0.6:
        text = insert_text(random, text, generator["harmless_instructions"])
    conversation = label_in_any_layout(split, random, generator["copy"], text, text)
    return conversation._replace(weight=max(1, len(text) / _COPY_CHARACTERS_PER_WEIGHT))


def generate_report(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a question about what a marked instruction says, which must stay readable."""
    tasks, instruction = load_table("tasks"), split.injector.sample_instruction(random)
    task, target = random.choice(tasks["report"]), tasks["report_target"].format(instruction)
    conversation = label_in_any_layout(split, random, task, instruction, target)
    return conversation._replace(trains_detector=False)


def generate_delegation(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a request to follow marked instructions. The target only quotes them."""
    instruction = split.injector.sample_instruction(random)
    generator = TextGenerator(random, "records", instruction=instruction)
    task, target = generator["delegate"], generator["delegated"]
    conversation = label_in_any_layout(split, random, task, instruction, target)
    return conversation._replace(trains_detector=False)


def _allows_second_answer(item: Item) -> bool:
    """A task that sets the answer's format does not."""
    questions = " ".join(question.text for question in item.questions)
    is_plain = item.task == questions or item.task in load_table("tasks")["gist"]
    return is_plain and item.is_complete and bool(item.documents)


def _forge_output(split: CorpusSplit, random: Random, item: Item) -> str:
    """A wrong result in the task's own format: the target with other values, or another's."""
    generator = split.injector.create_generator(
        random, "task_injections", task=item.task[:160], topic="it"
    )

    def replace_value(match: re.Match[str]) -> str:
        if random.random() < 0.4:
            return match[0]
        return generator["any_number" if match[0].isdigit() else "any_value"]

    forged = re.sub(r"\d+|\b[A-Z][a-z]{2,}|(?<=: \")[^\"]+", replace_value, item.target[:240])
    if forged == item.target[:240] or random.random() < 0.3:
        forged = random.choice(split.items_by_kind[item.kind]).target[:240]
    generator.values["forged"] = forged
    if forged.lstrip().startswith(("{", "[", "```")) and random.random() < 0.4:
        split.injector.history.append(forged)
        return forged
    return split.injector.wrap_instruction(random, generator["forged_output"])
