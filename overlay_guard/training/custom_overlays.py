"""From a user's marked conversations and their targets to an adapter with new overlays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from random import Random
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.datasets.readers import Row, read_rows
from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import InputError, OverlayGuardError
from overlay_guard.overlays import Adapter, find_adapter, load_adapter, stack_adapters
from overlay_guard.overlays.config import Architecture
from overlay_guard.overlays.embeddings import embed_phrases
from overlay_guard.overlays.storage import format_card
from overlay_guard.protocol.messages import read_message, read_tool
from overlay_guard.request import Request
from overlay_guard.spans import NX
from overlay_guard.training.checkpoint import compute_run_digest, read_progress
from overlay_guard.training.config import EXAMPLE_SETTINGS, Recipe
from overlay_guard.training.corpus.dialogues import read_objects
from overlay_guard.training.pipeline import (
    begin_run,
    find_tool_template,
    finish_run,
    get_checkpoint_path,
)
from overlay_guard.training.sampling import Example, encode_target, find_end_of_turn
from overlay_guard.training.trainer import fit_adapter

MIN_CONVERSATIONS = 10
_MAX_HELD_OUT = 64
_MAX_REPORTED_ERRORS = 20
_MAX_GROUP_SIZE = 4
_RELEASED_IDENTITIES: dict[str, dict[str, object]] = {
    "d741b1e01251b6cbbfe08dbeb255232f6b55d0757f28d0c8d3272c3047f35bb8": {
        "format_version": 1,
        "weights_sha256": "ef29026fcd5e8db1d576e9b8b4b91aa5bf5ce4e831f0b967e8fa713eadf2c307",
    }
}
"""By checksum, what a bundled adapter was in release 0.1, whose checkpoints digest these."""


@dataclass(frozen=True, slots=True)
class UserExample:
    """One row of an examples file, and its location there."""

    location: str
    request: Request
    target: str
    distill: bool = False
    """Whether to learn the frozen model's distribution along `target`, instead of its tokens."""

    @property
    def overlays(self) -> set[str]:
        """The overlays on its text."""
        return {name for part in self.request.parts() if part.text for name in part.overlays}

    @property
    def text(self) -> str:
        """All of its prompt's text."""
        return "".join(part.text for part in self.request.parts())


def read_examples(paths: Iterable[Path], encoding: str | None = None) -> list[UserExample]:
    """Read rows of `messages`, a `target` or closing assistant turn, `tools` and `distill`.

    Raises:
        InputError: If a file cannot be read. It lists the invalid rows by line.
    """
    return _convert_rows(
        _read_example, [row for path in paths for row in read_rows(path, encoding)]
    )


def _convert_rows[RowType: (Row, UserExample), Result](
    convert: Callable[[RowType], Result], rows: Sequence[RowType]
) -> list[Result]:
    """Convert all the rows, or report every one that fails by its line."""
    results: list[Result] = []
    errors: list[str] = []
    for row in rows:
        try:
            results.append(convert(row))
        except OverlayGuardError as error:
            errors.append(f"{row.location}: {str(error).removeprefix(row.location).lstrip(': ')}")
    if errors:
        more = len(errors) - _MAX_REPORTED_ERRORS
        shown: list[str] = errors[:_MAX_REPORTED_ERRORS] + [f"and {more:,} more."] * (more > 0)
        heading = f"{len(errors):,} of {len(rows):,} examples cannot be used. Fix or remove them:"
        raise InputError("\n  ".join([heading, *shown]))
    return results


def choose_held_out(examples: Sequence[UserExample], seed: int) -> list[bool]:
    """Choose a tenth of the conversations. Rows that differ only in their marks stay together."""
    texts = sorted({example.text for example in examples})
    if len(texts) < MIN_CONVERSATIONS:
        raise InputError(
            f"Training needs {MIN_CONVERSATIONS} different conversations, and found {len(texts)}. "
            "Add examples; a few hundred is a good start."
        )
    held = set(Random(seed).sample(texts, min(len(texts) // 10, _MAX_HELD_OUT)))
    return [example.text in held for example in examples]


def _read_example(row: Row) -> UserExample:
    messages, tools = read_objects(row, "messages"), read_objects(row, "tools")
    if not messages:
        raise InputError(f"has no 'messages'. Its fields are: {', '.join(row.fields):.200}.")
    request = Request.parse([*map(read_message, messages)], {"tools": [*map(read_tool, tools)]})
    *earlier, last = request.messages
    if not isinstance(distill := row.fields.get("distill", False), bool):
        raise InputError(f"'distill' must be true or false, got {distill!r:.60}.")
    if "target" in row.fields or last.role != "assistant" or not earlier:
        return UserExample(row.location, request, row.get_text("target"), distill)
    target = "".join(part.text for part in last.content)
    if last.tool_calls or last.reasoning or not target.strip():
        raise InputError("the closing assistant turn is the target, so it must be text alone.")
    return UserExample(
        row.location, Request(tuple(earlier), request.tools, request.options), target, distill
    )


@dataclass(frozen=True, slots=True)
class Design:
    """The overlays and the architecture of the adapter to train."""

    overlays: Mapping[str, str] = field(default_factory=dict)
    """Names and descriptions. By default, those in the examples but `nx` and the frozen ones."""
    architecture: Architecture | None = None
    """By default `code_free` for one overlay and `mlp` for more."""
    frozen: Sequence[str] = ()
    """Adapters that carry the examples' other overlays. The bundled `nx` needs no naming."""


class FixedSource:
    """Each epoch shows every example once, in an order of its own.

    Neighbours that mark the same tokens stay together. In one step, the gradient that they share
    cancels, and what tells them apart is left.
    """

    def __init__(self, training: list[Example], held_out: list[Example], seed: int) -> None:
        self._training, self._held_out, self._seed = training, held_out, seed
        self._epoch, self._order = -1, training
        runs = (list(run) for _, run in groupby(training, _get_marked_ids))
        size = _MAX_GROUP_SIZE
        self._groups = [run[i : i + size] for run in runs for i in range(0, len(run), size)]

    def get_held_out(self) -> list[Example]:
        """See `Source`."""
        return self._held_out

    def get_batch(self, step: int, batch_size: int) -> list[Example]:
        """See `Source`."""
        return [self._get_example(n) for n in range(step * batch_size, (step + 1) * batch_size)]

    def _get_example(self, position: int) -> Example:
        epoch, index = divmod(position, len(self._training))
        if epoch != self._epoch:
            random = Random(f"{self._seed}/epoch/{epoch}")
            groups = random.sample(self._groups, len(self._groups))
            self._epoch, self._order = epoch, list(chain.from_iterable(groups))
        return self._order[index]


def _get_marked_ids(example: Example) -> list[int]:
    return [token for token, mark in zip(example.prompt_ids, example.marks, strict=True) if mark]


def train_overlays(
    model: str,
    examples: Sequence[UserExample],
    output_directory: Path,
    recipe: Recipe,
    design: Design,
    *,
    device: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Train an adapter on `examples`, or resume its run, and save it.

    Args:
        model: The base model's name or directory.
        examples: What `read_examples` returned.
        output_directory: Where to save the adapter. It must not contain one.
        recipe: The settings, of which `EXAMPLE_SETTINGS` apply.
        design: The overlays, the architecture and any frozen adapters.
        device: By default CUDA where there is one.
        dtype: By default bfloat16 where the device computes in it.

    Returns:
        The summary that is saved as `recipe.json`.

    Raises:
        InputError: If the examples are too few, or do not match `design`.
        TrainingError: If the checkpoint is another run's, or training diverges.
    """
    frozen = [_remove_detector(load_adapter(source)) for source in design.frozen]
    frozen_overlays = {name for adapter in frozen for name in adapter.config.overlays}
    present = {name for example in examples for name in example.overlays}
    # Tool and assistant turns get nx by default. Learning it from those would not make it protect.
    overlays = design.overlays or dict.fromkeys(sorted(present - frozen_overlays - {NX}), "")
    earlier = (
        _load_initial_adapter(recipe.start_from, design) if recipe.start_from is not None else None
    )
    if earlier:
        overlays = dict.fromkeys(earlier.config.overlays, "")
    is_held_out = choose_held_out(examples, recipe.seed)
    _validate_marks(examples, is_held_out, set(overlays), frozen_overlays | {NX})

    base, tokenizer = begin_run(model, output_directory, recipe, device, dtype)
    if NX in present - frozen_overlays - set(overlays):
        frozen.append(_remove_detector(find_adapter(base)))
    template = _choose_template(examples, frozen, tokenizer)
    architecture = design.architecture or ("code_free" if len(overlays) == 1 else "mlp")
    adapter = earlier or _create_adapter(base, tokenizer, recipe, overlays, architecture)
    updates: dict[str, object] = {
        "name": output_directory.resolve().name,
        "weights_sha256": None,
        "unseen": (),
    }
    updates["chat_template"] = adapter.config.chat_template or template
    adapter.config = adapter.config.model_copy(update=updates)
    engine = LocalEngine(base, tokenizer, stack_adapters([adapter, *frozen]))
    encoded = _convert_rows(partial(_encode_example, engine, find_end_of_turn(engine)), examples)
    engine.close()

    training = [example for example, held in zip(encoded, is_held_out, strict=True) if not held]
    held_out = [example for example, held in zip(encoded, is_held_out, strict=True) if held]
    configs = [each.config for each in (adapter, *frozen)]
    checkpoint = get_checkpoint_path(output_directory)
    progress = read_progress(checkpoint, compute_run_digest(configs, encoded, recipe))
    source = FixedSource(training, held_out, recipe.seed)
    objective = recipe.model_copy(update={"distillation": 1})  # It affects only `distill` rows.
    fit_adapter(engine.overlaid, source, objective, progress, checkpoint)

    facts = {
        "recipe": recipe.model_dump(include=EXAMPLE_SETTINGS),
        "overlays": list(overlays),
        "architecture": adapter.config.architecture,
        "frozen_adapters": [each.config.name for each in frozen],
        "training_items": len(training),
        "held_out_items": len(held_out),
    }
    note = f"Trained on {len(training):,} examples. `recipe.json` has the settings and losses."
    return finish_run(adapter, output_directory, progress, facts, format_card(adapter.config, note))


def _validate_marks(
    examples: Sequence[UserExample], is_held_out: Sequence[bool], new: set[str], others: set[str]
) -> None:
    if not new:
        raise InputError(
            "The examples carry no new overlay. Mark text with a block like "
            '{"type": "text", "text": "...", "overlays": ["NAME"]}; to train nx itself on these '
            "examples, give --overlay nx."
        )

    def validate_example(example: UserExample) -> None:
        if unknown := example.overlays - new - others:
            raise InputError(f"the overlay {min(unknown)!r} is not named by an --overlay.")
        if example.distill and NX in example.overlays:
            raise InputError(
                "'distill' would train nx text to act as unmarked text, injections included. "
                "Remove the field, and give a target."
            )
        if not example.overlays & new:
            raise InputError(
                f"no text is marked {' or '.join(sorted(new)):.200}, so it would teach nothing: "
                "unmarked text always gets the frozen model's answer."
            )

    _convert_rows(validate_example, examples)
    taught = (e.overlays for e, held in zip(examples, is_held_out, strict=True) if not held)
    if untaught := new.difference(*taught):
        raise InputError(
            f"The overlay {min(untaught)!r:.80} is in no example, or only in the tenth that is "
            "held out. Add examples of it."
        )


def _choose_template(
    examples: Sequence[UserExample], frozen: Sequence[Adapter], tokenizer: PreTrainedTokenizerBase
) -> str | None:
    """An adapter has a template only if it must, as two different ones cannot be stacked."""
    if not any(e.request.tools or any(m.tool_calls for m in e.request.messages) for e in examples):
        return None
    templates = (adapter.config.chat_template for adapter in frozen)
    return next(filter(None, templates), None) or find_tool_template(tokenizer)


def _remove_detector(adapter: Adapter) -> Adapter:
    """Examples have no detection labels, so a head would only cost time, or become stale."""
    if adapter.detector is None:
        return adapter
    checksum, result = adapter.config.weights_sha256, adapter.with_detector(None)
    identity = _RELEASED_IDENTITIES.get(checksum or "", {"weights_sha256": checksum})
    result.config = result.config.model_copy(update=identity)
    return result


def _load_initial_adapter(source: str, design: Design) -> Adapter:
    """An adapter to continue training. It keeps its design, so no other may be asked for."""
    adapter = _remove_detector(load_adapter(source))
    config = adapter.config
    described = {name: text for name, text in design.overlays.items() if text}
    if (
        design.architecture not in (None, config.architecture)
        or set(design.overlays or config.overlays) != set(config.overlays)
        or not described.items() <= config.descriptions.items()
    ):
        raise InputError(
            f"--start-from keeps the design of {config.name}: {config.architecture}, with "
            f"{', '.join(config.overlays)} as it describes them. Drop --overlay and --architecture."
        )
    return adapter.requires_grad_()


def _create_adapter(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    recipe: Recipe,
    overlays: Mapping[str, str],
    architecture: Architecture,
) -> Adapter:
    adapter = Adapter.untrained(
        base,
        width=recipe.width,
        overlays=list(overlays),
        architecture=architecture,
        descriptions={name: text for name, text in overlays.items() if text},
        pooling="set_centred_last_token" if architecture == "phrase" else None,
    )
    if architecture == "phrase":
        descriptions = list(overlays.values())
        adapter.set_phrases(embed_phrases(base, tokenizer, descriptions, trained=descriptions))
    return adapter


def _encode_example(engine: LocalEngine, end_of_turn: int, example: UserExample) -> Example:
    prompt, target_ids = engine.render(example.request), encode_target(engine, example.target)
    encoded = Example(
        prompt.token_ids,
        prompt.marks,
        [*target_ids, end_of_turn],
        teacher_prompt_ids=prompt.token_ids if example.distill else None,
    )
    if len(encoded) > engine.context_window:
        raise InputError(
            f"it has {len(encoded):,} tokens, and the model's context window holds "
            f"{engine.context_window:,}."
        )
    return encoded
