import os

import pytest
import torch

from overlay_guard import Guard, marked
from overlay_guard.errors import (
    AdapterError,
    ContextLengthError,
    InputError,
    ModelError,
    RenderError,
)
from overlay_guard.overlays import save_adapter
from overlay_guard.request import Request
from tests.engines.support import build_messages, create_scripted_guard, create_tiny_guard
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

HI = build_messages("Hi")


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root, model = tmp_path_factory.mktemp("saved"), create_tiny_model()
    model.save_pretrained(root / "model")
    create_tiny_tokenizer().save_pretrained(root / "model")
    save_adapter(create_random_adapter(model), root / "adapter")
    return root / "model", root / "adapter"


def test_a_prompt_must_leave_room_for_an_answer():
    size = create_tiny_guard().chat(HI, max_tokens=1).usage.prompt_tokens
    guard = create_tiny_guard(max_position_embeddings=size + 2)
    reply = guard.chat(HI, max_tokens=50)
    assert (reply.usage.completion_tokens, reply.finish_reason) == (2, "length")
    with pytest.raises(ContextLengthError, match=f"{size + 2} tokens"):
        guard.batch([HI, build_messages("Hi!!")])


def test_a_huge_text_is_rejected_without_being_rendered(monkeypatch):
    monkeypatch.delattr("overlay_guard.engines.model.render")
    with pytest.raises(ContextLengthError, match="5,000,006 characters"):
        create_tiny_guard().chat(build_messages("a" * 5_000_000, marked=True))


def test_an_overlay_that_the_adapter_lacks_is_rejected():
    with pytest.raises(RenderError, match="red_highlight"):
        create_tiny_guard().chat([{"role": "user", "content": marked("a", "red_highlight")}])


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"seed": 2**64},
        {"stop": [""]},
        {"top_q": 5},
    ],
    ids=str,
)
def test_a_bad_option_is_rejected_by_name(options):
    guard = create_scripted_guard("a")
    for method in (guard.chat, guard.stream, guard.astream):
        with pytest.raises(InputError, match=f"Bad option {next(iter(options))}"):
            method(HI, **options)


@pytest.mark.parametrize("options", [{}, {"response_format": {"type": "json_object"}}])
def test_output_that_is_not_finite_is_rejected(options):
    guard = create_tiny_guard()
    guard.engine.overlaid.model.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(ModelError, match="not finite"):
        guard.chat(HI, **options)


@pytest.mark.parametrize("dtype", ["float32", torch.bfloat16])
def test_a_model_and_its_adapter_load_from_directories(directories, dtype):
    guard = Guard.local(directories[0], adapter=directories[1], dtype=dtype)
    model = guard.engine.overlaid.model
    assert str(model.dtype).endswith(str(dtype))
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert guard.chat(build_messages("Hi", marked=True), max_tokens=2).provenance.marked_tokens == 2


def test_what_cannot_be_loaded_is_rejected(directories, tmp_path):
    model, adapter = directories
    tokenizer = create_tiny_tokenizer()
    cases = [
        (model, {}, AdapterError, "No bundled adapter"),
        (model, {"adapter": tmp_path / "absent"}, AdapterError, "no adapter directory"),
        (
            create_tiny_model(seed=1),
            {"adapter": adapter, "tokenizer": tokenizer},
            AdapterError,
            "differ",
        ),
        (tmp_path, {"adapter": adapter}, ModelError, "Cannot load"),
        (model, {"dtype": "int8"}, InputError, "dtype"),
        (model, {"device": "cuda:99"}, InputError, "not available"),
        (create_tiny_model(), {"dtype": "float32"}, InputError, "used as it is"),
        (create_tiny_model(), {"adapter": adapter}, InputError, "Pass tokenizer"),
    ]
    for source, options, error, message in cases:
        with pytest.raises(error, match=message):
            Guard.local(source, **options)


def test_the_digest_covers_every_input_of_a_greedy_completion():
    engine = create_tiny_guard().engine
    variants = [
        (HI, {}),
        (build_messages("Hi", marked=True), {}),
        (HI, {"max_tokens": 3}),
        (HI, {"stop": "a"}),
        (HI, {"response_format": {"type": "json_object"}}),
    ]
    digests = [engine.digest(Request.parse(*variant)) for variant in variants * 2]
    assert len(set(digests)) == len(variants)


def test_a_tokenizer_with_tokens_that_the_model_lacks_is_rejected(directories):
    tokenizer = create_tiny_tokenizer()
    tokenizer.add_tokens(["novel"])
    guard = Guard.local(directories[0], adapter=directories[1], tokenizer=tokenizer)
    with pytest.raises(ModelError, match="model's own tokenizer"):
        guard.chat(build_messages("novel"))


def test_a_truncated_model_file_and_arguments_of_the_wrong_type_are_rejected(tmp_path):
    create_tiny_model().save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 100)
    with pytest.raises(ModelError, match="Cannot load"):
        Guard.local(tmp_path)
    with pytest.raises(InputError, match="not NoneType"):
        Guard.local(None)
    with pytest.raises(InputError, match="conversations must be a list"):
        create_tiny_guard().batch(None)
