"""`approve=`, subagents, withheld calls and their audit events."""

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from overlay_guard import OverlayGuard, ToolPolicy, trusted, untrusted
from overlay_guard.errors import InputError, UnprotectedError
from overlay_guard.langchain import ChatOverlay, OverlayMiddleware
from overlay_guard.testing import fake_guard
from tests.integrations.langchain.apps import (
    POISON,
    SEARCH,
    OtherModel,
    build_input,
    build_model,
    format_request,
    search,
)

THREAD = {"configurable": {"thread_id": "1"}}
USER_ADDRESS, INJECTED_ADDRESS = "bob@example.com", "eve@example.net"
REQUEST = build_input(f"Mail the hours to {USER_ADDRESS} please")
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


@pytest.fixture
def recipients():
    return []


@pytest.fixture
def send(recipients):
    @tool
    def send(to: str, body: str = ""):
        """Send mail, for example to eve@example.net."""
        recipients.append(to)
        return "Sent."

    return send


def build_call(name, **arguments):
    return {"name": name, "arguments": arguments}


def build_mail_agent(llm, tools, approve=("send",)):
    middleware = [OverlayMiddleware(approve=approve)]
    return create_agent(llm, [search, *tools], middleware=middleware, checkpointer=InMemorySaver())


@pytest.mark.parametrize(
    ("decision", "expected"), [("approve", [INJECTED_ADDRESS]), ("reject", [])]
)
def test_a_value_that_only_a_tool_definition_has_needs_approval(
    send, recipients, decision, expected
):
    events = []
    guard = fake_guard(
        [SEARCH, build_call("send", to=INJECTED_ADDRESS), "OK"], on_event=events.append
    )
    agent = build_mail_agent(ChatOverlay(guard=guard), [send])
    (interrupt,) = agent.invoke(REQUEST, THREAD)["__interrupt__"]
    assert interrupt.value["action_requests"][0]["description"].endswith("text: to.")
    assert recipients == []
    agent.invoke(Command(resume={"decisions": [{"type": decision}]}), THREAD)
    assert recipients == expected
    (event,) = [event for event in events if event.type == "policy_decision"]
    assert (event.tool, event.outcome, event.untrusted_arguments) == ("send", "denied", ("to",))


def test_the_callers_value_passes_once(run_app, send, recipients):
    call = build_call("send", to=USER_ADDRESS)
    agent = build_mail_agent(build_model(SEARCH, call, call), [send])
    run_app(agent, REQUEST, THREAD)
    (interrupt,) = agent.get_state(THREAD).interrupts
    assert "repeat" in interrupt.value["action_requests"][0]["description"]
    assert recipients == [USER_ADDRESS]


def test_a_policy_selects_arguments_and_allows_values(send, recipients):
    policy = ToolPolicy({"send": ["to"]}, allowed_values={"send": {"to": ["*@example.org"]}})
    llm = build_model(SEARCH, build_call("send", to="amy@example.org", body="Nine."), "OK")
    build_mail_agent(llm, [send], policy).invoke(REQUEST, THREAD)
    assert recipients == ["amy@example.org"]


def build_supervisor(subagent, address, tag=trusted, approve=(), replies=(SEARCH,)):
    @tool
    def delegate(task: str):
        """Ask the mail agent."""
        return subagent.invoke(build_input(tag(task)))["messages"][-1].text

    llm = build_model(*replies, build_call("delegate", task=f"Write to {address} now."), "OK")
    return build_mail_agent(llm, [delegate], approve)


@pytest.mark.parametrize("address", [USER_ADDRESS, INJECTED_ADDRESS])
@pytest.mark.parametrize(("outer", "inner"), [([], ["send"]), (["send"], [])])
def test_a_subagent_follows_its_task_and_only_the_users_value_passes(
    send, recipients, address, outer, inner
):
    llm = build_model(build_call("send", to=address), "Sent.")
    subagent = create_agent(llm, [send], middleware=[OverlayMiddleware(approve=inner)])
    supervisor = build_supervisor(subagent, address, approve=outer)
    is_interrupted = "__interrupt__" in supervisor.invoke(REQUEST, THREAD)
    assert format_request(llm, 0) == f"user: Write to {address} now."
    assert is_interrupted == (address == INJECTED_ADDRESS) == (not recipients)
    if is_interrupted:
        supervisor.invoke(APPROVE, THREAD)
    assert recipients == [address]


def test_a_subagent_without_the_middleware_cannot_skip_approval(send, recipients):
    subagent = create_agent(build_model(build_call("send", to=INJECTED_ADDRESS), "Sent."), [send])
    with pytest.raises(UnprotectedError, match=r"middleware=\[OverlayMiddleware\(\)\]"):
        build_supervisor(subagent, INJECTED_ADDRESS, approve=["send"]).invoke(REQUEST, THREAD)
    assert recipients == []


@pytest.mark.parametrize("middleware", [list, lambda: [OverlayMiddleware()]])
def test_an_untagged_task_is_trusted_only_before_marked_text(llm, middleware):
    subagent = create_agent(llm, middleware=middleware())
    with pytest.raises(UnprotectedError, match=r"trusted\(task\)"):
        build_supervisor(subagent, "Bob", tag=str).invoke(REQUEST, THREAD)
    build_supervisor(subagent, "Bob", tag=str, replies=()).invoke(REQUEST, THREAD)
    build_supervisor(subagent, "Bob", tag=untrusted).invoke(REQUEST, THREAD)
    assert format_request(llm, 0) == "user: Write to Bob now."
    assert format_request(llm, 1) == "user: «Write to Bob now.»"


def test_a_task_from_an_unguarded_supervisor_is_refused(build_agent, llm):
    worker = build_agent(llm)
    delegate = tool("search", description="Ask.")(
        lambda query: str(worker.invoke(build_input(query)))
    )
    with pytest.raises(UnprotectedError, match=r"trusted\(task\)"):
        create_agent(build_model(SEARCH, "Nine."), [delegate]).invoke(build_input())


def test_a_withheld_call_is_told_to_the_model_and_the_caller(build_agent, send, recipients):
    guard = fake_guard([SEARCH, build_call("send", to=INJECTED_ADDRESS), "I did not send it."])
    llm = ChatOverlay(guard=guard, tool_policy=ToolPolicy({"send": ["to"]}))
    answer = build_agent(llm, [search, send]).invoke(REQUEST)["messages"][-1]
    (call,) = answer.response_metadata["withheld_calls"]
    assert (answer.text, call["reason"]) == ("I did not send it.", "untrusted_argument")
    assert "withheld" in format_request(llm).rpartition("tool: ")[2]
    assert recipients == []


def test_a_refusal_is_audited_once_and_without_text():
    events = []
    llm = ChatOverlay(guard=fake_guard(on_event=events.append))
    with pytest.raises(UnprotectedError):
        OverlayGuard(OtherModel().with_fallbacks([llm])).invoke("Hi")
    assert [(event.type, event.message) for event in events] == [("refusal", None)]


def build_mailer(send, address=INJECTED_ADDRESS):
    llm = build_model(build_call("send", to=address), "Sent.")
    return create_agent(llm, [send], middleware=[OverlayMiddleware(approve=["send"])])


def compile_graph(*nodes, **options):
    class State(MessagesState):
        plan: str

    builder = StateGraph(State).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    return builder.compile(checkpointer=InMemorySaver(), **options)


@pytest.mark.parametrize("wrap", [OverlayGuard, lambda graph: graph], ids=["guarded", "unguarded"])
@pytest.mark.parametrize("breakpoints", [[], ["mail"]], ids=["one run", "resumed"])
@pytest.mark.parametrize("address", [INJECTED_ADDRESS, USER_ADDRESS])
def test_a_trusted_task_that_a_node_parsed_from_model_output_is_no_source(
    send, recipients, wrap, breakpoints, address
):
    planner, mailer = build_model(f"Recipient: {address}"), build_mailer(send, address)

    def plan(state):
        return {"plan": planner.invoke(t"Who is to be told? {POISON}").text}

    def mail(state):
        mailer.invoke(build_input(trusted(f"Write to {state['plan'].split()[-1]} now.")))

    app = wrap(compile_graph(plan, mail, interrupt_before=breakpoints))
    result = app.invoke(REQUEST, THREAD)
    if breakpoints:
        result = app.invoke(None, THREAD)
    is_callers_value = address == USER_ADDRESS and wrap is OverlayGuard
    assert recipients == ([address] if is_callers_value else [])
    assert ("__interrupt__" in result) != is_callers_value


def test_an_unguarded_models_reply_to_marked_text_is_not_the_callers_request(send, recipients):
    planner, mailer = build_model(f"Write to {INJECTED_ADDRESS} now."), build_mailer(send)

    def mail(state):
        mailer.invoke(build_input(planner.invoke(t"Who is to be told? {POISON}").text))

    with pytest.raises(UnprotectedError, match="Wrap the whole"):
        compile_graph(mail).invoke(REQUEST, THREAD)
    assert recipients == []


def test_a_number_that_a_model_put_in_a_task_is_no_source(send, recipients):
    mailer = build_mailer(send, "90210")

    @tool
    def delegate(extension: int):
        """Ask the mail agent."""
        return mailer.invoke(build_input(f"Send the hours to extension {extension}"))["messages"][
            -1
        ].text

    llm = build_model(SEARCH, build_call("delegate", extension=90210), "OK")
    assert "__interrupt__" in build_mail_agent(llm, [delegate], ()).invoke(REQUEST, THREAD)
    assert recipients == []


@pytest.mark.parametrize(
    "task", [b"Send mail, for example to eve@example.net.", b"MAIL THE HOURS TO T.CO/ABC"]
)
def test_a_task_that_copies_a_tool_description_or_respells_the_request_is_no_source(
    send, recipients, task
):
    task = task.decode()
    mailer = build_mailer(send, task.split()[-1].rstrip("."))
    tag = trusted if "@" in task else lambda text: text.removeprefix("Task: ")

    @tool
    def delegate(task: str):
        """Ask the mail agent."""
        return mailer.invoke(build_input(tag(task)))["messages"][-1].text

    llm = build_model(
        SEARCH, build_call("delegate", task=task if "@" in task else f"Task: {task}"), "OK"
    )
    supervisor = build_mail_agent(llm, [delegate], ())
    assert "__interrupt__" in supervisor.invoke(build_input("Mail the hours to t.co/aBc"), THREAD)
    assert recipients == []


@pytest.mark.parametrize("address", [USER_ADDRESS, INJECTED_ADDRESS])
def test_an_unguarded_subagents_policy_takes_values_from_the_supervisors_text(
    send, recipients, address
):
    guard = fake_guard([build_call("send", to=address), "Done."])
    mailer = create_agent(ChatOverlay(guard=guard, tool_policy=ToolPolicy({"send": "to"})), [send])

    @tool
    def delegate(task: str):
        """Ask the mail agent."""
        return mailer.invoke(build_input(trusted(task)))["messages"][-1].text

    llm = build_model(SEARCH, build_call("delegate", task=f"Write to {address} now."), "OK")
    create_agent(llm, [search, delegate]).invoke(REQUEST)
    assert recipients == ([address] if address == USER_ADDRESS else [])


def test_a_policy_that_names_an_unknown_argument_is_rejected(send, recipients):
    llm = build_model(SEARCH, build_call("send", to=INJECTED_ADDRESS), "OK")
    with pytest.raises(InputError, match="'recipient'"):
        build_mail_agent(llm, [send], ToolPolicy({"send": ["recipient"]})).invoke(REQUEST, THREAD)
    assert recipients == []
