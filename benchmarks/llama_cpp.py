"""llama.cpp's server on the same weights and the same token ids, at 16 bits."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import httpx
import torch

from benchmarks.bench import BenchmarkSession
from benchmarks.clients import Client, TimedCompletion
from benchmarks.processes import run_server_process
from benchmarks.tasks import Task
from overlay_guard.engines.local.layer_weights import ModelWeights

LLAMA_CPP = "llama.cpp"
_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16}
_ARCHITECTURES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoehybrid": "granite",
}
_MIN_CONTEXT_TOKENS = 4096
# Its default of 12 tokens to match would seldom draft within a short answer.
_DRAFTING = ["--spec-type", "ngram-simple"]
_DRAFTING += ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "10"]


@contextmanager
def start_llama_cpp(
    bench: BenchmarkSession, time_probe: Callable[[Client], float]
) -> Iterator[dict[str, Client]]:
    """Yield clients with and without drafts, in the type with the lower `time_probe`, or none."""
    program = shutil.which(bench.settings.llama_server)
    if program is None or bench.engine.overlaid.model.config.model_type not in _ARCHITECTURES:
        bench.add_note(
            "llama.cpp was skipped: it needs a Llama, SmolLM3 or dense Granite model, and "
            "`llama-server` on PATH or named with `--llama-server`."
        )
        yield {}
        return
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kinds, seconds = bench.settings.llama_types, {}
        for kind in kinds:
            write_gguf(
                bench.load_model(bench.dtype), bench.engine.tokenizer, kind, directory / kind
            )
            if len(kinds) > 1:
                with _start_client(bench, program, directory / kind) as client:
                    seconds[kind] = min(time_probe(client) for _ in range(3))
        best = min(seconds, key=seconds.__getitem__, default=kinds[0])
        trials = "".join(f" A trial took {value:.2f} s in {k}." for k, value in seconds.items())
        bench.add_note(f"llama.cpp ({_describe_build(program)}) runs in {best}.{trials}")
        samplers = {} if bench.settings.brief else {f"{LLAMA_CPP}, n-gram drafts": _DRAFTING}
        yield {
            name: stack.enter_context(_start_client(bench, program, directory / best, *options))
            for name, options in {LLAMA_CPP: [], **samplers}.items()
        }


def _describe_build(program: str) -> str:
    """Its version and instruction sets. A build without AVX is many times slower."""
    start_options = ["--offline", "--port", "0", "--model", os.devnull, "--verbosity", "4"]
    version, start_up = (
        subprocess.run([program, *options], capture_output=True, text=True).stderr
        for options in (["--version"], start_options)
    )
    features = re.findall(r"\b((?:SSE|AVX|F16C|NEON|AMX)\w*) = 1", start_up)
    return ", ".join([*re.findall(r"version: .*", version), *features])


@contextmanager
def _start_client(
    bench: BenchmarkSession, program: str, weights: Path, *options: str
) -> Iterator[Client]:
    command = [program, "--model", str(weights), "--offline", "--parallel", "1", *options]
    context_tokens = max(_MIN_CONTEXT_TOKENS, 2 * max(bench.settings.sizes))
    command += [
        "--ctx-size",
        str(min(context_tokens, bench.engine.context_window)),
        "--cache-ram",
        "0",
    ]
    with (
        run_server_process([*command, "--threads", str(torch.get_num_threads())], "/health") as url,
        httpx.Client(base_url=url, timeout=None, trust_env=False) as http,
    ):
        yield partial(_request_completion, bench, http)


def _request_completion(
    bench: BenchmarkSession, http: httpx.Client, task: Task, tokens: int
) -> TimedCompletion:
    """Timed by the server's own clock, so that HTTP costs it nothing."""
    body = {"prompt": bench.tasks.render(task).token_ids, "n_predict": tokens, "ignore_eos": True}
    greedy = {"temperature": 0, "top_k": 1}
    reply = http.post("/completion", json=body | greedy).raise_for_status().json()
    reading, writing = (reply["timings"][key] / 1000 for key in ("prompt_ms", "predicted_ms"))
    return TimedCompletion(
        reply["content"], reply["tokens_predicted"], reading + writing, writing, 1
    )


def _name_tensors(weights: ModelWeights) -> dict[str, torch.Tensor]:
    tensors = {"token_embd": weights.embedding.weight, "output_norm": weights.final_norm.weight}
    if weights.head.weight is not weights.embedding.weight:
        tensors["output"] = weights.head.weight
    for index, layer in enumerate(weights.layers):
        modules = (
            layer.input_norm,
            *layer.qkv,
            layer.output,
            layer.post_attention_norm,
            layer.down,
        )
        gate_up = [part for x in layer.gate_up for part in x.weight.split(layer.down.in_features)]
        names = "attn_norm attn_q attn_k attn_v attn_output ffn_norm ffn_down ffn_gate ffn_up"
        pairs = zip(names.split(), [*(x.weight for x in modules), *gate_up], strict=True)
        tensors |= {f"blk.{index}.{name}": weight for name, weight in pairs}
    return tensors


def write_gguf(model: Any, tokenizer: Any, kind: str, path: Path) -> None:
    """Write a Llama-style model without biases that has a byte-level BPE tokenizer."""
    config, weights = model.config, ModelWeights.from_model(model)
    assert weights is not None
    architecture, first = _ARCHITECTURES[config.model_type], weights.layers[0]
    writer = gguf.GGUFWriter(path, architecture)
    if architecture == "granite":
        writer.add_attention_scale(first.attention_scale)
        writer.add_embedding_scale(weights.embedding_multiplier)
        writer.add_residual_scale(first.residual_multiplier)
        writer.add_logit_scale(weights.logits_divisor)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(first.down.in_features)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")  # Prompts arrive as ids, so it never splits text.
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)

    for stem, parameter in _name_tensors(weights).items():
        name, weight = f"{stem}.weight", parameter.detach().cpu()
        if stem.endswith(("attn_q", "attn_k")):
            # Rotary pairs are neighbours in llama.cpp, and half a head apart in transformers.
            halves = weight.unflatten(0, (-1, 2, first.head_size // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        if weight.ndim == 1:
            writer.add_tensor(name, weight.float().numpy())
        else:
            data = weight.to(_TYPES[kind]).view(torch.uint8).numpy()
            writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
