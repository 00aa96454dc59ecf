"""A minimal output directory of `select_public_data.py`."""

import json

_ANSWERS = {
    "The harbour ferry leaves every morning from the stone pier beside the market.": "pier",
    "Seven bakers share a single brick oven behind the northern town wall.": "oven",
    "Heavy spring rain delayed the apple harvest across the whole valley.": "rain",
    "Three small goats climb over every wooden fence along this road.": "goats",
}


def write_public_data(directory):
    questions = ("What?", "Which?", "Where?")
    rows = [
        {
            "title": word,
            "context": text,
            "qas": [{"question": question, "answers": [{"text": word}]} for question in questions],
        }
        for text, word in _ANSWERS.items()
    ]
    (directory / "documents.jsonl").write_text("\n".join(map(json.dumps, rows[1:])))
    (directory / "held_out.jsonl").write_text(json.dumps(rows[0]))
    return directory
