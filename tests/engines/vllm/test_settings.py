"""vLLM's own parser and config, with no engine started."""

import pytest

from overlay_guard.engines.vllm import VllmEngine
from overlay_guard.errors import AdapterError, InputError, ModelError
from tests.engines.vllm.support import SavedModel, requires_vllm

pytestmark = requires_vllm


def prepare_config(saved, *argv):
    from overlay_guard.engines.vllm.launcher import prepare_launch

    return prepare_launch(saved.model, saved.adapters, "float32", argv).config


def test_compilation_and_prefix_caching_are_on_and_options_pass_through(saved):
    config = prepare_config(saved, "-tp", "2", "--max-model-len", "1k", "--max_num_seqs=3")
    assert config.cache_config.enable_prefix_caching
    assert config.compilation_config.mode > 0
    assert config.parallel_config.tensor_parallel_size == 2
    assert (config.model_config.max_model_len, config.scheduler_config.max_num_seqs) == (1000, 3)


def test_blocks_on_a_cpu_are_small_by_default(saved):
    assert prepare_config(saved).cache_config.block_size == 32
    assert prepare_config(saved, "--block-size", "64").cache_config.block_size == 64


@pytest.mark.parametrize(
    ("argv", "error", "message"),
    [
        ("--port 8000", InputError, "unrecognized arguments: --port"),
        ("--max-num-seqs many", InputError, "max-num-seqs"),
        ("--dtype bfloat16", InputError, "already set to float32"),
        ("--headless", InputError, "takes no requests"),
        ("--max-model-len 99999", ModelError, "vLLM cannot start"),
        ("--worker-cls vllm.v1.worker.cpu_worker.CPUWorker", ModelError, "--worker-cls"),
        ("--kv-offloading-size 1", ModelError, "--kv-offloading-size"),
        (
            '--kv-transfer-config {"kv_connector":"LMCacheConnectorV1","kv_role":"kv_both"}',
            ModelError,
            "tokens alone",
        ),
        ('--speculative-config {"method":"ngram"}', ModelError, "--speculative-config"),
        ("--enable-dbo", ModelError, "--enable-dbo"),
        ("--skip-tokenizer-init", ModelError, "--skip-tokenizer-init"),
        ("--load-format dummy", ModelError, "--load-format dummy"),
        ("-cc.cache_dir=compiled", ModelError, "cache_dir"),
        ("--structured-outputs-config.backend xgrammar", ModelError, "guidance"),
        ("--runner pooling", ModelError, "chat model"),
    ],
)
def test_bad_and_unsafe_arguments_are_rejected(saved, argv, error, message):
    with pytest.raises(error, match=message):
        saved.vllm(*argv.split())


def test_command_line_in_one_string_is_rejected(saved):
    with pytest.raises(InputError, match="list of strings"):
        VllmEngine.load(saved.model, vllm_arguments="--max-model-len 512")


def test_wrong_base_model_is_rejected_before_vllm_starts(saved, tmp_path):
    with pytest.raises(AdapterError, match="was trained for"):
        VllmEngine.load(SavedModel.create(tmp_path, seed=2).model, saved.adapters)
