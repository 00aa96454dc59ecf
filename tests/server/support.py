import json
import re
import string
import time
from contextlib import contextmanager
from unittest.mock import patch

import httpx
from prometheus_client.parser import text_string_to_metric_families

from overlay_guard import Guard
from overlay_guard.engines.local import LocalEngine
from overlay_guard.overlays import save_adapter
from overlay_guard.protocol.connection import ALLOW_UNMARKED_HEADER
from overlay_guard_server import Server, Settings
from tests.engines.support import TIMEOUT_SECONDS, create_scripted_guard
from tests.generation.models import format_calls
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

GREETING_MESSAGES = [{"role": "user", "content": "hi"}]
CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"


def create_ascii_guard(**settings):
    """Return a guard whose random model writes only ASCII, so that distinct outputs differ."""
    tokenizer = create_tiny_tokenizer()
    model = create_tiny_model(seed=1, tie_word_embeddings=False, **settings)
    ascii_ids = tokenizer.encode(string.ascii_letters + string.digits + string.punctuation)
    model.lm_head.weight.data[[i for i in range(len(tokenizer)) if i not in ascii_ids]] = 0
    return Guard(LocalEngine(model, tokenizer, create_random_adapter(model)))


def save_ascii_model(output_directory):
    engine = create_ascii_guard().engine
    engine.overlaid.model.save_pretrained(f"{output_directory}/model")
    engine.tokenizer.save_pretrained(f"{output_directory}/model")
    save_adapter(engine.overlaid.adapter, f"{output_directory}/adapter")


@contextmanager
def run_server(engine, **settings):
    """Run a real server for `engine` on a free loopback port, and yield its URL."""
    with Server(Settings(port=0, **settings)) as server:
        server.serve(engine)
        yield server.url


@contextmanager
def serve_script(*outputs):
    """Run a real server whose model writes `outputs[i]` after i tool results.

    An output is text, or a list of tool calls.
    """
    scripts = [
        item if isinstance(item, str) else format_calls("SmolLM2", *item) for item in outputs
    ]
    engines = [create_scripted_guard(script).engine for script in scripts]
    streams = [engine.astream for engine in engines]

    def select_stream(request, on_prompt):
        result_count = sum(message.role == "tool" for message in request.messages)
        return streams[min(result_count, len(streams) - 1)](request, on_prompt)

    engines[0].astream = select_stream
    # A model that follows a script cannot pass the self-test.
    with (
        patch("overlay_guard.overlays.protection_check.validate_overlays_change_output"),
        run_server(engines[0], names=("tiny",)) as url,
    ):
        yield url


def create_openai_client(url):
    """Return an `openai` client that declares unmarked requests."""
    import openai

    headers = {ALLOW_UNMARKED_HEADER: "true"}
    return openai.OpenAI(
        base_url=f"{url}/v1", api_key="unused", max_retries=0, default_headers=headers
    )


def create_http_client(url, **headers):
    """Return an HTTP client that declares unmarked requests."""
    headers = {ALLOW_UNMARKED_HEADER: "true"} | headers
    return httpx.Client(base_url=url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)


def build_text_part(text, **keys):
    return {"type": "text", "text": text, **keys}


def parse_events(response):
    lines = re.findall(r"^data: (.*)\n\n", response.text, re.MULTILINE)
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


def parse_error(response):
    """Assert that `response` has OpenAI's error format, and return its status and message."""
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.status_code, response.json()["error"]["message"]


def get_metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
