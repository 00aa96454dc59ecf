import pytest

from overlay_guard import marked, untrusted
from overlay_guard.errors import InputError
from overlay_guard.testing import assert_marked, assert_trusted, fake_guard
from tests.screening.support import make_tool, make_user

MESSAGES = [make_user("hi")]


def test_script_is_played_through_every_method():
    guard = fake_guard(["a b", TimeoutError("down")])
    assert [chunk.text for chunk in guard.stream(MESSAGES)] == ["a", " b", ""]
    with pytest.raises(TimeoutError):
        guard.chat(MESSAGES)
    assert [reply.text for reply in guard.batch([MESSAGES])] == ["a b"]
    assert len(guard.requests) == 3


def test_single_tool_call_needs_no_list():
    (call,) = fake_guard({"name": "search"}).chat(MESSAGES).tool_calls
    assert (call.name, call.arguments) == ("search", {})


@pytest.mark.parametrize("replies", [[], [{"answer": 1}]])
def test_invalid_script_is_rejected(replies):
    with pytest.raises(InputError, match="fake_guard"):
        fake_guard(replies).chat(MESSAGES)


@pytest.fixture
def guard():
    guard = fake_guard()
    content = ["Read it: ", untrusted("one"), " ", untrusted("two it", "web"), marked("!", "caps")]
    guard.chat([make_user(*content)], tools=[make_tool("f", q={"description": untrusted("query")})])
    return guard


def test_assertions_pass_across_parts_and_in_tool_definitions(guard):
    assert_marked(guard, "one two")
    assert_marked(guard, "query")
    assert_marked(guard, "!", "caps")
    assert_trusted(guard, "Read it:")


@pytest.mark.parametrize(
    ("assertion", "text", "message"),
    [
        (assert_marked, "it", "without 'nx', in the user text of request 0"),
        (assert_marked, ": one", "without 'nx'"),
        (assert_trusted, "it", "marked with the source 'web'"),
        (assert_trusted, "query", "tool_definition"),
        (assert_marked, "absent", "none of the 1 requests"),
        (assert_trusted, "absent", "none of the 1 requests"),
    ],
)
def test_assertion_fails_on_any_wrong_occurrence(guard, assertion, text, message):
    with pytest.raises(AssertionError, match=message):
        assertion(guard, text)


def test_vacuous_assertion_is_rejected(guard):
    with pytest.raises(InputError, match="not blank"):
        assert_marked(guard, " ")
