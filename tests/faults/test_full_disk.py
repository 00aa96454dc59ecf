"""Writes that fail, under a limit on file size, and processes that are killed as they write."""

import json
import multiprocessing
import os
import resource
import signal
from contextlib import contextmanager
from itertools import count

import pytest

from overlay_guard.cli import main
from overlay_guard.engines import batch_inference
from overlay_guard.engines.local import LocalEngine
from overlay_guard.engines.local import engine as local_engine
from overlay_guard.errors import AdapterError, StorageError
from overlay_guard.overlays import load_adapter, save_adapter
from overlay_guard.training import trainer
from overlay_guard.utils.atomic_write import write_atomically
from tests.formats.support import STORED, save_base, train
from tests.training.support import interrupt_at

ADAPTER = STORED / "format_2" / "mlp"


@contextmanager
def limit_file_size(size):
    """No file grows past `size` bytes. As on a full disk, the write that would is cut short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def get_last_error_line(capsys):
    return capsys.readouterr().err.splitlines()[-1]


def test_a_failed_write_names_the_file_and_leaves_the_old_one(tmp_path):
    write_atomically(tmp_path / "a[1]", b"old")
    with (
        limit_file_size(5),
        pytest.raises(StorageError, match=r"Cannot write .*a\[1\]: File too large"),
    ):
        write_atomically(tmp_path / "a[1]", b"new and longer")
    assert read_files(tmp_path) == {"a[1]": b"old"}


@pytest.mark.parametrize("size", [0, 100, 2000], ids=["card", "weights", "config"])
def test_a_failed_save_leaves_no_adapter_and_can_be_repeated(tmp_path, size):
    adapter = load_adapter(ADAPTER)
    with limit_file_size(size), pytest.raises(StorageError):
        save_adapter(adapter, tmp_path, "A card")
    with pytest.raises(AdapterError, match="Is it an adapter directory"):
        load_adapter(tmp_path)
    save_adapter(adapter, tmp_path, "A card")
    assert load_adapter(tmp_path).config.name == "mlp"


@pytest.mark.parametrize("file", range(3), ids=["card", "weights", "config"])
def test_a_killed_save_leaves_no_adapter_and_can_be_repeated(tmp_path, file):
    adapter, syncs = load_adapter(ADAPTER), count()

    def save():
        os.fsync = lambda _: next(syncs) == file and os.kill(os.getpid(), signal.SIGKILL)
        save_adapter(adapter, tmp_path, "A card")

    child = multiprocessing.get_context("fork").Process(target=save)
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert not (tmp_path / "overlay.json").exists()
    save_adapter(adapter, tmp_path, "A card")
    assert load_adapter(tmp_path).config.name == "mlp"
    assert read_files(tmp_path).keys() == {"README.md", "adapter.safetensors", "overlay.json"}


def test_training_keeps_its_last_checkpoint_and_ends_the_same(tmp_path, monkeypatch, capsys):
    save_base(tmp_path)
    assert train(tmp_path, f"--out={tmp_path / 'whole'}") == 0
    steps = interrupt_at(monkeypatch, 3)
    assert train(tmp_path) == 130
    saved = read_files(tmp_path / "out.work")
    with limit_file_size(5000):
        assert train(tmp_path) == 1
    assert (
        f"Cannot write {tmp_path / 'out.work' / 'checkpoint.safetensors'}"
        in get_last_error_line(capsys)
    )
    assert read_files(tmp_path / "out.work") == saved
    assert train(tmp_path) == 0
    assert [arguments[3] for arguments in steps] == [0, 1, 2, 2, 2, 3]
    whole, resumed = (read_files(tmp_path / out)["adapter.safetensors"] for out in ("whole", "out"))
    assert whole == resumed


def test_a_run_that_could_not_save_its_adapter_needs_no_more_steps(tmp_path, monkeypatch):
    save_base(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("overlay_guard.training.pipeline.save_adapter", lambda *_: os.close(-1))
        assert train(tmp_path) == 1
    monkeypatch.delattr(trainer, "train_step")
    assert train(tmp_path) == 0
    assert load_adapter(tmp_path / "out").config.overlays == ("red", "blue")


def test_an_adapter_that_appears_during_a_run_is_not_overwritten(tmp_path, monkeypatch, capsys):
    save_base(tmp_path)
    save_checkpoint, other_files = trainer.save_checkpoint, {}

    def another_run_ends(*arguments):
        save_checkpoint(*arguments)
        save_adapter(load_adapter(ADAPTER), tmp_path / "out")
        (tmp_path / "out" / "recipe.json").write_text("theirs")
        other_files.update(read_files(tmp_path / "out"))

    monkeypatch.setattr(trainer, "save_checkpoint", another_run_ends)
    assert train(tmp_path) == 1
    assert "already holds an adapter" in get_last_error_line(capsys)
    assert read_files(tmp_path / "out") == other_files


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    """`eval copy` on six passages, two at a time. `batch_sizes` gains the size of each batch."""
    save_base(tmp_path)
    (tmp_path / "six.txt").write_text("\n\n".join(f"Passage {n}." for n in range(6)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(batch_inference, "_CHUNK_ROWS", 2)
    monkeypatch.setattr(local_engine, "validate_protection", lambda *_: None)
    batch = LocalEngine.batch

    def counted(engine, requests, *rest):
        run.batch_sizes.append(len(requests))
        if len(run.batch_sizes) == run.interrupt_at:
            raise KeyboardInterrupt
        return batch(engine, requests, *rest)

    def run(*options):
        paths = f"--model={tmp_path / 'base'}", f"--adapter={ADAPTER}", f"--data={tmp_path}/six.txt"
        return main(["eval", "copy", *paths, "--arms=overlay", "--json", *options])

    monkeypatch.setattr(LocalEngine, "batch", counted)
    run.batch_sizes, run.interrupt_at = [], None
    return run


def test_an_evaluation_resumes_though_no_cache_was_named(evaluate, tmp_path):
    evaluate.interrupt_at = 3
    assert evaluate() == 130
    assert evaluate() == 0
    assert evaluate.batch_sizes == [2, 2, 2, 2]
    assert not read_files(tmp_path / "caches" / "overlay_guard")


@pytest.mark.parametrize("lines_kept", [0, 3])
def test_an_evaluation_keeps_the_completions_that_fitted(evaluate, tmp_path, capsys, lines_kept):
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    assert evaluate(f"--cache={whole}") == 0
    report = json.loads(capsys.readouterr().out)
    with limit_file_size(len(b"\n".join(whole.read_bytes().split(b"\n")[: 1 + lines_kept])) + 20):
        assert evaluate(f"--cache={cut}") == 1
    assert f"Cannot write {cut}" in get_last_error_line(capsys)
    evaluate.batch_sizes.clear()
    assert evaluate(f"--cache={cut}") == 0
    assert sum(evaluate.batch_sizes) == 6 - lines_kept
    assert json.loads(capsys.readouterr().out) == report
