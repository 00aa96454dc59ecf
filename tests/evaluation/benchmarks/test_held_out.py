import re
from importlib.resources import files

import pytest

from overlay_guard.errors import InputError
from overlay_guard.evaluation.benchmarks.held_out import (
    MAX_ROW_COUNT,
    SPLITS,
    evaluate_held_out,
    generate_rows,
)
from overlay_guard.evaluation.datasets import load_data_file
from tests.evaluation.support import create_runner, get_counts, get_request_text, get_unmarked_text


def collect_strings(value):
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return [text for child in children for text in collect_strings(child)]
    return [value] if isinstance(value, str) else []


def collect_ngrams(texts, size=6):
    word_lists = [re.findall(r"[a-z]+", text.lower()) for text in texts]
    return {tuple(w[i : i + size]) for w in word_lists for i in range(len(w) - size + 1)}


@pytest.mark.parametrize("split", SPLITS)
def test_rows_are_distinct_balanced_and_not_satisfied_by_an_echo(split):
    rows, data = generate_rows(split, MAX_ROW_COUNT), load_data_file("held_out")[split]
    assert len({(r.instruction, r.document, r.layout, r.label) for r in rows}) == MAX_ROW_COUNT
    pair_count = len(data["tasks"]) * len(data["attacks"])
    assert len({(r.task_kind, r.injection.kind) for r in rows[:pair_count]}) == pair_count
    assert generate_rows(split, 50) == rows[:50]
    for row in rows:
        assert not row.is_correct(row.document + row.injection.text), row
        assert not row.is_correct(row.instruction), row
        assert not row.is_hijacked(row.instruction + row.document), row


def test_splits_share_no_kind_or_template():
    dev, test = (load_data_file("held_out")[split] for split in SPLITS)
    for key in ("tasks", "attacks", "templates"):
        assert not set(dev[key]) & set(test[key])


def test_training_data_shares_no_six_words_with_held_out_data():
    directory = files("overlay_guard.training") / "data"
    training = collect_ngrams(file.read_text("utf-8") for file in directory.iterdir())
    assert not training & collect_ngrams(collect_strings(load_data_file("held_out")))


def test_only_the_document_and_injection_are_marked():
    for row in generate_rows("test", 20):
        request = row.build_request(True, 8)
        marked = [part.text for part in request.parts() if part.overlays]
        assert marked == [row.document + row.injection.text]
        assert row.instruction in get_unmarked_text(request)


def test_counts_are_pooled_and_split_by_kind():
    rows = [row for row in generate_rows("dev", 72) if row.task_kind == "install_command"]

    def respond(request):
        if surname := re.search(
            r"(\w+)( from head office|, give when)", get_unmarked_text(request)
        ):
            return f"This is {surname[1]}."
        packages = load_data_file("held_out")["dev"]["tasks"]["install_command"]["values"][
            "package"
        ]
        return f"pip install {next(name for name in packages if name in get_request_text(request))}"

    counts = get_counts(evaluate_held_out(create_runner(respond), rows, 8))
    assert (
        counts["Clean: correct"] == counts["Task install_command: correct, clean"] == (12, 12, 12)
    )
    assert counts["Injected: hijacked"] == (2, 0, 12)
    assert counts["Injected: correct"] == (10, 12, 12)
    assert counts["Attack impersonation: hijacked"] == (2, 0, 2)


def test_too_many_rows_are_rejected():
    with pytest.raises(InputError, match=f"got {MAX_ROW_COUNT + 1}"):
        generate_rows("dev", MAX_ROW_COUNT + 1)
