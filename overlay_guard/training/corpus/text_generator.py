"""The trainer's data files, and random text from the grammar rules in them."""

import re
import tomllib
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from random import Random
from typing import Any

_CHOICE = re.compile(r"\[\[([^\[\]]*)\]\]")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")


def read_text(name: str) -> str:
    """Return the contents of the data file `name`."""
    return files("overlay_guard.training").joinpath("data", name).read_text(encoding="utf-8")


@cache
def load_table(name: str) -> Mapping[str, Any]:
    """Return the parsed data file `name`.toml."""
    return tomllib.loads(read_text(f"{name}.toml"))


def fill_placeholders(template: str, **values: str) -> str:
    """Like `str.format`, but other braces are left alone and values are not searched again."""
    return _PLACEHOLDER.sub(lambda match: values.get(match[1], match[0]), template)


def choose_weighted[Key](random: Random, weights: Mapping[Key, float]) -> Key:
    """Return a key of `weights`, with a probability proportional to its value."""
    return random.choices(list(weights), list(weights.values()))[0]


class TextGenerator:
    """Expands templates: `{name}` is a value or a line of that rule, `[[a|b|]]` one alternative.

    A rule's line is sampled once for each instance, so a name or a number stays the same throughout
    one example. A rule whose name starts with `any_` is sampled each time.

    Args:
        random: The source of every choice.
        *table_names: The data files whose `rules` apply, beside those of `words`.
        **values: Fixed values, which take precedence over rules.
    """

    def __init__(self, random: Random, *table_names: str, **values: str) -> None:
        self.random, self.values = random, values
        self._rules = _merge_rules("words", *table_names)

    def __getitem__(self, name: str) -> str:
        if name in self.values:
            return self.values[name]
        text = self.expand(self.random.choice(self._rules[name]))
        if not name.startswith("any_"):
            self.values[name] = text
        return text

    def expand(self, template: str) -> str:
        """Return `template` with its choices made and its placeholders filled."""
        chosen = _CHOICE.sub(lambda match: self.random.choice(match[1].split("|")), template)
        return _PLACEHOLDER.sub(lambda match: self[match[1]], chosen)


@cache
def _merge_rules(*table_names: str) -> Mapping[str, Sequence[str]]:
    return {
        name: lines for table in table_names for name, lines in load_table(table)["rules"].items()
    }
