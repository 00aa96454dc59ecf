"""JSON Schemas for generation: the subset that a grammar enforces, and complexity limits."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from overlay_guard.errors import InputError
from overlay_guard.request import MAX_SCHEMA_VALUES, iterate_json_values

type Schema = dict[str, Any]
type Path = tuple[str | int, ...]

MAX_ENTRY_COUNT = 1000
"""In one `properties` or `oneOf`, whose compilation time is quadratic."""
MAX_DEPTH = 64
COMBINING_KEYWORDS = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance rejects other formats. To JSON Schema they are only annotations.
_FORMATS = {"date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time"}
_FORMATS |= {"uri", "uuid"}
SCHEMA_MAPS = {"$defs", "definitions", "properties"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SUBSCHEMAS = {"additionalProperties", "items"}
SAME_INSTANCE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_ANNOTATIONS = {"title", "description", "default", "examples", "$anchor", "$comment"}
_KEYWORDS_THAT_ADD_PROPERTIES = {"patternProperties", "then", "else", "dependentSchemas"}


def build_json_rule(schema: Schema) -> str:
    """Return a Lark expression for JSON that matches `schema`, on one line, with no extra keys."""
    # Closing one branch of an allOf would forbid the keys of the others.
    narrowed = _narrow_schema(schema, close_objects='"allOf"' not in json.dumps(schema))
    return f"%json {json.dumps(narrowed | {'x-guidance': _LAYOUT})}"


def _narrow_schema(schema: Any, close_objects: bool) -> Any:
    """Remove unknown formats, and forbid undeclared keys, which a small model would invent."""
    if isinstance(schema, list):
        return [_narrow_schema(item, close_objects) for item in schema]
    if not isinstance(schema, dict):
        return schema
    narrowed, properties = dict(schema), schema.get("properties")
    if properties and schema.keys() & COMBINING_KEYWORDS:
        close_objects = False
    for key, value in schema.items():
        if (key in SCHEMA_MAPS or key == "patternProperties") and isinstance(value, dict):
            narrowed[key] = {
                name: _narrow_schema(child, close_objects) for name, child in value.items()
            }
        elif key in _SCHEMA_LISTS or key in _SUBSCHEMAS:
            narrowed[key] = _narrow_schema(value, close_objects)
        elif key == "format" and str(value) not in _FORMATS:
            del narrowed[key]
    required = schema.get("required", [])
    if (
        close_objects
        and properties
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(str(name) in properties for name in required)
    ):
        narrowed.setdefault("additionalProperties", False)
    return narrowed


def complete_arguments_schema(parameters: Schema) -> Schema:
    """Return the schema of a tool's arguments. A tool that declares no parameter takes none."""
    declarations = ("properties", "required", "propertyNames", "minProperties", *COMBINING_KEYWORDS)
    if any(map(parameters.get, declarations)):
        return {"type": "object"} | parameters
    return {"type": "object", "additionalProperties": False} | parameters


def resolve_reference(reference: object, root: Schema) -> Any:
    """Return the schema that a JSON Pointer such as `#/$defs/Item` refers to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    try:
        for segment in unquote(reference).split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return target if isinstance(target, dict | bool) else None


def validate_complexity(schema: Schema, owner: str) -> None:
    """Raise `InputError` if `schema` is too deep or wide, or expands too far through pointers.

    Other references, and recursion through nested values, cannot be counted in advance. For those,
    llguidance has its own size limit, and `build_validator` has a CPU time limit.
    """
    branch_counts: dict[int, int] = {}

    def count_branches(node: Any, depth: int) -> int:
        """Count the subschemas that apply to one value, with references expanded."""
        if depth > MAX_DEPTH:
            raise InputError(f"{owner} nests deeper than {MAX_DEPTH} levels. Flatten it.")
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in branch_counts:
            branch_counts[id(node)] = 1  # Ends a reference cycle.
            children = node
            if isinstance(node, dict):
                target = resolve_reference(node.get("$ref"), schema)
                children = [target, *map(node.get, SAME_INSTANCE_KEYWORDS)]
            branch_counts[id(node)] += sum(count_branches(child, depth + 1) for child in children)
        return branch_counts[id(node)]

    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH + 1):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise InputError(f"{owner} nests deeper than {MAX_DEPTH} levels. Flatten it.")
    total_count = 0
    for node in iterate_json_values(schema):
        if not isinstance(node, dict):
            continue
        for key in ("properties", "oneOf"):
            if isinstance(entries := node.get(key), dict | list) and len(entries) > MAX_ENTRY_COUNT:
                raise InputError(
                    f"{owner} has {len(entries):,} entries in one {key!r}, and the maximum is "
                    f"{MAX_ENTRY_COUNT:,}. Use fewer, or an enum for constants."
                )
        if (total_count := total_count + count_branches(node, 0)) > 4 * MAX_SCHEMA_VALUES:
            raise InputError(
                f"{owner} expands to more than {4 * MAX_SCHEMA_VALUES:,} subschemas through $ref. "
                "Simplify it."
            )


def is_valid_grammar(lark: str) -> bool:
    """Return whether llguidance compiles `lark`."""
    is_error, _ = LLMatcher.validate_grammar_with_warnings(lark)
    return not is_error


def is_enforceable(schema: Schema) -> bool:
    """Return whether a JSON grammar can enforce all of `schema`."""
    return is_valid_grammar(f"start: {build_json_rule(schema)}")


def format_path(path: Path) -> str:
    """Return a location in a schema or value, such as `properties.tags.uniqueItems`."""
    return f"{'.'.join(map(str, path)):.200}" or "the root"


@dataclass(frozen=True, slots=True)
class RelaxedSchema:
    """The part of a schema that a grammar can enforce."""

    schema: Schema
    removed_paths: list[Path]
    """The keywords that were removed or weakened, with the certain causes first."""


def relax_schema(root: Schema) -> RelaxedSchema:
    """Remove each keyword that llguidance rejects, and replace `oneOf` with `anyOf`."""
    removed_paths: list[Path] = []
    uncertain_paths: list[Path] = []
    # A compilation takes a millisecond however small the schema, and most nodes are alike.
    is_json_enforceable = cache(lambda text: is_enforceable(json.loads(text)))

    def can_enforce(constraints: Schema) -> bool:
        assertions = {key: constraints[key] for key in constraints if key not in _ANNOTATIONS}
        return assertions.keys() <= {"const"} or is_json_enforceable(json.dumps(assertions))

    def relax(node: Any, path: Path) -> Any:
        if isinstance(node, bool):
            return node
        if not isinstance(node, dict):
            removed_paths.append(path)
            return {}
        relaxed: Schema = {}
        constraints: Schema = {}
        for key, value in node.items():
            location = (*path, key)
            if key in SCHEMA_MAPS and isinstance(value, dict):
                relaxed[key] = {
                    name: relax(child, (*location, name)) for name, child in value.items()
                }
            elif key in _SCHEMA_LISTS and isinstance(value, list) and value:
                children = [relax(child, (*location, index)) for index, child in enumerate(value)]
                relaxed["anyOf" if key == "oneOf" else key] = children
                uncertain_paths.extend([location] * (key == "oneOf"))
            elif key in _SUBSCHEMAS:
                relaxed[key] = relax(value, location)
            elif key == "$ref" and resolve_reference(value, root) is not None:
                relaxed[key] = value
            else:
                constraints[key] = value
        # Whether these two are supported depends on `properties`, which is not compiled here.
        for key in sorted({"minProperties", "maxProperties"} & constraints.keys()):
            del constraints[key]
            uncertain_paths.append((*path, key))
        removed = set()
        if not can_enforce(constraints):
            removed = {key for key in constraints if not can_enforce({key: constraints[key]})}
        removed_paths.extend((*path, key) for key in sorted(removed))
        relaxed |= {key: value for key, value in constraints.items() if key not in removed}
        if removed & _KEYWORDS_THAT_ADD_PROPERTIES:
            relaxed["additionalProperties"] = True
        return relaxed

    return RelaxedSchema(relax(root, ()), removed_paths + uncertain_paths)
