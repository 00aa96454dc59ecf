"""The frozen embeddings of a `phrase` adapter, and adding overlays to one after training."""

from collections.abc import Mapping, Sequence, Sized
from itertools import chain

import torch
from torch.nn import functional
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.adapter import Adapter, create_config
from overlay_guard.overlays.base_model import compute_fingerprint, is_same_model
from overlay_guard.overlays.config import Pooling

MAX_DESCRIPTION_CHARACTERS = 1000

# Part of the file format: `centred_last_token` vectors are measured from the mean of these.
_CENTERING_PHRASES = (
    "written in pencil",
    "a list of names",
    "spoken slowly",
    "answer as usual",
    "printed on paper",
    "a short story",
    "kept for later",
    "plain text",
)


@torch.no_grad()
def embed_phrases(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    descriptions: Sequence[str],
    trained: Sequence[str] = (),
    pooling: Pooling | None = None,
) -> torch.Tensor:
    """Return a centred embedding of each description.

    Without centring, the shared component dominates: "circled in red" and "circled in blue" have a
    cosine of 0.96.

    Args:
        model: The base model.
        tokenizer: Its tokenizer.
        descriptions: The texts to embed.
        trained: Descriptions to include in the centre, beside a fixed set of phrases.
        pooling: `set_centred_word_sum` sums the words' input embeddings, so a word adds the same
            vector to every description. Any other value takes the last token's final state.

    Returns:
        Embeddings [descriptions, hidden].

    Raises:
        AdapterError: If a description is empty or too long.
    """
    if not all(0 < len(text.strip()) <= MAX_DESCRIPTION_CHARACTERS for text in descriptions):
        raise AdapterError(
            f"A phrase adapter needs a description of 1 to {MAX_DESCRIPTION_CHARACTERS:,} "
            "characters for each overlay. Give --overlay 'NAME=a few words'."
        )

    embed = _sum_word_embeddings if pooling == "set_centred_word_sum" else _embed_last_tokens
    texts = [text.strip() for text in (*_CENTERING_PHRASES, *trained, *descriptions)]
    fixed, members, vectors = embed(model, tokenizer, texts).split(
        [len(_CENTERING_PHRASES), len(trained), len(descriptions)]
    )
    # The fixed centre counts as one of the set, so that a single embedding is not zero.
    return torch.sub(vectors, torch.cat([fixed.mean(0, keepdim=True), members]).mean(0))


def _embed_last_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> torch.Tensor:
    def embed_text(text: str) -> torch.Tensor:
        # The first token is an attention sink, so a prefix precedes the description.
        ids = tokenizer.encode(f"This text is {text}", split_special_tokens=True)
        inputs = torch.tensor([ids], device=model.device)
        states: torch.Tensor = model.get_decoder()(input_ids=inputs).last_hidden_state
        return states[0, -1].float().cpu()

    return torch.stack([*map(embed_text, texts)])


def _sum_word_embeddings(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]
) -> torch.Tensor:
    """Each word is normalised, so that its weight does not depend on its number of tokens."""
    words = [text.split() for text in texts]
    rows = [
        tokenizer.encode(f" {word}", add_special_tokens=False, split_special_tokens=True)
        for word in chain(*words)
    ]
    token_ids = torch.tensor([*chain(*rows)], device=model.device)
    vectors = _sum_groups(model.get_input_embeddings()(token_ids).float().cpu(), rows)
    return _sum_groups(functional.rms_norm(vectors, vectors.shape[-1:]), words)


def _sum_groups(vectors: torch.Tensor, groups: Sequence[Sized]) -> torch.Tensor:
    return torch.stack([group.sum(0) for group in vectors.split([*map(len, groups)])])


def add_unseen_overlays(
    adapter: Adapter,
    descriptions: Mapping[str, str],
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
) -> Adapter:
    """Return a copy of a `phrase` adapter with overlays that it was never trained on.

    This is experimental. In the paper, such an overlay located its text but conveyed no
    instruction.

    Args:
        adapter: A `phrase` adapter that was trained with this package.
        descriptions: A description for each new overlay name.
        model: The adapter's base model.
        tokenizer: Its tokenizer.

    Raises:
        AdapterError: If an argument does not meet these conditions.
    """
    config = adapter.config
    validate_supports_unseen(adapter)
    if not is_same_model(config.fingerprint, compute_fingerprint(model)):
        raise AdapterError(
            f"The adapter {config.name} was trained for {config.base_model}. Use that."
        )
    changes = {
        "name": f"{config.name}-unseen",
        "overlays": (*config.overlays, *descriptions),
        "descriptions": {**config.descriptions, **descriptions},
        "unseen": (*config.unseen, *descriptions),
        "weights_sha256": None,
    }
    extended = Adapter(create_config(**config.model_dump() | changes)).requires_grad_(False)
    weights = extended.state_dict()
    for name, weight in adapter.state_dict().items():
        weights[name][: len(weight)] = weight
    trained = [text for name, text in config.descriptions.items() if name not in config.unseen]
    trained_descriptions = [] if config.pooling == "centred_last_token" else trained
    vectors = embed_phrases(
        model, tokenizer, list(descriptions.values()), trained_descriptions, config.pooling
    )
    extended.set_phrases(vectors, first=len(config.overlays))
    return extended


def validate_supports_unseen(adapter: Adapter) -> None:
    """Raise `AdapterError` unless `adapter` is a `phrase` adapter with a known `pooling`."""
    config = adapter.config
    if config.architecture != "phrase":
        raise AdapterError(
            f"{config.name} is a {config.architecture} adapter, and only a phrase adapter reads "
            "descriptions. Train one with --architecture phrase."
        )
    if config.pooling is None:
        raise AdapterError(
            f"{config.name} was imported, and how its descriptions became vectors is not known, "
            "so new ones would not match. Train a phrase adapter with `overlay-guard train`."
        )
