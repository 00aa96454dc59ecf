"""A model with random or trained weights, its engine, and measurements of the device."""

import json
import platform
import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from itertools import islice, product
from statistics import median
from string import ascii_lowercase
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.autograd import DeviceType
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from benchmarks.tasks import TaskFactory, load_paragraphs
from benchmarks.timing import Sampler, sample_interleaved
from overlay_guard import Guard
from overlay_guard.engines.loading import load_model, load_tokenizer
from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.local.cuda_runner import CudaRunner
from overlay_guard.overlays import Adapter, OverlaidModel, load_adapter
from overlay_guard.overlays.config import DetectorConfig
from overlay_guard.training.corpus.text_generator import read_text

ADAPTER_WIDTH = 48
_SIZE_NAMES = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
)
_GRANITE_SETTINGS = {
    "layer_types": ["attention"] * 28,
    "position_embedding_type": "rope",
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 2048,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.263,
    "logits_scaling": 4.0,
}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "8b": ("llama", (128_256, 4096, 14_336, 32, 32, 8), {}),
    "smollm3-3b": ("smollm3", (128_256, 2048, 11_008, 36, 16, 4), {}),
    "granite-350m": ("granitemoehybrid", (100_352, 1024, 2048, 28, 16, 4), _GRANITE_SETTINGS),
    "tiny": ("llama", (512, 32, 32, 1, 2, 1), {}),
}
"""The model type, the values of `_SIZE_NAMES`, and other settings."""
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_PROFILED_KERNELS = 10


class CudaSession:
    """Loads a model and its engine, and prints the start-up time.

    Args:
        name: A key of `SHAPES`, or a trained model's name or directory.
        adapter_source: The adapter to load. By default it is random, with a detection head.
        device: The model's device.
    """

    def __init__(self, name: str, adapter_source: str | None, device: str) -> None:
        self.name, self.is_tiny = name, name == "tiny"
        self.workloads: dict[str, Callable[[], object]] = {}
        """The calls to profile, which the rows add."""
        if name in SHAPES:
            self.model = create_random_model(name, device)
            tokenizer: Any = create_tokenizer(self.model.config.vocab_size)
        else:
            self.model, tokenizer = load_model(name, device), load_tokenizer(name)
        adapter = load_adapter(adapter_source) if adapter_source else None
        self.overlaid = OverlaidModel(self.model, adapter or create_random_adapter(self.model))
        start = time.perf_counter()
        runner = CudaRunner.try_create(self.overlaid)
        if runner is None:
            raise ValueError(f"The CUDA runner does not support model={name!r}.")
        self.runner = runner
        self.engine = LocalEngine(self.model, tokenizer, self.overlaid.adapter, runner)
        seconds = time.perf_counter() - start
        self.guard, self.tasks = Guard(self.engine), TaskFactory(self.engine)
        print(
            f"Python {platform.python_version()}, torch {torch.__version__}, transformers "
            f"{transformers.__version__}, {self.model.dtype}. Kernel compilation, graph capture "
            f"and self-test: {seconds:.1f} s."
        )
        if self.model.device.type == "cuda":
            weight_bytes = self.model.num_parameters() * self.model.dtype.itemsize
            print(
                f"{torch.cuda.get_device_name(device)}. Weights: {weight_bytes / 1e9:.2f} GB; "
                f"allocated by this process: {torch.cuda.memory_allocated(device) / 1e9:.2f} GB."
            )

    def measure(
        self, samplers: Mapping[str, Sampler], rounds: int, seconds: float
    ) -> dict[str, list[float]]:
        """Warm up once, then take up to `rounds` interleaved samples within `seconds`."""
        return sample_interleaved(samplers, 1 if self.is_tiny else rounds, 1, True, seconds)


def create_random_model(shape: str, device: str) -> PreTrainedModel:
    """Return a model of `SHAPES[shape]`. Timings do not depend on the weights' values."""
    model_type, sizes, settings = SHAPES[shape]
    config = AutoConfig.for_model(
        model_type,
        **dict(zip(_SIZE_NAMES, sizes, strict=True)) | settings,
        **{"max_position_embeddings": 8192, "tie_word_embeddings": False},
        **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    )
    torch.manual_seed(0)
    with torch.device(device):  # Triton's interpreter cannot compute in bfloat16.
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.eval().requires_grad_(False)
    return model


def create_random_adapter(model: PreTrainedModel) -> Adapter:
    """Return an adapter with a detection head, which is stored like a loaded one."""
    adapter = Adapter.untrained(
        model, width=ADAPTER_WIDTH, detector=DetectorConfig(), weights_sha256="0" * 64
    )
    for layer in adapter.requires_grad_(False).adapters.values():
        layer.get_parameter("w_out.weight").normal_(std=0.1)
    return adapter.bfloat16()


@cache
def create_tokenizer(vocabulary_size: int) -> PreTrainedTokenizerFast:
    """Train a BPE tokenizer on the prompts' prose, and fill its vocabulary with random words."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocabulary_size, 4096),
        special_tokens=_CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(load_paragraphs(), trainer)
    trained = json.loads(backend.to_str())["model"]
    words = ("ĠQ" + "".join(letters) + "Q" for letters in product(ascii_lowercase, repeat=4))
    vocabulary = trained["vocab"]
    for word in islice(words, vocabulary_size - len(vocabulary)):
        vocabulary[word] = len(vocabulary)
    backend.model = models.BPE(vocabulary, [tuple(pair) for pair in trained["merges"]])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=read_text("chatml_tools.jinja"),
    )


def measure_seconds(call: Callable[[], object], repeats: int = 1) -> float:
    """Return the mean time of `call`, including the work that it queues on the device."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


@cache
def measure_bandwidth(device: torch.device) -> float:
    """Return the bytes per second that a copy reads and writes."""
    source = torch.randn(2**28 if device.type == "cuda" else 2**10, device=device)
    destination = torch.empty_like(source)
    times = [measure_seconds(lambda: destination.copy_(source), 10) for _ in range(5)]
    return 2 * source.nbytes / median(times)


def get_peak_bandwidth(device: torch.device) -> float:
    """Return the bytes per second that the memory's clock and bus width allow."""
    if device.type != "cuda":
        return measure_bandwidth(device)
    properties = torch.cuda.get_device_properties(device)
    return float(2 * properties.memory_clock_rate * 1000 * properties.memory_bus_width / 8)


@cache
def measure_matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the floating-point operations per second of a large product of random matrices."""
    size = 8192 if device.type == "cuda" else 32
    left, right = torch.randn(2, size, size, device=device, dtype=dtype)
    return 2 * size**3 / median(measure_seconds(lambda: left @ right.T, 10) for _ in range(5))


def profile_kernels(workload: Callable[[], object]) -> str:
    """Return the kernels that take the most time in one call of `workload`.

    A kernel that starts before its predecessor ends is counted only from that end.
    """
    workload()
    activity = torch.profiler.ProfilerActivity
    with torch.profiler.profile(
        activities=[activity.CUDA if torch.cuda.is_initialized() else activity.CPU]
    ) as profiler:
        seconds = measure_seconds(workload)
    events = sorted(
        (event.start_ns(), event.end_ns(), event.name())
        for event in profiler.profiler.kineto_results.events()
        if event.device_type() == DeviceType.CUDA or not torch.cuda.is_initialized()
    )
    totals, counts, previous_end = Counter[str](), Counter[str](), 0
    for start, end, name in events:
        totals[name] += max(end - max(start, previous_end), 0)
        counts[name] += 1
        previous_end = max(end, previous_end)
    lines = [
        f"{seconds * 1000:.1f} ms, of which the device is busy for {totals.total() / 1e6:.1f}."
    ]
    lines += [
        f"{total / 1e6:9.2f} ms {counts[name]:6} calls  {name.replace('at::native::', '')[:90]}"
        for name, total in totals.most_common(_PROFILED_KERNELS)
    ]
    return "\n".join(lines)
