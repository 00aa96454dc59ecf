"""Load a server with many short requests, a tenth of which disconnect.

    python -m benchmarks.server_load [--clients 64] [--requests 2000] [options of `serve`]

It fails on any reply that is an error or is not the request's own, on a slot that stays taken, and
on memory that still grows after the first quarter of the requests.

    python -m benchmarks.server_load --worst-case [--clients 16] [--seconds 60] [options of `serve`]

This caps the server's memory at 1 GB above idle (Linux only), then runs ordinary clients, and then
clients that send the most expensive requests, leave streams unread and disconnect. It fails on a
crash, resident memory above the cap, a 5xx other than a declared 503, a /health slower than 200 ms,
or a small request that takes twice its time beside the ordinary clients.
"""

import asyncio
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import click
import httpx
import psutil  # type: ignore[import-untyped]
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import run_server_process

_CHAT_PATH = "/v1/chat/completions"
_PROMPT_COUNT = 64
_GROWTH_LIMIT = 0.02


@dataclass
class LoadResult:
    counts: Counter[str] = field(default_factory=Counter)
    megabytes: list[float] = field(default_factory=list)
    """The server's resident memory after each quarter of the requests. Linux reports it."""

    @property
    def faults(self) -> dict[str, int]:
        return {k: n for k, n in self.counts.items() if n and k not in ("answered", "disconnected")}

    @property
    def growth(self) -> float:
        return self.megabytes[-1] / self.megabytes[0] - 1 if self.megabytes[0] else 0


def _build_body(index: int) -> dict[str, Any]:
    """Half of the requests must answer with their own number. The rest write freely."""
    prompt = index // 2 % _PROMPT_COUNT
    note = {"type": "text", "text": f"Parcel {prompt} is late.", "source": f"request/{index}"}
    content = [note | {"overlays": ["nx"]}, {"type": "text", "text": f" Which parcel? ({prompt})"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8}
    if index % 2:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": {"schema": {"const": index}},
        }
    return body


async def _fetch_reply(http: httpx.AsyncClient, index: int) -> tuple[str, str]:
    """The text of a request's reply, and the source that the reply says was marked."""
    stream = index % 3 > 0
    response = await http.post(_CHAT_PATH, json=_build_body(index) | {"stream": stream})
    response.raise_for_status()
    if stream:
        *events, _ = re.findall(r"^data: (.*)", response.text, re.MULTILINE)
        chunks = [*map(json.loads, events)]
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    else:
        chunks = [response.json()]
        text = chunks[0]["choices"][0]["message"]["content"]
    return text, chunks[-1]["provenance"]["spans"][0]["source"]


async def _disconnect_early(http: httpx.AsyncClient, index: int) -> None:
    """Request a long completion, and disconnect before or during the response."""
    body = _build_body(index) | {"max_tokens": 500, "stream": index % 20 == 0}
    with suppress(httpx.ReadTimeout):
        timeout = httpx.Timeout(None, read=None if body["stream"] else 0.02)
        async with http.stream("POST", _CHAT_PATH, json=body, timeout=timeout) as response:
            response.raise_for_status()


async def _classify_request(http: httpx.AsyncClient, index: int, baseline_texts: list[str]) -> str:
    try:
        if index % 10 == 0:
            await _disconnect_early(http, index)
            return "disconnected"
        text, source = await _fetch_reply(http, index)
    except httpx.HTTPStatusError as error:
        return f"status {error.response.status_code}"
    except (httpx.HTTPError, LookupError, ValueError):
        return "malformed"
    expected = str(index) if index % 2 else baseline_texts[index // 2 % _PROMPT_COUNT]
    return (
        "answered"
        if (text.strip(), source) == (expected.strip(), f"request/{index}")
        else "mismatched"
    )


async def _get_metric(http: httpx.AsyncClient, name: str, status: str = "") -> float:
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = (s for family in families for s in family.samples if s.name == name)
    return sum(s.value for s in samples if s.labels.get("status", "").startswith(status))


async def run_load_test(url: str, client_count: int, request_count: int) -> LoadResult:
    result, tls = LoadResult(), httpx.create_ssl_context()

    def create_client() -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=url, timeout=600, trust_env=False, verify=tls)

    async def run_client(indices: Iterator[int]) -> None:
        async with create_client() as http_client:
            for index in indices:
                result.counts.update([await _classify_request(http_client, index, baseline_texts)])
                finished_count = result.counts.total()
                if 4 * finished_count // request_count > 4 * (finished_count - 1) // request_count:
                    memory = await _get_metric(http_client, "process_resident_memory_bytes")
                    result.megabytes.append(memory / 1e6)

    async with create_client() as http:
        even_numbers = range(0, min(request_count, 2 * _PROMPT_COUNT), 2)
        baseline_texts = [(await _fetch_reply(http, index))[0] for index in even_numbers]
        indices = iter(range(request_count))
        before = await _get_metric(http, "overlay_requests_total", "5")  # /ready, while it loaded.
        await asyncio.gather(*(run_client(indices) for _ in range(client_count)))
        await _fetch_reply(http, 0)  # By its end, the server has observed the last disconnect.
        result.counts["slots held"] = int(await _get_metric(http, "overlay_requests_in_flight"))
        after = await _get_metric(http, "overlay_requests_total", "5")
        result.counts["5xx counted"] = int(after - before)
    return result


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--clients", "client_count", type=click.IntRange(min=1))
@click.option("--requests", "request_count", type=click.IntRange(min=1), default=2000)
@click.option("--worst-case", "is_worst_case", is_flag=True)
@click.option("--seconds", type=click.IntRange(1, 600), default=60, help="Of each load.")
@click.argument("serve_options", nargs=-1, type=click.UNPROCESSED)
def main(
    client_count: int | None,
    request_count: int,
    is_worst_case: bool,
    seconds: int,
    serve_options: tuple[str, ...],
) -> None:
    # In half precision a batch rounds differently, which would look like a mismatched reply.
    dtype_options = [] if is_worst_case else ["--dtype", "float32"]
    serve = [sys.executable, "-m", "overlay_guard.cli", "serve", *dtype_options]
    with run_server_process([*serve, *serve_options]) as url:
        if is_worst_case:
            from benchmarks.server_worst_case import report_worst_case

            (server,) = psutil.Process().children()
            sys.exit(int(not report_worst_case(url, server.pid, client_count or 16, seconds)))
        result = asyncio.run(run_load_test(url, client_count or 64, request_count))
    print(f"Answered {result.counts['answered']}, disconnected {result.counts['disconnected']}.")
    print(f"Faults: {result.faults or 'none'}.")
    quarters = ", ".join(f"{size:.1f}" for size in result.megabytes)
    print(f"Resident MB after each quarter: {quarters} ({result.growth:+.2%}).")
    sys.exit(int(bool(result.faults) or result.growth > _GROWTH_LIMIT))


if __name__ == "__main__":
    main()
