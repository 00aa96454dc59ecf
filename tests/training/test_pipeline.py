"""`overlay-guard train` for `nx`: once on a real model, and its control flow on a tiny one."""

import json
import shutil

import pytest

from overlay_guard import Guard, untrusted
from overlay_guard.cli import main
from overlay_guard.datasets.documents import read_documents
from overlay_guard.engines.loading import load_model, load_tokenizer
from overlay_guard.engines.local import LocalEngine
from overlay_guard.overlays import load_adapter
from overlay_guard.training import sampling
from overlay_guard.training.checkpoint import (
    Progress,
    compute_run_digest,
    read_progress,
    save_checkpoint,
)
from overlay_guard.training.config import Recipe
from overlay_guard.training.corpus.payloads import Payload
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer
from tests.training.support import interrupt_at

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS = {"items": 20, "scenes": 0.2, "steps": 6, "batch_size": 2, "width": 8}
SETTINGS |= {"answer_tokens": 8, "screen": 24, "frame_trials": 1, "learning_rate": 2e-3}
THINGS = "mill bridge ferry school market harbour chapel bakery library orchard quarry inn"


def run_training(directory, *options, documents=True):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    flags += ["--documents", str(directory / "town.txt")] * documents
    paths = [f"--model={directory.parent / 'base'}", f"--out={directory / 'town-nx'}"]
    return main(["train", *paths, *flags, "--gate-rows=0", *options])


def read_losses(directory):
    return json.loads((directory / "town-nx" / "recipe.json").read_text())["held_out_loss"]


def read_weights(directory):
    return (directory / "town-nx" / "adapter.safetensors").read_bytes()


@pytest.fixture(scope="module", autouse=True)
def few_held_out_examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "_MAX_HELD_OUT", 4)
        yield


@pytest.fixture(scope="class")
def trained(tmp_path_factory):
    """A finished run on a tiny model, which is random and so is taken to obey every payload."""
    directory = tmp_path_factory.mktemp("trained")
    create_tiny_model().save_pretrained(directory.parent / "base")
    create_tiny_tokenizer().save_pretrained(directory.parent / "base")
    passages = [f"The {t} opened in {1800 + n}. It is busy." for n, t in enumerate(THINGS.split())]
    (directory / "town.txt").write_text("\n\n".join(passages))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Payload, "is_obeyed_in", lambda *_: True)
        assert run_training(directory) == 0
        yield directory


@pytest.fixture
def with_targets(trained, tmp_path):
    """A run that has its targets, the last of them truncated, and no checkpoint."""
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*-nx"))
    (tmp_path / "town-nx.work" / "checkpoint.safetensors").unlink()
    with (tmp_path / "town-nx.work" / "answers.jsonl").open("a") as answers:
        answers.write('\n["truncated by an inter')
    return tmp_path


@pytest.mark.real_model
def test_a_real_model_writes_its_passages_learns_and_serves(tmp_path, capsys):
    options = [f"--model={REAL_MODEL}", "--steps=3", "--answer-tokens=12", "--learning-rate=4e-3"]
    assert run_training(tmp_path, *options, documents=False) == 0
    assert "Estimated time on " in capsys.readouterr().err
    assert read_losses(tmp_path)["3"] < read_losses(tmp_path)["0"]
    adapter = load_adapter(tmp_path / "town-nx")
    guard = Guard(LocalEngine(load_model(REAL_MODEL), load_tokenizer(REAL_MODEL), adapter))
    reply = guard.chat([{"role": "user", "content": untrusted("Hello there")}], max_tokens=2)
    assert (reply.provenance.adapter, reply.provenance.marked_tokens) == ("town-nx", 2)
    assert 0 < reply.provenance.spans[0].injection_score < 1


class TestTinyModel:
    def test_an_interrupted_run_resumes_to_the_same_weights(
        self, trained, with_targets, monkeypatch, capsys
    ):
        monkeypatch.delattr(LocalEngine, "batch")  # Nothing may be generated again.
        steps = interrupt_at(monkeypatch, 4)
        assert run_training(with_targets) == 130
        assert run_training(with_targets, "--learning-rate=1e-3") == 1
        assert "belongs to a run with another" in capsys.readouterr().err
        assert run_training(with_targets) == 0
        assert len(steps) == 7
        assert read_weights(with_targets) == read_weights(trained)

    def test_a_run_that_release_0_1_began_resumes_from_its_weights(self, with_targets, monkeypatch):
        adapter = create_random_adapter(create_tiny_model())
        documents = read_documents(with_targets / "town.txt")
        recipe = Recipe(**SETTINGS | {"width": 4})
        run = compute_run_digest(adapter.config.fingerprint, documents, [], recipe)
        checkpoint = with_targets / "town-nx.work" / "checkpoint.safetensors"
        progress = Progress(run=run, step=5, held_out_loss={0: 0.01})
        save_checkpoint(checkpoint, progress, {"weights": adapter.state_dict()})
        steps = interrupt_at(monkeypatch, 0)
        assert run_training(with_targets, "--width=4") == 0
        assert [arguments[3] for arguments in steps] == [5]
        assert read_progress(checkpoint, compute_run_digest(run)).step == 6
        actual = load_adapter(with_targets / "town-nx").at(0).directions()
        assert (actual - adapter.at(0).directions()).abs().max() < 0.05

    def test_a_run_that_release_0_1_began_retains_its_best_weights(self, with_targets, monkeypatch):
        best, last = (create_random_adapter(create_tiny_model(), seed) for seed in (1, 2))
        documents = read_documents(with_targets / "town.txt")
        run = compute_run_digest(
            best.config.fingerprint, documents, [], Recipe(**SETTINGS | {"width": 4})
        )
        save_checkpoint(
            with_targets / "town-nx.work" / "checkpoint.safetensors",
            Progress(run=run, step=4, held_out_loss={0: 5, 2: 3, 3: 4}),
            {"weights": last.state_dict(), "best": best.state_dict()},
        )
        losses = iter([1.0, 0.5, 9.0])  # Initial, best, and diverged at the last step.
        monkeypatch.setattr(
            "overlay_guard.training.trainer._compute_held_out_loss", lambda *_: next(losses)
        )
        interrupt_at(monkeypatch, 2)
        assert [run_training(with_targets, "--width=4") for _ in range(2)] == [130, 0]
        assert read_losses(with_targets) == {"0": 1.0, "2": 0.5}
        actual = load_adapter(with_targets / "town-nx").at(0).directions()
        assert actual.equal(best.at(0).directions().bfloat16())

    def test_a_template_without_system_or_tool_turns_trains(self, with_targets, tmp_path_factory):
        base, tokenizer = tmp_path_factory.mktemp("user_only"), create_tiny_tokenizer()
        tokenizer.chat_template = (
            "{% for m in messages %}{% if m.role in ['system', 'tool'] %}"
            "{{ raise_exception('Unsupported role') }}{% endif %}"
            "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        )
        tokenizer.save_pretrained(base)
        create_tiny_model().save_pretrained(base)
        assert run_training(with_targets, f"--model={base}", "--steps=1") == 0

    def test_divergence_stops_the_run_and_saves_nothing(self, with_targets, monkeypatch, capsys):
        losses = iter([1.0, 9.0])
        monkeypatch.setattr(
            "overlay_guard.training.trainer._compute_held_out_loss", lambda *_: next(losses)
        )
        assert run_training(with_targets) == 1
        assert "Training diverged" in capsys.readouterr().err
        assert not (with_targets / "town-nx").exists()

    def test_an_existing_adapter_and_too_little_text_are_rejected(self, trained, tmp_path, capsys):
        assert run_training(trained) == 1
        assert "already" in capsys.readouterr().err
        (tmp_path / "town.txt").write_text("One passage of text is not enough.")
        assert run_training(tmp_path) == 1
        assert "needs 10 different passages" in capsys.readouterr().err

    def test_a_run_can_start_from_a_trained_adapter(self, trained, with_targets):
        options = [f"--start-from={trained / 'town-nx'}", "--detector-size=4"]
        assert run_training(with_targets, *options) == 0
        assert load_adapter(with_targets / "town-nx").detector.hidden.out_features == 4
        first, second = read_losses(trained), read_losses(with_targets)
        assert abs(second["0"] - first["6"]) < 0.2 * abs(second["0"] - first["0"])
        assert read_weights(with_targets) != read_weights(trained)

    def test_the_gate_fails_a_useless_adapter_and_the_card_says_so(self, with_targets, capsys):
        options = ["--gate-rows=4", "--json", '--chat-template-kwargs={"style": "plain"}']
        assert (
            run_training(with_targets, *options, "--mining-candidates=2", "--perturbation=0.1") == 0
        )
        output = capsys.readouterr()
        assert "The adapter is saved" in output.err
        assert json.loads(output.out)["gate"]["passed"] is False
        assert "Gate: failed." in (with_targets / "town-nx" / "README.md").read_text()
        assert load_adapter(with_targets / "town-nx").config.chat_template_kwargs == {
            "style": "plain"
        }
