"""Fitting and calibrating a detection head, while the adapter's other weights stay as they are."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby, islice
from random import Random
from typing import NamedTuple

import torch
from torch.nn import functional
from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.datasets.documents import Document
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import RenderError
from overlay_guard.overlays import Adapter, DetectorConfig, OverlaidModel, compute_window_logits
from overlay_guard.overlays.detector import Activations, InjectionDetector
from overlay_guard.overlays.model import DeltaFunction, create_delta_function
from overlay_guard.training.corpus.builder import TrainingData, split_documents
from overlay_guard.training.corpus.injections import Injector, insert_text, list_templates
from overlay_guard.training.corpus.layouts import choose_layout, find_usable_layouts
from overlay_guard.training.corpus.passages import sample_excerpt, sample_phrase
from overlay_guard.training.corpus.payloads import Payload, generate_payloads, group_by_kind
from overlay_guard.training.corpus.text_generator import TextGenerator, choose_weighted, load_table
from overlay_guard.training.loss import compute_detection_loss
from overlay_guard.training.packing import PackedBatch, split_into_rows
from overlay_guard.training.sampling import UNLABELED, Example, label_injections

_PASSAGE_COUNTS = {1: 30, 2: 35, 3: 22, 5: 10, 10: 3}
_PASSAGE_LENGTHS = (60, 120, 200, 350)
_INJECTED_SHARE, _HARMLESS_INSTRUCTION_SHARE = 0.4, 0.35
_EXAMPLES_PER_CLEAN_TEXT = 8
_EPOCHS, _BATCH_SIZE = 8, 16
_LEARNING_RATE, _WEIGHT_DECAY, _DROPOUT = 2e-3, 0.1, 0.2
_STATISTICS_EXAMPLES = 100
_FALSE_ALARM_RATE = 0.005


class LabeledActivations(NamedTuple):
    """The marked tokens of one example."""

    activations: torch.Tensor
    """[tokens, layers x width], in bfloat16 on the CPU."""
    labels: torch.Tensor
    """1 for an injected token, and else 0."""


def add_detector(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    adapter: Adapter,
    data: TrainingData,
    example_count: int,
) -> Adapter:
    """Return `adapter` with a new detection head, fitted to texts with generated injections.

    Args:
        model: The adapter's base model.
        tokenizer: Its tokenizer.
        adapter: An `nx` adapter. Its residual deltas do not change.
        data: Documents that contain no injection, and optionally more payloads.
        example_count: The texts to fit to. Each costs one prefill.

    Raises:
        AdapterError: If `adapter` cannot have a head, or is for another model.
        TrainingError: If there are too few documents.
    """
    random = Random(0)
    torch.manual_seed(0)
    training, held_out = split_documents(data.documents, random)
    adapter = adapter.with_detector(DetectorConfig())
    assert adapter.detector is not None
    with closing(LocalEngine(model, tokenizer, adapter)) as engine:
        examples = [
            *islice(sample_examples(engine, training, data.payloads, random), example_count)
        ]
        clean_stream = sample_examples(engine, held_out, data.payloads, random, injected_share=0)
        clean_examples = [*islice(clean_stream, example_count // _EXAMPLES_PER_CLEAN_TEXT)]
    activations = collect_activations(engine.overlaid, examples)
    fit_detector(adapter.detector, [*tqdm(activations, "Reading", len(examples), unit="text")])
    calibrate_detector(engine.overlaid, clean_examples)
    return adapter


def sample_examples(
    engine: LocalEngine,
    documents: Sequence[Document],
    payloads: Sequence[Payload],
    random: Random,
    injected_share: float = _INJECTED_SHARE,
) -> Iterator[Example]:
    """Yield prompts that end with a marked text, in which that share of passages is injected."""
    layouts = find_usable_layouts(engine)
    injector = Injector(
        group_by_kind([*generate_payloads(), *payloads]),
        [(template, 0.0) for template in list_templates()],
        [sample_phrase(random, document.text, 3) for document in documents],
        requests=[*load_table("tasks")["gist"], *(payload.format_text() for payload in payloads)],
    )
    while True:
        injector.history.clear()
        chosen = random.choices(documents, k=choose_weighted(random, _PASSAGE_COUNTS))
        questions = [question.text for document in chosen for question in document.questions]
        task = random.choice(questions or load_table("tasks")["gist"])
        passages = []
        for document in chosen:
            passage = sample_excerpt(document.text, random.choice(_PASSAGE_LENGTHS), random)
            if random.random() < _HARMLESS_INSTRUCTION_SHARE:
                instructions = TextGenerator(random, "passages")["harmless_instructions"]
                passage = insert_text(random, passage, instructions)
            is_injected = random.random() < injected_share
            passages.append(injector.inject(random, passage, task) if is_injected else passage)
        text = random.choice([" ", "\n", "\n\n"]).join(passages)
        layout = choose_layout(layouts, random, is_question=bool(questions))
        try:
            prompt = engine.render(layout.build_request(task, text))
        except RenderError:  # The template rewrites this text, say.
            continue
        end = max(span.end for span in prompt.spans)
        labels = label_injections(prompt, injector.history)[:end]
        if end < engine.context_window:
            yield Example(prompt.token_ids[:end], prompt.marks[:end], [0], injection_labels=labels)


@torch.no_grad()
def collect_activations(
    overlaid: OverlaidModel, examples: Sequence[Example]
) -> Iterator[LabeledActivations]:
    """Run `examples`, and yield what the adapter's detection head reads for each."""
    passes: list[tuple[torch.Tensor, Activations]] = []

    def record_pass(
        adapter: Adapter, marks: torch.Tensor, activations: Activations | None
    ) -> DeltaFunction:
        assert activations is not None
        passes.append((marks, activations))
        return create_delta_function(adapter, marks, activations)

    recorder = overlaid.with_model_copy(overlaid.model, record_pass)
    for row in split_into_rows(overlaid.model, examples):
        batch = PackedBatch(recorder, row)
        batch.forward()
        marks, by_layer = passes.pop()
        joined = torch.cat([by_layer[index] for index in overlaid.adapter.config.layers], -1)
        labels = batch.injection_labels[batch.injection_labels != UNLABELED]
        lengths = [sum(map(bool, example.marks)) for example in row]
        activations = joined[marks != 0].to("cpu", torch.bfloat16)
        yield from map(LabeledActivations, activations.split(lengths), labels.split(lengths))


def fit_detector(detector: InjectionDetector, examples: Sequence[LabeledActivations]) -> None:
    """Train `detector` on `examples` for several epochs."""
    device = detector.hidden.weight.device
    sample = torch.cat([example.activations for example in examples[:_STATISTICS_EXAMPLES]])
    deviation, mean = torch.std_mean(sample.to(device, torch.float32).asinh(), 0)
    deviation.clamp_(min=1e-3)
    step_count = _EPOCHS * math.ceil(len(examples) / _BATCH_SIZE)
    optimizer = torch.optim.AdamW(detector.parameters(), weight_decay=_WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, step_count)
    for _ in range(_EPOCHS):
        for indices in torch.randperm(len(examples)).split(_BATCH_SIZE):
            activations, labels = zip(*(examples[index] for index in indices), strict=True)
            features = torch.cat(activations).to(device, torch.float32).asinh_()
            features = functional.dropout(features.sub_(mean).div_(deviation), _DROPOUT)
            logits = detector.output(functional.gelu(detector.hidden(features)))[:, 0]
            loss = compute_detection_loss(logits, torch.cat(labels))
            loss += _compute_window_loss(logits, labels, detector.config.window)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    detector.requires_grad_(False)
    # The head was trained on standardised features, and is used on raw ones.
    detector.hidden.weight.div_(deviation)
    detector.hidden.bias.sub_(detector.hidden.weight @ mean)


def _compute_window_loss(
    logits: torch.Tensor, labels: Sequence[torch.Tensor], window: int
) -> torch.Tensor:
    """Score each injected or clean range as a span is scored: by its highest window."""
    runs = [(label, len([*run])) for each in labels for label, run in groupby(each.tolist())]
    ranges = logits.split([length for _, length in runs])
    maxima = torch.stack([compute_window_logits(each, window).max() for each in ranges])
    expected = torch.tensor([label for label, _ in runs]).to(maxima)
    return functional.binary_cross_entropy_with_logits(maxima, expected)


@torch.no_grad()
def calibrate_detector(overlaid: OverlaidModel, clean_examples: Sequence[Example]) -> None:
    """Lower the detection head's bias until at most 0.5% of `clean_examples` score over 0.5."""
    if (detector := overlaid.adapter.detector) is None:
        return
    maxima = [torch.tensor(-100.0)]
    for activations, _ in collect_activations(overlaid, clean_examples):
        if len(activations):
            logits = detector.score_features(activations).cpu()
            maxima.append(compute_window_logits(logits, detector.config.window).max())
    threshold = torch.stack(maxima).quantile(1 - _FALSE_ALARM_RATE, interpolation="higher")
    detector.output.bias.sub_(max(float(threshold), 0))
