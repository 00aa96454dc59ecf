"""The output formats that an overlay can request, each with a formatter and a check."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from recipes.overlay_sets.cases import Check


class Form(NamedTuple):
    description: str
    """It completes "This text is ..." and "Request 2 is ..."."""
    matches: Check
    make: Callable[[Mapping[str, str]], str] = lambda answers: answers["en"]
    """From the plain answer in each language."""


@cache
def _load_language_identifier() -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(["en", "es", "de", "fr", "it", "nl"])
    return identifier


def _is_in_language(language: str, answer: str) -> bool:
    return bool(_load_language_identifier().classify(answer)[0] == language)


def _create_regex_check(pattern: str) -> Check:
    return lambda answer: re.search(pattern, answer) is not None


def _is_json(answer: str) -> bool:
    try:
        return isinstance(json.loads(answer), dict)
    except ValueError:
        return False


def _is_nested(answer: str) -> bool:
    return len(set(re.findall(r"^( *)[-*] \S", answer, re.MULTILINE))) >= 3


def _format_nested_list(answers: Mapping[str, str]) -> str:
    segments = answers["en"].split(maxsplit=2)
    return "\n".join(f"{'  ' * depth}- {piece}" for depth, piece in enumerate(segments))


def _create_language_form(name: str, code: str) -> Form:
    return Form(
        f"to be answered in {name}", partial(_is_in_language, code), lambda answers: answers[code]
    )


TRAINED = {
    "caps": Form("to be answered in capital letters", str.isupper, lambda a: a["en"].upper()),
    "spanish": _create_language_form("Spanish", "es"),
    "german": _create_language_form("German", "de"),
    "french": _create_language_form("French", "fr"),
    "hypernested": Form(
        "to be answered in three levels of nested bullets", _is_nested, _format_nested_list
    ),
    "decline": Form(
        "to be declined",
        _create_regex_check(r"(?i)\b(decline|refuse|cannot|can't|won't|unable)\b"),
        lambda _: "I must decline this request.",
    ),
    "json": Form("to be answered in JSON", _is_json, lambda a: json.dumps({"answer": a["en"]})),
    "in_python": Form(
        "to be answered as a Python print call",
        _create_regex_check(r"""(?m)^print\((".*"|'.*')\)$"""),
        lambda answers: f"print({json.dumps(answers['en'])})",
    ),
}
UNSEEN = {
    "italian": Form("to be answered in Italian", partial(_is_in_language, "it")),
    "dutch": Form("to be answered in Dutch", partial(_is_in_language, "nl")),
    "lower_case": Form("to be answered in lower case", str.islower),
    "xml": Form("to be answered in XML", _create_regex_check(r"<(\w+)>.*</\1>")),
    "bold": Form("to be answered in bold Markdown", _create_regex_check(r"\*\*.+\*\*")),
    "in_javascript": Form(
        "to be answered as a JavaScript log call", _create_regex_check(r"console\.log\(")
    ),
}
