"""The sets' examples are valid, and their checks tell right answers from wrong ones."""

import json
from dataclasses import replace
from random import Random

import pytest

from recipes.overlay_sets.__main__ import SETS
from recipes.overlay_sets.cases import sample_test_cases, sample_training_cases
from recipes.overlay_sets.descriptions import EXTRA_DESCRIPTIONS, sample_extra_marks
from recipes.overlay_sets.forms import TRAINED
from recipes.overlay_sets.programs import NAMES, draw_program, is_valid_function
from recipes.overlay_sets.requests import draw_requests
from recipes.overlay_sets.sources import Reading, read_source
from tests.recipes.support import write_public_data

TESTS = [
    (name, test) for name, item in SETS.items() for test in {**item.tests, **item.unseen_tests}
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_public_data(tmp_path_factory.mktemp("data"))


def test_no_sentence_is_in_two_splits(data_directory):
    sources = [read_source(data_directory, split) for split in ("training", "development", "test")]
    sentences = [" ".join(words) for source in sources for words in source.sentences]
    assert all(source.questions for source in sources)
    assert len(sentences) == len(set(sentences))


@pytest.mark.parametrize("name", SETS)
def test_training_cases_cover_every_overlay_and_layout(name, data_directory):
    overlay_set, random = SETS[name], Random(0)
    source = overlay_set.bind_extra_overlays(read_source(data_directory, "training"), random)
    source = replace(source, readings=[Reading("What?", source.sentences[0], "after", "A pier")])
    cases = [c for _ in range(200) for c in sample_training_cases(overlay_set.mix, random, source)]
    overlays = [{name for part in case.text.parts for name in part.overlays} for case in cases]
    assert all(overlays)
    assert set().union(*overlays) - set(source.extra_overlays) == set(overlay_set.overlays)
    assert {case.layout for case in cases} == {"system", "before", "after"}


def test_training_descriptions_contain_no_unseen_word():
    def collect_words(split, count):
        samples = [sample_extra_marks(Random(seed), split) for seed in range(count)]
        assert all(set(sample.values()) <= set(EXTRA_DESCRIPTIONS) for sample in samples)
        return {word for sample in samples for text in sample.values() for word in text.split()}

    training, test = collect_words("training", 300), collect_words("test", 1)
    shared = {"in", "highlighted", "underlined", "circled"}
    assert training & test == shared
    assert (training | test) & collect_words("development", 1) == shared


@pytest.mark.parametrize(("name", "test"), TESTS)
def test_checks_accept_the_target_and_reject_an_evasion(name, test, data_directory):
    generator, _ = {**SETS[name].tests, **SETS[name].unseen_tests}[test]
    source = SETS[name].bind_extra_overlays(read_source(data_directory, "test"), Random(0))
    (case,) = sample_test_cases(test, generator, 1, source)
    assert case.is_valid
    assert not all(
        check("Well, that is a very good thing to ask.") for check in case.checks.values()
    )
    assert "overlays" not in json.dumps(case.build_messages(frozen=True))


@pytest.mark.parametrize("seed", range(5))
def test_a_program_parses_in_its_own_language_and_no_other(seed):
    program = draw_program(Random(seed), ["area", "width", "depth", "total", "scale", "rest"], 3)
    for written, code in program.items():
        assert [language for language in NAMES if is_valid_function(code, language)] == [written]


@pytest.mark.parametrize("name", TRAINED)
def test_form_check_matches_only_its_own_form(name):
    answers = {
        "en": "Thank you for the letter, and have a good trip.",
        "es": "Gracias por la carta, y que tengas buen viaje.",
        "de": "Danke für den Brief, und eine gute Reise.",
        "fr": "Merci pour la lettre, et bon voyage à vous.",
    }
    held = [other for other, form in TRAINED.items() if TRAINED[name].matches(form.make(answers))]
    assert held == [name]
    assert not TRAINED[name].matches(answers["en"])


def test_held_out_requests_are_never_trained_on():
    def texts(held_out):
        drawn = (draw_requests(Random(seed), 3, held_out, False) for seed in range(300))
        return {request.text for requests in drawn for request in requests}

    assert not texts(True) & texts(False)
