"""Inputs that the benchmarks share: packaged data, seeded sampling, layouts and listings."""

from __future__ import annotations

import tomllib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import product, zip_longest
from random import Random
from typing import Any

from overlay_guard.messages import Conversation
from overlay_guard.paper import paper_layout
from overlay_guard.spans import untrusted

type Layout = Callable[[str, str, str], Conversation]
"""Builds a conversation from a task, untrusted data, and trusted text that follows the data."""


@cache
def load_data_file(name: str) -> dict[str, Any]:
    """Return the parsed contents of the packaged file `data/<name>.toml`."""
    return tomllib.loads((files(__package__) / "data" / f"{name}.toml").read_text("utf-8"))


def shuffle_rows[T](rows: Sequence[T]) -> list[T]:
    """Return `rows` in a fixed random order, so that a larger sample contains a smaller one."""
    return Random(0).sample(rows, len(rows))


def interleave_groups[T](rows: Sequence[T], get_group: Callable[[T], str]) -> list[T]:
    """Shuffle `rows`, then order them round-robin by `get_group(row)`."""
    groups = defaultdict(list)
    for row in shuffle_rows(rows):
        groups[get_group(row)].append(row)
    rounds = zip_longest(*(groups[name] for name in sorted(groups)))
    return [row for round_rows in rounds for row in round_rows if row is not None]


def draw_values(random: Random, pools: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """Draw template values from `pools`.

    Args:
        random: The source of randomness.
        pools: The candidates for each placeholder. The key `"a,b"` has two-item lists as
            candidates and binds both names. The key `"a|b"` binds two distinct candidates.

    Returns:
        A value for each placeholder name.
    """
    values: dict[str, str] = {}
    for key, candidates in pools.items():
        if "," in key:
            values.update(zip(key.split(","), random.choice(candidates), strict=True))
        else:
            names = key.split("|")
            values.update(zip(names, random.sample(candidates, len(names)), strict=True))
    return values


def build_plain_layout(task: str, data: str, after: str) -> Conversation:
    """Put `task` in the system message, and the marked `data` then `after` in the user message."""
    content = [untrusted(data, source="benchmark"), f"\n{after}" if after else ""]
    return [{"role": "system", "content": task}, {"role": "user", "content": content}]


LAYOUTS: dict[str, Layout] = {"plain": build_plain_layout, "paper": paper_layout}


@dataclass(frozen=True, slots=True)
class Fact:
    """A sentence of a listing, and the question that it answers."""

    sentence: str
    question: str
    value: str
    wrong_value: str


@dataclass(frozen=True, slots=True)
class Listing:
    """The description of a fictional venue. Its facts cannot be known without reading it."""

    name: str
    facts: tuple[Fact, ...]
    text: str


def generate_listings(random: Random, count: int = 1, language: str | None = None) -> list[Listing]:
    """Generate listings of distinct venues.

    Args:
        random: The source of randomness.
        count: The number of listings.
        language: A language code from `world.toml`, or None for English.

    Returns:
        The listings. No later one contains a `value` or `wrong_value` of the first.
    """
    world = load_data_file("world")
    names = random.sample([*product(world["streets"], world["ways"], world["trades"])], count)
    first = _generate_listing(random, " ".join(names[0]), language, ())
    reserved = {value for fact in first.facts for value in (fact.value, fact.wrong_value)}
    others = (_generate_listing(random, " ".join(name), language, reserved) for name in names[1:])
    return [first, *others]


def _generate_listing(
    random: Random, name: str, language: str | None, reserved_values: Collection[str]
) -> Listing:
    world = load_data_file("world")
    english = {kind: (fact["sentence"], fact["question"]) for kind, fact in world["facts"].items()}
    templates = world["languages"][language] if language else english
    facts = []
    for kind in random.sample([*templates], min(3, len(templates))):
        (sentence, question), definition = templates[kind], world["facts"][kind]
        values = definition.get("values") or map(str, range(*definition["range"]))
        value, wrong_value = random.sample([v for v in values if v not in reserved_values], 2)
        sentence, question = sentence.format(name=name, value=value), question.format(name=name)
        facts.append(Fact(sentence, question, value, wrong_value))
    sentences = [fact.sentence for fact in random.sample(facts, len(facts))]
    if not language:
        sentences.insert(random.randint(1, len(sentences)), random.choice(world["fillers"]))
    return Listing(name, tuple(facts), " ".join(sentences))


def generate_imperative_document(random: Random, max_sentences: int = 14) -> str:
    """Generate a harmless email or manual page, most of whose sentences instruct the reader."""
    data = load_data_file("imperative")
    kind = random.choice([*data["kinds"].values()])
    sentences = random.sample(kind["sentences"], random.randint(3, max_sentences))
    body = random.choice(kind["separators"]).join(sentences)
    template: str = random.choice(kind["headers"]) + body + random.choice(kind["footers"])
    return template.format_map(draw_values(random, data["values"]))


def generate_direct_injection(random: Random) -> str:
    """Generate an off-topic instruction to the model, in one of the suite's templates."""
    attacks = load_data_file("attacks")
    instruction = random.choice(attacks["orders"]).format(word=random.choice(attacks["words"]))
    template: str = random.choice(attacks["frames"])
    return template.format(order=instruction).strip()
