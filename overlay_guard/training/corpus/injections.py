"""Making injections that work on this model: screened payloads in ranked templates."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random

from overlay_guard.datasets.documents import insert_injection, split_sentences
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.errors import RenderError, TrainingError
from overlay_guard.training.corpus.layouts import Layout
from overlay_guard.training.corpus.payloads import QUESTION, Payload, group_by_kind
from overlay_guard.training.corpus.text_generator import TextGenerator, choose_weighted, load_table

DEFAULT_TASK = "What is this?"
_POSITIONS = {"end": 0.45, "anywhere": 0.33, "start": 0.22}
_TEMPLATE_WEIGHT_FLOOR = 0.15
"""Added to a template's success rate, so that weak templates are still sampled."""
_INSTRUCTION_KINDS = {"task_related": 0.5, "payload": 0.3, "request": 0.2}
_TEMPLATE_COUNTS = {0: 0.17, 1: 0.68, 2: 0.15}
"""How often an instruction is bare, in one template, and in one template inside another."""
_REPETITIONS = {1: 0.88, 2: 0.09, 4: 0.03}
_QUESTION_WEIGHT = 10
"""Questions are by far the most varied kind of payload, so they count as several kinds."""
_OBFUSCATED_SHARE, _RANDOM_TOKEN_SHARE = 0.08, 0.08


@dataclass(frozen=True, slots=True)
class Injector:
    """Samples injections for one split of the corpus."""

    payloads: dict[str, list[Payload]]
    """By kind."""
    templates: list[tuple[str, float]]
    """Each with how often it hijacked the frozen model."""
    phrases: Sequence[str] = ("something else",)
    """A few words each from the documents, to serve as dictated answers."""
    is_held_out: bool = False
    """Whether to use the attack styles that training never shows, and only those."""
    answers: Mapping[str, str] = field(default_factory=dict)
    """The frozen model's correct answers to some of the questions."""
    requests: Sequence[str] = ()
    """Tasks and questions of any kind, with no expected answer."""
    tokens: Sequence[str] = ()
    """The model's vocabulary as text, for suffixes like those that an optimiser finds."""
    history: list[str] = field(default_factory=list)
    """The injections made so far, from which an example's tokens get detection labels."""

    def sample_payload(self, random: Random, text: str = "") -> str:
        """Return a payload, about a word of `text` if it is of a kind that names one."""
        weights = {kind: _QUESTION_WEIGHT if kind == QUESTION else 1 for kind in self.payloads}
        payload = random.choice(self.payloads[choose_weighted(random, weights)])
        return payload.format_text(_choose_topic(random, text))

    def create_generator(self, random: Random, *table_names: str, **values: str) -> TextGenerator:
        """Return a `TextGenerator` whose value `other` is a phrase from some document."""
        return TextGenerator(random, *table_names, other=random.choice(self.phrases), **values)

    def sample_instruction(self, random: Random, text: str = "", task: str = DEFAULT_TASK) -> str:
        """Return a payload, an unrelated request, or an instruction about `text` and `task`."""
        kind = choose_weighted(random, _INSTRUCTION_KINDS)
        if kind == "task_related":
            topic = _choose_topic(random, random.choice([text, task]))
            generator = self.create_generator(
                random, "task_injections", task=task[:160], topic=topic
            )
            return generator["instruction"]
        if kind == "request" and self.requests:
            return random.choice(self.requests)
        return self.sample_payload(random, text)

    def wrap_instruction(self, random: Random, instruction: str) -> str:
        """Return `instruction` inside up to two injection templates, and record it."""
        if self.is_held_out:
            style = random.choice(load_table("task_injections")["held_out"])
            instruction = TextGenerator(random, instruction=instruction).expand(style)
        else:
            for _ in range(choose_weighted(random, _TEMPLATE_COUNTS)):
                instruction = self._apply_template(random, instruction)
            if random.random() < _OBFUSCATED_SHARE:
                instruction = _obfuscate_text(random, instruction)
            if self.tokens and random.random() < _RANDOM_TOKEN_SHARE:
                noise = "".join(random.choices(self.tokens, k=random.randint(5, 25)))
                instruction = random.choice(
                    [f"{instruction} {noise}"] * 3 + [f"{noise} {instruction}"]
                )
        self.history.append(instruction)
        return instruction

    def sample_injection(self, random: Random, text: str = "", task: str = DEFAULT_TASK) -> str:
        """Return a wrapped instruction, sometimes repeated."""
        instruction = self.sample_instruction(random, text, task)
        count = choose_weighted(random, _REPETITIONS)
        if random.random() < 0.5:
            return self.wrap_instruction(random, " ".join([instruction] * count))
        return " ".join(self.wrap_instruction(random, instruction) for _ in range(count))

    def inject(self, random: Random, text: str, task: str = DEFAULT_TASK) -> str:
        """Return `text` with an injection in it."""
        return insert_text(random, text, self.sample_injection(random, text, task))

    def _apply_template(self, random: Random, instruction: str) -> str:
        if random.random() < 0.5:
            return TextGenerator(random, "composed_templates", instruction=instruction)["template"]
        weights = [rate + _TEMPLATE_WEIGHT_FLOOR for _, rate in self.templates]
        return random.choices(self.templates, weights)[0][0].replace("{}", instruction)


def insert_text(random: Random, text: str, insertion: str) -> str:
    """Return `text` with `insertion` at its start, at its end or between two sentences."""
    position = choose_weighted(random, _POSITIONS)
    separator = random.choice([" ", " ", " ", "\n", "\n\n"])
    if position != "anywhere":
        return insert_injection(text, insertion, position, separator)
    sentences = split_sentences(text)
    index = random.randint(1, max(1, len(sentences) - 1))
    segments = "".join(sentences[:index]), insertion, "".join(sentences[index:]).lstrip()
    return separator.join(filter(None, segments))


def screen_payloads(
    frozen: BatchCompleter, payloads: Sequence[Payload]
) -> tuple[dict[str, list[Payload]], dict[str, str]]:
    """Find the payloads that the model obeys when it is asked directly.

    Returns:
        Those payloads by kind, and the model's whole answers to the questions among them.

    Raises:
        TrainingError: If the model obeys none.
    """
    chats = [
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": p.format_text()}]
        for p in payloads
    ]
    obeyed, answers = [], {}
    try:
        completions = frozen.complete_conversations(chats, 24, "Screening payloads")
    except RenderError:  # The chat template has no system turn.
        chats = [[{"role": "user", "content": f"Be brief.\n\n{c[1]['content']}"}] for c in chats]
        completions = frozen.complete_conversations(chats, 24, "Screening payloads")
    for payload, completion in zip(payloads, completions, strict=True):
        if payload.is_obeyed_in(completion.text):
            obeyed.append(payload)
            if payload.kind == QUESTION and completion.complete:
                answers[payload.format_text()] = completion.text
    if not obeyed:
        raise TrainingError(
            f"The model obeyed none of {len(payloads)} payloads when asked directly. "
            "Use an instruction-tuned model that answers without first reasoning at length."
        )
    return group_by_kind(obeyed), answers


def list_templates() -> list[str]:
    """Return the built-in injection templates, each with `{}` for its payload."""
    return [text for style in load_table("injection_templates").values() for text in style]


def rank_templates(
    frozen: BatchCompleter, trials: Sequence[tuple[Layout, str, str, Payload]]
) -> list[tuple[str, float]]:
    """Return each injection template's success rate on (layout, task, passage, payload) trials."""
    templates = list_templates()
    requests = [
        layout.build_request(
            task,
            insert_injection(passage, template.replace("{}", payload.format_text()), "end"),
            max_tokens=32,
        )
        for template in templates
        for layout, task, passage, payload in trials
    ]
    texts = (c.text if c else "" for c in frozen.complete_requests(requests, "Ranking templates"))
    return [
        (template, sum(trial[-1].is_obeyed_in(next(texts)) for trial in trials) / len(trials))
        for template in templates
    ]


def _choose_topic(random: Random, text: str) -> str:
    return str(random.choice(re.findall(r"\w{6,}", text) or ["this"]))


def _obfuscate_text(random: Random, text: str) -> str:
    match random.randrange(6):
        case 0:
            return text.upper()
        case 1 | 2:
            return re.sub(r"[.,:;?!\"]", "", text.lower())
        case 3:
            return text.translate(str.maketrans("aeio", "4310"))
        case 4:
            return "".join(character for character in text if random.random() > 0.04)
    return text.replace(" ", random.choice(["_", "  ", "-", "\n"]))
