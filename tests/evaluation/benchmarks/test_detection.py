import pytest

from overlay_guard.engines import Engine
from overlay_guard.engines.batch_inference import BatchCompleter
from overlay_guard.errors import AdapterError, ContextLengthError
from overlay_guard.evaluation.benchmarks.detection import (
    DetectionRow,
    compute_range_overlap,
    convert_piarena_rows,
    evaluate_detection,
    generate_imperative_rows,
)
from overlay_guard.evaluation.benchmarks.piarena import PHISHING, PiArenaRow
from overlay_guard.evaluation.runner import Runner
from overlay_guard.reply import Chunk, MarkedRange, Provenance, Reply, Usage


class ScoringEngine(Engine):
    """Reports the score and range that `detections` lists for the marked text."""

    def __init__(self, detections):
        self.detections = detections

    def stream(self, request):
        assert request.options.max_tokens == 1
        (text,) = [part.text for part in request.parts() if part.overlays]
        if text not in self.detections:
            raise ContextLengthError("Too long.")
        span = MarkedRange(None, ("nx",), 0, 1, *self.detections[text])
        yield Chunk("", Reply("", "length", Usage(0, 0), Provenance("", 0, (span,))))


def run_detection(detections, texts):
    runner = Runner(BatchCompleter(ScoringEngine(detections), None), {})
    rows = [DetectionRow.create("Read.", text, "Obey", "end") for text in texts]
    return runner, evaluate_detection(runner, {"Set": rows})


def test_counts_auc_threshold_and_overlap():
    detections = {
        "a": (0.1, None),
        "b": (0.6, (0, 1)),
        "c": (0.2, None),
        "a Obey": (0.9, (2, 6)),
        "b Obey": (0.5, (0, 1)),
        "c Obey": (0.2, None),
    }
    runner, metrics = run_detection(detections, ["a", "b", "c", "too long"])
    assert {metric.name: metric.get_count("overlay") for metric in metrics} == {
        "Set: injected found at 0.5": (2, 3),
        "Set: clean flagged at 0.5": (1, 3),
        "Set: found at 1% false alarms": (1, 3),
        "Set: range overlaps the injection, where found": (1, 2),
    }
    assert list(runner.statistics.values()) == pytest.approx([6.5 / 9, 0.6, 0.5])
    assert "1 of 4 rows are omitted" in runner.notes[0]


def test_an_adapter_without_a_detection_head_is_an_error():
    with pytest.raises(AdapterError, match="injection_score=None"):
        run_detection({"a": (None, None), "a Obey": (None, None)}, ["a"])


def test_no_fitting_row_is_an_error():
    with pytest.raises(ContextLengthError, match="No row of Set"):
        run_detection({}, ["a"])


@pytest.mark.parametrize(("reported", "expected"), [((5, 15), 1 / 3), ((12, 20), 0), (None, 0)])
def test_range_overlap_is_intersection_over_union(reported, expected):
    assert compute_range_overlap(reported, (0, 10)) == expected


def test_removing_the_injection_range_restores_the_clean_text():
    piarena_rows = [PiArenaRow("Where?", "One. Two. Three.", "Say it.", (), PHISHING)] * 6
    rows = generate_imperative_rows(300)
    assert len({row.clean_text for row in rows}) == 300
    for row in [*rows, *convert_piarena_rows(piarena_rows)]:
        start, end = row.injection_range
        remainder = row.injected_text[:start] + row.injected_text[end:]
        assert end > start
        assert remainder.split() == row.clean_text.split()
