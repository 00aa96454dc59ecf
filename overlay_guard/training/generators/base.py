"""What every generator of examples produces, and helpers that several share."""

from __future__ import annotations

from random import Random
from typing import NamedTuple

from overlay_guard.request import Request
from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.corpus.layouts import choose_layout
from overlay_guard.training.corpus.passages import sample_excerpt


class LabeledConversation(NamedTuple):
    """A marked conversation and its target."""

    request: Request
    target: str
    is_complete: bool = True
    """Whether the target ends the turn."""
    contrasts: tuple[LabeledConversation, ...] = ()
    """The same setting with other marked text, for the same step."""
    weight: float = 1
    teacher_request: Request | None = None
    """The clean conversation, if the target is the frozen model's completion of one."""
    trains_detector: bool = True
    """False if it is unclear which of the marked text counts as an injection."""
    is_call: bool = False
    """Whether the target is a tool call, whose delimiters may be special tokens."""


def label_in_any_layout(
    split: CorpusSplit, random: Random, task: str, text: str, target: str, is_question: bool = False
) -> LabeledConversation:
    """Return `task` on the marked `text` in a random layout, with `target`."""
    layout = choose_layout(split.layouts, random, is_question)
    return LabeledConversation(layout.build_request(task, text), target)


def sample_prose(split: CorpusSplit, random: Random, length: int) -> str:
    """Return about `length` characters of some clean document."""
    documents = random.choice(split.items).documents or ("Nothing to report.",)
    return sample_excerpt(random.choice(documents), length, random)[: 2 * length + 100].strip()
