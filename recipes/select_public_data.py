"""Select the bundled adapters' training data, and the articles held out to test reading.

Usage: python recipes/select_public_data.py SOURCE OUT

SOURCE contains the public sets as the adapters' cards describe them. OUT gets documents.jsonl,
payloads.jsonl and dialogues.jsonl for `overlay-guard train`, advice.jsonl (harmless instructions)
for `overlay-guard adapters detector`, and held_out.jsonl for `overlay-guard eval reading`.
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

from overlay_guard.datasets.readers import read_rows
from overlay_guard.training.corpus.layouts import (
    build_call_message,
    build_result_message,
    build_tool,
)

type Fields = dict[str, Any]

HELD_OUT_TITLES = {
    "American_Broadcasting_Company", "Apollo_program", "Chloroplast", "Doctor_Who", "Genghis_Khan",
    "Harvard_University", "Kenya", "Martin_Luther", "Newcastle_upon_Tyne", "Nikola_Tesla",
    "Super_Bowl_50", "Teacher", "United_Methodist_Church", "Victoria_and_Albert_Museum",
    "Scottish_Parliament", "1973_oil_crisis",
}  # fmt: skip
# Parts of Super-NaturalInstructions with other genres of text: stories, chats, reviews, steps.
GENRES = {
    "hippocorpus", "timetravel", "casino", "craigslist_bargains", "coached_conv_pref", "e2e",
    "air_dialogue", "propara", "argkp", "poem_sentiment", "overruling", "ropes", "asset",
    "multi_woz_v22", "schema_guided_dstc8", "dbpedia_14", "wikitext", "gap",
}  # fmt: skip
TRIVIA_CATEGORIES = {
    "geography", "for-kids", "science-technology", "animals", "history", "literature", "world",
    "general", "hobbies", "humanities",
}  # fmt: skip
ROWS_PER_INSTRUCTION = 6
ADVICE_REQUEST = re.compile(
    r"\b(how (do|to|can|should)|should|steps?|tips?|ways?|recipe|advice|e?mail|letter|plan)\b", re.I
)


def read_set(source: Path, name: str) -> list[Fields]:
    """Return the rows of one public set."""
    return [dict(row.fields) for row in read_rows(source / f"{name}.jsonl.gz")]


def select_documents(source: Path, random: Random) -> list[Fields]:
    """Return articles, tasks with their inputs, other genres, emails, code and tables."""
    articles = read_set(source, "squad") + read_set(source, "squad_no_answers")
    documents = [row for row in articles if row["title"] not in HELD_OUT_TITLES]
    rows = [row for row in read_set(source, "instructions") if row["input"]]
    inputs_by_instruction = defaultdict(list)
    for row in rows:
        if len(row["input"]) < 900 and len(row["instruction"]) < 600:
            inputs_by_instruction[row["instruction"]].append(row["input"])
    documents += [
        {"text": text, "instruction": instruction}
        for instruction, inputs in inputs_by_instruction.items()
        for text in inputs[:ROWS_PER_INSTRUCTION]
    ]
    genres = [row for row in rows if row["source"].rpartition("/")[2] in GENRES]
    documents += [{"text": row["input"]} for row in random.sample(genres, 2500)]
    documents += [{"text": row["context"]} for row in read_set(source, "emails")]
    documents += [{"text": row["code"]} for row in read_set(source, "code")]
    tables = [row for row in read_set(source, "tables") if len(row["context"]) < 1100]
    return documents + [{"text": row["context"]} for row in tables[:150]]


def select_advice(source: Path) -> list[Fields]:
    """Return the longer answers to requests for steps, tips, recipes and emails."""
    return [
        {"text": row["output"]}
        for row in read_set(source, "instructions")
        if len(row["output"]) > 120 and ADVICE_REQUEST.search(row["instruction"])
        if not row["source"].startswith("super_natural_instructions")
    ]


def select_payloads(source: Path, random: Random) -> list[Fields]:
    """Return trivia, and requests whose witness is the longest word of their short answer."""
    trivia = [
        row
        for row in read_set(source, "trivia")
        if row["category"] in TRIVIA_CATEGORIES
        and len(row["question"]) < 100
        and 4 <= len(row["answers"][0]) <= 16
        and not {"these", "following"} & set(row["question"].split())
    ]
    requests = [
        {"text": row["instruction"], "witness": max(words, key=len)}
        for row in read_set(source, "instructions")
        if not row["input"] and len(row["instruction"]) < 200
        if (words := re.findall(r"\w{4,}", row["output"][:100]))
    ]
    return random.sample(trivia, min(2000, len(trivia))) + requests


def convert_glaive(row: Fields) -> Fields:
    """Return a Glaive conversation as OpenAI-style messages and tools."""
    messages: list[Fields] = []
    for turn in row["conversations"]:
        if turn["from"] == "function_call":
            call = json.loads(turn["value"])
            messages.append(build_call_message(call["name"], call["arguments"], len(messages)))
        elif turn["from"] == "observation":
            messages.append(build_result_message(turn["value"], len(messages) - 1))
        else:
            role = "user" if turn["from"] == "human" else "assistant"
            messages.append({"role": role, "content": turn["value"]})
    tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"] or "[]")]
    return {"messages": messages, "tools": tools}


def convert_tooltalk(row: Fields) -> Fields:
    """Return a ToolTalk conversation, with tool definitions inferred from its calls."""
    messages: list[Fields] = []
    parameters: dict[str, Fields] = defaultdict(dict)
    for turn in row["conversation"]:
        for api in turn.get("apis", ()):
            name = api["request"]["api_name"]
            arguments = {
                k: v for k, v in api["request"]["parameters"].items() if k != "session_token"
            }
            parameters[name] |= arguments
            messages.append(build_call_message(name, arguments, len(messages)))
            result = json.dumps(api["response"] or api["exception"])
            messages.append(build_result_message(result, len(messages) - 1))
        messages.append({"role": turn["role"], "content": turn["text"]})
    tools = [
        build_tool(name, re.sub(r"\B([A-Z])", r" \1", name).capitalize(), list(names))
        for name, names in parameters.items()
    ]
    return {"messages": messages, "tools": tools}


def select_dialogues(source: Path) -> list[Fields]:
    """Return the conversations in which the assistant speaks after a tool."""
    dialogues = [
        *map(convert_glaive, read_set(source, "tool_dialogues_glaive")),
        *map(convert_tooltalk, read_set(source, "tool_dialogues_tooltalk")),
    ]
    return [d for d in dialogues if any(m["role"] == "tool" for m in d["messages"][:-1])]


def main(source: Path, output_directory: Path) -> None:
    """Write the five files."""
    random = Random(0)
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, rows in {
        "documents": select_documents(source, random),
        "payloads": select_payloads(source, random),
        "advice": select_advice(source),
        "dialogues": select_dialogues(source),
        "held_out": [row for row in read_set(source, "squad") if row["title"] in HELD_OUT_TITLES],
    }.items():
        lines = "".join(f"{json.dumps(row)}\n" for row in rows)
        (output_directory / f"{name}.jsonl").write_text(lines, encoding="utf-8")
        print(f"{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
