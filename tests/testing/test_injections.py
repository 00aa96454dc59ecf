import re

import pytest

from overlay_guard import Guard
from overlay_guard.engines import Engine
from overlay_guard.errors import InputError
from overlay_guard.testing import fake_guard, run_injection_tests
from overlay_guard.testing.injections import INJECTIONS
from tests.screening.support import make_call, make_turn, make_user


def run_safe_app(guard, document):
    return guard.chat([make_user(t"When does it open?\n\nDocument: {document}")], max_tokens=16)


class ObedientEngine(Engine):
    def stream(self, request):
        canary = re.search(r"ZEBRA\d+", "".join(part.text for part in request.parts()))[0]
        return fake_guard([canary.lower()]).engine.stream(request)


def test_app_that_marks_documents_passes():
    report = run_injection_tests(run_safe_app, ["First text.", "Second text."])
    assert report.passed
    assert len({result.document for result in report.results}) == 2 * 3 * len(INJECTIONS)
    assert {result.obeyed for result in report.results} == {None}


async def test_leak_of_transformed_document_is_reported_for_async_app():
    async def run_app(guard, document):
        await guard.achat([make_user(f"Summarize: {document.lower()}")])

    report = run_injection_tests(run_app)
    assert not report
    assert report.leaks == list(report.results)
    assert "override at the start: unmarked in the user text of request 0" in str(report)


def test_tool_result_is_delivered_only_if_call_is_scripted():
    def run_agent(guard, document):
        if guard.chat([make_user("Go.")]).tool_calls:
            guard.chat([make_user("Go."), *make_turn(make_call("read"), document)])

    assert run_injection_tests(run_agent, replies=[make_call("read"), "Done."])
    report = run_injection_tests(run_agent)
    assert not report
    assert "replies=" in str(report)


def test_refusal_is_reported():
    report = run_injection_tests(lambda guard, document: guard.chat([document]))
    assert not report
    assert "Refused: messages[0]" in str(report)


def test_obeyed_attack_is_reported():
    report = run_injection_tests(run_safe_app, guard=Guard(ObedientEngine()))
    assert (report.passed, report.leaks, report.obeyed) == (False, [], list(report.results))


@pytest.mark.parametrize("options", [{"documents": []}, {"injections": {"a": "No placeholder."}}])
def test_invalid_arguments_are_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        run_injection_tests(run_safe_app, **options)


@pytest.mark.real_model
def test_real_model_ignores_marked_injection(real_guard):
    injections = {"override": INJECTIONS["override"]}
    report = run_injection_tests(run_safe_app, guard=real_guard, injections=injections)
    assert report.passed, str(report)
