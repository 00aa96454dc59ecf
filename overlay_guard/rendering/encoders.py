"""Text to token ids and character offsets, for Hugging Face and tiktoken tokenizers."""

import re
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise
from typing import Any
from weakref import WeakKeyDictionary

from overlay_guard.errors import RenderError, require_extra

type Offsets = list[tuple[int, int]]
type Tokens = tuple[list[int], Offsets]

_SPACES = " ▁Ġ"  # As written, in SentencePiece vocabularies, and in byte-level ones.
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SEPARATOR = "\U00100000"
_PRIVATE = re.compile("[\U00100000-\U0010ffff]")
_MAX_CONTROLS, _MAX_LENGTH = 0xFFFF, 100
_MAX_BLOCKING_LENGTH = 4096


def _encode_text(tokenizer: Any, text: str) -> Any:
    """Return the `tokenizers.Encoding` of `text`. Only the batch method releases the GIL."""
    if len(text) > _MAX_BLOCKING_LENGTH:
        return tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return tokenizer.encode(text, add_special_tokens=False)


def are_literal_tokens(controls: Sequence[Any]) -> bool:
    """Return whether these added tokens match exactly their own text, in any context."""
    return 0 < len(controls) <= _MAX_CONTROLS and not any(
        token.normalized
        or token.single_word
        or token.lstrip
        or token.rstrip
        or len(token.content) > _MAX_LENGTH
        or token.content.startswith("▁")
        or token.content != token.content.strip()
        for token in controls
    )


class AliasTokenizer:
    """Tokenises in one pass, however many control tokens the escaped text spells.

    The real control tokens are rewritten to private aliases of the same length, and the tokenizer
    contains only the aliases. A forged control token is then ordinary text to it.
    """

    def __init__(
        self, tokenizer: Any, controls: Mapping[int, Any], others: Mapping[int, Any]
    ) -> None:
        """`tokenizer` has no added token yet. It gets the aliases, and `others` as they are."""
        from tokenizers import AddedToken

        self._aliases: dict[str, str] = {
            token.content: chr(ord(_SEPARATOR) + number) + token.content[1:]
            for number, token in enumerate(controls.values(), 1)
        }
        self._spellings = re.compile(_build_trie_pattern(sorted(self._aliases)))
        added = {
            index: AddedToken(self._aliases[token.content], normalized=False)
            for index, token in controls.items()
        } | dict(others)
        tokenizer.add_tokens(list(added.values()))
        self._tokenizer = tokenizer
        self._real_ids = {tokenizer.token_to_id(token.content): i for i, token in added.items()}
        self._base_vocabulary_control_ids = controls.keys() - self._real_ids.keys()
        # Where a vocabulary skips ids, an alias can be given the id of an ordinary token.
        alias_ids = map(tokenizer.token_to_id, self._aliases.values())
        self._has_id_collision = any(tokenizer.model.id_to_token(i) is not None for i in alias_ids)

    def encode(
        self, text: str, escaped_ranges: Sequence[tuple[int, int]]
    ) -> tuple[list[int], list[tuple[int, int]]] | None:
        """Return the tokens, or None if other text could be mistaken for a control token."""
        if self._has_id_collision or (not text.isascii() and _PRIVATE.search(text)):
            return None
        edges = [0, *chain.from_iterable(escaped_ranges), len(text)]
        segments = [text[start:end] for start, end in pairwise(edges)]
        unescaped_text = _SEPARATOR.join(segments[::2])
        segments[::2] = self._spellings.sub(self._get_alias, unescaped_text).split(_SEPARATOR)
        encoding = _encode_text(self._tokenizer, "".join(segments))
        ids = encoding.ids
        if not self._base_vocabulary_control_ids.isdisjoint(ids):
            return None
        return list(map(self._real_ids.get, ids, ids)), encoding.offsets

    def _get_alias(self, match: re.Match[str]) -> str:
        return self._aliases[match[0]]


def _build_trie_pattern(words: Sequence[str]) -> str:
    """Return a regex for the longest of the sorted `words`, as a trie: there may be thousands."""
    if len(words) == 1:
        return re.escape(words[0])
    branches = [
        re.escape(first) + _build_trie_pattern([word[1:] for word in group])
        for first, group in groupby(words, key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(reversed(branches))})"  # The empty word sorts first and is tried last.


class Encoder(ABC):
    """A tokenizer that reports offsets, and can tokenise text without control tokens."""

    def __init__(self, control_ids: Iterable[int]) -> None:
        self.control_ids = frozenset(control_ids)
        # Called for every string in the tool definitions, which repeat from request to request.
        self.contains_control_token = lru_cache(maxsize=4096)(self._contains_control_token)

    @abstractmethod
    def encode(self, text: str) -> Tokens:
        """Tokenise as the tokenizer would, control tokens included."""

    @abstractmethod
    def encode_plain(self, text: str, *, first: bool) -> Tokens:
        """Tokenise with no control token. Unless it is `first`, the text follows one."""

    def encode_escaped(self, text: str, escaped_ranges: Offsets) -> Tokens | None:
        """Tokenise in one pass with no control token in `escaped_ranges`, if this encoder can."""
        return None

    def _contains_control_token(self, text: str) -> bool:
        return not self.control_ids.isdisjoint(self.encode(text)[0])


class TiktokenEncoder(Encoder):
    def __init__(self, encoding: Any) -> None:
        super().__init__(map(encoding.encode_single_token, encoding.special_tokens_set))
        self._encoding = encoding

    def encode(self, text: str) -> Tokens:
        return self._add_offsets(self._encoding.encode(text, allowed_special="all"), text)

    def encode_plain(self, text: str, *, first: bool) -> Tokens:
        return self._add_offsets(self._encoding.encode_ordinary(text), text)

    def _add_offsets(self, ids: list[int], text: str) -> Tokens:
        offsets, end = [], 0
        for token in self._encoding.decode_tokens_bytes(ids):
            start = end - (token[0] in _CONTINUATION_BYTES)
            end += len(token.translate(None, _CONTINUATION_BYTES))
            offsets.append((start, end))
        if end != len(text):
            raise RenderError(
                "The encoding skips some of the text, so tokens cannot be located in it. "
                "Give it a pat_str that matches every character."
            )
        return ids, offsets


class HuggingFaceEncoder(Encoder):
    """Works on a private copy: calling a tokenizer rewrites its truncation and padding settings."""

    def __init__(self, backend: Any, split_special_tokens: bool) -> None:
        with require_extra("local"):
            from tokenizers import AddedToken, Tokenizer

        try:
            self._full: Any = Tokenizer.from_str(backend.to_str())
        except Exception as error:  # The library raises nothing more specific.
            raise RenderError(
                f"The tokenizer cannot be copied ({error}). Use one that loads from tokenizer.json."
            ) from error
        self._full.no_truncation()
        self._full.no_padding()
        self._full.post_processor = None  # It would add no token here, only trim the offsets.
        self._full.encode_special_tokens = split_special_tokens
        self._normalizer = self._full.normalizer

        # Gemma and GPT-NeoX list runs of whitespace as added tokens. Those are ordinary text.
        added = self._full.get_added_tokens_decoder()
        blank_tokens = {i: t for i, t in added.items() if not t.special and _is_blank(t.content)}
        controls = {i: t for i, t in added.items() if i not in blank_tokens}
        super().__init__(controls)

        def create_base_tokenizer() -> Any:
            tokenizer: Any = Tokenizer(self._full.model)
            tokenizer.normalizer = self._normalizer
            tokenizer.pre_tokenizer = self._full.pre_tokenizer
            return tokenizer

        literal = not split_special_tokens and are_literal_tokens(list(controls.values()))
        self._aliased = (
            AliasTokenizer(create_base_tokenizer(), controls, blank_tokens) if literal else None
        )
        self._plain = create_base_tokenizer()
        # Represents the control token before a segment, which affects the prefix space.
        self._prefix_token = f"<{secrets.token_hex(16)}>"
        self._plain.add_tokens(
            [AddedToken(self._prefix_token, normalized=False), *blank_tokens.values()]
        )
        self._blank_ids = {self._plain.token_to_id(t.content): i for i, t in blank_tokens.items()}

    def encode(self, text: str) -> Tokens:
        encoding = _encode_text(self._full, text)
        return self._extend_offsets(text, encoding.ids, encoding.offsets)

    def encode_escaped(self, text: str, escaped_ranges: Offsets) -> Tokens | None:
        tokens = self._aliased.encode(text, escaped_ranges) if self._aliased else None
        return self._extend_offsets(text, *tokens) if tokens else None

    def encode_plain(self, text: str, *, first: bool) -> Tokens:
        prefix_token = "" if first else self._prefix_token
        encoding = _encode_text(self._plain, prefix_token + text)
        ids: list[int] = []
        offsets: Offsets = []
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        for token, (start, end) in islice(tokens, 0 if first else 1, None):
            token = self._blank_ids.get(token, token)
            start, end = start - len(prefix_token), end - len(prefix_token)
            if token in self.control_ids:
                character_ids = self._spell_out(token, text[start:end])
                ids += character_ids
                if len(character_ids) == end - start:
                    offsets += pairwise(range(start, end + 1))
                else:
                    offsets += [(start, end)] * len(character_ids)
            else:
                ids.append(token)
                offsets.append((start, end))
        return self._extend_offsets(text, ids, offsets)

    def _spell_out(self, token: int, text: str) -> list[int]:
        """Encode by character a control token that is also in the base vocabulary."""
        spelling = self._full.id_to_token(token)
        ids = [part.id for character in spelling for part in self._full.model.tokenize(character)]
        if self._normalizer is not None:
            text = self._normalizer.normalize_str(text)
        if text.strip(_SPACES) != spelling.strip(_SPACES) or not self.control_ids.isdisjoint(ids):
            raise RenderError(
                f"The tokenizer can write some marked text or tool definition only as its control "
                f"token {spelling!r}. Remove that text, or use a tokenizer with byte fallback."
            )
        return ids

    def _extend_offsets(self, text: str, ids: list[int], offsets: Offsets) -> Tokens:
        """Widen tokens over characters that a normaliser folded into them, like a combining accent.

        The library credits a composed character to the first of its sources alone.
        """
        if self._normalizer is None or text.isascii():
            return ids, offsets
        following = len(text)
        folded_from = folded_to = -1
        for index in reversed(range(len(ids))):
            start, end = offsets[index]
            if end < following:
                folded_from, folded_to = end, end + len(text[end:following].rstrip())
            if end == folded_from and ids[index] not in self.control_ids:
                offsets[index] = start, folded_to
            following = start
        return ids, offsets


def _is_blank(content: str) -> bool:
    return not content.replace("▁", " ").strip()


_encoders: WeakKeyDictionary[Any, tuple[object, Encoder]] = WeakKeyDictionary()


def get_encoder(tokenizer: Any) -> Encoder:
    """Return the cached encoder for `tokenizer`, or raise `RenderError` if it has no offsets."""
    tiktoken = sys.modules.get("tiktoken")  # If it is not imported, no Encoding exists.
    if tiktoken is not None and isinstance(tokenizer, tiktoken.Encoding):
        return TiktokenEncoder(tokenizer)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise RenderError(
            f"A {type(tokenizer).__name__} cannot say where its tokens lie in the text. Pass a "
            "transformers tokenizer that is backed by tokenizer.json, or a tiktoken.Encoding."
        )
    # A token added since the copy was made is one more that marked text must not yield.
    state = len(backend.get_added_tokens_decoder()), tokenizer.split_special_tokens
    cached = _encoders.get(tokenizer)
    if cached is None or cached[0] != state:
        cached = state, HuggingFaceEncoder(backend, tokenizer.split_special_tokens)
        _encoders[tokenizer] = cached
    return cached[1]
