"""Builds each request's output parser, and the grammar constraint for tool calls and JSON."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import llguidance.hf
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_parsing import ResponseParser

from overlay_guard.errors import InputError, ModelError
from overlay_guard.generation.grammar import (
    GrammarBuilder,
    build_casting_tool,
    build_fallback_arguments,
    can_enforce_arguments,
)
from overlay_guard.generation.parsers import (
    OutputParser,
    ReasoningParser,
    TemplateParser,
)
from overlay_guard.generation.schemas import (
    Schema,
    format_path,
    is_enforceable,
    relax_schema,
    validate_complexity,
)
from overlay_guard.generation.tool_formats import (
    END_THINK,
    THINK,
    build_response_template,
    detect_call_format,
)
from overlay_guard.generation.validation import Validator, build_validator
from overlay_guard.rendering import Rendered
from overlay_guard.rendering.call_formats import CallFormat
from overlay_guard.request import Request

_SUPPORTED_MODELS = "a model that writes calls as Granite, SmolLM, Qwen or Ministral 3 does"
_SUFFIX_LENGTH = 256


class Constraint:
    """Restricts one completion to a grammar, a token at a time."""

    def __init__(self, vocabulary: LLTokenizer, lark: str) -> None:
        """Compile `lark`, or raise `InputError`."""
        self.lark = lark
        limits = LLParserLimits(verbose_errors=False)  # Verbose errors quote the completion.
        self._matcher = LLMatcher(vocabulary, lark, log_level=0, limits=limits)
        self.eos_token_id = vocabulary.eos_token
        if self._matcher.is_error():
            raise InputError(
                f"The schemas in tools and response_format cannot be enforced together "
                f"({self._get_error()}). Send fewer tools or simpler schemas."
            )

    @property
    def may_end(self) -> bool:
        """Whether the grammar allows the completion to end here."""
        return self._matcher.is_accepting()

    @property
    def has_ended(self) -> bool:
        """Whether the grammar allows no further token."""
        return self._matcher.is_stopped()

    def allows_token(self, token_id: int) -> bool:
        """Return whether `token_id` may come next."""
        return self._matcher.validate_tokens([token_id]) == 1

    def compute_mask(self) -> bytearray:
        """Return a byte for each token id, which is 0 if the token violates the grammar."""
        mask = bytearray(self._matcher.compute_logit_bias())
        self._raise_on_error()
        return mask

    def consume_token(self, token_id: int) -> None:
        """Advance the grammar, or raise `ModelError` if it exceeds llguidance's limits."""
        self._matcher.consume_token(token_id)
        self._raise_on_error()

    def _raise_on_error(self) -> None:
        if self._matcher.is_error():
            raise ModelError(
                f"The completion could not be constrained to its schema ({self._get_error()}). "
                "Use fewer tools or a simpler schema."
            )

    def _get_error(self) -> str:
        return re.sub(r"^at \S+ ", "", self._matcher.get_error().partition("\n")[0])


class OutputHandlers(NamedTuple):
    """The arguments of `GenerationState` that depend on the model."""

    parser: OutputParser
    constraint: Constraint | None
    validators: dict[str | None, Validator]
    """For schemas that the grammar enforces in part, by tool name. None is `response_format`."""
    decode_bytes: Callable[[list[int]], bytes] | None
    """Set if the request asks for log-probabilities."""


class StructuredOutputFactory:
    """Holds one model's call format and grammar vocabulary, each computed on first use."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        chat_template: str | None,
        vocabulary_size: int,
        eos_token_ids: Collection[int],
    ) -> None:
        self._tokenizer, self._adapter_template = tokenizer, chat_template
        self._vocabulary_size, self._eos_token_ids = vocabulary_size, eos_token_ids

    def create_handlers(self, request: Request, prompt: Rendered) -> OutputHandlers:
        """Return the parser, grammar and validators for one completion.

        Raises:
            InputError: If a schema is too complex, or is `strict` and cannot be enforced.
            ModelError: If the model's tool calls cannot be parsed or constrained as requested.
        """
        suffix = _get_unmarked_suffix(prompt)
        tools, response_schema = request.get_callable_tools(), request.get_response_schema()
        decode_bytes = self._vocabulary.decode_bytes if request.options.logprobs else None
        constraint, validators = None, dict[str | None, Validator]()
        if tools and not self._call_format:
            self._validate_unconstrained_calls(request)
        elif response_schema is not None or (request.tools and self._call_format):
            tools, response_schema, validators = self._select_schemas(request)
            builder = GrammarBuilder(
                self._call_format,
                self._special_ids,
                may_reason=END_THINK in self._chat_template
                and not suffix.rstrip().endswith(END_THINK),
                is_reasoning_open=suffix.rstrip().endswith(THINK),
            )
            lark = builder.build_lark(request, tools, response_schema)
            constraint = Constraint(self._vocabulary, lark)
        parser = self._create_parser(tools, suffix, is_constrained=constraint is not None)
        return OutputHandlers(parser, constraint, validators, decode_bytes)

    def load_vocabulary(self) -> None:
        """Build the grammar vocabulary. If that fails, the requests that need it raise."""
        with suppress(ModelError):
            _ = self._special_ids

    def _validate_unconstrained_calls(self, request: Request) -> None:
        if "tool_calls" not in self._own_template.get("fields", ()):
            raise ModelError(
                "This model's tool calls cannot be parsed: their format is unknown, and its "
                f"tokenizer has no response_template for them. Set one, or use {_SUPPORTED_MODELS}."
            )
        if request.must_call or request.get_response_schema() is not None:
            raise ModelError(
                "This model's tool calls cannot be held to a grammar. Use tool_choice='auto' "
                f"with no response_format, or use {_SUPPORTED_MODELS}."
            )

    def _select_schemas(
        self, request: Request
    ) -> tuple[dict[str, Schema], Schema | None, dict[str | None, Validator]]:
        """Return the enforceable tool and response schemas, and validators for the remainder."""
        tools, validators = request.get_callable_tools(), dict[str | None, Validator]()
        strict_names = {
            tool["function"]["name"] for tool in request.tools if tool["function"].get("strict")
        }
        response_format = request.options.response_format
        if (
            response_format
            and response_format["type"] == "json_schema"
            and response_format["json_schema"].get("strict")
        ):
            strict_names.add(None)

        def select(
            name: str | None, schema: Schema, can_enforce: Callable[[Schema], bool]
        ) -> Schema:
            owner = f"The schema of the tool {name!r}" if name else "The response_format schema"
            validate_complexity(schema, owner)
            if can_enforce(schema):
                return schema
            relaxed = relax_schema(schema)
            if name in strict_names:
                location = format_path(next(iter(relaxed.removed_paths), ()))
                raise InputError(
                    f"{owner} is strict, but cannot be enforced at {location}. Correct or remove "
                    "that keyword, or set strict=False to validate it after generation."
                )
            if validator := build_validator(schema, relaxed.removed_paths, owner):
                validators[name] = validator
            if can_enforce(relaxed.schema):
                return relaxed.schema
            return build_fallback_arguments(schema) if name else {}

        if self._call_format:
            can_enforce = partial(can_enforce_arguments, call_format=self._call_format)
            tools = {name: select(name, schema, can_enforce) for name, schema in tools.items()}
        response_schema = request.get_response_schema()
        if response_schema is not None:
            response_schema = select(None, response_schema, is_enforceable)
        return tools, response_schema, validators

    def _create_parser(
        self, tools: dict[str, Schema], suffix: str, is_constrained: bool
    ) -> OutputParser:
        # The parser sees no marked text, so nothing in a document can be parsed as output.
        is_reasoning_open = suffix.rstrip().endswith(THINK)
        own_fields = self._own_template.get("fields", {})
        if tools and "tool_calls" in own_fields:
            template, prefix = self._own_template, suffix
        elif is_constrained:
            template = build_response_template(self._call_format if tools else None)
            prefix = THINK if is_reasoning_open else ""
        elif own_fields.keys() - {"content", "tool_calls"} and THINK not in self._chat_template:
            # The model delimits its reasoning in another way, as Gemma 4 and gpt-oss do.
            fields = {name: field for name, field in own_fields.items() if name != "tool_calls"}
            template, prefix = self._own_template | {"fields": fields}, suffix
        else:
            return ReasoningParser(self._tokenizer.backend_tokenizer, is_reasoning_open)
        casting_tools: list[Any] = []
        if tools and self._call_format is None:
            casting_tools = [
                {"function": {"name": name, "parameters": schema}} for name, schema in tools.items()
            ]
        elif self._call_format and self._call_format.tagged_arguments:
            casting_tools = [build_casting_tool(name, schema) for name, schema in tools.items()]
        parser = ResponseParser(template, prefix, tools=casting_tools, tokenizer=self._tokenizer)
        return TemplateParser(parser, tools)

    @cached_property
    def _own_template(self) -> dict[str, Any]:
        """The tokenizer's response template, unless the adapter replaces its chat template."""
        template = getattr(self._tokenizer, "response_template", None)
        return template if template and not self._adapter_template else {}

    @cached_property
    def _chat_template(self) -> str:
        return self._tokenizer.get_chat_template(self._adapter_template, tools=[])

    @cached_property
    def _call_format(self) -> CallFormat | None:
        return detect_call_format(self._tokenizer, self._adapter_template)

    @cached_property
    def _special_ids(self) -> dict[str, int]:
        return {
            token: token_id
            for token, token_id in self._tokenizer.get_added_vocab().items()
            if self._vocabulary.is_special_token(token_id)
        }

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        size = max(self._vocabulary_size, len(self._tokenizer))
        tokenizer: Any = self._tokenizer
        try:
            return llguidance.hf.from_tokenizer(tokenizer, size, sorted(self._eos_token_ids))
        except ValueError as error:
            raise ModelError(
                "tools, response_format and logprobs require llguidance, which cannot load this "
                f"tokenizer ({error}). Use another model."
            ) from error


def _get_unmarked_suffix(prompt: Rendered) -> str:
    """Return the end of the prompt, where the template may have opened or closed the reasoning."""
    start = prompt.offsets[prompt.spans[-1].end - 1][1] if prompt.spans else 0
    return prompt.text[max(start, len(prompt.text) - _SUFFIX_LENGTH) :]
