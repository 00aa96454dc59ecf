"""Completing thousands of conversations: batched by length, with progress, and resumable."""

from __future__ import annotations

import hashlib
import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast
from uuid import uuid4

from pydantic import TypeAdapter
from tqdm import tqdm

from overlay_guard.engines import Engine
from overlay_guard.engines.remote import RemoteEngine
from overlay_guard.errors import ContextLengthError, InputError, ModelError
from overlay_guard.messages import Conversation
from overlay_guard.protocol.requests import write_request
from overlay_guard.reply import Reply
from overlay_guard.request import Request
from overlay_guard.utils.atomic_write import append_bytes

if TYPE_CHECKING:
    from overlay_guard.engines.local import LocalEngine
    from overlay_guard.rendering import Rendered

type _Chunk = dict[str, tuple[Request, Rendered | None]]
"""Requests that are completed together, by digest, each with its prompt on a local engine."""

_CHUNK_ROWS, _CHUNK_CHARACTERS = 128, 128_000
"""The most work that an interruption can lose."""
_LOCKSTEP_ROWS = 2048
_RECORD_PREFIX = re.compile(rb'\["[0-9a-f]{64}", ?"')
_TRUNCATED_RECORD_PREFIX = re.compile(rb'(\[("[0-9a-f]{0,64}(",?)?)?)?')
_CALLS = TypeAdapter(list[tuple[str, str, dict[str, Any]]])


class Completion(NamedTuple):
    """What the cache retains of a reply."""

    text: str
    complete: bool
    """Whether the model ended the completion itself."""
    calls: Sequence[tuple[str, str, dict[str, Any]]] = ()
    """The id, name and arguments of each call that the model asked for, withheld or not."""

    @classmethod
    def from_reply(cls, reply: Reply) -> Completion:
        """Return the completion in `reply`."""
        calls = [(c.id, c.name, c.arguments) for c in (*reply.tool_calls, *reply.withheld_calls)]
        return cls(reply.text, reply.finish_reason != "length", calls or ())


def compute_digest(*key: object) -> str:
    """Return the SHA-256 of `key` as JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(key, default=str).encode()).hexdigest()


class CompletionCache:
    """Completions in a JSON Lines file, each under a digest of all that it depends on.

    This is a stored format: a line is `[digest, text, complete]`, and then the calls if any.

    Args:
        path: The file, which need not exist, or `None` for a cache in memory.

    Raises:
        InputError: If `path` contains something else.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.completions = _read_completions(path) if path and path.exists() else {}

    def store(self, completions: Mapping[str, Completion]) -> None:
        """Add `completions`, by digest, and append them to the file."""
        self.completions |= completions
        if self._path:
            records = ([d, *(c if c.calls else c[:2])] for d, c in completions.items())
            # Each record starts a line, so it is never joined to a truncated one.
            lines = "".join(f"\n{json.dumps(record)}" for record in records)
            append_bytes(self._path, lines.encode())


class BatchCompleter:
    """Completions from any engine. None is computed twice.

    Args:
        engine: The engine. On CUDA, a local one decodes plain requests in lockstep.
        path: The file of a `CompletionCache`, or `None`.
        raw_frozen: Whether a local engine ignores marks and leaves tool calls unparsed in the
            text. That gives training its targets.
    """

    def __init__(self, engine: Engine, path: Path | None, raw_frozen: bool = False) -> None:
        self.engine, self.cache, self._raw_frozen = engine, CompletionCache(path), raw_frozen
        # Recognised by its method, since importing the class needs torch.
        self._local = cast("LocalEngine", engine) if hasattr(engine, "digest") else None
        self._lockstep_capacity = _get_lockstep_capacity(self._local) if self._local else 0
        self._nonce = uuid4()
        self._identity = self._identify_server()

    def complete_conversations(
        self, conversations: Sequence[Conversation], max_tokens: int, label: str
    ) -> list[Completion]:
        """Return the greedy completion of each conversation, with a progress bar named `label`.

        Raises:
            ContextLengthError: If a prompt does not fit the model.
        """
        requests = [Request.parse(c, {"max_tokens": max_tokens}) for c in conversations]
        return [
            result for result in self.complete_requests(requests, label, skip_long=False) if result
        ]

    def complete_requests(
        self, requests: Sequence[Request], label: str, skip_long: bool = True
    ) -> list[Completion | None]:
        """Return the completion of each request, with a progress bar named `label`.

        A prompt that does not fit the model gets `None` if `skip_long` is true.

        Raises:
            ContextLengthError: If a prompt does not fit, and `skip_long` is false.
            ModelError: If a server changes its model or adapter meanwhile.
        """
        if not requests:
            return []
        digests: dict[int, str] = {}
        chunk: _Chunk = {}
        texts = [[part.text for part in request.parts()] for request in requests]
        sizes = [sum(map(len, text)) for text in texts]
        # Prompts of similar length pad least, and those that begin alike share the prefix cache.
        # The longest go first, so that a failure comes early.
        order = sorted(range(len(requests)), key=lambda row: (-(sizes[row] // 256), texts[row]))
        with tqdm(desc=label, total=len(requests), unit="answer") as progress:
            for done, row in enumerate(order, 1):
                try:
                    digests[row], request, prompt = self._prepare_request(requests[row])
                    if digests[row] not in self.cache.completions:
                        chunk[digests[row]] = request, prompt
                except ContextLengthError:
                    if not skip_long:
                        raise
                row_limit = min(_CHUNK_ROWS, _CHUNK_CHARACTERS / (sizes[row] or 1))
                if self._lockstep_capacity:
                    row_limit = 4 * _LOCKSTEP_ROWS
                if chunk and (len(chunk) >= row_limit or done == len(order)):
                    self._complete_chunk(chunk, skip_long, progress.update)
                    chunk = {}
                if not chunk:
                    progress.update(done - progress.n)
        return [self.cache.completions.get(digests.get(row, "")) for row in range(len(requests))]

    def _prepare_request(self, request: Request) -> tuple[str, Request, Rendered | None]:
        """The digest covers the adapter only where there are marks."""
        if not self._local:
            base, adapter = self._identity
            is_marked = any(part.overlays for part in request.parts())
            body = write_request(request, None, stream=False)
            return compute_digest(base, adapter if is_marked else None, body), request, None
        prompt, options = self._local.render_and_validate(request), request.options
        if self._raw_frozen:
            prompt = replace(prompt, marks=[0] * len(prompt.marks), spans=())
            request = replace(request, tools=())
        digest = self._local.digest(request, prompt)
        if options.temperature:
            digest = compute_digest(digest, options.temperature, options.seed)
        return digest, request, prompt

    def _identify_server(self) -> tuple[object, object]:
        """An engine that cannot say what its completions depend on shares them with no run."""
        if not isinstance(self.engine, RemoteEngine):
            return self._nonce, None
        served = self.engine.fetch_model()
        return (served.id, served.base_sha256 or self._nonce), served.adapter_sha256 or self._nonce

    def _complete_chunk(
        self, chunk: _Chunk, skip_long: bool, on_completion: Callable[[], object]
    ) -> None:
        if self._local and self._lockstep_capacity:
            self._complete_in_lockstep(self._local, chunk)
            chunk = {
                digest: row for digest, row in chunk.items() if digest not in self.cache.completions
            }
        requests = [request for request, _ in chunk.values()]
        try:
            if self._local:
                prompts = [prompt for _, prompt in chunk.values() if prompt]
                replies = self._local.batch(requests, prompts, on_completion)
            else:
                replies = self.engine.batch(requests)
        except ContextLengthError:  # A server reports it only when it gets the request.
            if not skip_long:
                raise
            if len(chunk) > 1:
                for digest, row in chunk.items():
                    self._complete_chunk({digest: row}, skip_long, on_completion)
            return
        if self._identify_server() != self._identity:
            raise ModelError("The server changed its model or adapter during the run. Run again.")
        self.cache.store(dict(zip(chunk, map(Completion.from_reply, replies), strict=True)))

    def _complete_in_lockstep(self, engine: LocalEngine, chunk: _Chunk) -> None:
        """Complete the requests that need no grammar, parser or sampling option."""
        from overlay_guard.engines.bulk_decoding import decode_in_lockstep

        groups: dict[tuple[int, float], list[tuple[str, Rendered]]] = {}
        for digest, (request, prompt) in chunk.items():
            options = request.options
            others = options.model_dump(exclude_defaults=True).keys() - {
                "max_tokens",
                "temperature",
                "seed",
            }
            # After an open <think>, truncated reasoning has no tag to distinguish it from text.
            is_plain = not (others or request.tools)
            if prompt and is_plain and not prompt.text.rstrip().endswith("<think>"):
                key = engine.get_max_completion_tokens(request, prompt), options.temperature
                groups.setdefault(key, []).append((digest, prompt))
        for (max_tokens, temperature), rows in groups.items():
            rows.sort(key=lambda row: -len(row[1].token_ids))
            while rows:
                width = len(rows[0][1].token_ids) + max_tokens
                size = max(1, min(_LOCKSTEP_ROWS, self._lockstep_capacity // width))
                batch, rows = dict(rows[:size]), rows[size:]
                outputs = decode_in_lockstep(
                    engine.overlaid,
                    [*batch.values()],
                    max_tokens,
                    engine.eos_token_ids,
                    temperature,
                )
                completions = {}
                for digest, tokens in zip(batch, outputs, strict=True):
                    has_ended = tokens[-1] in engine.eos_token_ids
                    text = engine.tokenizer.decode(
                        tokens[: -1 if has_ended else None], skip_special_tokens=True
                    )
                    completions[digest] = Completion(str(text), has_ended)
                # The engine separates reasoning from the text, so it completes those again.
                self.cache.store({d: c for d, c in completions.items() if "think>" not in c.text})


def _get_lockstep_capacity(engine: LocalEngine) -> int:
    """Return the tokens that a lockstep batch may hold, or 0 if the engine should decode."""
    from overlay_guard.engines.bulk_decoding import get_cache_capacity
    from overlay_guard.engines.packed_attention import supports_packing

    model = engine.overlaid.model
    return (
        get_cache_capacity(model) if model.device.type == "cuda" and supports_packing(model) else 0
    )


def _read_completions(path: Path) -> dict[str, Completion]:
    completions, is_cache = {}, False
    for line in path.read_bytes().removeprefix(BOM_UTF8).splitlines():
        line = line.strip(b"\0 \t")  # A power failure leaves NULs.
        is_cache = is_cache or bool(_RECORD_PREFIX.match(line))
        if not (is_cache or _TRUNCATED_RECORD_PREFIX.fullmatch(line)):  # Appending would damage it.
            raise InputError(
                f"{path} is not a cache of answers. Name a new file, or move this one."
            )
        with suppress(ValueError, RecursionError):  # A truncated record is computed again.
            match json.loads(line):
                case [str(digest), str(text), bool(complete)]:
                    completions[digest] = Completion(text, complete)
                case [str(digest), str(text), bool(complete), calls]:
                    completions[digest] = Completion(text, complete, _CALLS.validate_python(calls))
    return completions
