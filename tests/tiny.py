"""Tiny random models of real architectures, and a byte-level tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from overlay_guard.overlays import Adapter
from overlay_guard.training.corpus import text_generator as content

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]

_COMMON = {
    "vocab_size": 256 + len(CONTROL_TOKENS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
MODEL_TYPES = {
    "llama": {},
    "qwen3": {},
    "qwen3_5_text": {
        "head_dim": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "mistral": {"sliding_window": 16},
    "gemma3_text": _SLIDING | {"tie_word_embeddings": False},
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
}


_EXTRA_SETTINGS = {
    "smollm3": {"no_rope_layers": [0, 1]},
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 48,
        "mamba_n_heads": 4,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.5,
        "logits_scaling": 2.0,
    },
}
"""Settings of the model types that are not in every parametrised test."""


def create_tiny_model(family="llama", seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        family, **_COMMON | (MODEL_TYPES | _EXTRA_SETTINGS).get(family, {}) | settings
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def create_tiny_tokenizer():
    """One token a byte, with the ChatML template that has tools."""
    vocabulary = CONTROL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=content.read_text("chatml_tools.jinja"),
    )


def create_random_adapter(model, seed=0):
    """An adapter that, unlike an untrained one, changes the output."""
    torch.manual_seed(seed)
    adapter = Adapter.untrained(model, width=4).requires_grad_(False)
    for mlp in adapter.adapters.values():
        mlp.w_out.weight.normal_()
    return adapter
