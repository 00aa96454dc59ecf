"""Validation of generated JSON against the keywords that a grammar cannot enforce."""

import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from overlay_guard.errors import InputError, ModelError, require_extra
from overlay_guard.generation.schemas import (
    SAME_INSTANCE_KEYWORDS,
    SCHEMA_MAPS,
    Path,
    Schema,
    format_path,
    resolve_reference,
)
from overlay_guard.request import MAX_SCHEMA_VALUES, iterate_json_values

MAX_VALIDATION_SECONDS = 0.25
"""The CPU time for all the values that one validator checks."""

_MAX_LOCATION_SECONDS = 0.01
_MAX_ERROR_COUNT = 20_000
_TIMER_KEYWORD = "x-overlay-guard-timer"
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_NAMED_SCHEMAS = SCHEMA_MAPS | {"patternProperties", "dependentSchemas", "dependencies"}


class _TimerKeyword:
    """A custom keyword that fails once the thread's CPU time passes `deadline`."""

    deadline, has_expired = 0.0, False

    def start_timer(self, seconds: float) -> None:
        self.deadline, self.has_expired = time.thread_time() + seconds, False

    def validate(self, _: object) -> None:
        if time.thread_time() > self.deadline:
            self.has_expired = True
            raise TimeoutError


def _list_references(node: object) -> list[str]:
    if not isinstance(node, dict):
        return []
    return [key for key in _REFERENCE_KEYWORDS if isinstance(node.get(key), str)]


def _guard_references(node: Any, has_conditionals: bool, is_schema: bool = True) -> Any:
    """Return a copy of `node` that follows each reference only while the timer's keyword passes.

    This bounds anchors, embedded resources and recursion alike, without resolving any of them.
    """
    if isinstance(node, list):
        return [_guard_references(child, has_conditionals) for child in node]
    if not isinstance(node, dict):
        return node
    guarded = {}
    for key, child in node.items():
        is_literal = is_schema and key in ("const", "enum")
        # A pointer can use a literal as a schema, and a guard would change the literal's value.
        # Such a literal is therefore left to the grammar.
        if not (is_literal and any(map(_list_references, iterate_json_values(child)))):
            is_map = is_schema and key in _NAMED_SCHEMAS
            guarded[key] = _guard_references(child, has_conditionals, not is_map)
    for key in _list_references(node):
        timer, reference = {_TIMER_KEYWORD: True}, {key: guarded.pop(key)}
        guard = (
            {"if": timer, "then": reference, "else": False}
            if has_conditionals
            else {"not": {"not": {"allOf": [timer, reference]}}}
        )
        branches = guarded.get("allOf")
        guarded["allOf"] = [*(branches if isinstance(branches, list) else ()), guard]
    return guarded


def _count_values(value: object) -> int:
    return sum(1 for _ in iterate_json_values(value))


def _validate_unevaluated_keywords(schema: Schema, owner: str) -> None:
    """Bound the compilation of `unevaluated*`, which expands each path of references anew."""
    nodes = [node for node in iterate_json_values(schema) if isinstance(node, dict)]
    has_embedded_resource = any(isinstance(node.get("$id"), str) for node in nodes[1:])
    stack: list[Any] = [
        node for node in nodes if node.keys() & {"unevaluatedProperties", "unevaluatedItems"}
    ]
    value_count = 0
    while stack:
        if isinstance(node := stack.pop(), list):
            stack += node
        elif isinstance(node, dict):
            value_count += _count_values(node)
            targets = [
                resolve_reference(node[key], schema)
                if key == "$ref" and not has_embedded_resource
                else None
                for key in _list_references(node)
            ]
            if None in targets or value_count > MAX_SCHEMA_VALUES:
                raise InputError(
                    f"{owner} has unevaluatedProperties or unevaluatedItems, so its references "
                    "must be JSON Pointers from its root that expand to at most "
                    f"{MAX_SCHEMA_VALUES:,} values. Use additionalProperties or items instead."
                )
            stack += [*targets, *map(node.get, SAME_INSTANCE_KEYWORDS)]
            for key in ("dependentSchemas", "dependencies"):
                stack += node[key].values() if isinstance(node.get(key), dict) else ()


type Validator = Callable[[Any], str | None]
"""Returns where a value violates the schema, without quoting the value, or None if it is valid."""


def build_validator(schema: Schema, removed_paths: list[Path], owner: str) -> Validator | None:
    """Return a validator for `schema`, which ignores keywords that are not valid JSON Schema.

    Args:
        schema: The complete schema. Remote references in it are never fetched.
        removed_paths: The keywords that llguidance rejected, which include any invalid ones.
        owner: The schema's description, which starts an error message.

    Returns:
        The validator, or None if the schema is invalid even without those keywords. The validator
        raises `ModelError` once references have made it use `MAX_VALIDATION_SECONDS`.

    Raises:
        InputError: If an `unevaluated` keyword would take too long to compile.
    """
    _validate_unevaluated_keywords(schema, owner)
    with require_extra("local"):
        import jsonschema_rs

    timer = _TimerKeyword()
    keywords: dict[str, Any] = {_TIMER_KEYWORD: lambda *_: timer}
    dialect = str(schema.get("$schema"))
    has_conditionals = "draft-04" not in dialect and "draft-06" not in dialect

    def compile_schema(candidate: Any) -> Any:
        try:
            return jsonschema_rs.validator_for(
                _guard_references(candidate, has_conditionals),
                keywords=keywords,
                offline=True,
                pattern_options=jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000),
            )
        except (ValueError, jsonschema_rs.ReferencingError):
            return None

    def iterate_candidates() -> Iterator[Schema]:
        yield schema
        repaired = deepcopy(schema)
        for *parent_path, key in removed_paths:
            parent: Any = repaired
            for segment in parent_path:
                parent = parent[segment]
            if key == "oneOf" and isinstance(parent[key], list):
                continue
            if isinstance(key, int) or (
                parent_path and parent_path[-1] in SCHEMA_MAPS and not isinstance(parent[key], dict)
            ):
                parent[key] = {}
            elif compile_schema({key: parent[key]}) is None:
                del parent[key]
        yield repaired

    compiled = next(filter(None, map(compile_schema, iterate_candidates())), None)
    if compiled is None:
        return None

    schema_size, remaining_seconds = _count_values(schema), MAX_VALIDATION_SECONDS

    def locate_violation(value: Any) -> Path:
        # This can allocate an error for each subschema and each value, so it has tighter limits.
        timer.start_timer(_MAX_LOCATION_SECONDS)
        try:
            if schema_size * _count_values(value) <= _MAX_ERROR_COUNT:
                compiled.validate(value)
        except jsonschema_rs.ValidationError as error:
            return () if timer.has_expired else tuple(error.schema_path)
        return ()

    def find_violation(value: Any) -> str | None:
        nonlocal remaining_seconds
        timer.start_timer(remaining_seconds)
        try:
            is_valid = compiled.is_valid(value)
        except ValueError:  # The value cannot be converted, as with a lone surrogate.
            return format_path(())
        remaining_seconds = timer.deadline - time.thread_time()
        if timer.has_expired:
            raise ModelError(
                f"{owner} took more than {MAX_VALIDATION_SECONDS} seconds to validate the model's "
                "JSON, because its references multiply. Simplify it."
            )
        return None if is_valid else format_path(locate_violation(value))

    return find_violation
