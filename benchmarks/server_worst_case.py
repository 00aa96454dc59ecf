"""The worst-case load of `benchmarks.server_load`. It needs Linux, for the memory cap."""

import asyncio
import resource
import socket
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count, cycle
from pathlib import Path

import httpx

from benchmarks.server_inputs import INPUT_KINDS, build_chat_body, encode_body

CHAT_PATH = "/v1/chat/completions"
MEMORY_CAP_BYTES = 10**9
MAX_HEALTH_SECONDS = 0.2
MAX_SLOWDOWN = 2

_DECLARED_503_CODE = "out_of_memory"
_PROBE_INTERVAL_SECONDS = 0.05
_PROBE_TIMEOUT_SECONDS = 120
_UNREAD_SECONDS = 10
_DISCONNECT_SECONDS = 0.2

type Client = Callable[[httpx.AsyncClient], Awaitable[str]]
"""Sends one request, and returns its outcome."""


@dataclass
class PhaseResult:
    """The outcomes of one load's requests, and the latencies of the probes beside it."""

    outcomes: Counter[str] = field(default_factory=Counter)
    health_seconds: list[float] = field(default_factory=list)
    small_request_seconds: list[float] = field(default_factory=list)

    @property
    def faults(self) -> dict[str, int]:
        """Lost connections, failed probes, and every 5xx but a declared 503."""
        return {key: total for key, total in self.outcomes.items() if key.startswith("fault")}

    def format_summary(self) -> str:
        """Return the outcomes and latencies as three lines."""
        lines = [f"  outcomes: {dict(sorted(self.outcomes.items()))}"]
        for name, seconds in [
            ("/health", self.health_seconds),
            ("small request", self.small_request_seconds),
        ]:
            lines.append(
                f"  {name}: median {statistics.median(seconds) * 1000:,.0f} ms, "
                f"maximum {max(seconds) * 1000:,.0f} ms, of {len(seconds)}"
            )
        return "\n".join(lines)


def read_memory_bytes(process_id: int, name: str) -> int:
    """Return the field `name`, such as `VmRSS`, of a process's status."""
    status = Path(f"/proc/{process_id}/status").read_text()
    return int(status.partition(f"{name}:")[2].split()[0]) * 1024


def cap_memory(process_id: int) -> None:
    """Limit the process to `MEMORY_CAP_BYTES` more than it has now, without needing a cgroup.

    Linux enforces only the limit on allocations, which does not count the reserved pages of the KV
    cache. The caller therefore compares the peak resident size with the cap, as a cgroup would.
    """
    for name, kind in [("VmData", resource.RLIMIT_DATA), ("VmRSS", resource.RLIMIT_RSS)]:
        limit = read_memory_bytes(process_id, name) + MEMORY_CAP_BYTES
        resource.prlimit(process_id, kind, (limit, limit))


async def _post_body(http: httpx.AsyncClient, content: bytes, path: str = CHAT_PATH) -> str:
    response = await http.post(path, content=content)
    if response.is_success:
        return "200"
    is_json = response.headers.get("content-type") == "application/json"
    code = response.json()["error"]["code"] if is_json else "not JSON"
    is_fault = response.is_server_error and code != _DECLARED_503_CODE
    return f"{'fault: ' * is_fault}{response.status_code} {code}"


async def _abandon_request(http: httpx.AsyncClient, content: bytes, seconds: float) -> None:
    """Send a request, read nothing for `seconds`, and disconnect."""
    url, loop = http.base_url, asyncio.get_running_loop()
    header = (
        f"POST {CHAT_PATH} HTTP/1.1\r\nHost: {url.host}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(content)}\r\n\r\n"
    )
    with closing(socket.socket()) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.setblocking(False)
        await loop.sock_connect(connection, (url.host, url.port))
        await loop.sock_sendall(connection, header.encode() + content)
        await asyncio.sleep(seconds)


def build_ordinary_clients(client_count: int) -> list[Client]:
    """Return clients that each ask for 32 tokens about a new document of about 300 tokens."""
    indices = count()

    async def send_request(http: httpx.AsyncClient) -> str:
        document = f"Review {next(indices)}. " + "The kettle is loud, and its lid sticks. " * 30
        return await _post_body(http, encode_body(build_chat_body(document, max_tokens=32)))

    return [send_request] * client_count


def build_worst_clients(client_count: int) -> list[Client]:
    """Return clients that wait, call `/v1/render`, disconnect early or leave a stream unread."""
    bodies = [
        encode_body(kind.build_body(size))
        for kind in INPUT_KINDS.values()
        for size in kind.worst_sizes
    ]
    stream_fields = {"stream": True, "max_tokens": 8000, "logprobs": True, "top_logprobs": 20}
    stream_body = encode_body(build_chat_body(temperature=2, **stream_fields))

    def create_client(index: int) -> Client:
        offset = index * len(bodies) // client_count
        contents: Iterator[bytes] = cycle(bodies[offset:] + bodies[:offset])

        async def send_request(http: httpx.AsyncClient) -> str:
            match index % 8:
                case 0 | 4:
                    await _abandon_request(http, stream_body, _UNREAD_SECONDS)
                    return "unread"
                case 1 | 5:
                    await _abandon_request(http, next(contents), _DISCONNECT_SECONDS)
                    return "disconnected"
                case 2:
                    return await _post_body(http, next(contents), "/v1/render")
            return await _post_body(http, next(contents))

        return send_request

    return [*map(create_client, range(client_count))]


async def run_phase(url: str, clients: list[Client], seconds: float) -> PhaseResult:
    """Run `clients` for `seconds`, and time `/health` and a small request beside them.

    The load continues until each probe's last request ends, so that no slow probe is omitted.
    """
    result, indices, tls = PhaseResult(), count(), httpx.create_ssl_context()
    deadline = time.monotonic() + seconds

    def create_http_client() -> httpx.AsyncClient:
        headers = {"Content-Type": "application/json"}
        return httpx.AsyncClient(
            base_url=url, headers=headers, timeout=None, trust_env=False, verify=tls
        )

    async def run_client(client: Client) -> None:
        async with create_http_client() as http:
            while True:
                try:
                    outcome = await client(http)
                except (httpx.TransportError, OSError) as error:
                    outcome = f"fault: {type(error).__name__}"
                    await asyncio.sleep(1)
                result.outcomes[outcome] += 1

    async def check_health(http: httpx.AsyncClient) -> str:
        return str((await http.get("/health")).status_code)

    async def send_small_request(http: httpx.AsyncClient) -> str:
        body = build_chat_body(f"Parcel {next(indices)} is late.", max_tokens=4)
        return await _post_body(http, encode_body(body))

    async def run_probe(probe: Client, durations: list[float], is_done: Callable[[], bool]) -> None:
        async with create_http_client() as http:
            while not durations or not is_done():
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
                start, outcome = time.perf_counter(), "no response"
                with suppress(httpx.TransportError, TimeoutError):
                    outcome = await asyncio.wait_for(probe(http), _PROBE_TIMEOUT_SECONDS)
                durations.append(time.perf_counter() - start)
                if outcome != "200":
                    result.outcomes[f"fault: {probe.__name__} got {outcome}"] += 1

    async with asyncio.TaskGroup() as group:
        load_tasks = [group.create_task(run_client(client)) for client in clients]
        small_requests = group.create_task(
            run_probe(
                send_small_request,
                result.small_request_seconds,
                lambda: time.monotonic() > deadline,
            )
        )
        await run_probe(check_health, result.health_seconds, small_requests.done)
        for task in load_tasks:
            task.cancel()
    return result


def report_worst_case(url: str, process_id: int, client_count: int, seconds: float) -> bool:
    """Run the ordinary and worst loads under the memory cap, and print the results.

    Returns:
        Whether there was no fault and both latency targets were met.
    """
    idle_bytes = read_memory_bytes(process_id, "VmRSS")
    Path(f"/proc/{process_id}/clear_refs").write_text("5")  # Resets the peak, VmHWM.
    cap_memory(process_id)
    results = []
    for name, build_clients in [
        ("Ordinary", build_ordinary_clients),
        ("Worst", build_worst_clients),
    ]:
        load_average = Path("/proc/loadavg").read_text().split()[0]
        results.append(asyncio.run(run_phase(url, build_clients(client_count), seconds)))
        print(f"{name} load, {client_count} clients (load average {load_average} at its start):")
        print(results[-1].format_summary(), flush=True)
    ordinary, worst = results
    try:
        httpx.get(
            f"{url}/ready", timeout=_PROBE_TIMEOUT_SECONDS, trust_env=False
        ).raise_for_status()
    except httpx.HTTPError:
        print("The server crashed.")
        return False
    peak_bytes = read_memory_bytes(process_id, "VmHWM")
    print(f"No crash. Resident MB: {idle_bytes / 1e6:,.0f} idle, {peak_bytes / 1e6:,.0f} at peak.")
    slowdown = statistics.mean(worst.small_request_seconds) / statistics.mean(
        ordinary.small_request_seconds
    )
    faults = Counter(ordinary.faults) + Counter(worst.faults)
    if peak_bytes > idle_bytes + MEMORY_CAP_BYTES:
        faults["fault: resident memory exceeded the cap"] = 1
    print(f"Faults: {dict(faults) or 'none'}.")
    print(f"A small request's mean time is {slowdown:.2f} times that beside ordinary clients.")
    return not faults and max(worst.health_seconds) < MAX_HEALTH_SECONDS and slowdown < MAX_SLOWDOWN
