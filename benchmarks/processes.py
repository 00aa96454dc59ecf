"""Runs servers and commands as subprocesses."""

import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple

import httpx

_START_SECONDS = 600

# A process inherits its parent's peak memory, so the command starts from a small launcher.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(f"\\n{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}")
sys.exit(code)
"""
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


class CommandResult(NamedTuple):
    first_output_seconds: float
    peak_megabytes: float


def run_command(command: Sequence[str]) -> CommandResult:
    """Run `command`, and return its time to first output and its peak memory."""
    launch = [sys.executable, "-S", "-c", _LAUNCHER, *command]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        with subprocess.Popen(launch, stdout=subprocess.PIPE, stderr=log) as process:
            assert process.stdout is not None
            output = process.stdout.read(1)
            seconds = time.perf_counter() - start
            output += process.stdout.read()
        if process.returncode:
            raise _build_error(command, log)
    return CommandResult(seconds, int(output.split()[-1]) * _MAXRSS_BYTES / 1e6)


@contextmanager
def run_server_process(command: Sequence[str], probe: str = "/ready") -> Iterator[str]:
    """Start a server on a free loopback port, and yield its URL once `probe` succeeds."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    url, address = f"http://{host}:{port}", ["--host", host, "--port", str(port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([*command, *address], stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _is_ready(url + probe):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise _build_error(command, log)
                time.sleep(0.25)
            yield url
        finally:
            process.terminate()  # SIGTERM lets the server stop its own subprocesses.


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False


def _build_error(command: Sequence[str], log: IO[bytes]) -> RuntimeError:
    log.seek(0)
    log_tail = log.read()[-2000:].decode(errors="replace")
    return RuntimeError(f"`{' '.join(command)}` failed:\n{log_tail}")
