"""The checks that need no vLLM. test_settings.py makes them on its real arguments."""

import sys
from types import SimpleNamespace as Namespace

import llguidance.hf
import pytest

from overlay_guard.engines.vllm import VllmEngine
from overlay_guard.engines.vllm import validation as validation
from overlay_guard.engines.vllm.engine import allow_eos_tokens, build_sampling_arguments
from overlay_guard.engines.vllm.validation import compute_adapter_digest, load_compatible_adapter
from overlay_guard.errors import AdapterError, MissingExtraError, ModelError
from overlay_guard.generation.structured_output import Constraint
from overlay_guard.request import Options
from tests.engines.vllm.support import SavedModel
from tests.tiny import create_tiny_model, create_tiny_tokenizer


@pytest.mark.parametrize("version", ["0.32.0", "0.37.0", "0.360.0", "1.36.0", "dev"])
def test_untested_version_is_rejected(version):
    validation.validate_version("0.36.1+cu130")
    with pytest.raises(ModelError, match=f"vLLM {version} is not tested.*vllm==0.36"):
        validation.validate_version(version)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("worker_cls", "my.Worker"),
        ("scheduler_cls", "my.Scheduler"),
        ("kv_transfer_config", {"kv_connector": "LMCacheConnectorV1"}),
        ("monokernel", True),
        ("logprobs_mode", "raw_logits"),
        ("load_format", "dummy"),
    ],
)
def test_unsafe_option_is_rejected_by_name(name, value):
    plain = {"worker_cls": "auto", "worker_extension_cls": "", "scheduler_cls": None}
    plain["load_format"] = "auto"
    validation.validate_arguments(Namespace(**plain))
    with pytest.raises(ModelError, match=f"--{name.replace('_', '-')}.*Leave it out"):
        validation.validate_arguments(Namespace(**plain | {name: value}))


def build_config(architecture, backend="vllm", **parallel):
    defaults = {"tensor_parallel_size": 1, "prefill_context_parallel_size": 1}
    defaults |= {"use_ubatching": False, "use_sequence_parallel_moe": False}
    kind = {"runner_type": "generate", "is_encoder_decoder": False, "is_diffusion": False}
    return Namespace(
        model_config=Namespace(
            architecture=architecture, using_transformers_backend=lambda: backend != "vllm", **kind
        ),
        parallel_config=Namespace(**defaults | parallel),
        compilation_config=Namespace(pass_config=None, cache_dir=""),
        structured_outputs_config=Namespace(backend="guidance"),
        speculative_config=None,
        additional_config={},
    )


@pytest.mark.parametrize(
    ("architecture", "safe", "unsafe", "message"),
    [
        ("Qwen3_5ForCausalLM", {}, {"tensor_parallel_size": 2}, "partial sum"),
        ("Qwen3_5MoeForConditionalGeneration", {}, {"tensor_parallel_size": 2}, "partial sum"),
        ("Qwen3MoeForCausalLM", {}, {"use_sequence_parallel_moe": True}, "splits a step"),
        ("LlamaForCausalLM", {"tensor_parallel_size": 2}, {"use_ubatching": True}, "splits a step"),
        ("LlamaForCausalLM", {}, {"prefill_context_parallel_size": 2}, "splits a step"),
        ("NewForCausalLM", {"backend": "transformers"}, {}, "--model-impl transformers"),
    ],
)
def test_layout_that_would_misapply_marks_is_rejected(architecture, safe, unsafe, message):
    validation.validate_config(build_config(architecture, **safe))
    with pytest.raises(ModelError, match=message):
        validation.validate_config(build_config(architecture, **unsafe))


def build_load_config(directory, layers=2):
    model = Namespace(model=str(directory), hf_text_config=Namespace(num_hidden_layers=layers))
    return Namespace(model_config=model, load_config=Namespace(download_dir=None))


def test_adapter_is_compatible_only_with_its_own_weights(saved, tmp_path):
    other = SavedModel.create(tmp_path, seed=2)
    stack = load_compatible_adapter(build_load_config(saved.model), saved.adapters)
    assert stack.config.overlays == ("nx", "red", "blue")
    with pytest.raises(AdapterError, match=r"was trained for .* differ"):
        load_compatible_adapter(build_load_config(other.model), saved.adapters)
    with pytest.raises(AdapterError, match="No bundled adapter is compatible"):
        load_compatible_adapter(build_load_config(saved.model), None)
    with pytest.raises(AdapterError, match="names layer 1"):
        load_compatible_adapter(build_load_config(saved.model, layers=1), saved.adapters)
    alone = load_compatible_adapter(build_load_config(saved.model), saved.adapters[0])
    theirs = load_compatible_adapter(build_load_config(other.model), other.adapters)
    assert len(set(map(compute_adapter_digest, [stack, alone, theirs]))) == 3


def test_sharded_copy_in_another_dtype_is_the_same_model(saved, tmp_path):
    model = type(create_tiny_model()).from_pretrained(saved.model, dtype="bfloat16")
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert load_compatible_adapter(
        build_load_config(tmp_path), saved.adapters[0]
    ).config.overlays == ("nx",)


def test_without_vllm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("overlay_guard.engines.vllm.engine.validate_python_version", lambda: None)
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delitem(sys.modules, "overlay_guard.engines.vllm.launcher", raising=False)
    with pytest.raises(MissingExtraError, match=r"overlay-guard\[vllm\]"):
        VllmEngine.load("any")


def test_python_without_a_vllm_build_is_rejected(monkeypatch):
    monkeypatch.setattr(validation, "sys", Namespace(version_info=(3, 15, 0)))
    with pytest.raises(MissingExtraError, match=r"no build for Python 3\.15.*on Python 3\.14"):
        VllmEngine.load("any")


@pytest.mark.parametrize("seed", [-(2**63), -1, 0, 2**64 - 1])
def test_every_seed_is_one_that_vllm_keeps(seed):
    assert 0 <= build_sampling_arguments(Options(seed=seed))["seed"] < 2**63


def test_any_end_token_of_the_model_may_finish_a_grammar():
    vocabulary, letter = (
        llguidance.hf.from_tokenizer(create_tiny_tokenizer()),
        create_tiny_tokenizer().vocab["a"],
    )
    constraint = Constraint(vocabulary, allow_eos_tokens("start: TEXT\nTEXT: /a+/", {1, 2}))
    assert not constraint.allows_token(1)
    constraint.consume_token(letter)
    assert [constraint.allows_token(token) for token in (0, 1, letter)] == [False, True, True]
    assert constraint.may_end
