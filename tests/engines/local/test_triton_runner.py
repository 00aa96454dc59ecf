"""The CUDA runner against the plain model: on a GPU, or else in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from random import Random

import pytest
import torch
from tokenizers import decoders

from overlay_guard import Guard
from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.local import engine as engine_module
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, KVCacheFullError, ScheduledTokens
from overlay_guard.engines.local.layer_weights import ModelWeights
from overlay_guard.engines.local.model_runner import ModelRunner
from overlay_guard.errors import ModelError
from overlay_guard.overlays import OverlaidModel
from overlay_guard.overlays.composition import stack_adapters
from overlay_guard.overlays.config import DetectorConfig
from tests.engines.support import build_messages
from tests.overlays.support import create_random_overlays
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

triton = pytest.importorskip("triton")

from overlay_guard.engines.local import cuda_inputs, cuda_kernels, cuda_runner  # noqa: E402
from overlay_guard.engines.local.attention import cuda as cuda_attention  # noqa: E402
from overlay_guard.engines.local.cuda_runner import CudaRunner  # noqa: E402

IS_INTERPRETED = triton.knobs.runtime.interpret
requires_cuda = pytest.mark.skipif(
    IS_INTERPRETED or not torch.cuda.is_available(), reason="needs a CUDA device"
)
TOLERANCES = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.08}
"""For the norm of the difference from the plain model in float32, relative to its logits' norm."""


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.skipif(not IS_INTERPRETED, reason="not interpreted")),
        pytest.param("cuda", marks=requires_cuda),
    ]
)
def device(request, monkeypatch):
    if request.param == "cpu":  # The interpreter's time is proportional to the number of programs.
        monkeypatch.setattr(cuda_kernels, "_VECTOR_ROWS", 64)
        monkeypatch.setattr(cuda_kernels, "_VECTOR_COLUMNS", 32)
        monkeypatch.setattr(cuda_kernels, "_DELTA_COLUMNS", 16)
        monkeypatch.setattr(cuda_kernels, "_DELTA_SPLITS", 2)
        monkeypatch.setattr(cuda_attention, "_KEYS", 16)
        monkeypatch.setattr(cuda_attention, "_PREFILL_ROWS", 16)
        monkeypatch.setattr(cuda_attention, "_MAX_SPLITS", 2)
        monkeypatch.setattr(cuda_runner, "GRAPH_ROWS", (1, 4))
    return request.param


def create_model(device, model_type="llama", dtype=None, **settings):
    """The interpreter cannot compute in bfloat16. Gains and biases start at 1 and 0 otherwise."""
    model = create_tiny_model(model_type, **settings).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(torch.randn_like(weight), alpha=0.2)
    for weight in model.parameters():  # `Module.to` would also round the rotary frequencies.
        weight.data = weight.to(dtype or (torch.float32 if device == "cpu" else torch.float16))
    return model.to(device)


def create_runner(model, adapter=None):
    overlaid = OverlaidModel(model, adapter or create_random_adapter(model))
    return CudaRunner(overlaid, ModelWeights.from_model(model))


class Sequence:
    """Random tokens, of which the prompt's are marked from the third on."""

    def __init__(self, block_table, prompt_length, length, marks=(1,)):
        random = Random(length)
        self.block_table, self.prompt_length, self.position = block_table, prompt_length, 0
        self.token_ids = random.choices(range(3, 259), k=length)
        self.marks = [0, 0, *random.choices(marks, k=prompt_length - 2)]
        self.marks += [0] * (length - prompt_length)

    def run_plain_model(self, runner):
        model = copy.deepcopy(runner.original.model).float()
        overlaid = OverlaidModel(model, runner.original.adapter, False, False)
        inputs = torch.tensor([self.token_ids]), torch.tensor([self.marks])
        return overlaid.forward_with_optional_detection(*inputs, use_cache=False)


def assert_close(actual, expected, dtype):
    actual, expected = actual.float().cpu(), expected.cpu()
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= TOLERANCES[dtype] * expected.norm()


def assert_step_matches(runner, kv_cache, counts):
    """Run `counts[sequence]` more tokens of each sequence in one step."""
    runs, token_ids, marks, expected = [], [], [], []
    for sequence, count in counts.items():
        start, end = sequence.position, sequence.position + count
        is_prompt, sequence.position = start < sequence.prompt_length, end
        runs.append(ScheduledTokens(sequence.block_table, start, count, is_prompt))
        token_ids += sequence.token_ids[start:end]
        marks += sequence.marks[start:end]
        expected.append(sequence.run_plain_model(runner)[0][0, start:end])
    logits = runner(kv_cache, runs, token_ids, marks, range(len(token_ids)))
    for pair in zip(logits.split([*counts.values()]), expected, strict=True):
        assert_close(*pair, runner.original.model.dtype)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 12}),
        ("qwen3", {}),
        ("smollm3", {}),
        ("granitemoehybrid", {}),
    ],
)
def test_prefill_and_decoding_match_the_plain_model(device, model_type, settings):
    runner = create_runner(create_model(device, model_type, **settings))
    kv_cache, sequence = runner.create_kv_cache(), Sequence([2], 5, 6)
    for count in (5, 1):
        assert_step_matches(runner, kv_cache, {sequence: count})


def test_sequences_share_steps_across_blocks_and_cache_growth(device, monkeypatch):
    monkeypatch.setattr(cuda_inputs, "_MIN_BLOCKS", 1)
    runner = create_runner(create_model(device, num_hidden_layers=1))
    kv_cache = runner.create_kv_cache()
    long, short = Sequence([1, 9], BLOCK_SIZE - 1, BLOCK_SIZE + 3), Sequence([0], 3, 5)
    assert_step_matches(runner, kv_cache, {long: BLOCK_SIZE - 3})
    assert_step_matches(runner, kv_cache, {short: 3, long: 2})
    addresses = kv_cache.get_addresses()
    assert_step_matches(runner, kv_cache, {long: 2, short: 1})  # A graph with a row of padding.
    assert kv_cache.get_addresses() != addresses
    assert_step_matches(runner, kv_cache, {short: 1, long: 2})


def test_graphs_are_selected_by_position(device):
    runner = create_runner(create_model(device, num_hidden_layers=1))
    replayed = []
    for rows, graph in runner._graphs.items():
        runner._graphs[rows] = lambda rows=rows, graph=graph: replayed.append(rows) or graph()
    kv_cache, sequence = runner.create_kv_cache(), Sequence([0], 3, 6)
    for count in (1, 1, 1):  # The last of these prompt tokens is marked.
        assert_step_matches(runner, kv_cache, {sequence: count})
    assert replayed == []
    for count in (1, 2):
        assert_step_matches(runner, kv_cache, {sequence: count})
    assert replayed == [1, 4]


def test_graph_returns_only_the_requested_rows(device):
    runner = create_runner(create_model(device, num_hidden_layers=1))
    sequence = Sequence([0], 2, 3)
    arguments = ([ScheduledTokens([0], 0, 3)], sequence.token_ids, sequence.marks, [2])
    logits = runner(runner.create_kv_cache(), *arguments)
    assert_close(logits, sequence.run_plain_model(runner)[0][0, 2:], runner.original.model.dtype)


@pytest.mark.parametrize("architecture", ["layervec", "mlp", "dict", "phrase", "stack"])
def test_every_adapter_architecture_is_applied(device, architecture):
    model = create_model(device, num_hidden_layers=1)
    adapter = create_random_overlays(model, "mlp" if architecture == "stack" else architecture)
    if architecture == "stack":
        nx = create_random_overlays(model, "code_free", ["nx"], detector=DetectorConfig())
        adapter = stack_adapters([adapter, nx])
    runner = create_runner(model, adapter)
    assert_step_matches(runner, runner.create_kv_cache(), {Sequence([0], 5, 5, range(1, 8)): 5})


def test_injection_logits_match_the_plain_model(device):
    model = create_model(device)
    adapter = create_random_overlays(model, "code_free", ["nx"], detector=DetectorConfig())
    runner = create_runner(model, adapter)
    kv_cache, sequence = runner.create_kv_cache(), Sequence([3], 6, 6)
    for count in (4, 2):
        assert_step_matches(runner, kv_cache, {sequence: count})
    expected = sequence.run_plain_model(runner)[1][0]
    assert_close(kv_cache.read_injection_logits([3], 6)[2:], expected[2:], model.dtype)


def test_changed_weights_are_used(device):
    model = create_model(device, num_hidden_layers=1)
    runner, attention = create_runner(model), model.model.layers[0].self_attn
    changes = (
        lambda: runner.original.adapter.at(0).w_out.weight.data.neg_(),
        lambda: attention.v_proj.weight.neg_(),
        lambda: setattr(attention.v_proj.weight, "data", attention.v_proj.weight * 2),
    )
    for change in changes:
        change()
        kv_cache, sequence = runner.create_kv_cache(), Sequence([0], 3, 4)
        for count in (3, 1):
            assert_step_matches(runner, kv_cache, {sequence: count})


def test_converted_model_is_rejected(device):
    runner = create_runner(create_model(device, num_hidden_layers=1))
    kv_cache = runner.create_kv_cache()
    runner.original.model.double()
    with pytest.raises(ModelError, match="Create a new guard"):
        runner(kv_cache, [ScheduledTokens([0], 0, 1, is_prompt=True)], [5], [0], [0])


def test_merged_matrices_have_one_copy_and_still_train_and_save(device, tmp_path):
    model = create_model(device)
    expected = copy.deepcopy(model.state_dict())
    with torch.inference_mode():
        create_runner(model)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    runner = create_runner(model)
    assert addresses == [weight.data_ptr() for weight in model.parameters()]
    merged = runner._model._layers[0].qkv.weight
    assert merged.data_ptr() == model.model.layers[0].self_attn.q_proj.weight.data_ptr()

    adapter, ones = runner.original.adapter.requires_grad_(), torch.ones(1, 2, dtype=torch.long)
    runner.original(ones, ones).sum().backward()
    assert adapter.at(0).w_out.weight.grad.any()
    model.save_pretrained(tmp_path)
    saved = type(model).from_pretrained(tmp_path).to(device).state_dict()
    torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_validation_detects_a_faulty_graph(device, monkeypatch):
    monkeypatch.setattr(cuda_runner, "_TEST_PROMPT_TOKENS", 4)
    runner = create_runner(create_model(device, num_hidden_layers=1))
    runner.validate()
    graph = runner._graphs[4]
    runner._graphs[4] = lambda: graph().roll(1, 0)
    with pytest.raises(ModelError, match="logits are off"):
        runner.validate()


def test_a_hooked_layer_is_unsupported():
    model = create_tiny_model()
    model.model.layers[1].register_forward_hook(lambda *_: None)
    assert CudaRunner.try_create(OverlaidModel(model, create_random_adapter(model))) is None


def test_failed_load_falls_back_with_a_warning(monkeypatch):
    def fail(_):
        raise ModelError("its logits are off by 90%")

    monkeypatch.setattr(engine_module, "supports_triton", lambda _: True)
    monkeypatch.setattr(CudaRunner, "try_create", fail)
    model = create_tiny_model()
    with pytest.warns(RuntimeWarning, match="off by 90%"):
        runner = engine_module.create_runner(
            OverlaidModel(model, create_random_adapter(model)), None
        )
    assert type(runner) is ModelRunner


def test_cache_survives_a_failed_allocation(monkeypatch):
    kv_cache = cuda_inputs.CudaKVCache(2, 8, torch.zeros(1))
    kv_cache.reserve_blocks(1)
    kv_cache.write_injection_logits(torch.tensor([0, 1]), torch.tensor([3.0, 4.0]))

    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(KVCacheFullError, match="32,000 tokens"):
        patch.setattr(torch.Tensor, "new_empty", fail)
        kv_cache.reserve_blocks(1000)
    kv_cache.reserve_blocks(1000)
    assert kv_cache.read_injection_logits([0], 2).tolist() == [3, 4]


@pytest.mark.skipif(not IS_INTERPRETED, reason="the other tests compile the kernels")
def test_kernels_compile_for_an_h100(tmp_path):
    """The interpreter accepts code that the compiler rejects, and one process cannot use both."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engines.local.compile_kernels"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(set(result.stdout.split())) == 8


@requires_cuda
def test_cuda_long_sequences_match_in_bfloat16():
    sizes = {"hidden_size": 1280, "intermediate_size": 2304, "head_dim": 128}
    model = create_model("cuda", dtype=torch.bfloat16, initializer_range=0.02, **sizes)
    runner, block_ids = create_runner(model), Random(0).sample(range(500), 500)
    kv_cache = runner.create_kv_cache()
    sequences = [Sequence(block_ids[i::5], 40 + 700 * i, 80 + 700 * i) for i in range(5)]
    assert_step_matches(runner, kv_cache, dict.fromkeys(sequences, 30))
    assert_step_matches(runner, kv_cache, {s: s.prompt_length - 30 for s in sequences})
    for count in (1, 6, 12, 13):
        assert_step_matches(runner, kv_cache, dict.fromkeys(sequences, count))
    for sequence in sequences:
        assert_step_matches(runner, kv_cache, {sequence: 1})


def test_engine_generates_the_same_text_with_either_runner(device):
    model, tokenizer = create_model(device, num_hidden_layers=1), create_tiny_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()  # Random bytes would decode to U+FFFD.
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    runner = create_runner(model)
    overlaid, texts = runner.original, []
    for each in (ModelRunner(overlaid, None), runner, runner):  # Each has a new thread and cache.
        with Guard(LocalEngine(model, tokenizer, overlaid.adapter, each)) as guard:
            texts.append(guard.chat(build_messages("ab", marked=True), max_tokens=4).text)
    assert texts == [texts[0]] * 3
    assert len(texts[0]) == 4


@requires_cuda
def test_cuda_runner_is_the_default():
    model = create_model("cuda")
    overlaid = OverlaidModel(model, create_random_adapter(model))
    assert type(engine_module.create_runner(overlaid, None)) is CudaRunner
