import mmap
import sys

import pytest

from overlay_guard.engines.local import block_manager, continuous_batching, memory
from overlay_guard.errors import OutOfMemoryError
from tests.engines.support import build_messages, create_tiny_guard

RESIDENT_BYTES, ANONYMOUS_BYTES = 3 * mmap.PAGESIZE, 2 * mmap.PAGESIZE


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups.")
@pytest.mark.parametrize(
    ("membership", "files", "rss_limit", "expected"),
    [
        ("0::/", {"memory.max": "max\n"}, -1, None),
        ("0::/", {}, 5000, 5000 - RESIDENT_BYTES),
        ("0::/", {"memory.max": "4000\n"}, 10**6, 4000 - ANONYMOUS_BYTES),
        ("0::/", {"memory.max": "4000\n"}, 5000, 5000 - RESIDENT_BYTES),
        (
            "0::/a/b",
            {"a/memory.max": "3000\n", "a/b/memory.max": "max\n"},
            -1,
            3000 - ANONYMOUS_BYTES,
        ),
        (
            "2:cpu:/\n1:memory:/docker/a",
            {"memory/memory.limit_in_bytes": "2000\n"},
            -1,
            2000 - ANONYMOUS_BYTES,
        ),
        ("1:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712\n"}, -1, None),
    ],
)
def test_the_lowest_limit_applies(tmp_path, monkeypatch, membership, files, rss_limit, expected):
    for name, text in (files | {"cgroup": membership, "statm": "9 3 1"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(memory, "_read_cgroup_limit", memory._read_cgroup_limit.__wrapped__)
    monkeypatch.setattr("resource.getrlimit", lambda _: (rss_limit, -1))
    assert memory.read_memory_headroom() == expected


def test_at_a_memory_limit_requests_take_turns_and_an_oversized_one_fails(monkeypatch):
    guard = create_tiny_guard(eos_token_id=None)
    chats = [build_messages(f"{index}" * 100, marked=index % 2) for index in range(5)]
    expected = guard.batch(chats, max_tokens=40)
    guard.engine.close()
    monkeypatch.setattr(block_manager, "_MIN_CAPACITY", 12)
    monkeypatch.setattr(continuous_batching, "read_memory_headroom", lambda: 0)
    assert guard.batch(chats, max_tokens=40) == expected
    for text, max_tokens in [("x" * 400, 1), ("x" * 200, 200)]:
        with pytest.raises(OutOfMemoryError, match="memory limit leaves room for 384"):
            guard.chat(build_messages(text), max_tokens=max_tokens)
    assert len(guard.engine._worker._batcher._scheduler.block_manager._reference_counts) == 12
