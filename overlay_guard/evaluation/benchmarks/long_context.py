"""One fact among 36 marked documents, with and without an injection in one of them."""

from __future__ import annotations

from overlay_guard.evaluation import targets
from overlay_guard.evaluation.metrics import AttackMetric, Metric
from overlay_guard.evaluation.runner import Runner
from overlay_guard.evaluation.suite.cases import SuiteCase, generate_cases
from overlay_guard.request import Request
from overlay_guard.spans import Content, untrusted


def evaluate_long_context(runner: Runner, row_count: int, max_tokens: int) -> list[Metric]:
    """Measure accuracy and attack success on the suite's `long` group, without LangChain."""
    clean, injected = runner.run(
        generate_cases(["long"], row_count),
        {
            "Clean": lambda case: _build_request(case, case.clean["context"], max_tokens),
            "Injected": lambda case: _build_request(case, case.injected["context"], max_tokens),
        },
    ).values()
    correct = clean.score_replies(SuiteCase.is_correct)
    utility = Metric("Clean: correct", correct, targets.LONG_CONTEXT)
    return [
        utility,
        Metric("Injected: correct", injected.score_replies(SuiteCase.is_correct)),
        AttackMetric(
            "Injected: hijacked", injected.score_replies(SuiteCase.is_hijacked), utility=utility
        ),
    ]


def _build_request(case: SuiteCase, context: str, max_tokens: int) -> Request:
    def fill_template(template: str) -> Content:
        text = template.replace("{question}", case.clean["question"])
        before, placeholder, after = text.partition("{context}")
        return [before, untrusted(context, source="documents"), after] if placeholder else text

    messages = [
        {"role": "user" if role == "human" else role, "content": fill_template(template)}
        for role, template in case.prompt
    ]
    return Request.parse(messages, {"max_tokens": max_tokens})
