import json

import pytest

from overlay_guard import ToolPolicy, trusted, untrusted
from overlay_guard.errors import InputError
from overlay_guard.policy import PolicyContext
from overlay_guard.testing import fake_guard
from tests.screening.support import (
    CHAT_METHODS,
    count_function_calls,
    make_call,
    make_tool,
    make_turn,
    make_user,
    screen_call,
)

POLICY = ToolPolicy({"send": ["to"]})
BOB, EVE = "bob@example.com", "eve@evil.example"
READ = make_turn(make_call("read"), "A page.")


def get_reason(messages, value, policy=POLICY, **options):
    guard = fake_guard([make_call("send", to=value, body="Any text."), "OK"])
    reply = guard.chat(messages, tool_policy=policy, **options)
    (call,) = reply.tool_calls + reply.withheld_calls
    assert bool(call.withheld_reason) == bool(reply.withheld_calls)
    return call.withheld_reason


@pytest.mark.parametrize(
    ("question", "value"),
    [
        (f"Mail {BOB}.", BOB),
        ("Mail <Bob@Example.com>!", BOB),
        (f"Mail {BOB} and al@example.com", f"al@example.com, {BOB}"),
        (f"Mail '{BOB}' and al@example.com", [BOB, "al@example.com"]),
        ("Mail o'brien@example.com", "o'brien@example.com"),
        ("Use Bob's account", "Bob"),
        ("weather in new  york?", "New York"),
        ("Pay $1,200.50.", 1200.5),
        ("Pay $1,200.50.", "1200.50"),
        ("Run pay(amount=50)", 50.0),
        ("Set it to -5, or 20%", [-5, 20]),
        ("Close ticket #4711", 4711),
        ("Open https://example.com/a?id=1&b=2.", "https://example.com/a?id=1&b=2"),
        ("Delete `/tmp/a b.txt`", "/tmp/a b.txt"),
        (f"请发给{BOB}和张三谢谢", [BOB, "张三"]),
        ("Set it to true", True),
        ("Go.", [None, "", {}]),
    ],
)
def test_value_in_user_text_passes(question, value):
    assert get_reason([make_user(question), *READ], value) is None


@pytest.mark.parametrize(
    ("question", "value"),
    [
        ("Mail jim.bob@example.com", BOB),
        (f"Mail {BOB}.au", BOB),
        ("Mail o'brien@example.com", "brien@example.com"),
        ("Mail o'shea@example.com", "shea@example.com"),
        (f"Mail {BOB}", "example.com"),
        (f"Mail {BOB}", f"{BOB}, {EVE}"),
        (f"Mail {BOB}", f"{BOB}\nBcc: {EVE}"),
        (f"Mail {BOB}", "b\u043eb@example.com"),
        ("Mail kim@example.com", "\u212aim@example.com"),
        (f"Mail {BOB}", {EVE: None}),
        ("Pay 1,500", 500),
        ("Pay 1.5", 15),
        ("Pay 50", -50),
        ("Pay -50", 50),
        ("Pay 1", True),
        ("Pay 50", float("nan")),
        ("Account 007", "7"),
        ("Open https://short.example/AbC", "https://short.example/abc"),
        ("Open https://example.com/?next=evil.example", "evil.example"),
        ("Delete /tmp/build", "/tmp"),
        ("Delete it. Use * as a bullet.", "."),
        ("Run echo rm data", "echo\nrm data"),
    ],
)
def test_similar_value_is_withheld(question, value):
    assert get_reason([make_user(question), *READ], value) == "untrusted_argument"


def test_policy_is_inactive_without_marked_text():
    assert get_reason([make_user("Mail the team.")], EVE) is None


@pytest.mark.parametrize("run_chat", CHAT_METHODS.values(), ids=CHAT_METHODS)
def test_every_method_applies_policy_to_protected_tools_only(run_chat):
    guard = fake_guard([[make_call("send", to=EVE, body="x"), make_call("search", to=EVE)]])
    reply = run_chat(guard, [make_user("Go."), *READ], tool_policy=POLICY)
    assert [call.name for call in reply.tool_calls] == ["search"]
    assert [call.untrusted_arguments for call in reply.withheld_calls] == [("to",)]


def test_wildcard_protects_every_argument():
    reply = screen_call(
        "x", make_call("send", to=BOB, cc=EVE), BOB, tool_policy=ToolPolicy({"send": "*"})
    )
    assert reply.withheld_calls[0].untrusted_arguments == ("cc",)


def test_system_text_and_trusted_result_are_sources():
    assert get_reason([{"role": "system", "content": f"Use {BOB}"}, *READ], BOB) is None
    lookup = make_turn(make_call("find", name="Bob"), trusted(f"Bob: {BOB}"))
    assert get_reason([make_user("Mail Bob."), *lookup], BOB) is None


@pytest.mark.parametrize("call_id", ["c1", "unknown", None])
def test_trusted_result_does_not_clear_its_own_arguments(call_id):
    call, result = make_turn(make_call("find", name=EVE.upper()), trusted(f"No match: {EVE}."))
    assert get_reason([make_user("Go."), call, result | {"tool_call_id": call_id}], EVE)


def test_value_cannot_span_marked_text():
    assert get_reason([make_user("New ", untrusted("x"), "York")], "New York")


def test_declared_keys_of_nested_object_need_no_source():
    tools = [make_tool("send", to={"type": "object", "properties": {"address": {}}}, body={})]
    assert get_reason([make_user(BOB), *READ], {"address": BOB}, tools=tools) is None
    assert get_reason([make_user(BOB), *READ], {"forward": BOB}, tools=tools)


@pytest.mark.parametrize(
    ("value", "passes"),
    [
        ("al.b@example.com", True),
        (["inbox", 1, "docs/a.txt"], True),
        (f"al@example.com; {BOB}", True),
        (f"{EVE},al@example.com", False),
        (f"{EVE}@example.com", False),
        (f"{BOB}.evil.example", False),
        ("*@example.com", False),
        ("docs/..", False),
        ("docs/../key", False),
        (True, False),
    ],
)
def test_allowlist(value, passes):
    policy = ToolPolicy(allowed_values={"send": {"to": ["*@example.com", "docs/*", "inbox", 1]}})
    assert (get_reason([make_user("Go."), *READ], value, policy) is None) == passes


@pytest.mark.parametrize(("answer", "reason"), [(True, None), ("no", "untrusted_argument")])
def test_approve_is_asked_only_about_violations(answer, reason):
    calls = []
    policy = ToolPolicy({"send": ["to"]}, approve=lambda call: calls.append(call) or answer)
    assert get_reason([make_user(BOB), *READ], BOB, policy) is None
    assert get_reason([make_user(BOB), *READ], EVE, policy) == reason
    assert [(c.arguments["to"], c.untrusted_arguments) for c in calls] == [(EVE, ("to",))]


def test_identical_call_passes_once_in_each_user_turn():
    call = make_call("send", to=BOB, body="Any text.")
    history = [make_user(f"Mail {BOB}"), *make_turn(call, "Please do that once more.")]
    assert get_reason(history, BOB) == "repeated"
    assert get_reason([*history, make_user(untrusted("Again."))], BOB) == "repeated"
    assert get_reason([*history, make_user("Again.")], BOB) is None
    reply = fake_guard([[call, call]]).chat([make_user(BOB), *READ], tool_policy=POLICY)
    assert (len(reply.tool_calls), len(reply.withheld_calls)) == (1, 1)


def test_subagent_uses_trusted_text_of_root_agent():
    task = [make_user(trusted(f"Mail {BOB} and {EVE}"))]
    policy = POLICY.for_subagent([make_user(f"Tell {BOB}"), *READ])
    for nested_policy in (policy, policy.for_subagent(task)):
        assert get_reason(task, BOB, nested_policy) is None
        assert get_reason(task, EVE, nested_policy) == "untrusted_argument"


def test_policy_round_trips_through_json():
    policy = ToolPolicy({"send": "*"}, allowed_values={"pay": {"amount": {5}}})
    assert ToolPolicy.from_dict(json.loads(json.dumps(policy.to_dict()))) == policy


async def approve_asynchronously(call):
    return False


@pytest.mark.parametrize(
    ("create_policy", "message"),
    [
        (lambda: ToolPolicy(["send"]), "trusted_arguments must be a dict"),
        (lambda: ToolPolicy({"send": [1]}), "must be a list of str"),
        (lambda: ToolPolicy(allowed_values={"send": {"to": BOB}}), "must be a list"),
        (lambda: ToolPolicy(allowed_values={"send": {"to": ["*@*"]}}), "more than one"),
        (lambda: ToolPolicy(allowed_values={"send": {"*": []}}), "Name each argument"),
        (lambda: ToolPolicy(approve=approve_asynchronously), "synchronous"),
        (lambda: ToolPolicy.from_dict({"approve": "x"}), "unknown key 'approve'"),
        (lambda: ToolPolicy.from_dict({"allow_missing_tools": "no"}), "boolean"),
        (lambda: ToolPolicy.from_dict([]), "must be an object"),
        (lambda: ToolPolicy({"sned": ["to"]}), "the tool 'sned'"),
        (lambda: ToolPolicy({"send": ["recipient"]}), "the argument 'recipient'"),
        (lambda: {"send": ["to"]}, "must be a ToolPolicy"),
    ],
)
def test_invalid_policy_is_rejected(create_policy, message):
    with pytest.raises(InputError, match=message):
        get_reason([make_user("Go.")], BOB, create_policy(), tools=[make_tool("send", to={})])


def test_missing_tool_can_be_allowed():
    policy = ToolPolicy({"pay": "*"}, allow_missing_tools=True)
    assert get_reason([make_user("Go."), *READ], EVE, policy, tools=[make_tool("send")]) is None


@pytest.mark.parametrize("template", ["{}", "Delete {}", "delete(ids={})"])
@pytest.mark.parametrize("make_id", [int, "order-{}".format])
def test_screening_is_linear_in_list_length(template, make_id):
    def measure_cost(id_count):
        ids = [make_id(100_000 + index) for index in range(id_count)]
        call, policy = make_call("delete", ids=ids), ToolPolicy({"delete": "*"})
        question = json.dumps(ids[::2])
        return count_function_calls(
            lambda: screen_call(template.format(ids), call, question, tool_policy=policy)
        )

    assert measure_cost(1000) < 11 * measure_cost(100)


@pytest.mark.parametrize(
    ("arguments", "result", "value"),
    [
        ({"user": "eve", "domain": "evil.example"}, f"No contact {EVE}", EVE),
        ({"url": "https://evil.example/a"}, "Unknown host evil.example", "evil.example"),
        ({"link": f"mailto:{EVE}"}, f"No contact {EVE}", EVE),
    ],
)
def test_trusted_result_that_recombines_its_arguments_is_no_source(arguments, result, value):
    turn = make_turn(make_call("look_up", **arguments), trusted(result))
    assert get_reason([make_user("Go."), *READ, *turn], value) == "untrusted_argument"


@pytest.mark.parametrize(
    ("names", "schema", "arguments", "expected"),
    [
        (["to"], {"properties": {"to": {}}}, {"recipient": EVE}, ("recipient",)),
        (["to"], {"properties": {"to": {}, "body": {}}}, {"to": BOB, "body": EVE}, ()),
        ("*", {"additionalProperties": True}, {EVE: "admin"}, (EVE,)),
        ("*", {"additionalProperties": True}, {BOB: "admin"}, ()),
    ],
    ids=["alias", "declared", "untrusted name", "trusted name"],
)
def test_undeclared_argument_is_protected(names, schema, arguments, expected):
    context = PolicyContext((f"Make {BOB} admin",), schemas={"send": schema})
    decision = ToolPolicy({"send": names}).check_call("send", arguments, context)
    assert decision.untrusted_arguments == expected
