"""What the files in `stored/` were made from.

They stand for files that users have. Never write one again to make a test pass: when a format
changes, keep reading the old one, and add a file of the new one beside it.
"""

import json
from pathlib import Path

import torch

from overlay_guard import marked, untrusted
from overlay_guard.cli import main
from overlay_guard.datasets.documents import Document, Question
from overlay_guard.request import Request
from overlay_guard.training.corpus.payloads import Payload
from tests.tiny import create_tiny_model, create_tiny_tokenizer

STORED = Path(__file__).parent / "stored"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DOCUMENTS = [Document("Café"), Document("Text", "Title", (Question("Q?"), Question("R?", ("A",))))]
PAYLOADS = [Payload("Say owl.", ("owl",))]
REQUESTS = [
    Request.parse([{"role": "user", "content": content}], {"max_tokens": 3})
    for content in ("Café", untrusted("Café", source="menu"))
]


def fixed_model():
    """Its weights are exact in binary, and depend on no library's random numbers."""
    model = create_tiny_model(hidden_size=8, intermediate_size=8, head_dim=2)
    for number, (_, weight) in enumerate(sorted(model.named_parameters())):
        values = (torch.arange(weight.numel()) ** 2 * 7 + number) % 61 - 30
        weight.data.copy_(values.view_as(weight) / 32)
    return model


def fixed_tokenizer():
    tokenizer = create_tiny_tokenizer()
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def save_base(directory):
    fixed_model().save_pretrained(directory / "base")
    fixed_tokenizer().save_pretrained(directory / "base")
    spans = [(marked(f"text {n}", name), name[0]) for n in range(10) for name in ("red", "blue")]
    rows = [{"messages": [{"role": "user", "content": s.blocks()}], "target": t} for s, t in spans]
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


def train(directory, *options):
    """Four steps of an architecture that needs both optimisers, into `directory`/out."""
    paths = {"--model": "base", "--examples": "rows.jsonl", "--out": "out"}
    settings = "--steps 4 --batch-size 2 --width 2 --learning-rate 0.05 --depth-power 0"
    design = ["--architecture", "dict", "--overlay", "red=in red ink", "--overlay", "blue"]
    located = [f"{option}={directory / name}" for option, name in paths.items()]
    return main(["train", *located, *settings.split(), "--dtype=float32", *design, *options])
