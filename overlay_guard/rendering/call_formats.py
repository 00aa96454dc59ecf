"""The formats in which models write tool calls, and which of them a chat template uses."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class CallFormat:
    """A call is `opener`, `before_name`, the name, `after_name`, the arguments and `closer`."""

    opener: str
    before_name: str
    after_name: str
    closer: str
    separator: str = ""
    """The text between two calls."""
    tagged_arguments: bool = False
    """Each argument is a `<parameter=key>` element. Otherwise they are one JSON object."""

    def format_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        """Return the text of one call to the tool `name`."""
        if self.tagged_arguments:
            body = "".join(
                f"<parameter={key}>\n{value if isinstance(value, str) else to_json(value)}\n"
                "</parameter>\n"
                for key, value in arguments.items()
            )
        else:
            body = to_json(arguments)
        return f"{self.opener}{self.before_name}{name}{self.after_name}{body}{self.closer}"


_FORMATS = (
    # Hermes, on one line (the bundled SmolLM2 template) and on three (Qwen, Granite, SmolLM3).
    CallFormat("<tool_call>", '{"name": "', '", "arguments": ', "}</tool_call>"),
    CallFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n"),
    # Qwen3.5.
    CallFormat("<tool_call>", "\n<function=", ">\n", "</function>\n</tool_call>", "\n", True),
    # Ministral 3.
    CallFormat("[TOOL_CALLS]", "", "[ARGS]", ""),
)
_QUESTION = {"role": "user", "content": "Hi"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"k": "v"}}}
_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}


def to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialise `value` as the `tojson` filter of transformers does."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def detect_history_format(apply_template: Callable[..., str]) -> CallFormat | None:
    """Return the known format in which the template writes a past call, if it writes one."""
    messages = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
    text = _probe_template(apply_template, messages, None)
    return next((each for each in _FORMATS if each.format_call("f", {"k": "v"}) in text), None)


def detect_instructed_format(apply_template: Callable[..., str]) -> CallFormat | None:
    """Return the known JSON format of which the template's tool instructions show an example."""
    text = _probe_template(apply_template, [_QUESTION], [_TOOL])
    for call_format in _FORMATS:
        # The example has a metavariable, such as <function-name>, in place of the quoted name.
        prefix = call_format.opener + call_format.before_name.removesuffix('"')
        if call_format.before_name.endswith('"') and prefix in text and call_format.closer in text:
            return call_format
    return None


def _probe_template(apply_template: Callable[..., str], messages: Any, tools: Any) -> str:
    try:
        return apply_template(messages, tools=tools, add_generation_prompt=False)
    except Exception:  # A template is a program, and may raise anything.
        return ""
