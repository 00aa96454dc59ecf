"""OpenAI's Responses API, without stored state, as a conversion to and from chat completions."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import count
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from overlay_guard.errors import InputError
from overlay_guard.protocol.chat_completions import write_call
from overlay_guard.protocol.requests import ChatBody, RequestBody
from overlay_guard.protocol.responses import StreamEvent, write_logprob, write_screening_fields
from overlay_guard.reply import Chunk, Provenance, Reply

_TEXT_PART_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text")
_ITEM_METADATA_KEYS = ("type", "id", "status", "phase")


class _TextOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    format: dict[str, Any] | None = None
    verbosity: Literal["medium"] | None = None


class _ReasoningOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    effort: str | None = None
    # Reasoning is returned in full, so no summary is generated.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto"] | None = None


class ResponsesBody(RequestBody):
    """OpenAI's Responses API request. `input` must contain the whole conversation."""

    unsupported_parameters = RequestBody.unsupported_parameters | {
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        **dict.fromkeys(["conversation", "max_tool_calls", "previous_response_id", "prompt"], ()),
    }

    input: str | list[dict[str, Any]]
    instructions: str | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    text: _TextOptions | None = None
    reasoning: _ReasoningOptions | None = None
    include: list[str] | None = None

    def to_chat_body(self) -> ChatBody:
        """Convert to the equivalent chat completion request.

        Raises:
            InputError: If an input item or a tool has an unsupported type.
        """
        items = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        shared_fields = {name: getattr(self, name) for name in RequestBody.model_fields}
        return ChatBody.read(
            shared_fields
            | {
                "messages": system + _convert_items(items),
                "tools": [_convert_tool(tool) for tool in self.tools or ()],
                "tool_choice": _convert_tool_choice(self.tool_choice),
                "response_format": _convert_format(self.text.format if self.text else None),
                "max_tokens": self.max_output_tokens,
                "reasoning_effort": self.reasoning.effort if self.reasoning else None,
                "logprobs": True if has_logprobs else None,
            }
        )


def _convert_items(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert input items to messages. Adjacent items of one model turn become one message."""
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        message = _convert_item(item, index)
        previous = messages[-1] if messages else {}
        is_same_turn = message.get("role") == previous.get("role") == "assistant"
        if is_same_turn and not message.keys() & previous.keys() & {"content", "reasoning_content"}:
            calls = previous.setdefault("tool_calls", [])
            calls += message.pop("tool_calls", ())
            previous |= message
        else:
            messages.append(message)
    return messages


def _convert_item(item: dict[str, Any], index: int) -> dict[str, Any]:
    # Unrecognised keys are kept, so that `parse_messages` rejects a misplaced provenance key.
    fields = {key: value for key, value in item.items() if key not in _ITEM_METADATA_KEYS}
    if fields.pop("tool_calls", None):
        raise InputError(f"input[{index}] has tool_calls. Send each as a function_call item.")
    match item.get("type") or "message":
        case "message":
            return fields | {"content": _convert_content(item.get("content"))}
        case "function_call":
            function = {key: fields.pop(key, None) for key in ("name", "arguments")}
            call = {"id": fields.pop("call_id", None), "type": "function", "function": function}
            return fields | {"role": "assistant", "tool_calls": [call]}
        case "function_call_output":
            call_id, output = fields.pop("call_id", None), fields.pop("output", None)
            content = _convert_content(output)
            return fields | {"role": "tool", "tool_call_id": call_id, "content": content}
        case "reasoning":
            content, summary = fields.pop("content", None), fields.pop("summary", None)
            reasoning = _convert_content(content or summary)
            return fields | {"role": "assistant", "reasoning_content": reasoning}
        case item_type:
            raise InputError(
                f"input[{index}] has the unsupported type {item_type!r:.80}. This server stores no "
                "items: send each message, function_call, function_call_output or reasoning item."
            )


def _convert_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return [
        part | {"type": "text"}
        if isinstance(part, dict) and part.get("type") in _TEXT_PART_TYPES
        else part
        for part in content
    ]


def _convert_tool(tool: object) -> dict[str, Any]:
    tool_type = tool.get("type") if isinstance(tool, dict) else None
    if not isinstance(tool, dict) or tool_type != "function":
        raise InputError(f"A tool has the unsupported type {tool_type!r:.80}. Use 'function'.")
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": "function", "function": function}


def _convert_tool_choice(choice: object) -> object:
    is_named_tool = isinstance(choice, dict) and choice.get("type") == "function"
    return _convert_tool(choice) if is_named_tool else choice


def _convert_format(text_format: dict[str, Any] | None) -> dict[str, Any] | None:
    match text_format:
        case {"type": "json_schema", **json_schema}:
            return {"type": "json_schema", "json_schema": json_schema}
    return text_format


class ResponsesWriter:
    """The `ResponseWriter` of `/v1/responses`.

    Args:
        request_id: The suffix of the response's id and of its items' ids.
        model: The model name to report.
        body: The request, whose settings the response repeats.
    """

    def __init__(self, request_id: str, model: str, body: ResponsesBody) -> None:
        self._request_id = request_id
        self._header = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "temperature": body.temperature or 0,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "top_p": 1 if body.top_p is None else body.top_p,
        }
        self._sequence_numbers = count()
        self._sends_stream, self._is_message_started = bool(body.stream), False

    def write_response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        (reply,) = replies
        usage = reply.usage
        is_truncated = reply.finish_reason == "length"
        return self._header | {
            "status": "incomplete" if is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": self._build_items(reply),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": usage.total_tokens,
            },
            "provenance": asdict(reply.provenance),
            "withheld_calls": [*map(write_call, reply.withheld_calls)],
        }

    def write_start(self, provenance: Provenance) -> Iterator[StreamEvent]:
        fields = {"status": "in_progress", "output": [], "provenance": asdict(provenance)}
        yield self._build_event("created", response=self._header | fields)
        yield self._build_event("in_progress", response=self._header | fields)

    def write_chunk(self, chunk: Chunk, choice_index: int) -> Iterator[StreamEvent]:
        if chunk.text:
            yield from self._start_message()
            yield self._build_text_event("output_text.delta", delta=chunk.text, logprobs=[])

    def write_end(self, replies: Sequence[Reply]) -> Iterator[StreamEvent]:
        response = self.write_response(replies)
        for index, item in enumerate(response["output"]):
            if item["type"] == "message":
                (part,) = item["content"]
                yield from self._start_message()
                yield self._build_text_event(
                    "output_text.done", text=part["text"], logprobs=part["logprobs"]
                )
                yield self._build_text_event("content_part.done", part=part)
            else:
                yield from self._write_complete_item(item, index)
            yield self._build_event("output_item.done", output_index=index, item=item)
        yield self._build_event(response["status"], response=response)

    def write_failure(self, error_body: dict[str, Any]) -> StreamEvent:
        # The event type has flat fields, and the openai client raises only on the nested `error`.
        fields: dict[str, Any] = error_body["error"] | error_body
        return fields | {"type": "error", "sequence_number": next(self._sequence_numbers)}

    def _build_items(self, reply: Reply) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            item_id = f"rs_{self._request_id}"
            items.append({"type": "reasoning", "id": item_id, "summary": [], "content": content})
        if reply.text or not reply.tool_calls:
            status = "incomplete" if reply.finish_reason == "length" else "completed"
            part = _build_text_part(reply.text, [*map(write_logprob, reply.logprobs or ())])
            # In a stream the text is sent first, because reasoning is available only at the end.
            index = 0 if self._sends_stream else len(items)
            items.insert(index, self._build_message(status, [part]))
        for index, call in enumerate(reply.tool_calls):
            items.append(
                {
                    "type": "function_call",
                    "id": f"fc_{self._request_id}_{index}",
                    "call_id": call.id,
                    "status": "completed",
                    **call.as_openai()["function"],
                    **write_screening_fields(call),
                }
            )
        return items

    def _build_message(self, status: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        fields = {"type": "message", "id": f"msg_{self._request_id}", "role": "assistant"}
        return fields | {"status": status, "content": content}

    def _start_message(self) -> Iterator[StreamEvent]:
        if not self._is_message_started:
            self._is_message_started = True
            message = self._build_message("in_progress", [])
            yield self._build_event("output_item.added", output_index=0, item=message)
            yield self._build_text_event("content_part.added", part=_build_text_part("", []))

    def _write_complete_item(self, item: dict[str, Any], index: int) -> Iterator[StreamEvent]:
        """Yield the events of a reasoning or function_call item, with a single delta."""
        location: dict[str, Any] = {"item_id": item["id"], "output_index": index}
        empty_item: dict[str, Any]
        if item["type"] == "reasoning":
            event_prefix, field_name, text = "reasoning_text", "text", item["content"][0]["text"]
            empty_item = item | {"content": []}
            location["content_index"] = 0
        else:
            event_prefix, field_name, text = (
                "function_call_arguments",
                "arguments",
                item["arguments"],
            )
            empty_item = item | {"arguments": "", "status": "in_progress"}
        yield self._build_event("output_item.added", output_index=index, item=empty_item)
        yield self._build_event(f"{event_prefix}.delta", delta=text, **location)
        yield self._build_event(f"{event_prefix}.done", **{field_name: text}, **location)

    def _build_text_event(self, event_type: str, **fields: Any) -> dict[str, Any]:
        item_id = f"msg_{self._request_id}"
        return self._build_event(
            event_type, item_id=item_id, output_index=0, content_index=0, **fields
        )

    def _build_event(self, event_type: str, **fields: Any) -> dict[str, Any]:
        sequence_number = next(self._sequence_numbers)
        return {"type": f"response.{event_type}", "sequence_number": sequence_number, **fields}


def _build_text_part(text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
