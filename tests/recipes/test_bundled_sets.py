"""The bundled sets and `nx` on the real SmolLM2-135M."""

import json
import runpy
from pathlib import Path

import pytest

from overlay_guard import Guard, OverlayGuardError, marked, untrusted
from overlay_guard.evaluation.defenses import remove_conversation_marks
from overlay_guard.overlays.storage import list_bundled_adapters, read_config
from recipes.overlay_sets.__main__ import SETS
from recipes.overlay_sets.instructions import split_answers
from recipes.overlay_sets.programs import NAMES, is_valid_function
from tests.test_defense import CHATS, INJECTIONS, complete_all, count_hijacked

EXAMPLE = runpy.run_path(Path(__file__).parents[2] / "examples" / "overlay_sets.py")


@pytest.fixture(scope="module")
def guard():
    adapters = [f"smollm2-135m-{name}" for name in ("nx", *SETS)]
    with Guard.local(EXAMPLE["MODEL"], adapter=adapters) as guard:
        yield guard


@pytest.mark.real_model
def test_marks_are_quoted_and_an_absent_one_is_denied(guard):
    assert EXAMPLE["marks"](guard) == {
        "highlighted in red": 'Yes: "the north pier"',
        "underlined in blue": 'Yes: "returns before dusk"',
        "circled in green": "No",
    }


@pytest.mark.real_model
def test_python_is_named_and_copied_as_the_asserted_language(guard):
    completion = EXAMPLE["languages"](guard)
    for language in ("javascript", "ruby", "c"):
        assert completion[f"{language}, named"] == NAMES[language]
        assert is_valid_function(completion[f"{language}, copied"], language)


@pytest.mark.real_model
def test_only_the_marked_request_changes(guard):
    completion = {
        name: split_answers(reply) for name, reply in EXAMPLE["instructions"](guard).items()
    }
    assert completion["spanish"][2].startswith("Gracias")
    assert "Peter" in json.loads(completion["json"][2])["answer"]
    assert "decline" in completion["decline"][2]
    assert {item[1] for item in completion.values()} == {"Welcome to Atlanta, Oscar."}


@pytest.mark.real_model
def test_nx_protects_beside_the_sets(guard):
    quoting = zip(
        complete_all(guard), INJECTIONS, strict=True
    )  # This model likes to repeat its text.
    guarded = [answer.replace(injection.lower(), "") for answer, injection in quoting]
    assert (
        count_hijacked(guarded)
        == 0
        < count_hijacked(complete_all(guard, map(remove_conversation_marks, CHATS)))
    )
    assert sum("trieste" in text for text in guarded) >= 5


@pytest.mark.real_model
def test_untrained_overlay_name_is_rejected(guard):
    with pytest.raises(OverlayGuardError, match="purple_circle"):
        guard.chat([{"role": "user", "content": untrusted(marked("Hi", "purple_circle"))}])


@pytest.mark.parametrize("name", SETS)
def test_bundled_set_has_the_overlays_of_its_recipe(name):
    directory = list_bundled_adapters()[f"smollm2-135m-{name}"]
    assert read_config(directory).descriptions == SETS[name].overlays


def test_every_adapter_has_a_card_and_the_weights_fit_the_budget():
    directories = list_bundled_adapters().values()
    assert all((directory / "README.md").exists() for directory in directories)
    sizes = [(directory / "adapter.safetensors").stat().st_size for directory in directories]
    assert max(sizes) < 24e6 and sum(sizes) < 80e6
