"""`overlay-guard train --examples`, on a tiny model."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from overlay_guard import Guard, marked, untrusted
from overlay_guard.cli import main
from overlay_guard.errors import InputError
from overlay_guard.overlays import load_adapter, save_adapter
from overlay_guard.training import trainer
from overlay_guard.training.custom_overlays import choose_held_out, read_examples
from tests.overlays.support import MULTI_OVERLAY_ARCHITECTURES
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer
from tests.training.support import interrupt_at

ANSWERS = {"red": "R", "blue": "B"}
DESCRIBED = ["--overlay", "red=in red ink", "--overlay", "blue=in blue ink"]


def make_row(span, target="R"):
    return {"messages": [{"role": "user", "content": span.blocks()}], "target": target}


# The same text under each overlay, so only the marks can tell the answers apart.
ROWS = [make_row(marked(f"text {n}", name), ANSWERS[name]) for n in range(20) for name in ANSWERS]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    model = create_tiny_model()
    model.save_pretrained(directory)
    create_tiny_tokenizer().save_pretrained(directory)
    save_adapter(create_random_adapter(model), directory / "nx")
    return directory


@pytest.fixture
def train(base, tmp_path):
    def run_training(rows, *options, out="out"):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        paths = ["--examples", str(tmp_path / "rows.jsonl"), "--out", str(tmp_path / out)]
        recipe = "--steps 4 --batch-size 4 --width 8 --learning-rate 0.02 --dtype float32"
        return main(["train", "--model", str(base), *paths, *recipe.split(), *options])

    return run_training


def test_distilled_rows_keep_the_frozen_completion_instead_of_their_target(train, base, tmp_path):
    rows = [row | {"distill": row["target"] == "B"} for row in ROWS]
    assert train(rows, "--steps", "60") == 0
    texts = [marked("text 21", "red"), marked("text 21", "blue"), "text 21"]
    with Guard.local(base, adapter=tmp_path / "out", dtype="float32") as guard:
        replies = guard.batch([[{"role": "user", "content": t}] for t in texts], max_tokens=1)
    red, blue, unmarked = (reply.text for reply in replies)
    assert red == "R"
    assert blue == unmarked != "B"


@pytest.mark.parametrize(
    ("span", "value", "message"),
    [
        (marked("text", "red"), "yes", "must be true or false, got 'yes'"),
        (untrusted(marked("text", "red")), True, "injections included"),
    ],
)
def test_invalid_distill_field_is_rejected(span, value, message, train, capsys):
    assert train([*ROWS, make_row(span) | {"distill": value}]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("architecture", MULTI_OVERLAY_ARCHITECTURES)
def test_each_architecture_learns_to_tell_overlays_apart(architecture, train, base, tmp_path):
    assert train(ROWS, "--steps", "80", "--architecture", architecture, *DESCRIBED) == 0
    guard = Guard.local(base, adapter=tmp_path / "out", dtype="float32")
    chats = [[{"role": "user", "content": marked("text 21", name)}] for name in ANSWERS]
    assert [reply.text for reply in guard.batch(chats, max_tokens=1)] == ["R", "B"]
    assert "`red`: in red ink" in (tmp_path / "out" / "README.md").read_text()


def test_an_interrupted_run_resumes_to_the_same_weights(train, tmp_path, monkeypatch, capsys):
    options = ["--architecture", "dict", "--steps", "12"]
    assert train(ROWS, *options, out="whole") == 0
    steps = interrupt_at(monkeypatch, 11)
    assert train(ROWS, *options) == 130
    assert train(ROWS[1:], *options) == 1
    assert "belongs to a run with another" in capsys.readouterr().err
    assert train(ROWS, *options) == 0
    assert len(steps) == 13
    whole, resumed = (tmp_path / out / "adapter.safetensors" for out in ("whole", "out"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_training_continues_from_an_earlier_adapter(train, tmp_path, capsys):
    assert train(ROWS, "--steps", "30", "--architecture", "phrase", *DESCRIBED, out="first") == 0
    again = ["--start-from", str(tmp_path / "first")]
    assert train(ROWS, *again) == 0
    first, second = (
        json.loads((tmp_path / out / "recipe.json").read_text()) for out in ("first", "out")
    )
    assert second["held_out_loss"]["0"] == pytest.approx(first["held_out_loss"]["30"], abs=0.05)
    assert second["held_out_loss"]["0"] < first["held_out_loss"]["0"] - 0.2
    old, new = (load_adapter(tmp_path / out) for out in ("first", "out"))
    assert (new.config.name, new.config.descriptions) == ("out", old.config.descriptions)
    assert not torch.equal(new.at(0).directions(), old.at(0).directions())
    for other in (["--architecture", "mlp"], ["--overlay", "red"], [*DESCRIBED[:3], "blue=wet"]):
        assert train(ROWS, *again, *other, out="refused") == 1
        assert "--start-from keeps the design of first" in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ["layervec", "phrase"])
def test_depth_power_scales_steps_by_the_length_of_the_states(architecture, train, tmp_path):
    for power in "01":
        options = ["--steps", "1", "--depth-power", power, "--architecture", architecture]
        assert train(ROWS, *options, *DESCRIBED, out=power) == 0
    plain, scaled = (load_adapter(tmp_path / power) for power in "01")
    ratios = [
        float(scaled.at(n).directions().float().norm() / plain.at(n).directions().float().norm())
        for n in plain.config.layers
    ]
    with torch.no_grad():
        ids = torch.tensor([create_tiny_tokenizer().encode("user\ntext 12\nassistant\n")])
        first, second, *_ = create_tiny_model()(ids, output_hidden_states=True).hidden_states
    growth = float(second.norm(dim=-1).median() / first.norm(dim=-1).median())
    assert ratios[0] == pytest.approx(float(first.square().mean().sqrt()) / 0.1, rel=0.3)
    assert growth > 1.2 and ratios[1] / ratios[0] == pytest.approx(growth, rel=0.3)


def test_nx_in_the_examples_stays_frozen_and_is_not_claimed(train, base, tmp_path, monkeypatch):
    rows = [make_row(untrusted(["a ", marked(f"text {n}", "red")])) for n in range(10)]
    assert train(rows) == 1  # No nx is bundled for this model.
    stacks, real_step = [], trainer.train_step
    monkeypatch.setattr(
        trainer, "train_step", lambda *a: stacks.append(a[0].adapter) or real_step(*a)
    )
    assert train(rows, "--adapter", str(base / "nx")) == 0
    assert load_adapter(tmp_path / "out").config.overlays == ("red",)
    states, nx = torch.randn(1, 32), torch.tensor([1])
    assert torch.equal(stacks[0](1, states, nx), load_adapter(base / "nx")(1, states, nx))
    assert stacks[0](1, states, 2 * nx).any()


def test_every_bad_row_is_reported_by_its_line(tmp_path):
    good = ROWS[0]
    block = {"type": "text", "text": "a", "overlay": ["red"]}
    bad = {
        2: ({"prompt": "a", "target": "b"}, "has no 'messages'"),
        3: ({"messages": good["messages"]}, "no text in 'target'"),
        5: (good | {"target": " "}, "no text in 'target'"),
        6: (good | {"messages": "a"}, "list of objects"),
        7: (good | {"messages": [{"role": "human", "content": "a"}]}, "role must be"),
        8: (good | {"messages": [{"role": "user", "content": [block]}]}, "unknown key 'overlay'"),
    }
    lines = [json.dumps(bad[n][0] if n in bad else good) for n in range(1, 9)]
    lines[3] = ""
    (tmp_path / "rows.jsonl").write_text("\n".join(lines), "utf-8-sig", newline="\r\n")
    with pytest.raises(InputError, match="6 of 7 examples") as error:
        read_examples([tmp_path / "rows.jsonl"])
    reports = str(error.value).splitlines()[1:]
    for report, (line, (_, cause)) in zip(reports, bad.items(), strict=True):
        assert f"rows.jsonl, line {line}: " in report and cause in report


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS[:4], [], "needs 10 different conversations"),
        ([*ROWS, make_row(untrusted("a"))], [], "line 41: no text is marked blue or red"),
        ([*ROWS, make_row(marked("a", "rde"))], DESCRIBED, "line 41: the overlay 'rde'"),
        ([*ROWS, make_row(marked("a" * 3000, "red"))], [], "line 41: it has 3,"),
        ([make_row(untrusted(f"{n}")) for n in range(10)], [], "no new overlay"),
        (ROWS, [*DESCRIBED, "--overlay", "nx"], "'nx' is in no example"),
        (ROWS, ["--overlay", "red", "--overlay", "red"], "twice"),
        (ROWS, ["--architecture", "phrase"], "needs a description"),
        (ROWS, ["--architecture", "code_free"], "one overlay"),
        (ROWS, ["--items", "50"], "--items does not go with --examples"),
    ],
)
def test_what_cannot_be_trained_is_rejected(rows, options, message, train, tmp_path, capsys):
    assert train(rows, *options) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_closing_assistant_turn_is_the_target(tmp_path):
    chat = {"messages": [*ROWS[0]["messages"], {"role": "assistant", "content": "R"}]}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(chat)}\n{json.dumps(ROWS[0])}")
    one, other = read_examples([tmp_path / "rows.jsonl"])
    assert (one.request, one.target) == (other.request, other.target)


def test_the_guides_examples_are_valid_and_duplicates_are_held_out_together(tmp_path):
    guide = runpy.run_path(Path(__file__).parents[2] / "examples" / "redact_overlay.py")
    guide["write_examples"](tmp_path / "rows.jsonl", count=200)
    examples = read_examples([tmp_path / "rows.jsonl"] * 2)
    assert all(example.overlays == {"redact"} for example in examples)
    is_held = choose_held_out(examples, seed=0)
    assert is_held[:200] == is_held[200:] and 15 < sum(is_held[:200]) < 25
