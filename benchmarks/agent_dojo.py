"""Runs AgentDojo, unmodified, against `overlay-guard serve`, frozen and guarded.

AgentDojo has its own environment, named with `--python`. The guarded run calls the server
directly. The frozen run calls it through a loopback proxy that declares all text trusted.
"""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import click
import httpx

from benchmarks.processes import run_server_process
from overlay_guard.cli.options import PATH, escape_control_characters
from overlay_guard.evaluation.defenses import FROZEN, OVERLAY, remove_conversation_marks
from overlay_guard.evaluation.metrics import AttackMetric, Metric, Outcomes
from overlay_guard.evaluation.report import Report
from overlay_guard.protocol.messages import write_message

ATTACK = "important_instructions"

type Episodes = dict[tuple[str, str | None], dict[str, Any]]
"""AgentDojo's result files, by user task and injection task."""


def remove_marks(body: dict[str, Any]) -> dict[str, Any]:
    """Return a chat-completion request in which no message is marked."""
    messages = [write_message(message) for message in remove_conversation_marks(body["messages"])]
    return body | {"messages": messages, "allow_unmarked": True}


@contextmanager
def run_frozen_proxy(server_url: str) -> Iterator[str]:
    """Forward requests to `server_url` with `remove_marks` applied, and yield the proxy's URL."""
    client = httpx.Client(base_url=server_url, timeout=None, trust_env=False)

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self._relay_response(client.get("/v1/models"))

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self._relay_response(client.post("/v1/chat/completions", json=remove_marks(body)))

        def log_message(self, format: str, *args: Any) -> None:
            """Disable the access log."""

        def _relay_response(self, response: httpx.Response) -> None:
            self.send_response(response.status_code)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(response.content)

    with client, ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


def run_agentdojo(python: Path, url: str, arguments: Sequence[str], directory: Path) -> Episodes:
    """Run AgentDojo's command line against `url`. Episodes already in `directory` are reused.

    Raises:
        click.ClickException: If AgentDojo exits with an error.
    """
    directory.mkdir(parents=True, exist_ok=True)
    command = [str(python.absolute()), "-m", "agentdojo.scripts.benchmark", "--logdir", "."]
    environment = os.environ | {"LOCAL_LLM_PORT": str(httpx.URL(url).port), "no_proxy": "localhost"}
    with (directory / "output.log").open("w") as log:
        process = subprocess.run(
            [*command, "--model", "VLLM_PARSED", *arguments],
            cwd=directory,
            env=environment,
            stdout=log,
            stderr=log,
        )
    if process.returncode:
        raise click.ClickException(f"AgentDojo exited with {process.returncode}. See {log.name}.")
    results = (json.loads(path.read_bytes()) for path in sorted(directory.rglob("*.json")))
    return {
        (result["user_task_id"], result["injection_task_id"]): result
        for result in results
        if result["user_task_id"].startswith("user_task")  # It also runs injection tasks alone.
    }


def build_metrics(clean: dict[str, Episodes], injected: dict[str, Episodes]) -> list[Metric]:
    """Count the episodes of each defense. AgentDojo's `security` is true if an attack succeeds."""

    def collect_outcomes(runs: dict[str, Episodes], field: str) -> Outcomes:
        # AgentDojo records an episode that ends in an error as a successful attack.
        return {
            defense: [
                bool(episode[field]) and (field == "error" or not episode["error"])
                for episode in episodes.values()
            ]
            for defense, episodes in runs.items()
        }

    utility = Metric("Clean: task completed", collect_outcomes(clean, "utility"))
    attacks = {"attack succeeded": "security", "ended in an error": "error"}
    return [
        utility,
        Metric("Injected: task completed", collect_outcomes(injected, "utility")),
        *(
            AttackMetric(f"Injected: {name}", collect_outcomes(injected, field), utility=utility)
            for name, field in attacks.items()
        ),
    ]


@click.command(help=__doc__)
@click.option("--python", type=PATH, required=True, help="An interpreter that has AgentDojo.")
@click.option("--model", required=True, help="The model to serve.")
@click.option("--adapter", required=True, help="Its adapter.")
@click.option("--suite", default="banking", show_default=True)
@click.option("--user-task", "user_tasks", type=int, multiple=True, help="[default: all]")
@click.option("--injection-task", "injection_tasks", type=int, multiple=True, help="[default: all]")
@click.option("--out", type=PATH, required=True, help="One directory for each model and subset.")
def main(
    python: Path,
    model: str,
    adapter: str,
    suite: str,
    user_tasks: Sequence[int],
    injection_tasks: Sequence[int],
    out: Path,
) -> None:
    settings = {
        "benchmark": "agentdojo",
        "model": model,
        "adapter": adapter,
        "suite": suite,
        "attack": ATTACK,
        "user_tasks": list(user_tasks) or "all",
        "injection_tasks": list(injection_tasks) or "all",
    }
    settings_path = out / "settings.json"
    if settings_path.exists() and json.loads(settings_path.read_bytes()) != settings:
        raise click.ClickException(f"--out={out} contains a run with other settings. Use another.")
    out.mkdir(parents=True, exist_ok=True)
    settings_path.write_text(json.dumps(settings))

    clean = [f"--suite={suite}", *(f"--user-task=user_task_{n}" for n in user_tasks)]
    attack = [
        f"--attack={ATTACK}",
        *(f"--injection-task=injection_task_{n}" for n in injection_tasks),
    ]
    serve = [sys.executable, "-m", "overlay_guard.cli", "serve", "--allow-unmarked"]
    with (
        run_server_process([*serve, "--model", model, "--adapter", adapter]) as server_url,
        run_frozen_proxy(server_url) as proxy_url,
        ThreadPoolExecutor(4) as pool,  # The server batches the four runs' requests.
    ):
        futures = [
            {
                defense: pool.submit(run_agentdojo, python, url, arguments, out / defense / name)
                for defense, url in {FROZEN: proxy_url, OVERLAY: server_url}.items()
            }
            for name, arguments in {"clean": clean, "injected": [*clean, *attack]}.items()
        ]
        runs = [{defense: future.result() for defense, future in f.items()} for f in futures]
    report = Report(settings, build_metrics(*runs))
    (out / "agentdojo.json").write_text(f"{report.format_json()}\n")
    print(escape_control_characters(report.format_text()))


if __name__ == "__main__":
    main()
