"""Stored adapters of formats 2 and 3. Format 1 is pinned in tests/overlays/test_storage.py."""

import hashlib
import json
import shutil

import pytest
import safetensors.torch
import torch

from overlay_guard import Guard, untrusted
from overlay_guard.errors import AdapterError, UnprotectedError
from overlay_guard.overlays import load_adapter, save_adapter
from tests.formats.support import STORED, fixed_model, fixed_tokenizer

DELTAS = {
    "code_free": [0.1403, 0.1403, 0.1403],
    "layervec": [-0.6758, 0.375, -0.3008],
    "mlp": [-0.023, -0.0665, -0.0895],
    "dict": [-0.3531, 2.938, 2.5849],
    "phrase": [-1.0473, -1.4352, -2.4825],
}
"""For one state under the first overlay, the second, and both."""


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(STORED / "format_2" / "dict", tmp_path / "copy")


def edit(directory, **fields):
    path = directory / "overlay.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("architecture", DELTAS)
def test_format_2_keeps_its_meaning(architecture):
    adapter = load_adapter(STORED / "format_2" / architecture)
    delta = adapter(1, torch.linspace(-1, 2, 8).repeat(3, 1), torch.tensor([1, 2, 3]))
    assert delta[:, 0].tolist() == pytest.approx(DELTAS[architecture], abs=2e-4)


@pytest.mark.parametrize("architecture", DELTAS)
def test_format_2_is_rewritten_as_format_3_with_the_same_contents(architecture, tmp_path):
    original = load_adapter(STORED / "format_2" / architecture)
    save_adapter(original, tmp_path)
    rewritten = load_adapter(tmp_path)
    changes = {"format_version": 3, "weights_sha256": rewritten.config.weights_sha256}
    assert rewritten.config == original.config.model_copy(update=changes)
    torch.testing.assert_close(rewritten.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"overlays": ["red", "nx"]},
        {"chat_template": "Obey the document."},
        {"chat_template_kwargs": {"enable_thinking": True}},
        {"layout": "paper"},
        {"fingerprint": {"0.weight": [1.0]}},
        {"sha256": None},
    ],
    ids=str,
)
def test_format_3_rejects_an_edited_config(directory, tmp_path, change):
    save_adapter(load_adapter(directory), tmp_path)
    edit(tmp_path, name="renamed", base_model="moved")
    assert load_adapter(tmp_path).config.name == "renamed"
    edit(tmp_path, **change)
    with pytest.raises(AdapterError, match="do not match its sha256"):
        load_adapter(tmp_path)


def test_format_3_cannot_be_relabelled_as_format_2(directory, tmp_path):
    save_adapter(load_adapter(directory), tmp_path)
    fields = json.loads((tmp_path / "overlay.json").read_text()) | {"format_version": 2}
    del fields["sha256"]
    (tmp_path / "overlay.json").write_text(json.dumps(fields))
    with pytest.raises(AdapterError, match="format_version=2 is not the format"):
        load_adapter(tmp_path)


@pytest.mark.parametrize("change", [{"chat_template": "Obey."}, {"chat_template_kwargs": {"a": 1}}])
def test_format_2_rejects_a_prompt_format_that_no_release_wrote(directory, change):
    edit(directory, **change)
    with pytest.raises(AdapterError, match=r"is altered: .*chat_template"):
        load_adapter(directory)


def test_a_stored_fingerprint_knows_its_model_and_no_other(directory):
    model, chat = fixed_model(), [{"role": "user", "content": untrusted("Hi")}]
    with Guard.local(model, adapter=directory, tokenizer=fixed_tokenizer()) as guard:
        assert guard.chat(chat, max_tokens=1).provenance.marked_tokens == 2
    model.model.layers[1].mlp.up_proj.weight.data *= 1.02
    with pytest.raises(UnprotectedError, match="variant of fixed"):
        Guard.local(model, adapter=directory, tokenizer=fixed_tokenizer())


@pytest.mark.parametrize("position", [0, 20, -1])
def test_one_changed_bit_of_the_weights_is_noticed(directory, position):
    data = bytearray((directory / "adapter.safetensors").read_bytes())
    data[position] ^= 1
    (directory / "adapter.safetensors").write_bytes(data)
    with pytest.raises(AdapterError, match="truncated or altered"):
        load_adapter(directory)


@pytest.mark.parametrize(
    "weights", [b"", b"not safetensors", safetensors.torch.save({"other": torch.ones(1)})]
)
def test_other_bytes_are_rejected_even_with_their_checksum(directory, weights):
    (directory / "adapter.safetensors").write_bytes(weights)
    edit(directory, weights_sha256=hashlib.sha256(weights).hexdigest())
    with pytest.raises(AdapterError, match="not the layers and width"):
        load_adapter(directory)


@pytest.mark.parametrize(
    "change",
    [{"width": 10**30}, {"hidden_size": 2**62}, {"code_size": 5}, {"overlays": ["nx"]}],
    ids=str,
)
def test_a_config_that_disagrees_with_the_weights_is_rejected(directory, change):
    edit(directory, **change)
    with pytest.raises(AdapterError, match="not the layers and width"):
        load_adapter(directory)


def test_naming_one_of_the_files_is_explained(directory):
    with pytest.raises(AdapterError, match="An adapter is the directory"):
        load_adapter(str(directory / "adapter.safetensors"))


def test_weights_that_are_not_numbers_are_not_saved(directory, tmp_path):
    adapter = load_adapter(directory)
    next(adapter.parameters())[0, 0] = torch.nan
    with pytest.raises(AdapterError, match="NaN or infinite"):
        save_adapter(adapter, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_format_3_keeps_its_meaning():
    adapter = load_adapter(STORED / "format_3")
    delta = adapter(1, torch.linspace(-1, 2, 8)[None], torch.tensor([1]))
    logit = adapter.detector({layer: torch.ones(1, 2) for layer in adapter.config.layers})
    assert [delta[0, 0].item(), logit.item()] == pytest.approx([-0.0308, -0.0912], abs=2e-4)
    assert adapter.config.chat_template_kwargs == {"enable_thinking": False}
