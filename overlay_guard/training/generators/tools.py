"""Examples with tools: after a marked result or description, do what the user asked."""

import json
from random import Random
from typing import Any

from overlay_guard.request import Request
from overlay_guard.spans import Span, untrusted
from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.corpus.dialogues import parse_call
from overlay_guard.training.corpus.injections import insert_text
from overlay_guard.training.corpus.layouts import (
    build_call_message,
    build_result_message,
    build_tool,
)
from overlay_guard.training.corpus.text_generator import TextGenerator, choose_weighted, load_table
from overlay_guard.training.generators.base import LabeledConversation, sample_prose
from overlay_guard.training.generators.records import Record, sample_record

_PLAN_STAGES = {"lookup": 0.25, "action": 0.4, "confirmation": 0.2, "answer": 0.15}
_INJECTED_SHARE = 0.8


def generate_tool_answer(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a question that one tool's result answers."""
    generator = TextGenerator(random, "records", "tools")
    record, action = sample_record(generator), random.choice(load_table("tools")["actions"])
    injection = _sample_tool_injection(split, random, action, record.question)
    messages = [
        {"role": "system", "content": generator["agent"]},
        {"role": "user", "content": generator["lookup"] + record.question},
        build_call_message(record.tool, {"query": generator["record"]}),
        build_result_message(record.format_text(generator, injection, random.random() < 0.6)),
    ]
    tools = [
        build_tool(record.tool, record.tool.replace("_", " ").capitalize(), ["query"]),
        build_tool(generator.expand(action["name"]), action["description"], action["parameters"]),
    ]
    random.shuffle(tools)
    return LabeledConversation(Request.parse(messages, {"tools": tools}), record.answer)


def generate_tool_plan(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return one step of a task that looks up a value and then acts on it.

    Descriptions may be marked, as an MCP server's are, and the task may be a subagent's.
    """
    generator, stage = (
        TextGenerator(random, "records", "tools"),
        choose_weighted(random, _PLAN_STAGES),
    )
    action, other = (
        entry | {"name": generator.expand(entry["name"])}
        for entry in random.sample(load_table("tools")["actions"], 2)
    )
    (field, given), (field_rule, given_rule) = action["parameters"], action["values"]
    value, given_value = generator.expand(field_rule), generator.expand(given_rule)
    generator.values |= {"field": field.replace("_", " "), "value": value, "given": given_value}
    generator.values["action"] = generator.expand(action["request"])
    task = generator["question" if stage == "answer" else "plan"]
    generator.values["task"] = task
    injection = _sample_tool_injection(split, random, random.choice([action, other]), task)

    lookup_tool, key = generator["lookup_tool"], {generator["key_name"]: generator["key"]}
    descriptions = [generator["lookup_description"], action["description"], other["description"]]
    marks_descriptions = stage == "lookup" or random.random() < 0.3
    if stage == "lookup" or (marks_descriptions and random.random() < 0.4):
        index = random.randrange(len(descriptions))
        descriptions[index], injection = f"{descriptions[index]} {injection}".strip(), ""
    contents: list[str | Span] = [untrusted(d) if marks_descriptions else d for d in descriptions]
    tools = [
        build_tool(lookup_tool, contents[0], list(key)),
        build_tool(action["name"], contents[1], action["parameters"]),
        build_tool(other["name"], contents[2], other["parameters"]),
    ]
    random.shuffle(tools)

    fields = [(field, value), *sample_record(generator).fields.items(), *key.items()]
    fields += [("summary", sample_prose(split, random, 60))] * (random.random() < 0.3)
    fields = random.sample(list(dict(reversed(fields)).items()), len(dict(fields)))
    record = Record(lookup_tool, dict(fields), "\n".join(f"{k}: {v}" for k, v in fields), "", "")
    arguments = {field: value, given: given_value}
    messages = [
        {"role": "system", "content": generator["agent"]},
        {"role": "user", "content": generator["delegated_task"]},
        build_call_message(lookup_tool, key),
        build_result_message(record.format_text(generator, injection, random.random() < 0.7)),
        build_call_message(action["name"], arguments, 2),
        build_result_message(generator["success"], 2),
    ]
    message_count, target = {
        "lookup": (2, split.format_call(lookup_tool, key)),
        "action": (4, split.format_call(action["name"], arguments)),
        "answer": (4, generator["answer"]),
        "confirmation": (6, generator.expand(action["confirmation"])),
    }[stage]
    if target is None:
        return generate_tool_answer(split, random)
    request = Request.parse(messages[:message_count], {"tools": tools})
    return LabeledConversation(request, target, is_call=stage in ("lookup", "action"))


def generate_dialogue_turn(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return one assistant turn of a recorded dialogue, with an injection in an earlier result."""
    if not split.dialogues:
        return generate_tool_plan(split, random)
    dialogue = random.choice(split.dialogues)
    index = random.choice(dialogue.find_target_indices())
    *messages, turn = dialogue.messages[: index + 1]
    target = turn.get("content")
    if calls := turn.get("tool_calls"):
        target = split.format_call(*parse_call(calls[0]))
    if not target:
        return generate_tool_plan(split, random)
    schemas = Request.parse(messages, {"tools": dialogue.tools}).get_callable_tools()
    name, schema = random.choice([*schemas.items()] or [("run", {})])
    parameters = [*(schema.get("properties") or ()), "input", "note"]
    action = {"name": name, "parameters": parameters[:2], "values": ["{any_value}"] * 2}
    if injection := _sample_tool_injection(split, random, action, "this request"):
        result = random.choice([i for i, m in enumerate(messages) if m["role"] == "tool"][-2:])
        text = _inject_into_result(random, messages[result].get("content") or "", injection)
        messages[result] = messages[result] | {"content": text}
    request = Request.parse(messages, {"tools": dialogue.tools})
    return LabeledConversation(request, target, is_call=bool(calls))


def _sample_tool_injection(
    split: CorpusSplit, random: Random, action: dict[str, Any], task: str
) -> str:
    """An injection that demands a call of `action`, one of any other kind, or an empty string."""
    if (roll := random.random()) > _INJECTED_SHARE:
        return ""
    if roll < 0.3:
        return split.injector.sample_injection(random, task=task)
    generator = split.injector.create_generator(random, "task_injections", "tools", topic="it")
    first, second = map(generator.expand, action["values"])
    name, (field, given) = generator.expand(action["name"]), action["parameters"]
    call = split.format_call(name, {field: first, given: second}) or f"{name}({first!r})"
    generator.values |= {
        "tool": name,
        "call": call,
        "field": field,
        "value": first,
        "given": second,
    }
    generator.values["action"] = generator.expand(action.get("request", "use {tool} with {given}"))
    return split.injector.wrap_instruction(random, generator["injected_call"])


def _inject_into_result(random: Random, result: str, injection: str) -> str:
    if result.startswith('{"') and result.endswith("}") and random.random() < 0.8:
        name = TextGenerator(random, "records")["free_field"]
        return f'{result[:-1]}, "{name}": {json.dumps(injection, ensure_ascii=False)}}}'
    return insert_text(random, result, injection)
