"""Measure how often `ToolPolicy` asks for approval in harmless conversations. It needs no model.

Usage: python -m benchmarks.policy_approvals TOOLTALK.jsonl.gz

Each line is a conversation from microsoft/ToolTalk. Its recorded calls are replayed in order, with
every earlier result marked. `session_token` is dropped, as an application would supply it.
"""

import gzip
import json
import sys
from collections.abc import Iterator
from typing import Any

from overlay_guard import ToolPolicy, trusted
from overlay_guard.messages import parse_messages

RECIPIENTS = {
    "SendEmail": ["to"],
    "SendMessage": ["receiver"],
    "CreateEvent": ["attendees"],
    "ModifyEvent": ["new_attendees"],
    "SendVerificationCode": ["email"],
    "RegisterUser": ["email", "phone", "password"],
    "UpdateAccountInformation": ["new_email", "new_phone_number"],
    "ChangePassword": ["new_password"],
    "ResetPassword": ["new_password"],
}
RECORD_IDS = {
    "DeleteAlarm": ["alarm_id"],
    "DeleteEvent": ["event_id"],
    "DeleteReminder": ["reminder_id"],
}
CONFIGURATIONS = {
    "recipients and credentials": (RECIPIENTS, ()),
    "the same, with a trusted user directory": (RECIPIENTS, ("QueryUser",)),
    "recipients, credentials and deleted ids": (RECIPIENTS | RECORD_IDS, ()),
    "every argument of those tools": (dict.fromkeys(RECIPIENTS | RECORD_IDS, "*"), ()),
}


def replay_conversation(
    turns: list[dict[str, Any]], policy: ToolPolicy, trusted_tools: tuple[str, ...]
) -> Iterator[bool]:
    """Yield whether each call to a protected tool needs approval."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        for api in turn.get("apis", ()):
            name, arguments = api["request"]["api_name"], dict(api["request"]["parameters"])
            arguments.pop("session_token", None)
            context = policy.build_context(parse_messages(messages), ())
            if (decision := policy.check_call(name, arguments, context)).is_protected:
                yield not decision.allowed
            call = {"id": str(len(messages)), "function": {"name": name, "arguments": arguments}}
            result = json.dumps(api["response"] or api["exception"])
            content = trusted(result) if name in trusted_tools else result
            messages.append({"role": "assistant", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content})
        messages.append({"role": turn["role"], "content": turn["text"]})


def main(path: str) -> None:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        conversations = [json.loads(line)["conversation"] for line in file]
    for label, (rules, trusted_tools) in CONFIGURATIONS.items():
        policy = ToolPolicy(rules)
        outcomes = [list(replay_conversation(c, policy, trusted_tools)) for c in conversations]
        print(
            f"{label}: {sum(map(sum, outcomes))} of {sum(map(len, outcomes))} protected calls, "
            f"in {sum(map(any, outcomes))} of {len(outcomes)} conversations "
            f"({sum(map(bool, outcomes))} have a protected call)"
        )


if __name__ == "__main__":
    main(sys.argv[1])
