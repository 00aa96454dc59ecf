import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch

from overlay_guard.errors import AdapterError
from overlay_guard.overlays import find_adapter, load_adapter, save_adapter
from overlay_guard.overlays.storage import list_bundled_adapters
from tests.tiny import create_random_adapter, create_tiny_model


@pytest.fixture
def adapter():
    return create_random_adapter(create_tiny_model())


@pytest.fixture
def directory(adapter, tmp_path):
    save_adapter(adapter, tmp_path / "saved")
    return tmp_path / "saved"


def test_weights_come_back_rounded_to_bfloat16(adapter, directory):
    loaded = load_adapter(directory)
    assert (
        loaded.config.model_copy(update={"weights_sha256": None, "format_version": 1})
        == adapter.config
    )
    for name, weight in adapter.state_dict().items():
        assert torch.equal(loaded.state_dict()[name], weight.bfloat16())


def test_format_1_keeps_its_meaning():
    adapter = load_adapter(Path(__file__).parent / "format_1")
    delta = adapter(1, torch.linspace(-1, 2, 32)[None], torch.tensor([1]))[0, :3]
    assert delta.tolist() == pytest.approx([0.19997, 0.06753, -0.37487], abs=1e-4)


def test_a_config_saved_on_windows_loads(directory):
    path = directory / "overlay.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_adapter(directory).config.width == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4, "novelty": 1}, "Upgrade overlay_guard"),
        ({"width": 10**9}, "not the layers and width"),
        ({"layers": [0]}, "not the layers and width"),
        ({"architecture": "phrase"}, "not the layers and width"),
        ({"architecture": "lora"}, "architecture"),
        ({"architecture": "stack"}, "one adapter"),
        ({"unseen": ["nx"]}, "cannot be unseen"),
        ({"fingerprint": {}}, "fingerprint"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_rejected(tmp_path, change, message):
    directory = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "copy")
    path = directory / "overlay.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(AdapterError, match=message):
        load_adapter(directory)


@pytest.mark.parametrize("name", ["overlay.json", "adapter.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: os.truncate(path, 100)])
def test_a_missing_or_truncated_file_is_named(directory, name, damage):
    damage(directory / name)
    with pytest.raises(AdapterError, match=name):
        load_adapter(directory)


def test_an_existing_adapter_is_never_written_over(directory):
    before = (directory / "adapter.safetensors").read_bytes()
    with pytest.raises(AdapterError, match="already holds"):
        save_adapter(create_random_adapter(create_tiny_model(), seed=1), directory)
    assert (directory / "adapter.safetensors").read_bytes() == before


def test_a_repo_is_asked_for_the_adapters_files_only(directory, monkeypatch):
    asked = []

    def download(repo, allow_patterns, local_files_only):
        asked.append((repo, allow_patterns))
        return directory

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda repo, timeout: None)
    assert load_adapter("someone/adapter").config.width == 4
    assert asked == [("someone/adapter", ["overlay.json", "adapter.safetensors", "README.md"])]


def test_a_mistyped_directory_is_named(tmp_path):
    with pytest.raises(AdapterError, match="is not a directory, a bundled adapter"):
        load_adapter(str(tmp_path / "absent"))


def test_a_model_without_a_bundled_adapter_is_told_to_train():
    with pytest.raises(AdapterError, match="overlay-guard train"):
        find_adapter(create_tiny_model())


def test_bundled_adapters_load_by_name_and_fit_the_size_budget():
    bundled = list_bundled_adapters()
    assert bundled
    for name, directory in bundled.items():
        assert load_adapter(name).config.name == name
        assert (directory / "adapter.safetensors").stat().st_size < 12e6
