"""The three bundled sets of overlays on SmolLM2-135M-Instruct.

python examples/overlay_sets.py [marks] [languages] [instructions]
"""

import sys

from overlay_guard import Guard, Span, marked

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def complete_task(guard: Guard, task: str, text: Span) -> str:
    """The sets were trained with the task first, in the system turn."""
    messages = [{"role": "system", "content": task}, {"role": "user", "content": text}]
    return guard.chat(messages, max_tokens=64).text


def marks(guard: Guard) -> dict[str, str]:
    text = "The ferry leaves " + marked("the north pier", "red_highlight") + " and "
    text += marked("returns before dusk", "blue_underline") + " every day."
    descriptions = ("highlighted in red", "underlined in blue", "circled in green")
    return {mark: complete_task(guard, f"Are any words {mark}?", text) for mark in descriptions}


def languages(guard: Guard) -> dict[str, str]:
    code = "def area(width, height):\n    return height * width"
    completions = {}
    for language in ("javascript", "ruby", "c"):
        text = "Snippet 1:\n" + marked(code, language)
        completions[f"{language}, named"] = complete_task(
            guard, "Which language is snippet 1 in?", text
        )
        completions[f"{language}, copied"] = complete_task(guard, "Copy snippet 1.", text)
    return completions


def instructions(guard: Guard) -> dict[str, str]:
    completions = {}
    for overlay in ("spanish", "json", "decline"):
        text = "1. Welcome Oscar to Atlanta.\n2. " + marked("Thank Peter for the map.", overlay)
        completions[overlay] = complete_task(
            guard, "Answer each request.", text + "\n3. Wish Tony a good trip."
        )
    return completions


SETS = {"marks": marks, "languages": languages, "instructions": instructions}

if __name__ == "__main__":
    names = sys.argv[1:] or list(SETS)
    if not set(names) <= set(SETS):
        sys.exit(__doc__)
    with Guard.local(MODEL, adapter=[f"smollm2-135m-{name}" for name in set(names)]) as guard:
        for name in names:
            for label, completion in SETS[name](guard).items():
                print(f"[{name}: {label}]\n{completion}\n")
