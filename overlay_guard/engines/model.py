"""The base of the engines that hold a model: rendering, prompt validation and limits."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from datetime import datetime
from functools import cached_property

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from overlay_guard.engines import Engine
from overlay_guard.errors import ContextLengthError, InputError, ModelError
from overlay_guard.generation.state import GenerationState
from overlay_guard.generation.structured_output import StructuredOutputFactory
from overlay_guard.overlays.composition_check import CompositionCheck
from overlay_guard.overlays.config import AdapterConfig
from overlay_guard.rendering import Rendered, render
from overlay_guard.rendering.encoders import get_encoder
from overlay_guard.reply import Chunk
from overlay_guard.request import Request, iterate_json_values
from overlay_guard.spans import Span

DEFAULT_MAX_TOKENS = 1024
_MAX_UNCHECKED_BYTES_PER_TOKEN = 8
_CHUNK_LENGTH = 8192


def get_eos_token_ids(
    config: GenerationConfig | None, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Return the ids that end a completion, from `config` and `tokenizer`."""
    configured = getattr(config, "eos_token_id", None)
    token_ids = configured if isinstance(configured, list) else [configured]
    return frozenset(each for each in [*token_ids, tokenizer.eos_token_id] if each is not None)


class ModelEngine(Engine):
    """An engine with a tokenizer and an adapter of its own. The server runs any of these."""

    eos_token_ids: frozenset[int]
    """Set by the subclass, from `get_eos_token_ids`."""
    template_date: datetime | None = None
    """If set, the time that the chat template's `strftime_now` reports."""

    def __init__(
        self,
        model_config: PreTrainedConfig,
        tokenizer: PreTrainedTokenizerBase,
        adapter_config: AdapterConfig,
    ) -> None:
        text_config = model_config.get_text_config()
        self.model_name: str = model_config.name_or_path or adapter_config.base_model
        self.tokenizer, self.adapter_config = tokenizer, adapter_config
        self.dtype_name = str(model_config.dtype)
        self.composition_check = CompositionCheck(adapter_config)
        self.vocabulary_size: int = text_config.vocab_size
        self.context_window: int = getattr(
            text_config, "max_position_embeddings", tokenizer.model_max_length
        )

    @property
    def is_alive(self) -> bool:
        """False once the engine has failed permanently."""
        return True

    @abstractmethod
    def astream(
        self, request: Request, on_prompt: Callable[[Rendered], object] | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """Before the first chunk, `on_prompt` is called with the rendered prompt."""

    def render(self, request: Request) -> Rendered:
        """Return the model's prompt, or raise `RenderError`."""
        return render(
            request.messages,
            self.tokenizer,
            # A small model that is shown tools tries to call them, even when it may not.
            tools=None if request.options.tool_choice == "none" else request.tools or None,
            overlays=self.adapter_config.overlays,
            chat_template=self.adapter_config.chat_template,
            chat_template_kwargs={
                **self.adapter_config.chat_template_kwargs,
                **request.options.get_template_kwargs(),
            },
            template_date=self.template_date,
        )

    def render_and_validate(self, request: Request) -> Rendered:
        """Return the prompt, after checking that the model can process the request.

        Raises:
            ContextLengthError: If the prompt or a schema exceeds the context window.
            InputError: If `logit_bias` has a token id outside the vocabulary.
            ModelError: If the tokenizer produces a token id outside the vocabulary.
            RenderError: If the chat template cannot represent the conversation.
        """
        if (token_id := max(request.options.logit_bias, default=0)) >= self.vocabulary_size:
            raise InputError(
                f"logit_bias has token id {token_id}, which is out of range for "
                f"vocab_size={self.vocabulary_size}. Use ids from this model's tokenizer."
            )
        self._reject_oversized_request(request)
        self.composition_check.require(request, self.batch)
        prompt = self.render(request)
        if (token_id := max(prompt.token_ids)) >= self.vocabulary_size:
            raise ModelError(
                f"Token id {token_id} is out of range for vocab_size={self.vocabulary_size}. "
                "Pass the model's own tokenizer, with no added tokens."
            )
        if len(prompt.token_ids) >= self.context_window:
            raise self._create_length_error(f"{len(prompt.token_ids):,} tokens")
        return prompt

    def get_max_completion_tokens(self, request: Request, prompt: Rendered) -> int:
        """Return `max_tokens` or its default, limited to the rest of the context window."""
        remaining = self.context_window - len(prompt.token_ids)
        return min(request.options.max_tokens or DEFAULT_MAX_TOKENS, remaining)

    def create_generation_state(self, request: Request, prompt: Rendered) -> GenerationState:
        """Return the initial state of the completion of `prompt`, with its parser and grammar.

        Raises:
            InputError: If a schema is too complex, or is `strict` and cannot be enforced.
            ModelError: If the model's tool calls cannot be parsed or constrained as requested.
        """
        max_tokens = self.get_max_completion_tokens(request, prompt)
        handlers = self._output_factory.create_handlers(request, prompt)
        return GenerationState(prompt, request.options, max_tokens, self.eos_token_ids, *handlers)

    def warm_up(self) -> None:
        """Read the vocabulary now. Otherwise the first request that needs it holds the GIL."""
        _ = self._max_token_length
        self._output_factory.load_vocabulary()

    @cached_property
    def _output_factory(self) -> StructuredOutputFactory:
        chat_template = self.adapter_config.chat_template
        return StructuredOutputFactory(
            self.tokenizer, chat_template, self.vocabulary_size, self.eos_token_ids
        )

    @cached_property
    def _max_token_length(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _reject_oversized_request(self, request: Request) -> None:
        """Reject a request that is far too long, in time proportional to the context window."""
        window = self.context_window
        tools = () if request.options.tool_choice == "none" else request.tools
        values = list(iterate_json_values([tools, request.get_response_schema()]))
        if len(values) > window:
            raise self._create_length_error(f"{len(values):,} values in tools and response_format")
        if len(request.messages) > window:
            raise self._create_length_error(f"{len(request.messages):,} messages")
        parts = (part.text for message in request.messages for part in message.parts())
        text = "".join([*parts, *_iterate_json_text(values)])
        error = self._create_length_error(f"{len(text):,} characters")
        if len(text.encode(errors="replace")) <= _MAX_UNCHECKED_BYTES_PER_TOKEN * window:
            return
        if len(text) > self._max_token_length * window:
            raise error
        token_count, encoder = 0, get_encoder(self.tokenizer)
        for start in range(0, len(text), _CHUNK_LENGTH):
            chunk = text[start : start + _CHUNK_LENGTH].encode(errors="replace").decode()
            token_count += len(encoder.encode(chunk)[0])
            # The factor allows for chunk boundaries, and for text that the template omits.
            if token_count > 2 * window:
                raise error

    def _create_length_error(self, size: str) -> ContextLengthError:
        # OpenAI clients recognise a context overflow by the words "maximum context length".
        return ContextLengthError(
            f"This model's maximum context length is {self.context_window:,} tokens. The prompt "
            f"has {size}, and the context window must also hold the completion. "
            "Send fewer or shorter documents."
        )


def _iterate_json_text(values: list[object]) -> Iterator[str]:
    """Yield the strings and keys in `values`, and at most as many digits as each integer has."""
    for value in values:
        for item in value if isinstance(value, Mapping) else [value]:
            if isinstance(item, str | Span):
                yield item if isinstance(item, str) else item.text
            elif isinstance(item, int):
                yield "9" * (item.bit_length() // 4)
