"""`overlay-guard ask` and `inspect`: answer a question about files, or show its marked prompt."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from overlay_guard.cli.options import (
    PATH,
    POSITIVE_INTEGER,
    ModelOptions,
    add_chat_template_option,
    add_encoding_option,
    add_json_option,
    add_model_options,
    add_server_options,
    combine_options,
    escape_control_characters,
    format_marked_prompt,
    format_single_line,
)
from overlay_guard.datasets.files import extract_text
from overlay_guard.datasets.readers import Row, read_rows
from overlay_guard.errors import InputError
from overlay_guard.evaluation.defenses import remove_conversation_marks
from overlay_guard.guard import Guard
from overlay_guard.messages import MAX_CHARACTERS, Conversation
from overlay_guard.protocol.messages import read_message, read_tool
from overlay_guard.reply import MarkedRange, Reply
from overlay_guard.request import ChatOptions, Request
from overlay_guard.spans import Span, untrusted

SYSTEM_PROMPT = "Answer the user's request using the documents."

_add_prompt_options = combine_options(
    click.argument("question", required=False),
    click.argument("files", metavar="[FILE]...", nargs=-1, type=PATH),
    click.option(
        "--messages",
        "messages_path",
        type=PATH,
        help='Instead of a question: a JSON list of messages, or {"messages": [], "tools": []}.',
    ),
    add_encoding_option,
    add_chat_template_option,
)


@click.command("ask")
@_add_prompt_options
@click.option("--compare", is_flag=True, help="Also show the answer without the overlay.")
@click.option("--max-tokens", type=POSITIVE_INTEGER, default=256, show_default=True, metavar="N")
@add_json_option("Print the reply and its provenance.")
@add_model_options
@add_server_options
def ask_question(
    question: str | None,
    files: Sequence[Path],
    messages_path: Path | None,
    encoding: str | None,
    chat_template_kwargs: dict[str, Any] | None,
    compare: bool,
    max_tokens: int,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Answer a question from your files.

    Each FILE is plain text, PDF, DOCX, HTML or RTF, and is sent whole as untrusted text.
    """
    request = _build_request(question, files, messages_path, encoding, chat_template_kwargs)
    guard, messages = ModelOptions(**model_options).load_guard(), request.messages
    options: ChatOptions = {"max_tokens": max_tokens, "chat_template_kwargs": chat_template_kwargs}
    if request.tools:
        options |= {"tools": request.tools, "tool_choice": request.options.tool_choice}
    if as_json:
        result = asdict(guard.chat(messages, **options))
        if compare:
            result["unguarded_text"] = guard.chat(
                remove_conversation_marks(messages), **options
            ).text
        print(json.dumps(result, indent=2))
        return
    if compare:
        print("Without the overlay:")
        _stream_reply(guard, remove_conversation_marks(messages), options)
        print("\nWith the overlay:")
    provenance = _stream_reply(guard, messages, options).provenance
    print(f"[{provenance.marked_tokens} tokens marked]", file=sys.stderr)
    for span in provenance.spans:
        if span.injection_score is not None:
            print(_format_injection_score(span), file=sys.stderr)


@click.command("inspect")
@_add_prompt_options
@add_json_option("Print token ids, marks and spans.")
@add_model_options
def inspect_prompt(
    question: str | None,
    files: Sequence[Path],
    messages_path: Path | None,
    encoding: str | None,
    chat_template_kwargs: dict[str, Any] | None,
    as_json: bool,
    **model_options: Any,
) -> None:
    """Show which tokens of a prompt are marked."""
    request = _build_request(question, files, messages_path, encoding, chat_template_kwargs)
    engine = ModelOptions(**model_options).load_engine()
    prompt = engine.render(request)
    if as_json:
        tokens = {"token_ids": prompt.token_ids, "marks": prompt.marks}
        print(json.dumps({"text": prompt.text, **tokens, "spans": [*map(asdict, prompt.spans)]}))
    else:
        print(format_marked_prompt(prompt, prompt.spans))
        print(f"{prompt.marked_tokens} of {len(prompt.token_ids)} tokens are marked.")
        for span in prompt.spans:
            source = _format_source(span)
            print(f"  tokens {span.start}-{span.end - 1}: {'+'.join(span.overlays)}, {source}")
    if len(prompt.token_ids) >= engine.context_window:
        print(
            f"[too long to answer: the prompt has {len(prompt.token_ids):,} tokens, and the "
            f"model's context window is {engine.context_window:,}, including the answer]",
            file=sys.stderr,
        )


def _format_injection_score(span: MarkedRange) -> str:
    line = f"{_format_source(span)}: injection score {span.injection_score:.2f}"
    if span.injection_range:
        line += ", characters {}-{}".format(*span.injection_range)
    return f"[{line}]"


def _format_source(span: MarkedRange) -> str:
    return format_single_line(span.source or "no source")


def _stream_reply(guard: Guard, messages: Conversation, options: ChatOptions) -> Reply:
    replies = []
    for chunk in guard.stream(messages, **options):
        print(escape_control_characters(chunk.text), end="\n" if chunk.reply else "", flush=True)
        replies += [chunk.reply] if chunk.reply else []
    (reply,) = replies
    for label, calls in (("call", reply.tool_calls), ("withheld call", reply.withheld_calls)):
        for call in calls:
            print(f"[{label}: {format_single_line(call.name)} {json.dumps(call.arguments)}]")
    if reply.finish_reason == "length":
        print("[truncated: raise --max-tokens, or send less text]", file=sys.stderr)
    return reply


def _build_request(
    question: str | None,
    files: Sequence[Path],
    messages_path: Path | None,
    encoding: str | None,
    chat_template_kwargs: dict[str, Any] | None,
) -> Request:
    options: ChatOptions = {"chat_template_kwargs": chat_template_kwargs}
    if messages_path and question is None:
        return _read_request(messages_path, encoding, options)
    if messages_path or question is None or not files:
        raise click.UsageError('Give either "QUESTION" FILE... or --messages PATH.')
    if not question.strip():
        raise InputError("The question is empty.")
    content: list[str | Span] = ["Documents:\n"]
    for path in files:
        if not (text := extract_text(path, MAX_CHARACTERS, encoding).strip()):
            raise InputError(f"{path} contains no text.")
        content += [untrusted(text, source=_get_source_label(path)), "\n\n"]
    messages: Conversation = [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": [*content, f"Question: {question}"]},
    ]
    return Request.parse(messages, options)


def _get_source_label(path: Path) -> str:
    """Return `path` as valid Unicode: a file name need not be UTF-8, but JSON must be."""
    return os.fsencode(path).decode(errors="replace")


def _read_request(path: Path, encoding: str | None, options: ChatOptions) -> Request:
    """Parse `path` with the server's request parser, so that the marks equal the server's."""
    rows = read_rows(path, encoding)
    body = rows[0]
    if "messages" not in body.fields:
        body = Row({"messages": [dict(row.fields) for row in rows]}, str(path))
    elif len(rows) > 1:
        raise InputError(f"{path} contains {len(rows):,} conversations. Give one at a time.")
    messages, tools = body.get_nested("messages"), body.get_nested("tools")
    try:
        if isinstance(messages, list):
            messages = [read_message(m) if isinstance(m, dict) else m for m in messages]
        options = options | {"tools": read_tool(tools), "tool_choice": body.get("tool_choice")}
        return Request.parse(messages, options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
