"""Conversion between LangChain's messages, tools and options and the core's."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from string.templatelib import Template
from typing import Any, Self

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ChatMessage, ToolMessage
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool

from overlay_guard.errors import InputError, TagError
from overlay_guard.integrations.text_index import Parts, iterate_leaves, join_text
from overlay_guard.messages import mark_tool_definition, separate_text_blocks
from overlay_guard.reply import MarkedRange, Reply
from overlay_guard.spans import NX, Span, TrustedString, to_parts

ROLES = {
    "human": "user",
    "user": "user",
    "ai": "assistant",
    "assistant": "assistant",
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "function": "tool",
}
PROMPT_ROLES = ("system", "user")
"""The roles whose text the core leaves unmarked by default."""

_MCP_KEY = "overlay_guard_mcp"
_MCP_ADAPTER_MODULES = ("langchain.mcp", "langchain_mcp_adapters")
_METADATA_KEYS = {"id", "index", "annotations", "citations", "extras", "cache_control", "phase"}
_TEXT_BLOCK_KEYS = {"type", "text", "overlays", "source", "trusted"}
_CALL_BLOCKS = {"tool_call", "tool_call_chunk", "tool_use", "function_call", "invalid_tool_call"}
_REASONING_BLOCKS = {"reasoning", "thinking"}
_MEDIA_BLOCKS = ("image", "image_url", "audio", "video")
_PRINTED_SPAN = re.compile(r"[\[({].*?Span\(<[\w+-]+ source=", re.DOTALL)


@dataclass(slots=True)
class ParsedMessage:
    """A LangChain message with its role and tagged content."""

    message: BaseMessage
    role: str
    parts: Parts
    """The content with its explicit tags."""
    text: str

    @classmethod
    def parse(cls, message: BaseMessage) -> Self:
        """Parse `message`, or raise `InputError` if its role or a block is unsupported."""
        kind = message.role if isinstance(message, ChatMessage) else message.type
        role = ROLES.get(kind.removesuffix("MessageChunk").lower())
        if role is None:
            raise InputError(
                f"A message's role must be one of {', '.join(ROLES)}, got {kind!r:.40}."
            )
        skipped_types = _CALL_BLOCKS | _REASONING_BLOCKS if role == "assistant" else ()
        content = [message.content] if isinstance(message.content, str) else message.content
        convert_block = _convert_tool_block if role == "tool" else _convert_block
        items = [
            item if isinstance(item, str) else convert_block(item)
            for item in content
            if isinstance(item, str) or item.get("type") not in skipped_types
        ]
        parts = to_parts(separate_text_blocks(items) if role == "tool" else items)
        if origin := message.additional_kwargs.get("lc_source"):  # Such as a summary of history.
            parts = tuple(part.with_overlays([NX], str(origin)) for part in parts)
        return cls(message, role, parts, join_text(parts))

    @property
    def key(self) -> tuple[str, str]:
        return self.role, self.text

    def to_openai(self, parts: Parts) -> dict[str, Any]:
        """Return the OpenAI-shaped message, with `parts` as its content."""
        message = self.message
        if self.role == "tool" and _PRINTED_SPAN.match(self.text):
            raise TagError(
                "A tool returned spans inside a list or dict, and LangChain dropped their text. "
                "Return one span: join them with +."
            )
        converted: dict[str, Any] = {
            "role": self.role,
            "content": Span(parts) if parts else "",
            "name": message.name,
        }
        if isinstance(message, ToolMessage):
            converted["tool_call_id"] = message.tool_call_id
        if isinstance(message, AIMessage):
            converted["reasoning_content"] = _get_reasoning(message)
            converted["tool_calls"] = _get_past_calls(message)
        return converted


def _convert_block(block: Mapping[str, Any]) -> Mapping[str, Any]:
    if block.get("type") == "refusal":
        return {"type": "text", "text": block.get("refusal")}
    if block.get("type") == "text-plain" and isinstance(block.get("text"), str):  # An attachment.
        texts = [block[key] for key in ("title", "context", "text") if block.get(key)]
        text = "".join(f"\n{text}" for text in texts) + "\n"
        return {"type": "text", "text": text, "overlays": [NX], "source": "text-plain"}
    # LangChain accepts any JSON of the right shape as content, so JSON cannot claim trust.
    is_forged = block.get("trusted") is not False and type(block.get("text")) is not TrustedString
    return _omit_keys(block, _METADATA_KEYS | {"trusted"} if is_forged else _METADATA_KEYS)


def _convert_tool_block(block: Mapping[str, Any]) -> Mapping[str, Any] | str:
    """LangChain treats a tool's list of records as blocks if each has a `type` such as "file"."""
    with suppress(InputError):
        if (converted := _convert_block(block)).keys() <= _TEXT_BLOCK_KEYS:
            to_parts(converted)
            return converted
    is_media = block.get("type") in _MEDIA_BLOCKS or "base64" in block
    return block if is_media else f"{json.dumps(block, ensure_ascii=False, default=str)}\n"


def _omit_keys(mapping: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _get_blocks(message: BaseMessage, types: set[str]) -> list[dict[str, Any]]:
    content = message.content if isinstance(message.content, list) else []
    return [item for item in content if isinstance(item, dict) and item.get("type") in types]


def _get_reasoning(message: AIMessage) -> str:
    texts = [block.get(block["type"], "") for block in _get_blocks(message, _REASONING_BLOCKS)]
    return "".join(texts) or message.additional_kwargs.get("reasoning_content") or ""


def _get_past_calls(message: AIMessage) -> list[dict[str, Any]]:
    invalid_calls = message.invalid_tool_calls or _get_blocks(message, {"invalid_tool_call"})
    calls: list[Mapping[str, Any]] = [*message.tool_calls, *invalid_calls]
    return [
        {"id": c.get("id"), "function": {"name": c.get("name") or "", "arguments": c.get("args")}}
        for c in calls
    ]


def read_tagged_value(value: object) -> Parts | None:
    """Return the parts of a span, a template string or tagged blocks, and else `None`."""
    if isinstance(value, Span | Template):
        return to_parts(value)
    blocks: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(b, dict) and b.get("type") == "text" and "text" in b for b in blocks):
        return None
    is_tagged = any(b.get("overlays") or isinstance(b["text"], TrustedString) for b in blocks)
    return to_parts([_convert_block(block) for block in blocks]) if is_tagged else None


def is_message_like(item: object) -> bool:
    """Return whether `item` is a message, a `(role, content)` pair or a dict with both."""
    if isinstance(item, Mapping):
        role = item.get("role", item.get("type")) if "content" in item else None
    else:
        role = item[0] if isinstance(item, tuple | list) and len(item) == 2 else None
    return isinstance(item, BaseMessage) or (isinstance(role, str) and role in ROLES)


def convert_content(content: Any) -> Any:
    """Return `content` with spans and template strings as blocks, which LangChain can save."""
    if not any(isinstance(leaf, Span | Template) for leaf in iterate_leaves(content)):
        return content
    return [
        block
        for item in (content if isinstance(content, list | tuple) else [content])
        for block in (
            Span(to_parts(item)).blocks() if isinstance(item, Span | Template) else [item]
        )
    ]


def convert_spans_to_blocks(item: Any) -> Any:
    """Apply `convert_content` to a message that is a pair or a dict."""
    if isinstance(item, BaseMessage) or not is_message_like(item):
        return item
    if isinstance(item, Mapping):
        return {**item, "content": convert_content(item["content"])}
    return item[0], convert_content(item[1])


def is_mcp_tool(tool: object) -> bool:
    """Return whether one of LangChain's MCP adapters made `tool`."""
    if not isinstance(tool, BaseTool):
        return False
    module = getattr(getattr(tool, "coroutine", None), "__module__", None) or ""
    return "mcp" in (tool.metadata or {}) or module.startswith(_MCP_ADAPTER_MODULES)


def convert_tool(tool: Any) -> dict[str, Any]:
    """Return the OpenAI-shaped definition of `tool`, with a flag if an MCP server wrote it."""
    if isinstance(tool, dict) and _MCP_KEY in tool:
        return tool
    definition = convert_to_openai_tool(tool)
    return definition | {_MCP_KEY: True} if is_mcp_tool(tool) else definition


def to_options(arguments: Mapping[str, Any], mcp_tool_names: set[str]) -> dict[str, Any]:
    """Convert call arguments, which may have been bound to another provider's model."""
    options = _omit_keys(arguments, {"stream", "strict", "parallel_tool_calls"})
    tools = []
    for definition in map(convert_tool, arguments.get("tools") or ()):
        name = definition.get("function", {}).get("name")
        is_mcp = _MCP_KEY in definition or name in mcp_tool_names
        tools.append(mark_tool_definition(definition, f"mcp:{name}") if is_mcp else definition)
    options["tools"] = tools or None
    options["tool_choice"] = _convert_tool_choice(arguments.get("tool_choice"))
    if isinstance(schema := arguments.get("response_format"), type):
        options["response_format"] = build_response_format(schema)
    return options


def _convert_tool_choice(choice: object) -> object:
    if isinstance(choice, Mapping) and choice.get("type") in ("tool", "any", "auto", "none"):
        choice = choice.get("name") or choice.get("type")  # Anthropic's shape.
    if choice is True or choice == "any":
        return "required"
    if isinstance(choice, str) and choice not in ("auto", "none", "required"):
        return {"type": "function", "function": {"name": choice}}
    return choice or None


def build_response_format(schema: dict[str, Any] | type) -> dict[str, Any]:
    converted = convert_to_json_schema(schema)
    name = converted.get("title", "answer")
    return {"type": "json_schema", "json_schema": {"name": name, "schema": converted}}


def build_last_chunk(reply: Reply, text: str, arguments: Mapping[str, Any]) -> AIMessageChunk:
    """Return `text` with everything about `reply` that is known only at its end."""
    calls = reply.tool_calls[: 1 if arguments.get("parallel_tool_calls") is False else None]
    additional_kwargs = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    if arguments.get("response_format") and not calls:
        with suppress(ValueError):  # ChatOpenAI's structured-output parser reads this key.
            additional_kwargs["parsed"] = json.loads(reply.text)
    provenance, usage = reply.provenance, reply.usage
    metadata: dict[str, Any] = {
        "model_name": provenance.adapter,
        "finish_reason": reply.finish_reason,
        "provenance": {
            "adapter": provenance.adapter,
            "marked_tokens": provenance.marked_tokens,
            "spans": [_convert_range(span) for span in provenance.spans],
        },
        "marked_arguments": {call.id: list(call.marked_arguments) for call in calls},
        "withheld_calls": [
            {"name": c.name, "args": c.arguments, "id": c.id, "reason": c.withheld_reason}
            for c in reply.withheld_calls
        ],
    }
    if reply.logprobs is not None:
        metadata["logprobs"] = {"content": [_convert_logprob(asdict(t)) for t in reply.logprobs]}
    return AIMessageChunk(
        content=text,
        chunk_position="last",
        additional_kwargs=additional_kwargs,
        tool_call_chunks=[
            tool_call_chunk(name=call.name, args=json.dumps(call.arguments), id=call.id, index=i)
            for i, call in enumerate(calls)
        ],
        usage_metadata=UsageMetadata(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            input_token_details={"cache_read": usage.cached_tokens},
        ),
        response_metadata=metadata,
    )


def _convert_range(span: MarkedRange) -> dict[str, Any]:
    return {
        "source": span.source,
        "overlays": list(span.overlays),
        "start": span.start,
        "end": span.end,
        "injection_score": span.injection_score,
        "injection_range": span.injection_range and list(span.injection_range),
    }


def _convert_logprob(token: dict[str, Any]) -> dict[str, Any]:
    return {
        "token": token["token"],
        "logprob": token["logprob"],
        "bytes": list(token["token_bytes"]),
        "top_logprobs": [_convert_logprob(item) for item in token["top_logprobs"]],
    }
