"""A tiny saved model, and helpers to compare vLLM's log-probabilities with the local engine's."""

import asyncio
import os
import random
import string
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from uuid import uuid4

import pytest
import torch

from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.vllm import VllmEngine
from overlay_guard.overlays import DetectorConfig, save_adapter
from tests.overlays.support import create_random_overlays
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

requires_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="run scripts/test-vllm")
IS_INTERPRETED = "TRITON_INTERPRET" in os.environ
"""Whether Triton kernels are interpreted, as they are under scripts/test-vllm."""

BLOCK, CHUNK, WINDOW = 32, 48, 1024
SMALL = [
    *("--block-size", str(BLOCK), "--max-num-batched-tokens", str(CHUNK)),
    *("--max-model-len", str(WINDOW), "--max-num-seqs", "8"),
    *("--kv-cache-memory-bytes", "16M", "--num-gpu-blocks-override", str(WINDOW // BLOCK + 2)),
]
"""Most prompts are split into chunks, and a few concurrent requests overflow the cache."""
EAGER = [*SMALL, "--enforce-eager"]
TOLERANCE = 1e-3
"""For log-probabilities in float32. Marks that are one token off move them by 0.1 or more."""


@dataclass
class SavedModel:
    """A model with two stacked adapters: `nx` is bit 0, and red and blue are bits 1 and 2."""

    model: Path
    adapters: list[Path]

    @classmethod
    def create(cls, directory, family="llama", seed=1, **settings):
        tokenizer = create_tiny_tokenizer()
        sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 64}
        model = create_tiny_model(family, seed, initializer_range=0.1, **sizes | settings)
        # It writes plain characters, as other bytes would all decode alike.
        plain = tokenizer.encode(string.ascii_letters + string.digits + string.punctuation)
        model.lm_head.weight.data[[i for i in range(len(tokenizer)) if i not in plain]] = 0
        saved = cls(directory / "model", [directory / "nx", directory / "colours"])
        model.save_pretrained(saved.model)
        tokenizer.save_pretrained(saved.model)
        # The default adapter has a detection head, which vLLM must ignore.
        nx = create_random_adapter(model)
        save_adapter(nx.with_detector(DetectorConfig()), saved.adapters[0])
        save_adapter(nx, saved.adapters[0] / "without_head")
        save_adapter(create_random_overlays(model, "mlp", ("red", "blue")), saved.adapters[1])
        return saved

    def local(self):
        adapters = [self.adapters[0] / "without_head", *self.adapters[1:]]
        return LocalEngine.load(self.model, adapters, "cpu", "float32")

    def vllm(self, *argv):
        return VllmEngine.load(self.model, self.adapters, "float32", argv)


@dataclass
class Prompt:
    token_ids: list[int]
    marks: list[int]

    @classmethod
    def random(cls, seed, length):
        """Ranges of every length, with every combination of the three overlays."""
        generator, marks = random.Random(seed), []
        while len(marks) < length:
            marks += [generator.choice([0, 0, 0, *range(8)])] * generator.choice([1, 2, 7, 20, 45])
        return cls(generator.choices(range(3, 259), k=length), marks[:length])

    def marked(self, start=0, end=0, mark=1):
        """The same tokens, with only this range marked."""
        positions = range(len(self.token_ids))
        return Prompt(self.token_ids, [mark * (start <= at < end) for at in positions])


@dataclass
class Completion:
    token_ids: list[int]
    log_probabilities: list[float]
    cached_tokens: int


def generate_greedily(engine, prompts, count=4, scope=None, replica=None, **options):
    """Have vLLM continue all the prompts at once, greedily."""
    options |= {"max_tokens": count, "temperature": 0, "logprobs": 0, "ignore_eos": True}

    async def one(prompt):
        salt = uuid4().hex if scope is None else scope
        stream = engine.client.generate(prompt.token_ids, prompt.marks, salt, replica, **options)
        outputs = [output async for output in stream]
        steps = [step for output in outputs for step in output.outputs[0].logprobs]
        chosen = [next(iter(step.items())) for step in steps]
        values = [value.logprob for _, value in chosen]
        return Completion([token for token, _ in chosen], values, outputs[0].num_cached_tokens)

    async def generate_all():
        return await asyncio.gather(*map(one, prompts))

    return engine.client.submit(generate_all()).result()


@torch.no_grad()
def error(local, prompt, completion):
    """How far vLLM's log-probabilities are from the local engine's best, at the worst step."""
    token_ids = torch.tensor([prompt.token_ids + completion.token_ids[:-1]])
    marks = torch.tensor([prompt.marks + [0] * (len(completion.token_ids) - 1)])
    expected = local.overlaid(token_ids, marks)[0, len(prompt.marks) - 1 :].log_softmax(-1)
    chosen = expected[range(len(expected)), completion.token_ids]
    values = torch.tensor(completion.log_probabilities)
    return float(torch.maximum((chosen - values).abs(), expected.amax(-1) - chosen).max())


def assert_matches(engine, local, prompts, **options):
    results = generate_greedily(engine, prompts, **options)
    for prompt, completion in zip(prompts, results, strict=True):
        assert error(local, prompt, completion) < TOLERANCE
    return results


def build_mixed_batch(seed=0):
    """Marked and unmarked prompts, shorter and longer than a chunk."""
    prompts = [Prompt.random(seed + length, length) for length in (9, 47, 49, 100, 150)]
    return [*prompts, prompts[3].marked(), prompts[1].marked(46, 47)]
