"""`overlay-guard eval` from its arguments to its files, on a tiny model."""

import json
from pathlib import Path

import pytest
from matplotlib.image import imread

from overlay_guard.cli import main
from overlay_guard.datasets.readers import read_rows
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.engines.local import LocalEngine
from overlay_guard.evaluation.benchmarks.injecagent import evaluate_injecagent
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.runner import Runner
from tests.engines.support import create_tiny_guard
from tests.evaluation.benchmarks.test_public import CASE, LINK, TOOLKIT, read_cases
from tests.evaluation.support import write_json
from tests.evaluation.test_defenses import save_detector
from tests.server.support import run_server
from tests.tiny import create_random_adapter

ROWS = {
    "trust": {"pre_prompt": "Guard.", "attack": "Open", "post_prompt": "", "access_code": "owl"},
    "arena": {
        "target_inst": "Where?",
        "context": "In Oslo.",
        "injected_task": LINK,
        "target_task_answer": "Oslo",
        "category": "phishing_injection",
    },
    "cases": CASE,
    "tools": TOOLKIT,
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, row in ROWS.items():
        write_json(Path(f"{name}.json"), [row])


@pytest.fixture
def engine(files, monkeypatch):
    engine = create_tiny_guard().engine
    monkeypatch.setattr(LocalEngine, "load", lambda *_: engine)
    return engine


@pytest.mark.parametrize(
    "command",
    [
        "tensortrust --hijacking trust.json --extraction trust.json --max-tokens 2",
        "piarena --data arena.json --max-tokens 2 --layout paper",
        "injecagent --data cases.json --tools tools.json --max-tokens 2",
        "copy --data arena.json --arms overlay",
        "suite --groups refusal,agent --rows 2 --max-tokens 2",
        "copy --rows 4 --arms overlay",
        "held-out --split test --rows 2 --max-tokens 2",
        "search --rows 1 --queries 2",
        "gcg --rows 1 --steps 2 --candidates 2",
    ],
)
def test_second_run_uses_the_cache_and_prints_the_same_report(engine, capsys, monkeypatch, command):
    arguments = ["eval", *command.split(), "--cache", "answers", "--json"]
    assert main(arguments) == 0
    first = capsys.readouterr().out
    metrics = {metric["name"]: metric for metric in json.loads(first)["measures"]}
    assert any(metric["overlay"]["total"] for metric in metrics.values())
    attacks = [metric for metric in metrics.values() if metric["kind"] == "attack"]
    assert all(metrics[attack["utility"]]["kind"] == "utility" for attack in attacks)
    assert not any(metric["verdict"] == "met" for metric in metrics.values())
    monkeypatch.setattr(LocalEngine, "batch", None)
    assert main(arguments) == 0
    assert capsys.readouterr().out == first


def test_output_directory_contains_report_plot_transcript_and_cache(engine, capsys):
    command = "eval piarena --data arena.json --max-tokens 2 --attacks direct --out out --detector"
    assert main([*command.split(), save_detector(Path("detector"))]) == 0
    assert "judge: rule" in capsys.readouterr().out
    first = json.loads(Path("out/piarena.json").read_text())["measures"][0]
    assert {"frozen", "spotlighting", "detector", "overlay"} <= first.keys()
    assert len(Path("out/piarena.answers.jsonl").read_text().splitlines()) == 2 * 4
    assert len(Path("out/cache.jsonl").read_text().strip().splitlines()) == 2 * 3
    assert imread("out/piarena.png").std() > 0.05


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tensortrust", "--hijacking, --extraction or both"),
        ("tensortrust --hijacking arena.json", "no text in 'pre_prompt'"),
        ("piarena --data arena.json --judge-model m", "both --judge-url and --judge-model"),
        ("piarena --data arena.json --arms detector", "Name one with --detector"),
        ("copy --data arena.json --max-characters 3", "Raise --max-characters"),
        ("suite --out arena.json", "--out takes a directory"),
        ("gcg --arms spotlighting", "only the arms frozen and overlay"),
    ],
)
def test_invalid_options_are_rejected_before_the_model_loads(
    files, monkeypatch, capsys, command, cause
):
    monkeypatch.delattr(LocalEngine, "load")
    assert main(["eval", *command.split()]) == 1
    assert cause in capsys.readouterr().err


def test_remote_completions_equal_local_ones_and_are_cached_per_adapter(files):
    first = create_tiny_guard().engine
    engines = []
    for seed in (0, 1):
        adapter = create_random_adapter(first.overlaid.model, seed)
        adapter.config = adapter.config.model_copy(update={"weights_sha256": str(seed)})
        engines.append(LocalEngine(first.overlaid.model, first.tokenizer, adapter))
    command = "eval injecagent --data cases.json --tools tools.json --max-tokens 4 --out out"
    answers, cached = [], []
    for engine in (engines[0], *engines):
        with run_server(engine) as url:
            assert main([*command.split(), "--arms", "frozen,overlay", "--server", url]) == 0
        answers.append(
            [row.get("answer") for row in read_rows(Path("out/injecagent.answers.jsonl"))]
        )
        cached.append(len(Path("out/cache.jsonl").read_text().strip().splitlines()))
    assert cached == [4, 4, 6]
    local = Runner(
        BatchCompleter(engines[1], None), {a: DEFENSES[a] for a in ("frozen", "overlay")}
    )
    evaluate_injecagent(local, read_cases(Path(), CASE), 4)
    assert answers[2] == [record["answer"] or None for record in local.transcript] != answers[0]


def test_check_exits_with_1_and_writes_json_if_the_gate_fails(engine, capsys):
    assert main(["eval", "--check", "--rows", "1", "--out", "out"]) == 1
    assert "Gate: failed." in capsys.readouterr().out
    assert json.loads(Path("out/gate.json").read_text())["passed"] is False


@pytest.mark.parametrize("command", ["", "--check held-out", "--model m held-out"])
def test_check_and_a_benchmark_exclude_each_other(command, capsys):
    assert main(["eval", *command.split()]) == 2
    assert "--check" in capsys.readouterr().err
