"""Files built to the keys that the paper saves. The released files themselves are untested."""

import hashlib
import json

import pytest
import safetensors.torch
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from overlay_guard import Guard, render, untrusted
from overlay_guard.cli import main
from overlay_guard.errors import ModelError
from overlay_guard.overlays import load_adapter
from overlay_guard.overlays.base_model import (
    compute_fingerprint,
    create_empty_model,
    read_stored_fingerprint,
)
from overlay_guard.paper import paper_layout
from tests.overlays.support import (
    MULTI_OVERLAY_ARCHITECTURES,
    NAMES,
    compute_paper_delta,
    create_paper_checkpoint,
)
from tests.tiny import MODEL_TYPES, create_tiny_model, create_tiny_tokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    create_tiny_model().save_pretrained(directory, max_shard_size="20KB")
    create_tiny_tokenizer().save_pretrained(directory)
    return str(directory)


@pytest.fixture
def convert(base, tmp_path):
    def run(contents, *options, phrases=None):
        torch.save(contents, tmp_path / "slim.pt")
        if phrases is not None:
            torch.save({"phrases": phrases}, tmp_path / "phrases.pt")
            options = (*options, "--phrases", str(tmp_path / "phrases.pt"))
        paths = [str(tmp_path / "slim.pt"), "--base", base, "--out", str(tmp_path / "out")]
        return main(["adapters", "import", *paths, *options])

    return run


@pytest.mark.parametrize("is_bare", [False, True])
@pytest.mark.parametrize("kind", ["code_free", *MULTI_OVERLAY_ARCHITECTURES])
def test_an_imported_adapter_computes_the_papers_maths(
    kind, is_bare, convert, tmp_path, monkeypatch
):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", None)
    weights, phrases = create_paper_checkpoint(kind)
    metadata = {"arch": kind, "n_qualities": 3, "d_hidden": 4, "d_code": 6}
    names, count = ["--overlays", *NAMES], 8
    if kind == "code_free":
        metadata = {"opt": {"state": {0: {"m": torch.ones(2)}}}, "opt_step": 9, "wandb_id": "a1"}
        names, count = [], 2
    contents = weights if is_bare else {"goggles": weights, **metadata}
    assert convert(contents, *names, phrases=phrases if kind == "phrase" else None) == 0

    adapter = load_adapter(tmp_path / "out")
    assert adapter.config.layout == ("paper" if kind == "code_free" else None)
    states = torch.randn(count, 32, generator=torch.Generator().manual_seed(0)) * 50
    for layer in (0, 1):
        expected = [
            compute_paper_delta(kind, weights, phrases, layer, s, m) for m, s in enumerate(states)
        ]
        delta = adapter(layer, states, torch.arange(count))
        torch.testing.assert_close(delta, torch.stack(expected).float(), atol=1e-4, rtol=1e-4)


def test_an_imported_nx_serves_its_base_in_the_papers_layout(convert, base, tmp_path, capsys):
    assert convert(create_paper_checkpoint("code_free")[0]) == 0
    assert "paper_layout" in capsys.readouterr().out
    guard = Guard.local(base, adapter=tmp_path / "out")
    assert guard.chat(paper_layout("Count.", "1 2 3"), max_tokens=1).provenance.marked_tokens == 5


def test_a_released_set_gets_its_names_in_bit_order(convert, capsys):
    weights, phrases = create_paper_checkpoint("phrase", count=12)
    assert convert(weights, "--set", "marks", "--json", phrases=phrases) == 0
    names = json.loads(capsys.readouterr().out)["overlays"]
    assert (names[0], names[4 * 1 + 2], names[11]) == (
        "red_highlight",
        "green_underline",
        "yellow_circle",
    )


def test_the_papers_layout_is_exact():
    system, user = paper_layout("Do it.", "data", after=" Thanks. ")
    preamble, _, rest = system["content"].text.partition("\n\n")
    assert hashlib.sha256(preamble.encode()).hexdigest().startswith("2782a271d1e86d65")
    assert (rest, user["content"].text) == ("Instruction:\nDo it.\n", "Input:\ndata\n\nThanks.\n")
    prompt = render(paper_layout(["Use ", untrusted("this")], "data"), create_tiny_tokenizer())
    assert prompt.marked_tokens == len("thisdata")


class NotATensor:
    pass


NX_WEIGHTS = create_paper_checkpoint("code_free")[0]
PHRASE_WEIGHTS, PHRASES = create_paper_checkpoint("phrase")


def without(text):
    return {key: weight for key, weight in NX_WEIGHTS.items() if text not in key}


@pytest.mark.parametrize(
    ("contents", "phrases", "message"),
    [
        (without("adapters.0."), None, "from 1 to 1, not every layer from 0 to 1"),
        (create_paper_checkpoint("code_free", layers=3)[0], None, "3 layers from 0 to 2"),
        ({"goggles": NX_WEIGHTS, "active_layers": [1]}, None, "active_layers=[1]"),
        (create_paper_checkpoint("code_free", size=16)[0], None, "(4, 16) for adapters.0.w_gate"),
        (without("1.w_in"), None, "nothing for adapters.1.w_in"),
        (NX_WEIGHTS | {"adapters.0.w_in.bias": torch.ones(4)}, None, "'adapters.0.w_in.bias'"),
        (NX_WEIGHTS | {"adapters.0.w_in.weight": torch.ones(4, 32) / 0}, None, "finite"),
        ({"goggles": NX_WEIGHTS, "arch": "dict"}, None, "architecture is 'dict'"),
        ({"goggles": NX_WEIGHTS, "extra": NotATensor()}, None, "never loaded"),
        ({"goggles": None}, None, "no weights"),
        ([1, 2], None, "no named tensors"),
        ({"phrases": PHRASES}, None, "holds only phrases"),
        (NX_WEIGHTS, PHRASES, "Drop --phrases"),
        (PHRASE_WEIGHTS, None, "Give its phrases.pt"),
        (PHRASE_WEIGHTS, PHRASES, "has 3 overlays, and 0 are named"),
        ({"goggles": PHRASE_WEIGHTS, "n_qualities": 12}, PHRASES, "belong together"),
    ],
)
def test_a_file_that_is_incompatible_is_rejected(
    contents, phrases, message, convert, tmp_path, capsys
):
    assert convert(contents, phrases=phrases) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "mixtral"])
def test_the_fingerprint_of_the_files_is_the_models(model_type, tmp_path):
    model = create_tiny_model(model_type)
    model.save_pretrained(tmp_path)
    assert read_stored_fingerprint(
        str(tmp_path), create_empty_model(str(tmp_path))
    ) == compute_fingerprint(model)


def test_the_decoder_is_found_among_other_stacks_of_layers(tmp_path):
    model = create_tiny_model()
    model.save_pretrained(tmp_path)
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    renamed = {k.replace("model.", "model.language_model."): w for k, w in weights.items()}
    draft = {k.replace("model.", "mtp."): -w for k, w in weights.items() if ".0." in k}
    safetensors.torch.save_file(draft | renamed, tmp_path / "model.safetensors")
    assert read_stored_fingerprint(
        str(tmp_path), create_empty_model(str(tmp_path))
    ) == compute_fingerprint(model)
    safetensors.torch.save_file(draft, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="do not name the decoder's matrices"):
        read_stored_fingerprint(str(tmp_path), create_empty_model(str(tmp_path)))


def test_the_fingerprint_of_a_multimodal_checkpoint_is_its_text_models(tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = AutoConfig.for_model(
        "qwen3_5",
        text_config=create_tiny_model("qwen3_5_text").config.to_dict(),
        vision_config=vision | {"out_hidden_size": 32},
    )
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert read_stored_fingerprint(
        str(tmp_path), create_empty_model(str(tmp_path))
    ) == compute_fingerprint(loaded)
