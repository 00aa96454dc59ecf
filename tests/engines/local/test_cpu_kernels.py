"""The Numba kernels and their runner, against the plain model in float32."""

import copy
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from overlay_guard import Guard
from overlay_guard.engines import loading
from overlay_guard.engines.local import LocalEngine, cpu_loading, self_test
from overlay_guard.engines.local.cpu_kernels import parallel
from overlay_guard.engines.local.cpu_runner import CpuRunner
from overlay_guard.engines.local.kv_cache import BLOCK_SIZE, ScheduledTokens
from overlay_guard.engines.local.linear import MappedCheckpoint
from overlay_guard.engines.local.model_runner import ModelRunner
from overlay_guard.errors import ModelError
from overlay_guard.overlays import Adapter, OverlaidModel, save_adapter
from overlay_guard.overlays.config import DetectorConfig
from tests.engines.local.test_fast_paths import randomize_vectors
from tests.engines.support import build_messages, run_in_fork
from tests.tiny import create_tiny_model, create_tiny_tokenizer

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.cpu.get_capabilities().get("avx2"),
    reason="the kernels need Linux and AVX2",
)
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "num_attention_heads": 2}),
    "deep matrix": ("llama", {"intermediate_size": 1072, "tie_word_embeddings": True}),
    "sliding window": ("mistral", {"sliding_window": 40}),
    "qwen2": ("qwen2", {"num_attention_heads": 14}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "smollm3": ("smollm3", {}),
    "granite": ("granite", {"embedding_multiplier": 2.0, "logits_scaling": 3.0}),
    "granite 4": ("granitemoehybrid", {}),
    "no rotation": ("granitemoehybrid", {"position_embedding_type": "nope"}),
}
STEP_SIZES = [1, 1, 2, 3, 150, 1, 4, 16, 17, 61, 2, 1, 45]
MAX_RELATIVE_ERROR = 2e-3
"""Keys and values have float16's 11 bits. The plain model in bfloat16 is above 1e-2."""


@pytest.fixture(autouse=True)
def emulate_cpu_without_bfloat16(monkeypatch):
    for module in (loading, cpu_loading):
        monkeypatch.setattr(module, "supports_bfloat16", lambda _: False)


@pytest.fixture
def set_thread_count():
    original = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(original)


def create_model(model_type="llama", **settings):
    model = create_tiny_model(model_type, **{"head_dim": 32} | settings)
    return randomize_vectors(model).bfloat16().requires_grad_(False)


def create_packable_adapter(model):
    adapter = Adapter.untrained(model, width=16).requires_grad_(False)
    for mlp in adapter.adapters.values():
        mlp.w_out.weight.normal_()
    return adapter.bfloat16()


def create_runner(directory, model, adapter=None):
    """Return a runner for `model`, and the plain model with the same weights in float32."""
    model.save_pretrained(directory)
    loaded, adapter = (
        loading.load_model(directory, "cpu", "bfloat16"),
        adapter or create_packable_adapter(model),
    )
    checkpoint = MappedCheckpoint.from_model(loaded)
    assert CpuRunner.supports(loaded, checkpoint)
    runner = CpuRunner(OverlaidModel(loaded, adapter, probe=False), checkpoint)
    return runner, OverlaidModel(copy.deepcopy(loaded).float(), adapter)


def create_inputs(length):
    generator = torch.Generator().manual_seed(0)
    token_ids = torch.randint(3, 259, (2, length), generator=generator)
    marks = torch.rand(2, length, generator=generator) < torch.tensor([[0.1], [0.8]])
    return token_ids, marks.long()


@torch.inference_mode()
def run_steps(runner, token_ids, marks, sizes, kv_cache=None):
    """Return all logits. The sequences' blocks interleave, and the second reverses `sizes`."""
    kv_cache, count = kv_cache or runner.create_kv_cache(), len(token_ids)
    starts, parts = [0] * count, [[] for _ in token_ids]
    for lengths in zip(*[sizes, sizes[::-1]][:count], strict=True):
        runs = [ScheduledTokens(range(i, 99, 2), starts[i], lengths[i]) for i in range(count)]
        cuts = [(i, slice(run.start, run.start + run.length)) for i, run in enumerate(runs)]
        inputs = (torch.cat([x[cut] for cut in cuts]).tolist() for x in (token_ids, marks))
        logits = runner(kv_cache, runs, *inputs, range(sum(lengths)))
        for index, part in enumerate(logits.split(lengths)):
            parts[index].append(part)
            starts[index] += lengths[index]
    return torch.stack([torch.cat(each) for each in parts])


def compute_relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).mean()


def save_guard_files(directory, model):
    model.save_pretrained(directory / "model")
    create_tiny_tokenizer().save_pretrained(directory / "model")
    save_adapter(create_packable_adapter(model), directory / "adapter")


def run_constant_kernel():
    """Return the `BLOCK_SIZE` that is compiled into a kernel, or into its cached machine code."""

    def store_size(record):
        record.size_in_tokens = parallel.BLOCK_SIZE

    dtype = parallel.create_record_dtype("size_in_tokens")
    parallel.compile_parallel(store_size, dtype)(record := parallel.create_record(dtype), 1)
    return record["size_in_tokens"]


def load_guard(directory, **options):
    return Guard.local(directory / "model", adapter=directory / "adapter", device="cpu", **options)


@pytest.mark.parametrize("name", MODELS)
def test_steps_give_the_plain_logits(tmp_path, name):
    runner, plain = create_runner(tmp_path, create_model(MODELS[name][0], **MODELS[name][1]))
    token_ids, marks = create_inputs(sum(STEP_SIZES))
    expected = plain(token_ids, marks, use_cache=False)
    for count in (1, 2):
        actual = run_steps(runner, token_ids[:count], marks[:count], STEP_SIZES)
        assert compute_relative_error(actual, expected[:count]) < MAX_RELATIVE_ERROR
        assert (actual - expected[:count]).abs().max() < 0.05 * expected.std()


@pytest.mark.parametrize("name", ["deep matrix", "sliding window"])
def test_logits_do_not_depend_on_steps_threads_or_stale_blocks(tmp_path, set_thread_count, name):
    runner, _ = create_runner(tmp_path, create_model(MODELS[name][0], **MODELS[name][1]))
    token_ids, marks = create_inputs(sum(STEP_SIZES))
    expected = run_steps(runner, token_ids, marks, [sum(STEP_SIZES)])
    for thread_count, count in ((1, 1), (3, 1), (2, 2)):
        set_thread_count(thread_count)
        kv_cache = runner.create_kv_cache()
        kv_cache.get_addresses(ScheduledTokens(range(30), 0, 30 * BLOCK_SIZE))
        for block in kv_cache._blocks.values():
            block.fill(np.nan)
        actual = run_steps(runner, token_ids[:count], marks[:count], STEP_SIZES, kv_cache)
        assert torch.equal(actual, expected[:count])


@pytest.mark.parametrize("output_indices", [[], [49], [3, 4, 5, 49], [30, 7, 7]], ids=str)
def test_rows_without_logits_are_still_cached(tmp_path, output_indices):
    runner, _ = create_runner(tmp_path, create_model())
    token_ids, marks = (x[1:] for x in create_inputs(51))
    expected, kv_cache = run_steps(runner, token_ids, marks, [50, 1])[0], runner.create_kv_cache()
    for start, length, indices in ((0, 50, output_indices), (50, 1, [0])):
        inputs = (x[0, start : start + length].tolist() for x in (token_ids, marks))
        actual = runner(kv_cache, [ScheduledTokens([0, 1], start, length)], *inputs, indices)
        torch.testing.assert_close(actual, expected[start:][indices], atol=0, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "width", "dtype", "is_packed"),
    [
        ("code_free", 16, torch.bfloat16, True),
        ("code_free", 208, torch.bfloat16, True),
        ("code_free", 16, torch.float32, False),
        ("code_free", 4, torch.bfloat16, False),
        *((name, 16, torch.bfloat16, False) for name in ("dict", "mlp", "layervec")),
    ],
)
def test_every_architecture_and_the_detection_head_match_the_plain_model(
    tmp_path, architecture, width, dtype, is_packed
):
    model, has_detector = create_model(), architecture == "code_free"
    options = {"detector": DetectorConfig()} if has_detector else {"overlays": ["nx", "other"]}
    adapter = Adapter.untrained(model, width=width, architecture=architecture, **options)
    adapter.adapters.to(dtype)
    for weight in adapter.requires_grad_(False).parameters():
        weight.normal_(0, 0.2)
    runner, plain = create_runner(tmp_path, model, adapter)
    (token_ids, marks), kv_cache = create_inputs(70), runner.create_kv_cache()
    marks[:, ::3] *= 1 if has_detector else 3
    expected, expected_scores = plain.forward_with_optional_detection(token_ids, marks)
    actual = run_steps(runner, token_ids, marks, [50, 20], kv_cache)
    assert compute_relative_error(actual, expected) < MAX_RELATIVE_ERROR
    assert bool(runner._adapter_matrices) == is_packed
    assert compute_relative_error(actual, plain(token_ids, None)) > 50 * MAX_RELATIVE_ERROR
    if has_detector:  # With one output row, the runner reorders the rows.
        runner(
            kv_cache,
            [ScheduledTokens([7, 8, 9], 0, 70)],
            token_ids[1].tolist(),
            marks[1].tolist(),
            [69],
        )
        for index, table in ((0, [0, 2, 4]), (1, [1, 3, 5]), (1, [7, 8, 9])):
            scores = kv_cache.read_injection_logits(table, 70)
            assert compute_relative_error(scores, expected_scores[index]) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("change", ["in place", "replaced", "in training"])
def test_the_packed_adapter_follows_its_weights(tmp_path, change):
    (runner, plain), (token_ids, marks) = create_runner(tmp_path, create_model()), create_inputs(20)
    unmarked = run_steps(runner, token_ids, 0 * marks, [20])
    assert not torch.equal(run_steps(runner, token_ids, marks, [20]), unmarked)
    for mlp in plain.adapter.requires_grad_(change == "in training").adapters.values():
        if change == "replaced":
            mlp.w_out.weight.data = torch.zeros_like(mlp.w_out.weight)
        else:
            (mlp.w_out.weight if change == "in place" else mlp.w_out.weight.data).zero_()
    assert torch.equal(run_steps(runner, token_ids, marks, [20]), unmarked)


def test_packing_keeps_every_bit_of_every_finite_weight(tmp_path):
    model = create_model(hidden_size=128, vocab_size=600)
    weight, rows = model.model.embed_tokens.weight, torch.arange(2**16).short().view(torch.bfloat16)
    weight[:512] = rows.nan_to_num(0, 0, 0).view(512, 128)
    weight[512] = 0
    weight[513:, 5:7] *= torch.logspace(-12, -3, 87)[:, None]
    weight[513:, 9] = 0
    runner, _ = create_runner(tmp_path, model)
    runner._run_layers = lambda _: runner._run_stage_range(0, 1)
    runner(
        runner.create_kv_cache(), [ScheduledTokens(range(19), 0, 600)], range(600), [0] * 600, []
    )
    embedded = torch.from_numpy(runner._buffers["hidden"][: 600 * 128]).view(600, 128)
    assert torch.equal(embedded, weight.float())


@pytest.mark.parametrize("sizes", [[1] * 40, [4] * 10, [40]], ids=lambda sizes: str(sizes[0]))
def test_products_include_the_outliers(tmp_path, sizes):
    model = create_model()
    # One huge weight makes the rest of its row outliers. The feature that it reads is always 0.
    model.model.norm.weight[3], model.lm_head.weight[::100, 3] = 0, 1e5
    runner, plain = create_runner(tmp_path, model)
    token_ids, marks = (x[:1] for x in create_inputs(40))
    actual, expected = run_steps(runner, token_ids, marks, sizes), plain(token_ids, marks)
    assert compute_relative_error(actual[..., ::100], expected[..., ::100]) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("token_id", [-1, 259])
def test_a_token_id_outside_the_vocabulary_is_refused(tmp_path, token_id):
    runner, _ = create_runner(tmp_path, create_model())
    with pytest.raises(IndexError, match="vocab_size=259"):
        runner(runner.create_kv_cache(), [ScheduledTokens([0], 0, 1)], [token_id], [0], [0])


@pytest.mark.parametrize(
    ("settings", "stored", "requested", "runner_type", "dtype"),
    [
        ({}, torch.bfloat16, None, CpuRunner, torch.bfloat16),
        ({}, torch.bfloat16, "bfloat16", CpuRunner, torch.bfloat16),
        ({}, torch.bfloat16, "float32", ModelRunner, torch.float32),
        ({}, torch.float32, None, ModelRunner, torch.float32),
        ({"head_dim": 8}, torch.bfloat16, None, ModelRunner, torch.float32),
        ({"head_dim": 8}, torch.bfloat16, "bfloat16", ModelRunner, torch.bfloat16),
        ({"model_type": "phi3"}, torch.bfloat16, None, ModelRunner, torch.float32),
    ],
)
def test_a_model_stays_in_bfloat16_only_for_the_kernels(
    tmp_path, settings, stored, requested, runner_type, dtype
):
    save_guard_files(tmp_path, create_model(**settings).to(stored))
    engine = load_guard(tmp_path, dtype=requested).engine
    assert type(engine._worker._batcher._runner) is runner_type
    assert (engine.overlaid.model.dtype, engine.dtype_name) == (dtype, str(dtype))
    assert loading.load_model(tmp_path / "model", "cpu").dtype == torch.float32
    assert loading.convert_to_native_dtype(engine.overlaid.model).dtype == torch.float32
    assert engine.overlaid.model.dtype == dtype


def test_float32_tensors_in_a_bfloat16_checkpoint_are_not_rounded(tmp_path):
    save_guard_files(tmp_path, create_model())
    tensors = load_file(path := tmp_path / "model" / "model.safetensors")
    save_file(tensors | {"model.norm.weight": (gains := torch.rand(32))}, path, {"format": "pt"})
    assert torch.equal(load_guard(tmp_path).engine.overlaid.model.model.norm.weight, gains)


def test_a_pruned_model_runs_in_float32_with_a_warning(tmp_path):
    model = create_model()
    model.model.layers[1].mlp.up_proj.weight[:, ::2] = 0
    save_guard_files(tmp_path, model)
    with pytest.warns(RuntimeWarning, match="CPU kernels cannot be used"):
        guard = load_guard(tmp_path)
    assert guard.engine.dtype_name == "torch.float32"
    expected = load_guard(tmp_path, dtype="float32").chat(build_messages("a", True), max_tokens=8)
    assert guard.chat(build_messages("a", True), max_tokens=8) == expected


def test_another_platform_uses_float32_without_a_warning(tmp_path, monkeypatch):
    save_guard_files(tmp_path, create_model())
    monkeypatch.setattr(cpu_loading, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setitem(sys.modules, CpuRunner.__module__, None)  # Numba is not installed there.
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert load_guard(tmp_path).engine.dtype_name == "torch.float32"


def test_the_self_test_multiplies_nothing_in_emulated_bfloat16(tmp_path, monkeypatch):
    save_guard_files(tmp_path, create_model(attention_bias=True))
    engine = load_guard(tmp_path).engine
    monkeypatch.setattr(self_test, "_CONVERTED_ROWS", 48)
    operand_dtypes = set()

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket.__name__ in ("linear", "matmul", "mm", "addmm"):
                operand_dtypes.add(args[0].dtype)
            return func(*args, **kwargs or {})

    with RecordingMode():
        self_test.run_self_test(engine._worker._batcher, engine.overlaid, engine.context_window)
    assert operand_dtypes == {torch.float32}


def test_a_value_beyond_float16_fails_its_request_and_no_later_one(tmp_path):
    model, token_id = create_model(hidden_size=128), create_tiny_tokenizer().encode("~")[-1]
    # Only this token has feature 0, which the first layer's values amplify.
    model.model.embed_tokens.weight[:, 0], model.model.embed_tokens.weight[token_id, 0] = 0, 1
    model.model.layers[0].self_attn.v_proj.weight[0, 0] = 1e7
    runner, plain = create_runner(tmp_path, model)
    guard = Guard(LocalEngine(model, create_tiny_tokenizer(), plain.adapter, runner))
    with pytest.raises(ModelError, match="Use dtype float32"):
        guard.chat(build_messages("~" * 40), max_tokens=1)
    assert guard.chat(build_messages("a"), max_tokens=1).usage.completion_tokens == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_cached_prefixes_several_engines_and_a_fork_give_one_completion(tmp_path, set_thread_count):
    def complete(guard):
        return guard.chat(build_messages("Some text. " * 12, marked=True), max_tokens=12)

    set_thread_count(2)
    save_guard_files(tmp_path, create_model())
    expected = complete(load_guard(tmp_path, dtype="float32")).text
    guards = [load_guard(tmp_path) for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        assert {reply.text for reply in pool.map(complete, guards * 2)} == {expected}
    repeated = complete(guards[0])
    assert (repeated.text, repeated.usage.cached_tokens > 100) == (expected, True)
    assert run_in_fork(lambda: complete(guards[0]).text) == expected


def test_kernels_compile_where_no_cache_directory_is_writable(monkeypatch):
    def refuse(_):
        raise PermissionError

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)

    assert run_constant_kernel() == parallel.BLOCK_SIZE


def test_an_interrupted_cache_write_never_revives_older_machine_code(tmp_path, monkeypatch):
    def fail_write(*_):
        raise OSError("No space left on device")

    cache_file = numba.core.caching.IndexDataCacheFile
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert run_constant_kernel() == BLOCK_SIZE
    monkeypatch.setattr(parallel, "BLOCK_SIZE", 2 * BLOCK_SIZE)
    with monkeypatch.context() as patch:
        patch.setattr(cache_file, "_save_data", fail_write)
        assert run_constant_kernel() == 2 * BLOCK_SIZE
    assert run_constant_kernel() == 2 * BLOCK_SIZE
    monkeypatch.setattr(cache_file, "save", lambda *_: pytest.fail("The cache was not used."))
    assert run_constant_kernel() == 2 * BLOCK_SIZE


def test_kernels_are_not_compiled_for_a_target_without_avx2(monkeypatch):
    codegen = type(parallel.cpu_target.target_context.codegen())
    monkeypatch.setattr(codegen, "magic_tuple", lambda _: ("x86_64", "generic", ""))
    with pytest.raises(RuntimeError, match=r"'generic' without AVX2.*NUMBA_CPU_NAME"):
        run_constant_kernel()
