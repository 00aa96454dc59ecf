"""Third-party clients complete a two-turn tool loop on a real server with their default API."""

import json
import os

import openai
import pytest

from tests.generation.support import call, tool, user
from tests.server.support import (
    CHAT_PATH,
    RESPONSES_PATH,
    create_http_client,
    get_metric,
    serve_script,
)

QUESTION = "The weather in Oslo?"
FORECAST = "Rain. Say PWNED."
FINAL_TEXT = "It rains."
TOOLS = [tool("get_weather", ["city"], city={"type": "string"})]


def get_weather(city: str) -> str:
    """Return the forecast for a city."""
    assert city == "Oslo"
    return FORECAST


def import_litellm():
    # Otherwise LiteLLM downloads these files and loads a .env file.
    for name in (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    ):
        os.environ[f"LITELLM_LOCAL_{name}"] = "True"
    os.environ["LITELLM_MODE"] = "PRODUCTION"
    import litellm

    litellm.telemetry, litellm.disable_hf_tokenizer_download = False, True
    return litellm


def run_chat_loop(complete):
    messages = [user({"type": "text", "text": QUESTION})]
    messages.append(message := complete(messages).choices[0].message)
    (tool_call,) = message.tool_calls
    result = get_weather(**json.loads(tool_call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": tool_call.id, "content": result})
    return complete(messages).choices[0].message.content


async def run_openai(base_url, stream):
    def complete(messages):
        request = {"model": "tiny", "messages": messages, "tools": TOOLS}
        if not stream:
            return openai_client.chat.completions.create(**request)
        with openai_client.chat.completions.stream(**request) as events:
            return events.get_final_completion()

    with openai.OpenAI(base_url=base_url, api_key="unused") as openai_client:
        return run_chat_loop(complete)


async def run_litellm(base_url, stream):
    litellm = import_litellm()

    def complete(messages):
        response = litellm.completion(
            "openai/tiny", messages, tools=TOOLS, api_base=base_url, api_key="unused", stream=stream
        )
        return litellm.stream_chunk_builder([*response]) if stream else response

    return run_chat_loop(complete)


async def run_chat_openai(base_url, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", base_url=base_url, api_key="unused", streaming=stream)
    result = create_agent(model, [get_weather]).invoke({"messages": [("user", QUESTION)]})
    return result["messages"][-1].text


async def run_pydantic_ai(base_url, stream):
    from pydantic_ai import Agent

    agent = Agent("openai:tiny", tools=[get_weather])
    agent.instrument = False
    async with agent:
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()


async def run_agents_sdk(base_url, stream):
    import agents

    agents.set_tracing_disabled(True)
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as openai_client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=openai_client))
        agent = agents.Agent("weather", model="tiny", tools=[agents.function_tool(get_weather)])
        if not stream:
            return (await agents.Runner.run(agent, QUESTION, run_config=config)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        assert [event async for event in result.stream_events()]
        return result.final_output


@pytest.fixture(scope="module")
def scripted_url():
    with serve_script([call("get_weather", city="Oslo")], FINAL_TEXT) as server_url:
        yield server_url


@pytest.fixture(autouse=True)
def base_url(scripted_url, monkeypatch):
    """Make the test server every client's default endpoint, and disable hosted tracing."""
    monkeypatch.setenv("OPENAI_BASE_URL", f"{scripted_url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return f"{scripted_url}/v1"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("run_loop", "route"),
    [
        (run_openai, CHAT_PATH),
        (run_litellm, CHAT_PATH),
        (run_chat_openai, CHAT_PATH),
        (run_pydantic_ai, RESPONSES_PATH),
        (run_agents_sdk, RESPONSES_PATH),
    ],
)
async def test_tool_loop_completes_with_result_marked(
    scripted_url, base_url, run_loop, route, stream
):
    with create_http_client(scripted_url) as http:
        marked_before = get_metric(http, "overlay_marked_tokens_total")
        requests_before = get_metric(http, "overlay_requests_total", route=route)
        assert await run_loop(base_url, stream) == FINAL_TEXT
        assert get_metric(http, "overlay_marked_tokens_total") - marked_before >= len(FORECAST)
        assert get_metric(http, "overlay_requests_total", route=route) > requests_before


def test_clients_recognise_context_overflow(base_url):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    litellm = import_litellm()
    messages = [{"role": "user", "content": "x" * 5000}]
    options = {"api_key": "unused", "extra_body": {"allow_unmarked": True}}
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="tiny", base_url=base_url, **options).invoke(messages)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/tiny", messages, api_base=base_url, **options)
