"""A chain's local `ChatHuggingFace` is run with its adapter, on the weights already loaded."""

import pytest
from langchain_core.runnables import RunnablePassthrough
from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline
from transformers import pipeline

from overlay_guard import OverlayGuard
from overlay_guard.errors import AdapterError
from overlay_guard.overlays import save_adapter, storage
from tests.integrations.langchain.apps import (
    JOINED,
    QUESTION,
    RAG_PROMPT,
    Retriever,
    join_documents,
)
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer


def build_chain(weights):
    tokenizer = create_tiny_tokenizer()
    generator = pipeline(
        "text-generation", weights, tokenizer=tokenizer, max_new_tokens=3, do_sample=False
    )
    llm = ChatHuggingFace(
        llm=HuggingFacePipeline(pipeline=generator), tokenizer=tokenizer, model_id="tiny"
    )
    return (
        {"context": Retriever() | join_documents, "question": RunnablePassthrough()}
        | RAG_PROMPT
        | llm
    )


@pytest.fixture
def weights(tmp_path, monkeypatch):
    weights = create_tiny_model()
    save_adapter(create_random_adapter(weights), tmp_path)
    monkeypatch.setattr(storage, "list_bundled_adapters", lambda: {"tiny": tmp_path})
    return weights


def test_the_model_is_converted_and_the_original_is_unchanged(weights):
    chain = build_chain(weights)
    before = chain.invoke(QUESTION).text
    answer = OverlayGuard(chain).invoke(QUESTION)
    assert answer.response_metadata["provenance"]["marked_tokens"] == len(JOINED)  # One a byte.
    assert answer.usage_metadata["output_tokens"] == 3
    assert chain.invoke(QUESTION).text == before


def test_a_model_with_no_adapter_is_refused(weights):
    with pytest.raises(AdapterError, match="overlay-guard train"):
        OverlayGuard(build_chain(create_tiny_model(seed=1)))
