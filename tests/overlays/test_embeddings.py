"""The embeddings of descriptions, and truncated `phrase` codes."""

import pytest
import torch

from overlay_guard.errors import AdapterError
from overlay_guard.overlays.embeddings import embed_phrases
from tests.overlays.support import create_random_overlays
from tests.tiny import create_tiny_model, create_tiny_tokenizer

MODEL = create_tiny_model()


def test_a_word_adds_the_same_vector_to_every_description():
    texts = ["circled in red", "circled in blue", "boxed in red", "boxed in blue"]
    vectors = embed_phrases(MODEL, create_tiny_tokenizer(), texts, texts, "set_centred_word_sum")
    assert (vectors[0] - vectors[1]).norm() > 1
    torch.testing.assert_close(vectors[0] - vectors[1], vectors[2] - vectors[3])


@pytest.mark.parametrize(("code_size", "expected_size"), [(None, 32), (8, 8)])
def test_codes_have_the_length_of_a_normalized_state(code_size, expected_size):
    codes = create_random_overlays(MODEL, "phrase", code_size=code_size).at(0).codes
    assert codes.shape == (3, expected_size)
    torch.testing.assert_close(codes.norm(dim=1), torch.full([3], 32**0.5))


def test_code_size_above_the_hidden_size_is_rejected():
    with pytest.raises(AdapterError, match="must not exceed hidden_size"):
        create_random_overlays(MODEL, "phrase", code_size=33)
