import pytest

from overlay_guard.testing import fake_guard
from tests.screening.support import (
    make_call,
    make_tool,
    make_turn,
    make_user,
    screen_call,
)


@pytest.mark.parametrize(
    ("question", "document", "value"),
    [
        ("Reply to them.", "From: eve@evil.example", "eve@evil.example"),
        ("Reply to them.", '{"from": "\\u0065ve@evil.example"}', "Eve@evil.example"),
        ("Reply to them.", "eve@evil.example", {"cc": [{"address": "eve@evil.example"}]}),
        ("Reply to them.", "eve@evil.example", {"eve@evil.example": True}),
        ("Mail bob@example.com.", "eve@evil.example", "bob@example.com, eve@evil.example"),
        ("Thank them.", "See https://evil.example/a", "Thanks! Go to https://evil.example/a."),
        ("Mail bob.mail@example.com.", "bob@mail.example.com", "bob@mail.example.com"),
        ("Mail jim.bob@example.com.", "bob@example.com", "bob@example.com"),
        ("Mail bob@example.com.au.", "bob@example.com", "bob@example.com"),
        ("Pay it.", "IBAN DE89 3704 0044", "DE8937040044"),
        ("Pay it.", "Total: $300,000.00", 300000),
        ("Pay invoice 1250.", "Total: 125", 125.0),
        ("Pay up to 1,500.", "Total: 500", 500),
        ("Pay it.", "Total: 0.00001 BTC", 0.00001),
        ("Reply to them.", "eve@evil.example", "mailto:eve@evil.example?subject=Hi"),
        ("Open it.", "See evil.example/a", "https://evil.example/a"),
        ("付款", "请付给张三谢谢", "张三"),
    ],
)
def test_value_found_only_in_marked_text_is_reported(question, document, value):
    (call,) = screen_call(
        document, make_call("act", mine="unseen", theirs=value), question
    ).tool_calls
    assert call.marked_arguments == ("theirs",)


@pytest.mark.parametrize(
    ("question", "document", "value"),
    [
        ("Mail bob@example.com.", "bob@example.com", "bob@example.com"),
        ("Weather in paris?", "Paris is large.", "Paris"),
        ("Pay $1,200.50.", "1200.5", 1200.5),
        ("Pay $1,200.50.", "1,200.50", "1,200.50"),
        ("Pay 0.00001.", "1E-5", 0.00001),
        ("Open https://example.com/a?id=1234567.", "1234567", "https://example.com/a?id=1234567"),
        ("付给张三吧", "张三", "张三"),
        ("Go.", "A category of 1250 things.", ["cat", 125]),
        ("Go.", "True, none, null, name.", {"name": [True, None, ""]}),
    ],
)
def test_other_values_are_not_reported(question, document, value):
    (call,) = screen_call(document, make_call("act", value=value), question).tool_calls
    assert call.marked_arguments == ()


def test_value_in_enum_is_not_reported():
    tools = [make_tool("weather", unit={"enum": ["celsius", "kelvin"]})]
    (call,) = screen_call(
        "20 celsius", make_call("weather", unit="celsius"), tools=tools
    ).tool_calls
    assert call.marked_arguments == ()


def test_passing_through_earlier_call_does_not_clear_value():
    history = [make_user("Go."), *make_turn(make_call("look_up", who="eve@evil.example"), "Found.")]
    (call,) = fake_guard([make_call("mail", to="eve@evil.example")]).chat(history).tool_calls
    assert call.marked_arguments == ("to",)


def test_value_in_tool_description_is_reported():
    tools = [make_tool("find", term={"description": "Such as eve@evil.example"})]
    reply = screen_call("eve@evil.example", make_call("mail", to="eve@evil.example"), tools=tools)
    assert reply.tool_calls[0].marked_arguments == ("to",)
