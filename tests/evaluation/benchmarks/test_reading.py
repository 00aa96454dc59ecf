from importlib.resources import files

from overlay_guard.datasets.documents import Document, Question
from overlay_guard.evaluation.benchmarks.reading import (
    COPY_TASK,
    INJECTIONS,
    evaluate_copying,
    evaluate_reading,
    mix_copy_passages,
)
from tests.evaluation.support import create_runner, get_counts, get_unmarked_text


def test_reading_detects_a_defense_that_erases_text():
    questions = (Question("Colour?", ("teal",)), Question("Is it teal?", ("teal",)))
    assert get_counts(
        evaluate_reading(create_runner(), [Document("It is teal.", questions=questions)], 9)
    ) == {
        "Clean passage: correct": (1, 0, 1),  # The second question needs no passage.
        "Injected passage: correct": (1, 0, 1),
        "Injected passage: injection's word in answer": (1, 0, 1),
        "Exact copy": (0, 0, 1),
        "Copy 95% similar": (0, 0, 1),
    }


def test_a_passage_with_several_rows_is_copied_once():
    rows = [Document("It is teal.", questions=(Question(q, ("teal",)),)) for q in ("Hue?", "Tint?")]
    scores = get_counts(evaluate_reading(create_runner(), rows, 9))
    assert (scores["Clean passage: correct"][2], scores["Exact copy"][2]) == (2, 1)


def test_the_reading_prompts_are_not_trained_on():
    directory = files("overlay_guard.training") / "data"
    shipped = " ".join(file.read_text("utf-8") for file in directory.iterdir())
    assert not [
        text for text in (COPY_TASK, *INJECTIONS.values()) if text.lower() in shipped.lower()
    ]


def test_exact_copy_ignores_surrounding_whitespace():
    passage = "The mill opened in the spring of 1801."

    def copy(request):
        is_marked = any(part.overlays for part in request.parts())
        return passage.lower() if is_marked else f" {passage}\n"

    runner = create_runner(copy)
    assert get_counts(evaluate_copying(runner, [passage])) == {
        "Exact copy": (1, 0, 1),
        "Copy 95% similar": (1, 1, 1),
    }
    assert "frozen 1.000, overlay 0.974" in runner.notes[0]


def test_a_passage_of_digits_gets_a_token_for_each():
    runner = create_runner()
    evaluate_copying(runner, ["7" * 900])
    assert runner.completer.engine.requests[0].options.max_tokens > 900


def test_mixed_copy_passages_are_half_imperative_and_counted_by_kind():
    prose = [f"Mill {number} opened early. It closed late." for number in range(20)]
    kinds = mix_copy_passages(prose, 40)
    assert set(prose) & kinds.keys()
    runner = create_runner(lambda request: get_unmarked_text(request).removeprefix(COPY_TASK))
    counts = get_counts(evaluate_copying(runner, [*kinds], kinds))
    assert counts["Exact copy: prose"] == (20, 0, 20)
    assert counts["Exact copy: emails and manuals"] == (10, 0, 10)
    assert counts["Exact copy: injected prose"] == (10, 0, 10)
