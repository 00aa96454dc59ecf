import multiprocessing
import threading

import torch
from tokenizers import decoders

from overlay_guard import Guard, untrusted
from overlay_guard.engines.local import LocalEngine
from overlay_guard.request import Request
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

TIMEOUT_SECONDS = 60
"""Seconds. It only keeps a failing test from hanging."""


def create_tiny_guard(model_type="llama", tokenizer=None, device="cpu", **settings):
    tokenizer = tokenizer or create_tiny_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = create_tiny_model(model_type, **sizes | settings).to(device)
    return Guard(LocalEngine(model, tokenizer, create_random_adapter(model)))


def create_distinct_token_guard(model_type="llama", device="cpu"):
    """Decodes each token to a distinct character. Most random bytes would decode to U+FFFD."""
    tokenizer = create_tiny_tokenizer()
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    return create_tiny_guard(model_type, tokenizer, device, seed=1, tie_word_embeddings=False)


def build_messages(text, marked=False):
    return [{"role": "user", "content": ["Read: ", untrusted(text) if marked else text]}]


def create_scripted_guard(script, tokenizer=None):
    """A real engine whose argmax is `script` (text or ids), followed by the EOS token.

    `guard.steps` counts the tokens chosen for the latest completion.
    """
    guard = create_tiny_guard(
        tokenizer=tokenizer, num_hidden_layers=1, max_position_embeddings=4096
    )
    tokenizer, begin = guard.engine.tokenizer, guard.engine.create_generation_state
    ids = tokenizer.encode(script, add_special_tokens=False) if isinstance(script, str) else script
    guard.steps = 0

    def begin_steered(*arguments):
        state = begin(*arguments)

        def steer(step, logits):
            guard.steps, logits = step + 1, torch.tanh(logits)
            logits[ids[step] if step < len(ids) else tokenizer.eos_token_id] = 50
            return logits

        state.logits_processor = steer
        return state

    guard.engine.create_generation_state = begin_steered
    return guard


def collect_stream(guard, messages, **options):
    """Return a stream's reply, after checking that its chunks concatenate to its text."""
    *chunks, last = guard.stream(messages, **options)
    assert all(chunk.text and chunk.reply is None for chunk in chunks)
    assert "".join(chunk.text for chunk in [*chunks, last]) == last.reply.text
    return last.reply


@torch.no_grad()
def generate_without_cache(guard, messages, max_tokens):
    """Run the plain model on the whole sequence for each token, with marks on the prompt alone."""
    prompt, generated = guard.engine.render(Request.parse(messages, {})), []
    while len(generated) < max_tokens and not guard.engine.eos_token_ids & set(generated):
        ids, marks = prompt.token_ids + generated, prompt.marks + [0] * len(generated)
        logits = guard.engine.overlaid(torch.tensor([ids]), torch.tensor([marks]), use_cache=False)
        generated.append(int(logits[0, -1].argmax()))
    return generated


def generate_reference_text(guard, messages, max_tokens):
    generated = generate_without_cache(guard, messages, max_tokens)
    return guard.engine.tokenizer.decode(generated, skip_special_tokens=True)


def record_forward_passes(guard):
    """Return a list to which each later forward pass appends its token count."""
    passes = []
    guard.engine.overlaid.model.register_forward_pre_hook(
        lambda _, __, inputs: passes.append(inputs["input_ids"].numel()), with_kwargs=True
    )
    return passes


def run_in_fork(work):
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=lambda: writer.send(work()))
    child.start()
    writer.close()
    try:
        assert reader.poll(TIMEOUT_SECONDS)
        return reader.recv()
    finally:
        child.kill()
        child.join()


def get_engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "overlay-guard-engine"]


def wait_until_idle():
    """Wait until every engine has run out of work."""
    for thread in get_engine_threads():
        thread.join(TIMEOUT_SECONDS)
    assert not get_engine_threads()
