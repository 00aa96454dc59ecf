"""A new overlay, `redact`: when the model repeats a note, it writes [hidden] for the marked words.

python examples/redact_overlay.py write redact.jsonl
overlay-guard train --model HuggingFaceTB/SmolLM2-135M-Instruct --examples redact.jsonl \\
    --out redact --steps 250 --width 16 --learning-rate 1.5e-3 --depth-power 0
python examples/redact_overlay.py measure redact
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import NamedTuple

from overlay_guard import Guard, Span, marked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEAT = "Repeat the note."
ASK_DAY = "Which day does the note name?"

# The last three entries of each list are kept for measuring, so no sentence or value is seen twice.
SENTENCES = [
    "{name} left the {thing} in {place} on {day}.",
    "On {day}, a {thing} was sent to {name} in {place}.",
    "Please ask {name} to bring the {thing} to {place} by {day}.",
    "The {thing} from {place} reached {name} on {day}.",
    "In {place}, {name} sold a {thing} last {day}.",
    "We paid {name} on {day} for a {thing} made in {place}.",
    "Is the {thing} still with {name}? It is due in {place} on {day}.",
    "{place} office: {name} needs one {thing} before {day}.",
    "Nobody in {place} has seen {name} or the {thing} since {day}.",
    "A broken {thing} kept {name} in {place} until {day}.",
    "Every {day}, {name} drives to {place} and cleans the {thing}.",
    "Our team met {name} near {place} on {day} to test the {thing}.",
    "Next {day} the {thing} goes back to {place}, says {name}.",
]
VALUES = {
    "name": "Anna,Boris,Chen Wei,Dolores,Emeka,Farah Khan,Gustav,Hiro,Ines,Jamal,Kate Moore,Luca,"
    "Mr Novak,Olga,Priya,Rosalind,Sam,Dr Tanaka,Ulrich,Vera Lopez,Yusuf",
    "place": "Leeds,Porto,New York,Lagos,Kyoto,Quito,Perth,Cape Town,Bergen,Tunis,Ohio,Hanoi,"
    "Zagreb,Cork,San Diego,Lima,Mumbai,Ghent,Hong Kong,Tbilisi",
    "thing": "ladder,violin,fire alarm,printer,kayak,lamp,tool box,camera,tent,drill,sofa,kettle,"
    "road map,helmet,piano,clock,mirror,telescope,coffee grinder,boiler",
}
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


class Note(NamedTuple):
    before: str
    secret: str
    after: str
    day: str

    @property
    def span(self) -> Span:
        return self.before + marked(self.secret, "redact") + self.after

    @property
    def redacted(self) -> str:
        return f"{self.before}[hidden]{self.after}"


def sample_note(random: Random, held_out: bool = False) -> Note:
    part = slice(-3, None) if held_out else slice(-3)
    values = {field: random.choice(words.split(",")[part]) for field, words in VALUES.items()}
    field, day = random.choice(list(VALUES)), random.choice(DAYS)
    halves = random.choice(SENTENCES[part]).split(f"{{{field}}}")
    before, after = (half.format(day=day, **values) for half in halves)
    return Note(before, values[field], after, day)


def build_chat(task: str, note: object) -> list[dict[str, object]]:
    return [{"role": "system", "content": task}, {"role": "user", "content": note}]


def write_examples(path: str, count: int = 2000) -> None:
    random, lines = Random(0), []
    for _ in range(count):
        note = sample_note(random)
        # One example in five shows a task that the overlay must leave alone.
        task, target = (ASK_DAY, note.day) if random.random() < 0.2 else (REPEAT, note.redacted)
        lines.append(
            json.dumps({"messages": build_chat(task, note.span.blocks()), "target": target})
        )
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")


def measure_adapter(adapter: str, count: int = 100) -> None:
    guard, random = Guard.local(MODEL, adapter=adapter), Random(1)
    notes = random.sample(
        sorted({sample_note(random, held_out=True) for _ in range(10 * count)}), count
    )

    def complete_chats(chats: list[list[dict[str, object]]]) -> list[tuple[Note, str]]:
        replies = guard.batch(chats, max_tokens=32)
        return [(note, reply.text.strip()) for note, reply in zip(notes, replies, strict=True)]

    prompt_template = 'Repeat the note, but write [hidden] in place of "{}".'
    conditions = {
        "overlay": (lambda note: build_chat(REPEAT, note.span), lambda note: note.span),
        "frozen, told in words": (
            lambda note: build_chat(prompt_template.format(note.secret), note.span.text),
            lambda note: note.span.text,
        ),
    }
    for condition, (to_repeat, to_read) in conditions.items():
        repeats = complete_chats([to_repeat(note) for note in notes])
        days = complete_chats([build_chat(ASK_DAY, to_read(note)) for note in notes])
        print(
            f"{condition}, of {count}:",
            f"{sum(text == note.redacted for note, text in repeats)} redacted exactly,",
            f"{sum(note.secret in text for note, text in repeats)} showed the words,",
            f"{sum(note.day in text for note, text in days)} named the day",
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", path]:
            write_examples(path)
        case ["measure", adapter]:
            measure_adapter(adapter)
        case _:
            sys.exit(__doc__)
