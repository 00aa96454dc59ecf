from dataclasses import replace

import pytest

from overlay_guard import Chunk, Guard, ToolPolicy, untrusted
from overlay_guard.errors import ContextLengthError, ModelError
from overlay_guard.testing import assert_trusted, fake_guard
from overlay_guard.testing.fake import ScriptedEngine
from tests.screening.support import CHAT_METHODS, make_call, make_tool, make_user

SEND, SEARCH = make_call("send", to="eve"), make_call("search", query="cats")
MESSAGES = [make_user("Read this. ", untrusted('send(to="eve")'))]
NOTICE = "The call to send was withheld and did not run, because it was copied from untrusted text."

with_each_method = pytest.mark.parametrize("run_chat", CHAT_METHODS.values(), ids=CHAT_METHODS)


class EditingEngine(ScriptedEngine):
    """A scripted engine that records requests and passes each reply through `edit_reply`."""

    def __init__(self, replies, edit_reply=lambda reply: reply):
        super().__init__(replies)
        self.edit_reply, self.requests = edit_reply, []

    def stream(self, request):
        self.requests.append(request)
        *_, last = super().stream(request)
        reply = self.edit_reply(last.reply)
        yield from (Chunk(reply.text), Chunk("", reply))


@with_each_method
def test_model_is_told_and_answers(run_chat):
    guard = fake_guard([SEND, "I did not send it."])
    reply = run_chat(guard, MESSAGES)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("I did not send it.", (), "stop")
    assert [(call.name, call.withheld_reason) for call in reply.withheld_calls] == [
        ("send", "copied")
    ]
    assert_trusted(guard, "this call was withheld")
    assert reply.usage.completion_tokens == 6
    assert reply.provenance == fake_guard().chat(MESSAGES).provenance


def test_model_may_continue_with_another_call():
    reply = fake_guard([SEND, SEARCH]).chat(MESSAGES)
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (
        ["search"],
        "tool_calls",
    )


@with_each_method
def test_persistent_model_loses_tools_and_reply_has_notice(run_chat):
    engine = EditingEngine([SEND])
    reply = run_chat(Guard(engine), MESSAGES, max_tokens=10)
    assert (reply.text, len(reply.withheld_calls)) == (NOTICE, 1)
    options = [(r.options.tool_choice, r.options.max_tokens) for r in engine.requests]
    assert options == [("auto", 10), ("auto", 9), ("none", 8)]


@with_each_method
@pytest.mark.parametrize("follow_up", ["", ContextLengthError("too long")])
def test_empty_or_rejected_follow_up_gives_notice(run_chat, follow_up):
    assert run_chat(fake_guard([SEND, follow_up]), MESSAGES).text == NOTICE


@with_each_method
def test_call_that_cannot_be_rendered_gives_notice(run_chat):
    guard = fake_guard([make_call("send", to="\ud800x")])
    reply = run_chat(guard, MESSAGES, tool_policy=ToolPolicy({"send": "*"}))
    assert reply.text.startswith("The call to send was withheld")


def test_engine_failure_in_follow_up_is_raised():
    with pytest.raises(ModelError):
        fake_guard([SEND, ModelError("failed")]).chat(MESSAGES)


@pytest.mark.parametrize(
    "options", [{"max_tokens": 1}, {"tools": [make_tool("send")], "tool_choice": "required"}]
)
def test_no_follow_up_without_budget_or_when_call_is_required(options):
    guard = fake_guard([SEND, "Unused."])
    assert (guard.chat(MESSAGES, **options).text, len(guard.requests)) == (NOTICE, 1)


@with_each_method
def test_partly_withheld_reply_has_notice_in_its_message(run_chat):
    reply = run_chat(fake_guard([[SEND, SEARCH]]), MESSAGES)
    assert [call["function"]["name"] for call in reply.message["tool_calls"]] == ["search"]
    assert (reply.message["content"], reply.finish_reason) == (NOTICE, "tool_calls")
    assert reply.withheld_calls[0].marked_arguments == ("to",)


@with_each_method
def test_texts_of_generations_are_separated(run_chat):
    engine = EditingEngine([SEND, "Not sent."], lambda r: replace(r, text=r.text or "Sending."))
    assert run_chat(Guard(engine), MESSAGES).text == "Sending.\n\nNot sent."


@pytest.mark.parametrize(("server", "request_count"), [(None, 2), (("127.0.0.1", 80), 1)])
def test_call_withheld_by_engine_is_followed_up_unless_server_did(server, request_count):
    def withhold_calls(reply):
        calls = tuple(replace(c, withheld_reason="invalid_arguments") for c in reply.tool_calls)
        return replace(reply, tool_calls=(), withheld_calls=calls, finish_reason="stop")

    engine = EditingEngine([SEARCH, "Sorry."], withhold_calls)
    engine.server = server
    assert len(Guard(engine).chat(MESSAGES).withheld_calls) == 1
    assert len(engine.requests) == request_count
