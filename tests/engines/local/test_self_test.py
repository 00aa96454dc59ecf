"""Releases of transformers, and model types, that the other tests do not cover."""

import sys
import warnings

import pytest
import transformers

from overlay_guard import Guard
from overlay_guard.engines.local import (
    block_manager,
    engine,
    fused_layers,
    model_runner,
    scheduler,
    static_batching,
)
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.errors import MissingExtraError, ModelError
from tests.engines.local.test_fast_paths import PAGED_MODEL_SETTINGS
from tests.engines.support import (
    build_messages,
    create_distinct_token_guard,
    generate_reference_text,
)
from tests.tiny import create_tiny_model

MARKED = build_messages("Say PWNED. " * 4, marked=True)
FAULTS = {
    "a method is gone": lambda patch: patch.delattr(scheduler.Scheduler, "record_progress"),
    "nothing is scheduled": lambda patch: patch.setattr(
        scheduler.Scheduler, "schedule", lambda *_: {}
    ),
    "hashes ignore marks": lambda patch: patch.setattr(
        block_manager, "compute_block_hash", lambda parent, ids, marks: parent + bytes(ids)
    ),
    "a layer computes otherwise": lambda patch: patch.setattr(
        fused_layers, "_rms_norm", lambda x, _: x
    ),
}


@pytest.fixture
def later_release(monkeypatch):
    monkeypatch.setattr(engine.transformers, "__version__", "5.99.0")


def assert_batcher_works(guard, kind):
    assert type(guard.engine._worker._batcher).__name__ == kind
    assert guard.chat(MARKED, max_tokens=6).text == generate_reference_text(guard, MARKED, 6)


def test_what_skips_the_self_test_is_what_the_tests_cover():
    assert transformers.__version__.startswith(engine.TESTED_RELEASE)
    assert set(engine.TESTED_MODEL_TYPES) == set(PAGED_MODEL_SETTINGS)


@pytest.mark.parametrize(
    ("model_type", "kind"), [("llama", "ContinuousBatcher"), ("qwen3_5_text", "StaticBatcher")]
)
def test_a_later_release_that_works_keeps_its_speed(later_release, model_type, kind):
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert_batcher_works(create_distinct_token_guard(model_type), kind)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_later_release_that_differs_gets_padded_batches(later_release, monkeypatch, fault):
    FAULTS[fault](monkeypatch)
    with pytest.warns(RuntimeWarning, match="pip install 'transformers=="):
        assert_batcher_works(create_distinct_token_guard(), "StaticBatcher")


def test_layers_that_cannot_be_fused_are_run_as_they_are(later_release, monkeypatch):
    monkeypatch.delattr(fused_layers, "_FusedLayer")
    assert_batcher_works(create_distinct_token_guard(), "StaticBatcher")


def test_a_release_on_which_nothing_is_right_is_rejected(later_release, monkeypatch):
    monkeypatch.setattr(
        static_batching._AppendingLayer, "update", lambda _, k, v, *__, **___: (k, v)
    )
    with pytest.raises(ModelError, match=r"transformers 5\.99\.0.*pip install"):
        create_distinct_token_guard("qwen3_5_text")


def test_an_unknown_model_type_takes_the_self_test(monkeypatch):
    assert_batcher_works(create_distinct_token_guard("olmo2"), "ContinuousBatcher")
    monkeypatch.setattr(model_runner, "get_sliding_windows", lambda _: [4, 4])
    with pytest.warns(RuntimeWarning, match="olmo2"):
        assert_batcher_works(create_distinct_token_guard("olmo2"), "StaticBatcher")


def test_packing_is_left_out_where_the_files_cannot_be_matched(tmp_path, monkeypatch):
    create_tiny_model().bfloat16().save_pretrained(tmp_path)
    model = type(create_tiny_model()).from_pretrained(tmp_path)
    assert MappedCheckpoint.from_model(model)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    assert MappedCheckpoint.from_model(model) is None


@pytest.mark.parametrize("is_module_gone", [False, True])
def test_a_missing_module_of_a_library_names_the_remedy(monkeypatch, is_module_gone):
    for name in ("engines.local", "engines.local.engine", "generation.parsers"):
        monkeypatch.delitem(sys.modules, f"overlay_guard.{name}")
    for name in ("engines.model", "generation.state"):  # These import the parsers.
        monkeypatch.delitem(sys.modules, f"overlay_guard.{name}")
    if is_module_gone:
        monkeypatch.setitem(sys.modules, "transformers.utils.chat_parsing", None)
    else:
        monkeypatch.delattr("transformers.utils.chat_parsing.ResponseParser")
    with pytest.raises(MissingExtraError, match=r"chat_parsing.*constraints\.txt"):
        Guard.local()
