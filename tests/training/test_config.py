"""`overlay-guard train --recipe`."""

import json
import shutil
from pathlib import Path

import pytest

from overlay_guard.cli import main
from overlay_guard.errors import InputError
from overlay_guard.guard import DEFAULT_MODEL
from overlay_guard.overlays.storage import list_bundled_adapters, read_config
from overlay_guard.training import pipeline
from overlay_guard.training.config import Recipe, read_recipe
from tests.formats.support import save_base, train


def test_a_recipe_and_the_data_rebuild_the_same_adapter(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_base(tmp_path)
    assert train(tmp_path, "--seed", "7") == 0
    shutil.copy("out/recipe.json", "alone.json")
    command = ["train", "--recipe", "alone.json", "--dtype", "float32", "--out", "again/out"]
    assert main([*command, "--examples", "rows.jsonl"]) == 0
    for name in ("adapter.safetensors", "overlay.json"):
        assert Path("again/out", name).read_bytes() == Path("out", name).read_bytes()
    assert main([*command, "--documents", "rows.jsonl"]) == 1
    assert "is a recipe for --examples" in capsys.readouterr().err


def test_options_override_the_file_and_the_file_the_defaults(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ten.txt").write_text("\n\n".join(f"The mill opened in {n}." for n in range(10)))
    (tmp_path / "recipe.json").write_text('{"recipe": {"steps": 5, "items": 50}}')
    (tmp_path / "overlay.json").write_text('{"base_model": "theirs"}')
    runs = []
    monkeypatch.setattr(
        pipeline, "train_adapter", lambda m, _, __, recipe, **___: runs.append((m, recipe)) or {}
    )
    command = ["train", "--recipe", ".", "--json", "--gate-rows", "0"]
    assert main([*command, "--documents", "ten.txt"]) == 0
    typed = DEFAULT_MODEL.encode().decode()
    assert main([*command, "--documents", "ten.txt", "--steps", "9", "--model", typed]) == 0
    assert runs == [("theirs", Recipe(steps=5, items=50)), (typed, Recipe(steps=9, items=50))]
    assert main([*command, "--examples", "ten.txt"]) == 1
    assert "is a recipe for --documents" in capsys.readouterr().err


def test_a_run_that_names_no_depth_power_had_none(tmp_path):
    stored = {"recipe": {"steps": 5}, "held_out_loss": {"0": 1}}
    (tmp_path / "recipe.json").write_text(json.dumps(stored))
    assert read_recipe(tmp_path).recipe == Recipe(steps=5, depth_power=0)


@pytest.mark.parametrize(
    "directory", list_bundled_adapters().values(), ids=lambda directory: directory.name
)
def test_each_bundled_recipe_is_read(directory):
    saved, stored = read_recipe(directory), json.loads((directory / "recipe.json").read_text())
    assert saved.recipe.model_dump(exclude_unset=True) == stored["recipe"]
    assert saved.base_model == read_config(directory).base_model


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '\ufeff{\r\n"Recipe": {"Batch size": "2", "steps": 5.0}, "note": 1\r\n}\r\n'),
        ("r.json", '{"batch-size": 2, "steps": 5}'),
        ("r.csv", "Batch size;Steps\r\n2;5\r\n"),
    ],
)
def test_a_recipe_as_people_write_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_recipe(tmp_path / name).recipe == Recipe(batch_size=2, steps=5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"stepz": 5}', "unknown setting 'stepz'"),
        ('{"recipe": {"steps": 0}}', "recipe.steps: Input should be greater"),
        ('{"recipe": 5}', "'recipe' is a int"),
        ('{"steps": 5}\n{"steps": 6}', "has 2 rows"),
        ('{"steps": 5', "not valid JSON"),
    ],
)
def test_a_bad_recipe_is_rejected_with_its_cause(tmp_path, text, cause):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_recipe(tmp_path / "r.json")
