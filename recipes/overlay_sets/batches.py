"""Tokenised examples for each training step. The data loader's worker processes generate them."""

from collections.abc import Mapping, Sequence
from math import sqrt
from random import Random
from typing import NamedTuple

from torch.utils.data import Dataset

from overlay_guard.engines.local import LocalEngine
from overlay_guard.request import Request
from overlay_guard.spans import NX
from overlay_guard.training.sampling import Example, encode_target, find_end_of_turn
from recipes.overlay_sets.cases import Case, OverlaySet, build_chat, sample_training_cases
from recipes.overlay_sets.readings import generate_injected_case
from recipes.overlay_sets.sources import Source

_INITIAL_STEPS = 300
_INJECTED_SHARE = 0.05
_UNIT_WEIGHT_TOKENS = 8


class Batch(NamedTuple):
    examples: list[Example]
    extra_overlays: Mapping[str, str]


class BatchDataset(Dataset[Batch]):
    """Maps a step's index to its batch. If `engine` has `nx`, some examples are under it."""

    def __init__(self, overlay_set: OverlaySet, source: Source, engine: LocalEngine) -> None:
        self._set, self._source, self._engine = overlay_set, source, engine
        self._end_of_turn = find_end_of_turn(engine)

    def __getitem__(self, step: int) -> Batch:
        initial_share = 1 - step / _INITIAL_STEPS if self._set.initial_mix else 0
        return self.sample_batch(Random(step), self._set.batch_size, initial_share)

    def sample_batch(self, random: Random, min_size: int, initial_share: float = 0) -> Batch:
        source, cases = self._set.bind_extra_overlays(self._source, random), list[Case]()
        has_nx = NX in self._engine.adapter_config.overlays
        while len(cases) < min_size:
            if has_nx and random.random() < _INJECTED_SHARE:
                cases.append(generate_injected_case([*self._set.overlays], random, source))
            else:
                mix = self._set.initial_mix if random.random() < initial_share else self._set.mix
                cases += sample_training_cases(mix, random, source)
        return Batch(self.encode_cases(cases), source.extra_overlays)

    def encode_cases(self, cases: Sequence[Case]) -> list[Example]:
        """Return an example for each case that has a target."""
        return [self._encode_case(case, case.target) for case in cases if case.target is not None]

    def _encode_case(self, case: Case, target: str) -> Example:
        prompt = self._engine.render(Request.parse(case.build_messages(), {}))
        target_ids = encode_target(self._engine, target) + [self._end_of_turn] * case.is_complete
        teacher_ids = None
        if case.teacher_text:
            chat = build_chat(case.task, case.teacher_text, case.layout)
            teacher_ids = self._engine.render(Request.parse(chat, {})).token_ids
        # The loss is a mean over the target, so at equal weights "No" would outweigh "Yes: ...".
        weight = sqrt(len(target_ids) / _UNIT_WEIGHT_TOKENS)
        return Example(prompt.token_ids, prompt.marks, target_ids, weight, teacher_ids)
