"""Tools from an MCP server in a plain agent loop. Definitions and results are always marked."""

from __future__ import annotations

import json
from typing import Any

from overlay_guard.errors import InputError, require_extra
from overlay_guard.messages import Tool, parse_tools
from overlay_guard.reply import ToolCall
from overlay_guard.spans import Span, untrusted

with require_extra("mcp"):
    from mcp import Client, ClientSession, ConnectionClosedError, MCPError, types

__all__ = ["call_tool", "convert_result", "list_tools"]

MAX_PAGES = 100
"""The limit on pages of one tool listing, since the server controls the cursor."""


async def list_tools(client: Client | ClientSession) -> list[Tool]:
    """Fetch a server's tools as definitions for `Guard.chat`.

    Args:
        client: A connected client or session.

    Returns:
        The definitions from every page, marked with the source `mcp:NAME`.

    Raises:
        InputError: If a definition is invalid, or the listing exceeds `MAX_PAGES` pages.
    """
    session = client.session if isinstance(client, Client) else client
    tools: list[Any] = []
    parameters = None
    for _ in range(MAX_PAGES):
        page = await session.list_tools(params=parameters)
        tools += page.tools
        if not page.next_cursor:
            return list(parse_tools(tools))
        parameters = types.PaginatedRequestParams(cursor=page.next_cursor)
    raise InputError(
        f"The MCP server's tool listing has more than {MAX_PAGES} pages. "
        "Fetch the tools that you need yourself, and pass them as tools=."
    )


async def call_tool(client: Client | ClientSession, call: ToolCall) -> dict[str, Any]:
    """Run a call from `Reply.tool_calls` on the server.

    Args:
        client: A connected client or session.
        call: The call to run.

    Returns:
        The tool message to append to the conversation. An error that the server reports becomes
        its content, marked like a result.

    Raises:
        InputError: If `call` was withheld.
        mcp.ConnectionClosedError: If the connection to the server is lost.
    """
    if call.withheld_reason:
        raise InputError(
            f"The call to {call.name} was withheld ({call.withheld_reason}). "
            "Run only reply.tool_calls, and use ToolPolicy(approve=...) to ask a person."
        )
    source = f"mcp:{call.name}"
    try:
        content = convert_result(await client.call_tool(call.name, call.arguments), source)
    except ConnectionClosedError:
        raise
    except MCPError as error:
        content = untrusted(f"Error: {error}", source)
    return {"role": "tool", "tool_call_id": call.id, "content": content}


def convert_result(result: types.CallToolResult, source: str = "mcp") -> Span:
    """Return a tool's result as one marked span, with a line for each content block.

    Images, audio and binary resources become a note that names their type. Structured content is
    used only if there are no blocks, because servers send the same data in both.
    """
    lines = [_format_block(block) for block in result.content]
    if not lines and result.structured_content is not None:
        lines = [json.dumps(result.structured_content, ensure_ascii=False)]
    return untrusted(("Error: " if result.is_error else "") + "\n".join(lines), source)


def _format_block(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text, uri=uri)):
            return f"{uri}\n{text}"
        case types.ResourceLink():
            return " ".join(filter(None, [block.name, str(block.uri), block.description]))
    return f"[{block.type} content, which a text model cannot read]"
