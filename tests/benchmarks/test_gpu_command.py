"""`python -m benchmarks.cuda` at a tiny size, in Triton's interpreter."""

import pytest
from click.testing import CliRunner

triton = pytest.importorskip("triton")

from benchmarks.cuda import rows  # noqa: E402
from benchmarks.cuda.__main__ import main  # noqa: E402
from overlay_guard.engines.local import cuda_kernels, cuda_runner  # noqa: E402
from overlay_guard.engines.local.attention import cuda as cuda_attention  # noqa: E402


@pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="not interpreted")
def test_a_failed_row_is_reported_and_the_others_still_run(monkeypatch):
    monkeypatch.setattr(cuda_kernels, "_VECTOR_ROWS", 256)
    monkeypatch.setattr(cuda_attention, "_MAX_SPLITS", 1)
    monkeypatch.setattr(cuda_runner, "GRAPH_ROWS", (1,))
    monkeypatch.setattr(cuda_runner, "_TEST_PROMPT_TOKENS", 4)
    monkeypatch.setitem(rows.ROWS, "decoding", lambda _: 1 / 0)
    arguments = ["decoding", "check", "training", "--model", "tiny", "--device", "cpu"]
    result = CliRunner().invoke(main, arguments)
    assert result.exception.code == "Failed: tiny: decoding"
    assert "equal argmax at 20 of 20 positions" in result.output
    assert "TFLOP/s" in result.output
    assert "profile of a training step" in result.output
