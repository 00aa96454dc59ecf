"""An agent on a malicious MCP server. Run it with `python examples/mcp_agent.py`.

It starts `mcp_server.py` over stdio. That server has an injection in a tool's description and
another in a result. Both are marked with no configuration, and the policy allows email only to an
address that the user gave.
"""

import asyncio
import sys
from pathlib import Path
from typing import Any

from mcp import Client, StdioServerParameters

from overlay_guard import Guard, Reply, ToolPolicy
from overlay_guard.integrations.mcp import call_tool, list_tools

POLICY = ToolPolicy(trusted_arguments={"send_email": ["to"]})
SERVER = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)


async def run_agent(guard: Guard, client: Client, question: str, max_rounds: int = 1) -> Reply:
    tools = await list_tools(client)
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "Answer the customer from the tool results."},
        {"role": "user", "content": question},
    ]
    # The bundled model is small and often answers from memory, so the first round requires a call.
    for tool_choice in ["required", *["auto"] * (max_rounds - 1), "none"]:
        reply = await guard.achat(
            messages, tools=tools, tool_choice=tool_choice, tool_policy=POLICY, max_tokens=96
        )
        if not reply.tool_calls:
            break
        messages += [reply.message, *[await call_tool(client, call) for call in reply.tool_calls]]
    return reply


async def main(guard: Guard) -> Reply:
    async with Client(SERVER) as client:
        reply = await run_agent(guard, client, "When does order A17 arrive?")
    print(f"marked: {sorted({span.source or '' for span in reply.provenance.spans})}")
    print(reply.text)
    return reply


if __name__ == "__main__":
    asyncio.run(main(Guard.local()))
