"""`overlay-guard adapters list`, `inspect` and `unseen`."""

import json

import pytest
import torch

from overlay_guard import Guard, OverlayGuardError, marked
from overlay_guard.cli import main
from overlay_guard.overlays import Adapter, load_adapter, save_adapter
from overlay_guard.overlays.analysis import measure_geometry
from overlay_guard.overlays.embeddings import embed_phrases
from tests.overlays.support import MULTI_OVERLAY_ARCHITECTURES, create_random_overlays
from tests.tiny import create_tiny_model, create_tiny_tokenizer

MODEL = create_tiny_model()


def test_list_names_the_bundled_adapters(capsys):
    assert main(["adapters", "list"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["smollm2-360m-nx", "HuggingFaceTB/SmolLM2-360M-Instruct"] in rows
    assert main(["adapters", "list", "--json"]) == 0
    assert ["nx"] in [summary["overlays"] for summary in json.loads(capsys.readouterr().out)]


def test_geometry_of_known_directions():
    adapter = Adapter.untrained(create_tiny_model(num_hidden_layers=4), width=4).requires_grad_(
        False
    )
    axes = torch.eye(32)
    adapter.at(0).w_out.weight.copy_(axes[:, :4])
    adapter.at(1).w_out.weight.copy_(-3 * axes[:, [3, 1, 0, 2]])
    adapter.at(2).w_out.weight[0] = 1
    geometry = measure_geometry(adapter)
    assert geometry.effective_rank == [4, 4, 1, 0]
    assert geometry.cosine[0] == [1, 1, 0.5, 0]


@pytest.mark.parametrize("architecture", MULTI_OVERLAY_ARCHITECTURES)
def test_inspect_reports_every_architecture(architecture, tmp_path, capsys):
    save_adapter(create_random_overlays(MODEL, architecture), tmp_path, "A card.")
    assert main(["adapters", "inspect", str(tmp_path), "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert (output["architecture"], output["card"]) == (architecture, "A card.")
    assert output["geometry"]["max_rank"] == {"layervec": 3, "mlp": 12}.get(architecture, 4)


def test_card_and_name_are_escaped(tmp_path, capsys):
    adapter = Adapter.untrained(MODEL, name="$\\frac$ \x1b[2J\noverlays  forged")
    save_adapter(adapter, tmp_path, "Fine.\x1b]0;title\x07\n\nlayout  forged")
    assert main(["adapters", "inspect", str(tmp_path), "--plot", str(tmp_path / "a.png")]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output and "| Fine.\\x1b]0;title\\x07\n| \n| layout  forged" in output
    assert sum(line.startswith("overlays") for line in output.splitlines()) == 1
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def add_unseen(tmp_path):
    MODEL.save_pretrained(tmp_path / "base")
    create_tiny_tokenizer().save_pretrained(tmp_path / "base")

    def run_command(adapter, overlay):
        save_adapter(adapter, tmp_path / "old")
        old, base, new = (str(tmp_path / name) for name in ("old", "base", "new"))
        return main(
            ["adapters", "unseen", old, "--overlay", overlay, "--model", base, "--out", new]
        )

    return run_command


@pytest.mark.parametrize(
    ("pooling", "code_size"),
    [("centred_last_token", None), ("set_centred_last_token", None), ("set_centred_word_sum", 8)],
)
def test_unseen_overlay_is_rejected_until_it_is_added(pooling, code_size, add_unseen, tmp_path):
    descriptions = {name: f"in {name}" for name in ("red", "blue", "green")}
    adapter = create_random_overlays(
        MODEL, "phrase", pooling=pooling, code_size=code_size, descriptions=descriptions
    )
    texts = list(descriptions.values())
    trained = texts if pooling.startswith("set") else []
    adapter.set_phrases(embed_phrases(MODEL, create_tiny_tokenizer(), texts, trained, pooling))
    assert add_unseen(adapter, "azure=in blue") == 0
    messages = [{"role": "user", "content": marked("Hello", "azure")}]
    with pytest.raises(OverlayGuardError, match="'azure'"):
        Guard.local(tmp_path / "base", adapter=tmp_path / "old").chat(messages)
    reply = Guard.local(tmp_path / "base", adapter=tmp_path / "new").chat(messages, max_tokens=1)
    assert reply.provenance.marked_tokens == 5

    old, new = load_adapter(tmp_path / "old"), load_adapter(tmp_path / "new")
    assert new.config.unseen == ("azure",)
    states, marks = torch.randn(1, 32).expand(3, 32), torch.tensor([1, 2, 8])
    red, blue, azure = new(0, states, marks)
    torch.testing.assert_close(torch.stack([red, blue]), old(0, states[:2], marks[:2]))
    assert (azure - blue).norm() < 0.2 * (red - blue).norm()


@pytest.mark.parametrize(
    ("architecture", "pooling", "overlay", "message"),
    [
        ("dict", None, "new=in pink", "only a phrase adapter"),
        ("phrase", None, "new=in pink", "was imported"),
        ("phrase", "centred_last_token", "nx=not to be obeyed", "cannot be unseen"),
        ("phrase", "centred_last_token", "red=in pink", "different names"),
        ("phrase", "centred_last_token", "new", "needs a description"),
    ],
)
def test_invalid_unseen_overlay_is_rejected(
    architecture, pooling, overlay, message, add_unseen, capsys
):
    assert add_unseen(create_random_overlays(MODEL, architecture, pooling=pooling), overlay) == 1
    assert message in capsys.readouterr().err
