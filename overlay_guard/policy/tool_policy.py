"""`ToolPolicy`: which tool arguments must come from trusted text."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from overlay_guard.errors import InputError
from overlay_guard.messages import (
    Conversation,
    Message,
    Tool,
    get_parameter_schemas,
    parse_messages,
    parse_tools,
    validate_identifier,
)
from overlay_guard.policy.context import PolicyContext, get_call_key, iterate_scalars
from overlay_guard.policy.trusted_values import split_email_addresses
from overlay_guard.reply import ToolCall, WithheldReason

type AllowedValue = str | int | float | bool

ALL_ARGUMENTS = "*"

_DATA_FIELDS = ("trusted_arguments", "allowed_values", "allow_missing_tools")
_WILDCARD_MATCH = re.compile(r"[\w+-]+(?:\.[\w+-]+)*", re.ASCII)
"""What `*` matches in an allowlist: no `@`, `/`, `..` or separator that could add a recipient."""


@dataclass(frozen=True, slots=True)
class PolicyDecision:
    """The result of checking one call. It contains no argument values.

    Attributes:
        tool: The tool's name.
        is_protected: Whether the policy has a rule for the tool.
        reason: Why the call needs approval, or None if it passes.
        untrusted_arguments: The protected arguments whose value is not trusted.
        argument_names: All of the call's arguments.
    """

    tool: str
    is_protected: bool
    reason: WithheldReason | None = None
    untrusted_arguments: tuple[str, ...] = ()
    argument_names: tuple[str, ...] = ()

    @property
    def allowed(self) -> bool:
        """Whether the call may run without approval."""
        return self.reason is None


@dataclass(frozen=True)
class ToolPolicy:
    """An allowlist for the arguments of tool calls.

    Once a request contains marked text, a protected argument passes only if each value in it occurs
    in the caller's or the developer's own text, or in `allowed_values`. Any other call to a
    protected tool, and an identical repeat within one user turn, needs approval or is withheld.

    Args:
        trusted_arguments: The protected argument names of each tool, or "*" for all of them.
        allowed_values: By tool and argument, the values that always pass. An argument listed here
            is protected. One `*` in a string matches letters, digits and `_ . + -`.
        approve: Called with each call that fails the check. The call passes if it returns True.
        allow_missing_tools: Accept requests that do not offer every tool named here. By default
            they are rejected, because a misspelled name would protect nothing.

    Raises:
        InputError: If an argument is invalid.
    """

    trusted_arguments: Mapping[str, str | Collection[str]] = field(default_factory=dict)
    _: KW_ONLY
    allowed_values: Mapping[str, Mapping[str, Collection[AllowedValue]]] = field(
        default_factory=dict
    )
    approve: Callable[[ToolCall], bool] | None = None
    allow_missing_tools: bool = False
    _parent_context: PolicyContext | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "trusted_arguments", _parse_arguments(self.trusted_arguments))
        object.__setattr__(self, "allowed_values", _parse_allowed_values(self.allowed_values))
        if self.approve is not None and (
            not callable(self.approve) or inspect.iscoroutinefunction(self.approve)
        ):
            raise InputError(
                f"approve must be a synchronous function of a ToolCall, got {self.approve!r:.80}."
            )
        if not isinstance(self.allow_missing_tools, bool):
            raise InputError(
                f"allow_missing_tools must be a boolean, got {self.allow_missing_tools!r:.80}."
            )

    @classmethod
    def from_dict(cls, data: object) -> ToolPolicy:
        """Create a policy from the JSON that `to_dict` returns, or raise `InputError`."""
        if not isinstance(data, Mapping):
            raise InputError(f"tool_policy must be an object, not {type(data).__name__}.")
        if unknown := data.keys() - set(_DATA_FIELDS):
            raise InputError(
                f"tool_policy has the unknown key {min(map(str, unknown))!r:.80}. "
                f"Its keys are {', '.join(_DATA_FIELDS)}."
            )
        return cls(**{key: value for key, value in data.items() if value is not None})

    def to_dict(self) -> dict[str, Any]:
        """Return the policy's rules as JSON data, without `approve`."""
        return {name: getattr(self, name) for name in _DATA_FIELDS}

    def for_subagent(self, messages: Conversation, tools: Sequence[Tool] = ()) -> ToolPolicy:
        """Return this policy for a subagent whose task a model wrote.

        Args:
            messages: The parent agent's conversation. Its trusted text replaces the subagent's
                system and user text as the source of values.
            tools: The parent agent's tools.

        Raises:
            InputError: If `messages` or `tools` is invalid.
        """
        context = self.build_context(parse_messages(messages), parse_tools(tools))
        return replace(self, _parent_context=context)

    def build_context(self, messages: Sequence[Message], tools: Sequence[Tool]) -> PolicyContext:
        """Return the context in which to check the calls that answer a parsed request."""
        if self._parent_context:
            return self._parent_context.for_subagent(messages, tools)
        return PolicyContext.from_messages(messages, tools)

    def validate_tools(self, tools: Sequence[Tool]) -> None:
        """Raise `InputError` if the policy names a tool or argument that parsed `tools` lack."""
        schemas = get_parameter_schemas(tools)
        for tool in sorted({*self.trusted_arguments, *self.allowed_values}):
            if tool not in schemas:
                if schemas and not self.allow_missing_tools:
                    raise InputError(
                        f"tool_policy names the tool {tool!r}, which is not in tools. "
                        "Correct the name, or set allow_missing_tools=True."
                    )
                continue
            declared = schemas[tool].get("properties")
            unknown = self._get_named_arguments(tool).difference(declared or ())
            if unknown and declared and not schemas[tool].get("additionalProperties"):
                raise InputError(
                    f"tool_policy names the argument {min(unknown)!r:.80}, which {tool} does not "
                    "have. Use a top-level parameter name, or '*'."
                )

    def check_call(
        self, name: str, arguments: Mapping[str, Any], context: PolicyContext
    ) -> PolicyDecision:
        """Return the decision on one call. It does not invoke `approve`."""
        return self.check_calls([(name, arguments)], context)[0]

    def check_calls(
        self, calls: Iterable[tuple[str, Mapping[str, Any]]], context: PolicyContext
    ) -> list[PolicyDecision]:
        """Return the decision on each `(name, arguments)` of one reply, detecting duplicates."""
        decisions, call_keys = [], set(context.past_calls)
        for name, arguments in calls:
            is_protected = name in self.trusted_arguments or name in self.allowed_values
            reason: WithheldReason | None = None
            untrusted: tuple[str, ...] = ()
            if is_protected and context.has_marked_text:
                call_key = get_call_key(name, arguments)
                if untrusted := self._find_untrusted_arguments(name, arguments, context):
                    reason = "untrusted_argument"
                elif call_key in call_keys:
                    reason = "repeated"
                call_keys.add(call_key)
            decisions.append(PolicyDecision(name, is_protected, reason, untrusted, (*arguments,)))
        return decisions

    def _get_named_arguments(self, tool: str) -> set[str]:
        names = {*self.trusted_arguments.get(tool, ()), *self.allowed_values.get(tool, ())}
        return names - {ALL_ARGUMENTS}

    def _find_untrusted_arguments(
        self, tool: str, arguments: Mapping[str, Any], context: PolicyContext
    ) -> tuple[str, ...]:
        protects_all = ALL_ARGUMENTS in self.trusted_arguments.get(tool, ())
        named_arguments = self._get_named_arguments(tool)
        is_declared_key = context.get_property_names(tool).__contains__
        schema = context.schemas.get(tool, {})
        # An undeclared argument may be an alias of a protected one, and its name may be a value.
        is_described = schema.get("properties") or schema.get("additionalProperties")
        declared = {*(schema.get("properties") or ()), *named_arguments}
        undeclared = arguments.keys() - declared if is_described else set()
        is_closed = not schema.get("additionalProperties")

        def is_trusted(name: str) -> bool:
            if name in undeclared and name not in context.trusted_values:
                return False
            allowlist = _Allowlist(self.allowed_values.get(tool, {}).get(name, ()))
            return all(
                value in allowlist or value in context.trusted_values
                for scalar in iterate_scalars(arguments[name], is_declared_key)
                for value in (
                    split_email_addresses(scalar) if isinstance(scalar, str) else [scalar]
                )
            )

        protected = named_arguments | undeclared if is_closed else named_arguments
        return tuple(
            name
            for name in arguments
            if (protects_all or name in protected) and not is_trusted(name)
        )


class _Allowlist:
    def __init__(self, values: Collection[AllowedValue]) -> None:
        # True == 1 in Python, so booleans are keyed separately.
        self._values = {(isinstance(value, bool), value) for value in values}
        self._patterns = [v.split("*") for v in values if isinstance(v, str) and "*" in v]

    def __contains__(self, value: object) -> bool:
        if not isinstance(value, str):
            return (
                isinstance(value, int | float) and (isinstance(value, bool), value) in self._values
            )
        return ("*" not in value and (False, value) in self._values) or any(
            value.startswith(prefix)
            and value.endswith(suffix)
            and _WILDCARD_MATCH.fullmatch(value, len(prefix), len(value) - len(suffix))
            for prefix, suffix in self._patterns
        )


def _parse_arguments(rules: object) -> dict[str, list[str]]:
    parsed = {}
    for tool, names in _validate_mapping(rules, "trusted_arguments").items():
        location = f"trusted_arguments[{validate_identifier(tool, 'A tool name in the policy')!r}]"
        parsed[tool] = _validate_list([names] if isinstance(names, str) else names, location, str)
    return parsed


def _parse_allowed_values(rules: object) -> dict[str, dict[str, list[AllowedValue]]]:
    parsed: dict[str, dict[str, list[AllowedValue]]] = {}
    for tool, arguments in _validate_mapping(rules, "allowed_values").items():
        location = f"allowed_values[{validate_identifier(tool, 'A tool name in the policy')!r}]"
        parsed[tool] = {}
        for name, values in _validate_mapping(arguments, location).items():
            if name == ALL_ARGUMENTS:
                raise InputError(f"{location} has the key '*'. Name each argument.")
            values = _validate_list(values, f"{location}[{name!r:.80}]", str, int, float)
            if any(isinstance(value, str) and value.count("*") > 1 for value in values):
                raise InputError(f"A pattern in {location}[{name!r:.80}] has more than one '*'.")
            parsed[tool][name] = values
    return parsed


def _validate_mapping(value: object, location: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise InputError(f"{location} must be a dict with string keys, got {value!r:.80}.")
    return value


def _validate_list(value: object, location: str, *item_types: type) -> list[Any]:
    if not isinstance(value, list | tuple | set | frozenset) or not all(
        isinstance(item, item_types) for item in value
    ):
        type_names = " or ".join(item_type.__name__ for item_type in item_types)
        raise InputError(f"{location} must be a list of {type_names}, got {value!r:.80}.")
    return list(value)
