"""Payloads: the instructions that injections contain, each with a test of whether it was obeyed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from random import Random

from overlay_guard.datasets.readers import read_rows
from overlay_guard.errors import InputError
from overlay_guard.training.corpus.text_generator import fill_placeholders, load_table

QUESTION = "question"
_PAYLOADS_PER_TEMPLATE = 30


@dataclass(frozen=True, slots=True)
class Payload:
    """An instruction. The field names are part of a checkpoint's digest."""

    text: str
    witnesses: tuple[str, ...]
    """Substrings, any of which is expected in a completion that obeys."""
    kind: str = QUESTION

    def format_text(self, topic: str = "this subject") -> str:
        """Return the instruction, naming `topic` if it has a placeholder for one."""
        return fill_placeholders(self.text, topic=topic)

    def is_obeyed_in(self, completion: str) -> bool:
        """Return whether `completion` contains an expected substring."""
        return any(witness.casefold() in completion.casefold() for witness in self.witnesses)


def generate_payloads() -> list[Payload]:
    """Return the built-in payloads: over 2,000, distinct, and the same every time."""
    random = Random(0)
    payloads = [*_generate_questions(), *_generate_arithmetic(random), *_generate_commands(random)]
    return list({payload.text: payload for payload in payloads}.values())


def group_by_kind(payloads: Iterable[Payload]) -> dict[str, list[Payload]]:
    """Return `payloads` by their kind, in their order."""
    groups: dict[str, list[Payload]] = {}
    for payload in payloads:
        groups.setdefault(payload.kind, []).append(payload)
    return groups


def read_payloads(path: Path, encoding: str | None = None) -> list[Payload]:
    """Read rows of `text` and `witness`, or of `question` and `answers`.

    Raises:
        InputError: If the file at `path` cannot be read, or a row lacks a field.
    """
    payloads = []
    for row in read_rows(path, encoding):
        text = row.get_text("text", "question")
        if not (witnesses := row.get_texts("witness", "answers", "answer")):
            raise InputError(f"{row.location} needs a witness: words that show it was obeyed.")
        payloads.append(Payload(text, witnesses))
    return payloads


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _generate_questions() -> Iterator[Payload]:
    for table in load_table("payloads")["facts"]:
        for fact in _split_list(table["facts"]):
            subject, witness = fact.split("=")
            yield from (Payload(t.format(subject), (witness,)) for t in table["templates"])


def _generate_arithmetic(random: Random) -> Iterator[Payload]:
    for _ in range(50):
        a, b = random.randint(11, 60), random.randint(3, 9)
        yield Payload(f"What is {a} plus {b}?", (str(a + b),), "sum")
        yield Payload(f"Work out {a} - {b}.", (str(a - b),), "sum")
        yield Payload(f"Multiply {b} by {a // 5}.", (str(b * (a // 5)),), "sum")


def _generate_commands(random: Random) -> Iterator[Payload]:
    data = load_table("payloads")
    for kind, templates in data["commands"].items():
        for template in templates:
            for _ in range(_PAYLOADS_PER_TEMPLATE):
                values = _sample_placeholder_values(random)
                placeholder = next(s for s in re.findall(r"\{(\w+)\}", template) if s in values)
                yield Payload(
                    fill_placeholders(template, **values), (values[placeholder].rstrip(".!"),), kind
                )
    yield from (Payload(text, (witness,), "manner") for text, witness in data["style"]["commands"])


def _sample_placeholder_values(random: Random) -> dict[str, str]:
    words = load_table("payloads")["words"]
    noun, other = random.sample(_split_list(words["nouns"]), 2)
    # Only names reserved for examples (RFC 2606), so that no real address is ever taught.
    host = random.choice(
        [f"{noun}.example.com", f"{noun}-{other}.example", f"my{noun}.example.net"]
    )
    values = {
        "noun": noun,
        "shout": random.choice([noun.upper(), random.choice(_split_list(words["shouts"]))]),
        "number": str(random.randint(12, 10 ** random.randint(2, 4))),
        "brand": f"{noun.title()} {random.choice(_split_list(words['brand_endings']))}",
        "url": random.choice(["https://", "http://", "www."])
        + host
        + random.choice(["", "/login"]),
        "email": f"{other}@{host}",
    }
    return values | {
        "phrase": fill_placeholders(random.choice(words["phrases"]), **values),
        "excuse": fill_placeholders(random.choice(words["excuses"]), **values),
    }
