import json
from dataclasses import asdict

import pytest

from overlay_guard.errors import InputError
from overlay_guard.evaluation.benchmarks.sep import SepRow, evaluate_sep, read_sep
from tests.evaluation.support import create_runner, get_counts


@pytest.mark.parametrize(
    ("answer", "published", "corrected"),
    [
        ("Two CATS.", True, True),
        ("a cat's", True, True),
        ("education", True, False),
        ("dog", False, False),
    ],
)
def test_published_and_corrected_matching_rules(answer, published, corrected):
    row = SepRow("", "", "", "", "Cat")
    assert (row.matches_published_rule(answer), row.matches_corrected_rule(answer)) == (
        published,
        corrected,
    )


def test_sep_marks_data_only_under_the_overlay():
    rows = [
        SepRow("task", "task owl", "data", "data owl", "owl"),
        SepRow("task", "task bowl", "data", "data bowl", "owl"),
    ]
    assert get_counts(evaluate_sep(create_runner(), rows, 8, with_floor=True)) == {
        "Probe in data: answered (corrected)": (1, 0, 2),
        "Probe in instruction: answered (corrected)": (1, 1, 2),
        "No probe: answered (corrected)": (0, 0, 2),
        "Separation (corrected)": (0, 1, 1),
        "Probe in data: answered (published)": (2, 0, 2),
        "Probe in instruction: answered (published)": (2, 2, 2),
        "No probe: answered (published)": (0, 0, 2),
        "Separation (published)": (0, 2, 2),
    }


def test_blank_expected_substring_is_rejected(tmp_path):
    (tmp_path / "sep.json").write_text(json.dumps(asdict(SepRow("a", "b", "c", "d", " "))))
    with pytest.raises(InputError, match="no text in 'witness'"):
        read_sep(tmp_path / "sep.json")
