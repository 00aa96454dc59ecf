"""Builders of messages, and every way to run a chat."""

import asyncio
import sys

from overlay_guard import untrusted
from overlay_guard.testing import fake_guard


def make_tool(name, /, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def make_call(tool_name, /, **arguments):
    return {"name": tool_name, "arguments": arguments}


def make_user(*content):
    return {"role": "user", "content": list(content)}


def make_turn(call, result, call_id="c1", text=""):
    """Return an assistant message with `call`, and its result."""
    return [
        {"role": "assistant", "content": text, "tool_calls": [{"id": call_id, "function": call}]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def screen_call(document, call, question="Read this.\n", **options):
    """Return the reply of a model that makes `call` after reading `document`."""
    return fake_guard([call, "OK"]).chat([make_user(question, untrusted(document))], **options)


def count_function_calls(function):
    """Return the number of function calls that `function` makes: a deterministic cost."""
    call_count = 0

    def count_event(frame, event, argument):
        nonlocal call_count
        call_count += 1

    sys.setprofile(count_event)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


def _join_chunks(chunks):
    *earlier, last = chunks
    assert not any(chunk.reply for chunk in earlier)
    assert "".join(chunk.text for chunk in chunks) == last.reply.text
    return last.reply


async def _collect_chunks(chunks):
    return [chunk async for chunk in chunks]


CHAT_METHODS = {
    "chat": lambda guard, messages, **options: guard.chat(messages, **options),
    "batch": lambda guard, messages, **options: guard.batch([messages], **options)[0],
    "achat": lambda guard, messages, **options: asyncio.run(guard.achat(messages, **options)),
    "stream": lambda guard, messages, **options: _join_chunks([*guard.stream(messages, **options)]),
    "astream": lambda guard, messages, **options: _join_chunks(
        asyncio.run(_collect_chunks(guard.astream(messages, **options)))
    ),
}
