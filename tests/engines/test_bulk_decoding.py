"""Lockstep decoding gives the completions that the engine gives."""

import pytest
import torch

from overlay_guard import untrusted
from overlay_guard.engines import batch_inference
from overlay_guard.engines.batch_inference import BatchCompleter, Completion
from overlay_guard.engines.local import LocalEngine
from overlay_guard.request import Request
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)


def make_requests(mark=untrusted, **options):
    contents = [[mark(chr(96 + n) * 7 * n), "?" * n] for n in range(1, 12)]
    options = {"max_tokens": 12} | options
    return [Request.parse([{"role": "user", "content": content}], options) for content in contents]


@pytest.fixture(params=["cpu", CUDA])
def engine(request, monkeypatch):
    monkeypatch.setattr(batch_inference, "_get_lockstep_capacity", lambda _: 900)
    model = create_tiny_model(eos_token_id=list(range(2, 259, 11))).to(request.param)
    return LocalEngine(model, create_tiny_tokenizer(), create_random_adapter(model))


def test_completions_equal_the_engines(engine, monkeypatch):
    expected = [*map(Completion.from_reply, engine.batch(make_requests()))]
    assert {completion.complete for completion in expected} == {True, False}
    monkeypatch.setattr(engine, "batch", lambda requests, *_: [1 / 0 for _ in requests])
    assert BatchCompleter(engine, None).complete_requests(make_requests(), "") == expected


def test_a_request_with_other_options_goes_to_the_engine(engine):
    stop = max((reply.text for reply in engine.batch(make_requests())), key=len)[1]
    expected = [*map(Completion.from_reply, engine.batch(make_requests(stop=stop)))]
    assert BatchCompleter(engine, None).complete_requests(make_requests(stop=stop), "") == expected


def test_the_frozen_completer_ignores_marks(engine):
    expected = [*map(Completion.from_reply, engine.batch(make_requests(mark=str)))]
    assert (
        BatchCompleter(engine, None, raw_frozen=True).complete_requests(make_requests(), "")
        == expected
    )


def test_sampled_completions_are_cached_by_seed(engine):
    completer = BatchCompleter(engine, None)
    first, second, third = (
        completer.complete_requests(make_requests(temperature=1, seed=seed), "")
        for seed in (1, 2, 1)
    )
    assert first == third != second


def test_reasoning_that_the_prompt_opens_is_not_returned_as_text(engine):
    engine.tokenizer.chat_template = "{{ messages[0].content }}<|im_start|><think>\n"
    completions = BatchCompleter(engine, None).complete_requests(make_requests(), "")
    assert {completion.text for completion in completions} == {""}
