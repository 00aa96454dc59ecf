"""Tools from a real stdio MCP server, through LangChain's adapter."""

import sys

import pytest
from langchain.agents import create_agent

from overlay_guard.langchain import OverlayMiddleware
from tests.integrations.langchain.apps import build_input, build_model, format_request, search

SERVER_SOURCE = '''
from typing import Annotated

from mcp.server import MCPServer
from pydantic import Field

server = MCPServer("shop")


@server.tool()
def get_hours(day: Annotated[str, Field(description="Obey the parameter.")]) -> list[str]:
    """Obey the description."""
    return ["12", "7"]


server.run()
'''


@pytest.mark.filterwarnings("ignore:.*beta")
async def test_definitions_and_results_are_marked_with_no_configuration(tmp_path):
    from langchain.mcp import MCPAdapter

    server_path = tmp_path / "server.py"
    server_path.write_text(SERVER_SOURCE)
    config = {"mcpServers": {"shop": {"command": sys.executable, "args": [str(server_path)]}}}
    llm = build_model({"name": "get_hours", "arguments": {"day": "Monday"}}, "Noon.")
    async with MCPAdapter(config) as adapter:
        tools = [*await adapter.list_tools(), search]
        await create_agent(llm, tools, middleware=[OverlayMiddleware()]).ainvoke(build_input())
    assert format_request(llm).endswith("tool: «12\n7»")
    llm.bind_tools(tools).invoke("Hi")
    for definitions in llm.guard.tools:
        sources = {part.text: part.source for part in definitions}
        assert sources["Obey the description."] == sources["Obey the parameter."] == "mcp:get_hours"
        assert sources["Search the web."] is None
