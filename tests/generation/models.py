"""Tokenizers that write calls in each format, and the text of a call in each."""

import json

import pytest

from tests.conftest import SHARED_DATA
from tests.tiny import create_tiny_tokenizer

_QWEN = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_MARKERS = {
    "Qwen2.5": _QWEN[:2],
    "Qwen3": _QWEN,
    "Qwen3.5-think": _QWEN,
    "Qwen3.5-nothink": _QWEN,
    "Ministral-3": ["[TOOL_CALLS]", "[ARGS]"],
    "Gemma-4": ["<|tool_call>", "<tool_call|>", '<|"|>'],
}
FORMATS = ["SmolLM2", "Qwen2.5", "Qwen3", "Qwen3.5-nothink", "Ministral-3"]


def build_model_tokenizer(name):
    tokenizer = create_tiny_tokenizer()
    if name == "SmolLM2":
        return tokenizer
    path = SHARED_DATA / "chat_templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("needs the published chat templates")
    tokenizer.chat_template, tokenizer.bos_token = path.read_text(), "<|im_start|>"
    # Qwen's markers are added tokens, and only some of its releases flag them as special.
    tokenizer.add_tokens(_MARKERS.get(name, []), special_tokens=not name.startswith("Qwen3"))
    return tokenizer


def format_calls(name, *calls):
    def format_value(value):
        return value if isinstance(value, str) else json.dumps(value)

    def format_call(tool_call):
        text = json.dumps(tool_call, ensure_ascii=False)
        if name == "SmolLM2":
            return f"<tool_call>{text}</tool_call>"
        if name == "Ministral-3":
            arguments = json.dumps(tool_call["arguments"], ensure_ascii=False)
            return f"[TOOL_CALLS]{tool_call['name']}[ARGS]{arguments}"
        if name.startswith("Qwen3.5"):
            pairs = tool_call["arguments"].items()
            body = "".join(f"<parameter={k}>\n{format_value(v)}\n</parameter>\n" for k, v in pairs)
            text = f"<function={tool_call['name']}>\n{body}</function>"
        return f"<tool_call>\n{text}\n</tool_call>"

    return ("\n" if name.startswith("Qwen") else "").join(map(format_call, calls))


def get_calls(reply):
    return [
        {"name": tool_call.name, "arguments": tool_call.arguments} for tool_call in reply.tool_calls
    ]
