"""Replies in OpenAI's chat completion format: the server's writer and the client's parser."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from overlay_guard.errors import OverlayGuardError, ServerError
from overlay_guard.protocol import responses
from overlay_guard.protocol.responses import (
    StreamEvent,
    read_error,
    read_logprob,
    write_logprob,
    write_screening_fields,
)
from overlay_guard.reply import Chunk, Provenance, Reply, ToolCall

_DONE = "[DONE]"


class ChatCompletionWriter:
    """The `ResponseWriter` of `/v1/chat/completions`.

    Clients send a reply's message back in the next request, so `provenance` and `withheld_calls`
    are outside the message.

    Args:
        request_id: The suffix of the completion's id.
        model: The model name to report.
        choice_count: The request's `n`.
        include_usage: Whether a stream ends with a usage chunk.
    """

    def __init__(self, request_id: str, model: str, choice_count: int, include_usage: bool) -> None:
        self._header = {"id": f"chatcmpl-{request_id}", "created": int(time.time()), "model": model}
        self._choice_count, self._include_usage = choice_count, include_usage

    def write_response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        choices = [
            {
                "index": index,
                "message": {
                    "role": "assistant",
                    "content": None if reply.tool_calls and not reply.text else reply.text,
                    "refusal": None,
                    **_write_non_text_fields(reply),
                },
                "finish_reason": reply.finish_reason,
                "logprobs": _write_logprobs(reply),
            }
            for index, reply in enumerate(replies)
        ]
        return self._header | {
            "object": "chat.completion",
            "choices": choices,
            "usage": _write_usage(replies),
            **_write_extensions(replies),
        }

    def write_start(self, provenance: Provenance) -> Iterator[StreamEvent]:
        for index in range(self._choice_count):
            event = self._build_event(index, {"role": "assistant", "content": ""})
            yield event | ({} if index else {"provenance": asdict(provenance)})

    def write_chunk(self, chunk: Chunk, choice_index: int) -> Iterator[StreamEvent]:
        if chunk.text:
            yield self._build_event(choice_index, {"content": chunk.text})
        if reply := chunk.reply:
            delta, logprobs = _write_non_text_fields(reply), _write_logprobs(reply)
            for index, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = index
            if delta or logprobs:
                yield self._build_event(choice_index, delta, logprobs=logprobs)
            event = self._build_event(choice_index, {}, finish_reason=reply.finish_reason)
            yield event | _write_extensions([reply])

    def write_end(self, replies: Sequence[Reply]) -> Iterator[StreamEvent]:
        if self._include_usage:
            yield self._build_event(0, {}) | {"choices": [], "usage": _write_usage(replies)}
        yield _DONE

    def write_failure(self, error_body: dict[str, Any]) -> StreamEvent:
        return error_body

    def _build_event(self, index: int, delta: dict[str, Any], **fields: Any) -> dict[str, Any]:
        choice = {"index": index, "delta": delta, "finish_reason": None, "logprobs": None} | fields
        return self._header | {"object": "chat.completion.chunk", "choices": [choice]}


class ChatStreamParser:
    """Parses a single-choice stream written by `ChatCompletionWriter`.

    Args:
        verify_provenance: Called before any text is returned, with None if there is no provenance.
        check_timeout: Called at each heartbeat with a lower bound on the seconds since the last
            event. It counts heartbeats, so time that the caller spends between reads is excluded.
    """

    def __init__(
        self,
        verify_provenance: Callable[[Provenance | None], None],
        check_timeout: Callable[[float], None],
    ) -> None:
        self._verify_provenance, self._check_timeout = verify_provenance, check_timeout
        self._heartbeat_count = 0
        self._texts: list[str] = []
        self._reply_fields: dict[str, Any] = {}
        self._is_done = False

    def parse_line(self, line: str) -> Chunk:
        """Return the text, possibly empty, that one line of the stream adds to the reply.

        Raises:
            OverlayGuardError: If the line is malformed, reports an error or fails a callback.
        """
        data = line.removeprefix("data:").strip() if line.startswith("data:") else ""
        if line == f": {responses.HEARTBEAT_COMMENT}":
            self._heartbeat_count += 1
            self._check_timeout(self._heartbeat_count * responses.HEARTBEAT_SECONDS)
        elif data:
            self._heartbeat_count = -1  # Heartbeats are periodic: the next may follow immediately.
        self._is_done |= data == _DONE
        try:
            return Chunk(self._parse_event(json.loads(data)) if data and not self._is_done else "")
        except OverlayGuardError:
            raise
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise _build_incomplete_error() from None

    def build_final_chunk(self) -> Chunk:
        """Return the chunk that contains the reply, after the stream has ended.

        Raises:
            ServerError: If the stream was truncated or malformed.
        """
        if not self._is_done:
            raise _build_incomplete_error()
        fields = self._reply_fields | {"text": "".join(self._texts)}
        try:
            return Chunk("", _get_type_adapter(Reply).validate_python(fields))
        except ValueError:
            raise _build_incomplete_error() from None

    def _parse_event(self, event: dict[str, Any]) -> str:
        fields = self._reply_fields
        if "error" in event:
            raise read_error(event)
        if provenance := event.get("provenance"):
            fields["provenance"] = _get_type_adapter(Provenance).validate_python(provenance)
            self._verify_provenance(fields["provenance"])
        elif "provenance" not in fields:
            self._verify_provenance(None)
        if usage := event.get("usage"):
            fields["usage"] = usage | (usage.get("prompt_tokens_details") or {})
        if withheld_calls := event.get("withheld_calls"):
            fields["withheld_calls"] = [*map(_read_call, withheld_calls)]
        if not event["choices"]:
            return ""
        choice = event["choices"][0]
        delta = choice["delta"]
        if finish_reason := choice.get("finish_reason"):
            fields["finish_reason"] = finish_reason
        if logprobs := choice.get("logprobs"):
            fields.setdefault("logprobs", []).extend(map(read_logprob, logprobs["content"]))
        if reasoning := delta.get("reasoning_content"):
            fields["reasoning"] = fields.get("reasoning", "") + reasoning
        if calls := delta.get("tool_calls"):
            fields.setdefault("tool_calls", []).extend(map(_read_call, calls))
        text: str = _get_type_adapter(str).validate_python(delta.get("content") or "")
        self._texts.append(text)
        return text


def write_call(call: ToolCall) -> dict[str, Any]:
    """Return `call` in the chat completion format, with its screening results."""
    return call.as_openai() | write_screening_fields(call)


@cache
def _get_type_adapter(value_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(value_type)


def _build_incomplete_error() -> ServerError:
    return ServerError(
        "The server's stream was truncated or malformed, so the reply is incomplete. "
        "Retry the request."
    )


def _write_non_text_fields(reply: Reply) -> dict[str, Any]:
    fields = {
        "reasoning_content": reply.reasoning,
        "tool_calls": [*map(write_call, reply.tool_calls)],
    }
    return {key: value for key, value in fields.items() if value}


def _write_logprobs(reply: Reply) -> dict[str, Any] | None:
    if reply.logprobs is None:
        return None
    return {"content": [*map(write_logprob, reply.logprobs)], "refusal": None}


def _write_extensions(replies: Sequence[Reply]) -> dict[str, Any]:
    return {
        "provenance": asdict(replies[0].provenance),
        "withheld_calls": [write_call(call) for reply in replies for call in reply.withheld_calls],
    }


def _read_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"name": function["name"], "arguments": json.loads(function["arguments"])}


def _write_usage(replies: Sequence[Reply]) -> dict[str, Any]:
    """Count the prompt once and the completions of all choices, as OpenAI does."""
    prompt_tokens = replies[0].usage.prompt_tokens
    completion_tokens = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": replies[0].usage.cached_tokens},
    }
