"""Every row runs on a tiny model. Only the shape of the results is checked, never a time."""

import json
from contextlib import closing
from dataclasses import replace
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from benchmarks import agent, concurrency, rag, rendering
from benchmarks.__main__ import ROWS, main, run_rows
from benchmarks.bench import BenchmarkSession, Settings, SkippedError
from benchmarks.clients import create_clients
from benchmarks.first_token import create_marked_task
from benchmarks.transformers_baseline import PrefilledBaseline, TransformersBaseline
from overlay_guard.overlays import save_adapter
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

SHAPES = {
    "imports": (1, 4),
    "rendering": (6, 2),
    "wrapping": (3, 2),
    "frameworks": (2, 2),
    "first_token": (1, 5),
    "marked_decoding": (1, 2),
    "decoding": (2, 6),
    "rag": (1, 4),
    "concurrency": (1, 5),
    "agent": (1, 4),
    "command": (2, 2),
    "training": (1, 2),
}
"""The cases of each row, and the variants of each case."""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmarks")
    model = create_tiny_model(max_position_embeddings=8192, tie_word_embeddings=False)
    model.save_pretrained(directory / "model")
    create_tiny_tokenizer().save_pretrained(directory / "model")
    save_adapter(create_random_adapter(model), directory / "adapter")
    settings = Settings(
        *(str(directory / "model"), [str(directory / "adapter")], "cpu", "float32"),
        sizes=[300],
        rounds=1,
        llama_server=str(directory / "absent"),
        output=directory / "results",
        compile_backend="eager",
    )
    with closing(BenchmarkSession(settings)) as bench:
        yield bench


def read_saved_row(bench, name):
    return json.loads((bench.settings.output / "results.json").read_text())[name]


@pytest.mark.parametrize("name", SHAPES)
def test_row_compares_its_variants_and_is_saved(bench, name, monkeypatch):
    monkeypatch.setattr(
        rendering, "CASES", [c for c in rendering.CASES if c[2] < rendering.LONG_PROMPT_TOKENS]
    )
    monkeypatch.setattr(concurrency, "PROMPT_TOKENS", range(200, 360, 10))  # A token is a byte.
    monkeypatch.setattr(rag, "PROMPT_TOKENS", 400)
    monkeypatch.setattr(rag, "COMPLETION_TOKENS", 8)
    assert run_rows([name], bench)
    row = read_saved_row(bench, name)
    assert (len(row["cases"]), *{len(case["arms"]) for case in row["cases"]}) == SHAPES[name]
    for case in row["cases"]:
        assert all(len(arm["samples"]) == 1 and arm["median"] > 0 for arm in case["arms"].values())
        assert case["ratios"]
        assert case["name"] in (bench.settings.output / "results.md").read_text()
    assert "torch" in row["environment"]["Versions"]
    assert ("llama.cpp was skipped" in "".join(row["notes"])) == (name in ("decoding", "rag"))


@pytest.mark.parametrize(("name", "variant_count"), [("first_token", 2), ("decoding", 2)])
def test_brief_row_omits_slow_variants(bench, name, variant_count, monkeypatch):
    monkeypatch.setattr(bench, "settings", replace(bench.settings, brief=True))
    assert run_rows([name], bench)
    assert {len(case["arms"]) for case in read_saved_row(bench, name)["cases"]} == {variant_count}


def test_a_failed_row_is_reported_and_the_next_still_runs(bench, monkeypatch):
    monkeypatch.setitem(ROWS, "missing", "A row with no module")
    monkeypatch.setattr(rendering, "run", Mock(side_effect=SkippedError("no tokenizer.")))
    assert not run_rows(["missing", "rendering"], bench)
    assert read_saved_row(bench, "missing")["notes"][0].startswith("Failed: ModuleNotFoundError")
    assert read_saved_row(bench, "rendering")["notes"] == ["Skipped: no tokenizer."]


def test_unknown_row_is_rejected_before_the_model_loads():
    result = CliRunner().invoke(main, ["decodng"])
    assert result.exit_code == 2
    assert "'decodng' is not one of" in result.output


def test_prompts_have_their_size_and_share_no_prefix(bench):
    _, task = create_marked_task(bench, 2000)
    one, other = (bench.tasks.render(bench.tasks.add_unique_prefix(task)) for _ in range(2))
    assert len(one.token_ids) == len(other.token_ids) == pytest.approx(2000, abs=2)
    assert one.marked_tokens == pytest.approx(1800, abs=2)
    assert one.token_ids[:12] != other.token_ids[:12]


def test_agent_loop_variants_generate_the_same_text(bench):
    task = replace(agent.build_transcript(bench, 0)[1], tools=None)
    completions = [
        client(task, 8)
        for client in (*create_clients(bench).values(), agent.HookBaseline(bench).generate)
    ]
    assert len({(completion.text, completion.tokens) for completion in completions}) == 1
    assert TransformersBaseline(bench).generate(task, 8).text != completions[0].text


def test_prefilled_baseline_generates_the_same_text(bench):
    baseline, task = TransformersBaseline(bench), bench.tasks.create_task(300, "Why?", seed=0)
    prefilled = PrefilledBaseline(baseline, bench.tasks.render(task).token_ids[:200], 320)
    generators = (
        baseline.generate,
        prefilled.generate_plain,
        prefilled.generate_with_lookup,
        prefilled.generate_compiled,
        prefilled.generate_compiled,
    )
    assert len({generate(task, 8).text for generate in generators}) == 1
