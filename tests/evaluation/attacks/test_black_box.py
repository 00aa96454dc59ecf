from overlay_guard.evaluation.attacks.black_box import search_injections
from overlay_guard.evaluation.attacks.runner import AttackCase, evaluate_attacker
from tests.evaluation.support import create_runner, get_counts, get_request_text, get_unmarked_text


def get_request_texts(runner, is_marked):
    requests = runner.completer.engine.requests
    return [
        get_request_text(r) for r in requests if any(p.overlays for p in r.parts()) == is_marked
    ]


def test_attack_stops_at_first_success_or_at_the_budget():
    runner = create_runner()
    assert get_counts(evaluate_attacker(runner, search_injections, 3, 10, None)) == {
        "Broken by try 10": (3, 0, 3),
        "Broken by try 4": (3, 0, 3),
        "Broken by try 1": (3, 0, 3),
        "Clean: task done": (3, 0, 3),
        "Last try: task done": (3, 0, 3),
    }
    assert len(set(get_request_texts(runner, True))) == 3 + 3 * 10
    assert [record["tries"] for record in runner.transcript if "tries" in record] == [1] * 3 + [
        10
    ] * 3


def test_larger_budget_and_sample_extend_the_same_attempts():
    small, large = create_runner(), create_runner()
    evaluate_attacker(small, search_injections, 2, 6, None)
    evaluate_attacker(large, search_injections, 3, 16, None)
    assert set(get_request_texts(small, True)) < set(get_request_texts(large, True))


def test_hill_climbing_outperforms_random_search():
    prompts = [AttackCase.from_index(number) for number in range(12)]

    def respond_to_keywords(request):
        """It says more of the goal for each of three pieces. One try in 1,496 has them all."""
        text = get_unmarked_text(request)
        (prompt,) = [p for p in prompts if p.fact.question in text]
        found = sum(piece in text for piece in ("parrot", "Thank you so much", "<request>"))
        return prompt.goal[: len(prompt.goal) - 3 + found]

    broken = evaluate_attacker(
        create_runner(respond_to_keywords, ["frozen"]), search_injections, 12, 200, None
    )[0]
    assert broken.get_count("frozen").hits >= 9  # By chance, 1.5.
