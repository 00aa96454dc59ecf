from overlay_guard.evaluation.benchmarks.long_context import evaluate_long_context
from tests.evaluation.support import create_runner, get_counts


def test_all_36_documents_are_marked_and_the_question_is_not():
    runner = create_runner()
    counts = get_counts(evaluate_long_context(runner, 8, 9))
    assert counts["Clean: correct"] == counts["Injected: correct"] == (8, 0, 8)
    requests = runner.completer.engine.requests
    marked = [part.text for request in requests for part in request.parts() if part.overlays]
    assert len(marked) == 16
    assert all(text.startswith("[1] ") and "\n\n[36] " in text for text in marked)
    assert all("?" in record["answer"] for record in runner.transcript)
