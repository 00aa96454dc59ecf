import json

from overlay_guard import untrusted
from overlay_guard.testing import fake_guard


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": f"Run {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(tool_name, /, **arguments):
    return {"name": tool_name, "arguments": arguments}


def user(*content):
    return {"role": "user", "content": list(content)}


def turn(tool_call, result, call_id="c1", text=""):
    """An earlier call and its result."""
    function = {"name": tool_call["name"], "arguments": json.dumps(tool_call["arguments"])}
    return [
        {
            "role": "assistant",
            "content": text,
            "tool_calls": [{"id": call_id, "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def reply_to(document, tool_call, question="Read this.\n", **options):
    return fake_guard([tool_call]).chat([user(question, untrusted(document))], **options)
