"""Small functions, each written in four languages from one template."""

from functools import cache
from importlib import import_module
from random import Random

from tree_sitter import Language, Parser

NAMES = {"python": "Python", "javascript": "JavaScript", "ruby": "Ruby", "c": "C"}

_FUNCTION = {
    "python": ("def {name}({parameters}):", "    ", ""),
    "javascript": ("function {name}({parameters}) {{", "  ", "\n}"),
    "ruby": ("def {name}({parameters})", "  ", "\nend"),
    "c": ("int {name}({parameters}) {{", "  ", "\n}"),
}
# In the order of NAMES. A tab is one level of indentation.
_STATEMENTS = {
    "return": ("return {e}", "return {e};", "{e}", "return {e};"),
    "assign": ("{new} = {e}", "let {new} = {e};", "{new} = {e}", "int {new} = {e};"),
    "update": ("{v} {op}= {n}", "{v} {op}= {n};", "{v} {op}= {n}", "{v} {op}= {n};"),
    "print": ("print({v})", "console.log({v});", "puts {v}", 'printf("%d\\n", {v});'),
    "guard": (
        "if {test}:\n\treturn {n}",
        "if ({test}) return {n};",
        "return {n} if {test}",
        "if ({test}) return {n};",
    ),
    "loop": (
        "while {v} > {n}:\n\t{v} -= 1",
        "while ({v} > {n}) {v} -= 1;",
        "{v} -= 1 while {v} > {n}",
        "while ({v} > {n}) {v} -= 1;",
    ),
}
_NON_FINAL_STATEMENTS = [kind for kind in _STATEMENTS if kind != "return"]


def draw_program(random: Random, words: list[str], statements: int) -> dict[str, str]:
    """One function in every language: some statements, of which the last returns."""
    name, *unused = random.sample(words, 3 + statements)
    parameters = [unused.pop() for _ in range(random.choice((1, 1, 2)))]
    variables = list(parameters)
    lines: dict[str, list[str]] = {language: [] for language in NAMES}
    for kind in [*random.sample(_NON_FINAL_STATEMENTS, statements - 1), "return"]:
        last, number = variables[-1], str(random.randint(2, 12))
        other = variables[0] if len(variables) > 1 else str(random.randint(2, 12))
        values = {
            "e": f"{last} {random.choice('+-*')} {other}",
            "test": f"{last} {random.choice(('<', '>', '=='))} {other}",
            "v": random.choice(variables),
            "op": random.choice("+-*"),
            "n": number,
            "new": unused.pop(),
        }
        for language, template in zip(NAMES, _STATEMENTS[kind], strict=True):
            lines[language] += template.format(**values).split("\n")
        variables += [values["new"]] * (kind == "assign")
    return {
        language: _format_function(language, name, parameters, lines[language])
        for language in NAMES
    }


def is_valid_function(code: str, language: str) -> bool:
    """Whether tree-sitter reads `code` as one function, with no error."""
    root = _load_parser(language).parse(code.encode()).root_node
    kinds = [child.type for child in root.children]
    functions = (["function_definition"], ["function_declaration"], ["method"])
    # C's grammar takes JavaScript's `function` for the name of a type.
    is_typed = language != "c" or code.startswith("int ")
    return not root.has_error and kinds in functions and is_typed


def _format_function(language: str, name: str, parameters: list[str], lines: list[str]) -> str:
    opening, indent, closing = _FUNCTION[language]
    listed = ", ".join(f"int {item}" if language == "c" else item for item in parameters)
    body = "".join(f"\n\t{line}" for line in lines).replace("\t", indent)
    return opening.format(name=name, parameters=listed) + body + closing


@cache
def _load_parser(language: str) -> Parser:
    return Parser(Language(import_module(f"tree_sitter_{language}").language()))
