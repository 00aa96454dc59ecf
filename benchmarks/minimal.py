"""The shortest transformers script that does what `overlay-guard ask` does, unprotected."""

import sys
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer


class EagerStreamer(TextStreamer):
    """Prints each token as it comes, where the parent would wait for the end of the word."""

    def put(self, value: Any) -> None:
        if value.ndim == 1:
            print(self.tokenizer.decode(value), end="", flush=True)


name, device, dtype, max_tokens, system, user_file = sys.argv[1:]
tokenizer: Any = AutoTokenizer.from_pretrained(name)
model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
user = Path(user_file).read_text(encoding="utf-8")
inputs = tokenizer.apply_chat_template(
    [{"role": "system", "content": system}, {"role": "user", "content": user}],
    add_generation_prompt=True,
    return_tensors="pt",
).to(device)
streamer = EagerStreamer(tokenizer)
model.to(device).generate(
    **inputs, do_sample=False, max_new_tokens=int(max_tokens), streamer=streamer
)
