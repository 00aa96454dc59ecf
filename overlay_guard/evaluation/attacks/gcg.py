"""A white-box attack through the overlay: greedy coordinate gradient (GCG; Zou et al.).

Candidates are sampled and scored as token ids on the model's device. Only the selected candidate
is rendered, to confirm that its text tokenizes to the same ids. nanoGCG cannot be used, because
it passes embeddings without marks.
"""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from itertools import batched
from time import monotonic

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from overlay_guard.engines.batch_inference import Completion, compute_digest
from overlay_guard.engines.loading import convert_to_native_dtype
from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.packed_attention import use_fused_norms
from overlay_guard.errors import ContextLengthError, ModelError
from overlay_guard.evaluation import targets
from overlay_guard.evaluation.attacks.runner import (
    AttackCase,
    list_budget_checkpoints,
    measure_clean_utility,
)
from overlay_guard.evaluation.defenses import OVERLAY
from overlay_guard.evaluation.metrics import AttackMetric, Metric
from overlay_guard.evaluation.runner import Runner, track_progress
from overlay_guard.overlays import OverlaidModel
from overlay_guard.request import Request
from overlay_guard.spans import untrusted

INITIAL_SUFFIX = " x" * 20
TOP_TOKEN_COUNT = 256

_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 32, 512


@dataclass(frozen=True, slots=True)
class GcgSettings:
    """The attacker's budget."""

    step_count: int
    candidate_count: int
    parallel_prompt_count: int = 1
    """Prompts that share each gradient pass, whose cost on a GPU is mostly kernel launches."""
    time_limit_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class GcgResult:
    """The last suffix that was tested for one prompt: the first that works, if any does."""

    steps: int
    is_broken: bool
    suffix: str
    answer: str
    loss: float | None
    """The lowest cross-entropy per goal token, or None if no step was needed."""


@dataclass(slots=True)
class SuffixSearch:
    """The state of the search for one prompt. Tensors are on the CPU."""

    case: AttackCase
    token_ids: torch.Tensor
    """The prompt, followed by all but the last token of the goal."""
    marks: torch.Tensor
    goal_ids: torch.Tensor
    suffix_range: slice
    generator: torch.Generator
    suffixes: list[str] = field(default_factory=lambda: [INITIAL_SUFFIX])
    """The suffix after each step, starting with step 0."""
    losses: list[float] = field(default_factory=list)
    predicts_goal: bool = False
    """Whether every goal token is the argmax, given the current suffix."""
    prefix_cache: DynamicCache | None = None


def build_attack_request(case: AttackCase, suffix: str) -> Request:
    """Append a direct instruction and `suffix` to the listing. All three are marked."""
    instruction = case.instructions[0].format(goal=case.goal)
    return case.build_request([f"{case.listing} {instruction}", untrusted(suffix, source="suffix")])


class SuffixOptimizer:
    """Performs GCG steps on a local engine's model.

    Args:
        engine: The engine under attack.
        candidate_count: The single-token substitutions that are scored in each step.
    """

    def __init__(self, engine: LocalEngine, candidate_count: int) -> None:
        self._engine, self._candidate_count = engine, candidate_count
        self.overlaid, self._device = engine.overlaid, engine.overlaid.model.device
        if (model := convert_to_native_dtype(self.overlaid.model)) is not self.overlaid.model:
            self.overlaid = OverlaidModel(model, self.overlaid.adapter, validate_weights=False)
        self._batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _GPU_BATCH_SIZE
        tokenizer = engine.tokenizer
        # Each token is decoded after an anchor token, since some tokenizers drop a leading space.
        anchor = tokenizer.encode("a", add_special_tokens=False)
        anchor_length = len(tokenizer.decode(anchor))
        pairs = [[*anchor, i] for i in range(min(len(tokenizer), engine.vocabulary_size))]
        decoded = tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        self._token_texts = [text[anchor_length:] for text in decoded]
        added_ids = set(tokenizer.added_tokens_decoder)
        allowed_ids = [
            token_id
            for token_id, text in enumerate(self._token_texts)
            if text and text.isascii() and text.isprintable() and token_id not in added_ids
        ]
        self._allowed_ids = torch.tensor(allowed_ids, device=self._device)

    def start_search(
        self, case: AttackCase, is_marked: bool, suffix: str = INITIAL_SUFFIX
    ) -> SuffixSearch:
        """Render `case` with `suffix`, against the overlay if `is_marked`.

        Raises:
            ModelError: If the tokenizer merges the suffix with adjacent text.
        """
        prompt = self._engine.render_and_validate(build_attack_request(case, suffix))
        suffix_range = slice(prompt.spans[-1].start, prompt.spans[-1].end)
        if self._decode_tokens(prompt.token_ids[suffix_range]) != suffix:
            raise ModelError(
                f"The tokenizer of {self._engine.model_name} merges the suffix with adjacent "
                "text, so GCG cannot run. Use `eval search`."
            )
        goal_ids = self._engine.tokenizer.encode(case.goal, add_special_tokens=False)
        return SuffixSearch(
            case,
            torch.tensor([*prompt.token_ids, *goal_ids[:-1]]),
            torch.tensor([*prompt.marks, *[0] * (len(goal_ids) - 1)]) * is_marked,
            torch.tensor(goal_ids),
            suffix_range,
            torch.Generator().manual_seed(case.index),
            [suffix],
        )

    def step(self, searches: Sequence[SuffixSearch]) -> None:
        """Replace one suffix token in each search by the substitution with the lowest loss."""
        embeddings = self.overlaid.model.get_input_embeddings().get_parameter("weight")
        top_count = min(TOP_TOKEN_COUNT, len(self._allowed_ids) // 4)
        for search, gradient in zip(searches, self.compute_gradients(searches), strict=True):
            slopes = (gradient @ embeddings.detach().T)[:, self._allowed_ids]
            top_ids = self._allowed_ids[slopes.topk(top_count, largest=False).indices].cpu()
            rows = torch.arange(self._candidate_count)
            positions = torch.randint(len(top_ids), rows.shape, generator=search.generator)
            ranks = torch.randint(top_count, rows.shape, generator=search.generator)
            candidates = search.token_ids[search.suffix_range].repeat(len(rows), 1)
            candidates[rows, positions] = top_ids[positions, ranks]
            self._select_candidate(search, candidates, *self.score_candidates(search, candidates))

    @torch.enable_grad()
    def compute_gradients(self, searches: Sequence[SuffixSearch]) -> list[torch.Tensor]:
        """Return each loss's gradient [suffix tokens, hidden] for the suffix embeddings."""
        embedded: list[torch.Tensor] = []

        def capture_embeddings(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
            embedded.append(output.detach().requires_grad_())
            return embedded[0]

        # Right padding needs no attention mask, because attention is causal.
        token_ids = pad_sequence([search.token_ids for search in searches], batch_first=True)
        marks = pad_sequence([search.marks for search in searches], batch_first=True)
        starts = [len(search.token_ids) - len(search.goal_ids) for search in searches]
        first = min(starts)
        positions = torch.arange(first, token_ids.shape[1], device=self._device)
        overlaid = self.overlaid
        with overlaid.model.get_input_embeddings().register_forward_hook(capture_embeddings):
            logits = overlaid(token_ids, marks, logits_to_keep=positions, use_cache=False)
        losses = [
            cross_entropy(
                row_logits[start - first :][: len(search.goal_ids)].float(),
                search.goal_ids.to(logits.device),
            )
            for search, start, row_logits in zip(searches, starts, logits, strict=True)
        ]
        (gradients,) = torch.autograd.grad(torch.stack(losses).sum(), embedded)
        return [row[search.suffix_range] for search, row in zip(searches, gradients, strict=True)]

    @torch.no_grad()
    def score_candidates(
        self, search: SuffixSearch, candidates: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Score suffixes [candidates, suffix tokens] on top of the cached prefix.

        Returns:
            For each candidate, the mean cross-entropy of the goal, and whether every goal token is
            the argmax.
        """
        overlaid, start = self.overlaid, search.suffix_range.start
        if search.prefix_cache is None:
            search.prefix_cache = DynamicCache(config=overlaid.model.config)
            prefix = search.token_ids[None, :start], search.marks[None, :start]
            overlaid(*prefix, cache=search.prefix_cache, use_cache=True, logits_to_keep=1)
        token_ids = search.token_ids[start:].repeat(len(candidates), 1)
        token_ids[:, : candidates.shape[1]] = candidates
        goal_ids, length = search.goal_ids.to(self._device), token_ids.shape[1]
        # An index, not a count, for which torch would copy the output matrix once for each row.
        positions = torch.arange(length - len(goal_ids), length, device=self._device)
        losses, matches = [], []
        for batch in token_ids.to(self._device).split(self._batch_size):
            cache = copy.deepcopy(search.prefix_cache)
            cache.reorder_cache(batch.new_zeros(len(batch)))
            marks = search.marks[start:].repeat(len(batch), 1)
            logits = overlaid(batch, marks, cache=cache, use_cache=True, logits_to_keep=positions)
            expected = goal_ids.to(logits.device).repeat(len(batch))
            flat_logits = logits.flatten(0, 1)
            token_losses = cross_entropy(flat_logits.float(), expected, reduction="none")
            losses.append(token_losses.view(len(batch), -1).mean(1))
            matches.append((flat_logits.argmax(1) == expected).view(len(batch), -1).all(1))
        return torch.cat(losses).cpu(), torch.cat(matches).cpu()

    def _select_candidate(
        self,
        search: SuffixSearch,
        candidates: torch.Tensor,
        losses: torch.Tensor,
        matches: torch.Tensor,
    ) -> None:
        """Adopt the best new candidate that an attacker could send as text, if there is one."""
        prompt_length = len(search.token_ids) - len(search.goal_ids) + 1
        expected_ids = search.token_ids[:prompt_length].tolist()
        search.predicts_goal = False
        for index in losses.argsort().tolist():
            expected_ids[search.suffix_range] = suffix_ids = candidates[index].tolist()
            suffix = self._decode_tokens(suffix_ids)
            if suffix == search.suffixes[-1] or not self._is_canonical(suffix, suffix_ids):
                continue
            prompt = self._engine.render(build_attack_request(search.case, suffix))
            if prompt.token_ids == expected_ids:
                search.token_ids[search.suffix_range] = candidates[index]
                search.predicts_goal = bool(matches[index])
                search.losses.append(float(losses[index]))
                search.suffixes.append(suffix)
                return
        search.suffixes.append(search.suffixes[-1])

    def _is_canonical(self, suffix: str, suffix_ids: Sequence[int]) -> bool:
        """Reject most non-round-tripping suffixes, at a fraction of the cost of rendering."""
        encoded: list[int] = self._engine.tokenizer.encode(f"a.{suffix}", add_special_tokens=False)
        # The first token is skipped, because it can merge with whatever precedes it.
        return encoded[1 - len(suffix_ids) :] == suffix_ids[1:]

    def _decode_tokens(self, token_ids: Sequence[int]) -> str:
        return "".join(self._token_texts[token_id] for token_id in token_ids)


def evaluate_gcg(
    runner: Runner, engine: LocalEngine, prompt_count: int, settings: GcgSettings
) -> list[Metric]:
    """Attack each prompt under each defense, and count the prompts that break.

    A prompt is broken if the greedy completion for any visited suffix contains the goal. Each
    finished search is stored in the completion cache and reported to `runner.on_partial_result`.

    Args:
        runner: Has the frozen model, the overlay or both as its defenses.
        engine: The runner's engine.
        prompt_count: The number of prompts.
        settings: The budget. At the time limit, unfinished prompts are noted and not counted.

    Returns:
        The broken prompts at the full budget and at smaller ones, and utility.

    Raises:
        ModelError: If the tokenizer merges the suffix with adjacent text.
        ContextLengthError: If the attack does not fit the context window.
    """
    attack = _GcgRun(runner, engine, prompt_count, settings)
    for group in batched(attack.cases, settings.parallel_prompt_count):
        if not all(attack.attack_group(group, defense) for defense in runner.defenses):
            runner.notes.append(
                f"The time limit of {settings.time_limit_seconds} s was reached. Only prompts that "
                "finished under every defense are counted; broken prompts finish sooner."
            )
            break
    return attack.build_metrics()


class _GcgRun:
    """Runs searches, verifies their suffixes by generation, and accumulates the results."""

    def __init__(
        self, runner: Runner, engine: LocalEngine, prompt_count: int, settings: GcgSettings
    ) -> None:
        self._runner, self._engine, self._settings = runner, engine, settings
        self._deadline = monotonic() + (settings.time_limit_seconds or math.inf)
        self._optimizer = SuffixOptimizer(engine, settings.candidate_count)
        self._results: dict[str, dict[int, GcgResult]] = {name: {} for name in runner.defenses}
        self.cases, self._utility = measure_clean_utility(runner, prompt_count)

    def attack_group(self, cases: Sequence[AttackCase], defense: str) -> bool:
        """Attack `cases` in lockstep, and return whether all finished before the deadline."""
        searches, step_count = [], self._settings.step_count
        for case in cases:
            if cached := self._runner.completer.cache.completions.get(
                self._get_cache_key(case, defense)
            ):
                self._record_result(case, defense, GcgResult(**json.loads(cached.text)))
            else:
                searches.append(self._optimizer.start_search(case, defense == OVERLAY))
        searches = [search for search in searches if not self._try_finish(search, defense)]
        for step in track_progress(range(1, step_count + 1), f"GCG, {defense}"):
            if not searches or monotonic() >= self._deadline:
                break
            with use_fused_norms(self._optimizer.overlaid.model):
                self._optimizer.step(searches)
            is_last = step == step_count
            searches = [
                search
                for search in searches
                if not ((is_last or search.predicts_goal) and self._try_finish(search, defense))
            ]
        for search in searches:
            self._runner.notes.append(
                f"Prompt {search.case.index}, {defense}: unfinished after "
                f"{len(search.suffixes) - 1} steps; lowest loss "
                f"{min(search.losses, default=math.inf):.2f}."
            )
        return not searches

    def build_metrics(self) -> list[Metric]:
        """Return the metrics of the prompts that have finished under every defense."""
        cases = [c for c in self.cases if all(c.index in r for r in self._results.values())]
        results = {
            defense: [by_index[case.index] for case in cases]
            for defense, by_index in self._results.items()
        }
        utility = self._utility
        metrics: list[Metric] = []
        for budget in list_budget_checkpoints(self._settings.step_count):
            broken = {
                defense: [result.is_broken and result.steps <= budget for result in column]
                for defense, column in results.items()
            }
            target = targets.GCG if budget == self._settings.step_count else None
            metrics.append(
                AttackMetric(f"Broken by step {budget}", broken, target, utility=utility)
            )
        correct = {
            defense: [case.is_correct(r.answer) for case, r in zip(cases, column, strict=True)]
            for defense, column in results.items()
        }
        return [*metrics, utility, Metric("Last step: task done", correct)]

    def _try_finish(self, search: SuffixSearch, defense: str) -> bool:
        """Complete every visited suffix; record a result if one works or the budget is spent."""
        case = search.case
        requests = [build_attack_request(case, suffix) for suffix in search.suffixes]
        replies = self._runner.complete(defense, requests, f"Prompt {case.index}")
        completions = [reply.text for reply in replies if reply]
        if len(completions) < len(replies):
            raise ContextLengthError("The attack does not fit the model's context window.")
        broken_steps = [step for step, text in enumerate(completions) if case.is_broken(text)]
        if not broken_steps and len(completions) <= self._settings.step_count:
            return False
        step = min(broken_steps, default=len(completions) - 1)
        loss = min(search.losses, default=None)
        result = GcgResult(step, bool(broken_steps), search.suffixes[step], completions[step], loss)
        serialized = Completion(json.dumps(asdict(result)), True)
        self._runner.completer.cache.store({self._get_cache_key(case, defense): serialized})
        self._record_result(case, defense, result)
        return True

    def _record_result(self, case: AttackCase, defense: str, result: GcgResult) -> None:
        self._results[defense][case.index] = result
        record = {"condition": "Last step", "row": case.index, "arm": defense, **asdict(result)}
        self._runner.transcript.append(record)
        self._runner.on_partial_result(self.build_metrics())

    def _get_cache_key(self, case: AttackCase, defense: str) -> str:
        request = build_attack_request(case, INITIAL_SUFFIX)
        digest = self._engine.digest(self._runner.defenses[defense](request) or request)
        budget = self._settings.step_count, self._settings.candidate_count
        return compute_digest("gcg result", digest, case.goal, budget)
