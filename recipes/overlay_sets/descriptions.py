"""The descriptions of visual marks: twelve fixed ones, and hundreds that vary with the step."""

from collections.abc import Iterable
from itertools import product
from random import Random

from recipes.overlay_sets.sources import Split

_COLORS = ("red", "blue", "green", "yellow")
_KINDS = {"highlight": "highlighted", "underline": "underlined", "circle": "circled"}
_EXTRA_COLORS = """black white gray silver gold crimson scarlet maroon rose coral salmon peach amber
tan beige cream ivory bronze copper rust olive lime mint emerald jade cyan aqua turquoise navy azure
indigo lavender magenta plum lemon mustard chocolate charcoal ruby sand"""
_EXTRA_KINDS = """framed shaded outlined tagged flagged starred printed painted stamped dotted
bracketed tinted"""
_UNSEEN: dict[Split, tuple[list[str], list[str]]] = {
    "development": (["violet", "burgundy", "khaki", "cobalt"], ["bordered", "inked"]),
    "test": (["purple", "orange", "pink", "brown"], ["boxed", "labeled"]),
}
"""The colours and kinds that no training description contains."""
_STEP_COLOR_COUNT, _STEP_KIND_COUNT = 6, 3


def _describe_all(kinds: Iterable[str], colors: Iterable[str]) -> list[str]:
    return [f"{kind} in {color}" for kind, color in product(kinds, colors)]


def _list_unseen_descriptions(split: Split) -> list[str]:
    colors, kinds = _UNSEEN[split]
    return _describe_all(_KINDS.values(), colors) + _describe_all(kinds, colors[:3])


FIXED_MARKS = {
    f"{color}_{name}": f"{kind} in {color}" for name, kind in _KINDS.items() for color in _COLORS
}
EXTRA_DESCRIPTIONS = [
    *_describe_all([*_KINDS.values(), *_EXTRA_KINDS.split()], [*_COLORS, *_EXTRA_COLORS.split()]),
    *(description for split in _UNSEEN for description in _list_unseen_descriptions(split)),
]


def sample_extra_marks(random: Random, split: Split) -> dict[str, str]:
    """Describe 18 overlays: by a new grid of kinds and colours in training, else by unseen ones."""
    if split == "training":
        # Half of the grids have the fixed kinds, and the fixed colours are the most frequent.
        kinds = [*_KINDS.values(), *(_EXTRA_KINDS.split() if random.random() < 0.5 else ())]
        colors = random.sample(_COLORS, random.randint(0, 2))
        colors += random.sample(_EXTRA_COLORS.split(), _STEP_COLOR_COUNT - len(colors))
        descriptions = _describe_all(random.sample(kinds, _STEP_KIND_COUNT), colors)
    else:
        descriptions = _list_unseen_descriptions(split)
    return {f"extra_{index}": description for index, description in enumerate(descriptions)}


def has_fixed_kind(description: str) -> bool:
    return get_kind(description) in _KINDS.values()


def get_kind(description: str) -> str:
    return description.partition(" ")[0]


def are_similar(one: str, other: str) -> bool:
    """Return whether two descriptions have the kind or the colour in common."""
    return any(a == b for a, b in zip(one.split(" in "), other.split(" in "), strict=True))
