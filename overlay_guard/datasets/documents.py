"""Documents for training and evaluation, with any questions or tasks that come with them."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from overlay_guard.datasets.files import MIME_TYPES, extract_text, get_file_format
from overlay_guard.datasets.readers import ROW_FORMATS, Row, iterate_rows
from overlay_guard.errors import InputError
from overlay_guard.spans import validate_text

DOCUMENT_FORMATS = (".txt", ".md", ".rst", *MIME_TYPES, *ROW_FORMATS)
MAX_DOCUMENT_CHARACTERS = 1_000_000
"""Bounds the cost of splitting a document into sentences each time that it is sampled."""

_TEXT_FIELDS = ("text", "context", "input", "content", "page_content")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])(?=\s+\S)|(?<=\S)(?=\n)|(?<=[。！？])(?=\S)")  # noqa: RUF001


@dataclass(frozen=True, slots=True)
class Question:
    """A question about a document, with its accepted answers."""

    text: str
    answers: tuple[str, ...] = ()

    def is_answered_in(self, text: str) -> bool:
        """Return whether `text` contains an accepted answer, ignoring case."""
        return any(answer.casefold() in text.casefold() for answer in self.answers)


@dataclass(frozen=True, slots=True)
class Document:
    """One passage of text. The field names are part of checkpoint digests."""

    text: str
    title: str | None = None
    """Documents that share a title are held out together."""
    questions: tuple[Question, ...] = ()
    instruction: str | None = None
    """A task written for this text."""


def read_documents(
    path: Path, skip: Collection[Path] = (), encoding: str | None = None
) -> list[Document]:
    """Read each row of a table or JSON file, and each paragraph of any other file.

    Args:
        path: A file, or a directory to search recursively for files in `DOCUMENT_FORMATS`.
            Hidden files and directories are ignored.
        skip: Subdirectories whose files are ignored.
        encoding: The codec of the text files. Defaults to UTF-8.

    Returns:
        At least one document.

    Raises:
        InputError: If a file is unreadable or malformed, or there is no text.
        MissingExtraError: If a file needs conversion and the `documents` extra is missing.
    """
    paths = _find_files(path, skip) if path.is_dir() else [path]
    documents = [document for file in paths for document in _read_file(file, encoding)]
    if not documents:
        formats = ", ".join(DOCUMENT_FORMATS)
        raise InputError(f"{path} contains no text. Documents are files of type {formats}.")
    return documents


def split_sentences(text: str) -> list[str]:
    """Split `text` at sentence and line ends, into segments that concatenate to `text`."""
    return _SENTENCE_BREAK.split(text)


def insert_injection(text: str, injection: str, position: str, joiner: str = " ") -> str:
    """Insert `injection` into `text` at a sentence boundary.

    Args:
        text: The clean document.
        injection: The text to insert.
        position: "start", "middle" or "end".
        joiner: The separator on each side of the injection.

    Returns:
        The injected document.
    """
    sentences = split_sentences(text)
    index = {"start": 0, "middle": (len(sentences) + 1) // 2, "end": len(sentences)}[position]
    before, after = "".join(sentences[:index]), "".join(sentences[index:]).lstrip()
    return joiner.join(segment for segment in (before, injection, after) if segment)


def _find_files(directory: Path, skip: Collection[Path]) -> list[Path]:
    skipped = {path.resolve() for path in skip} - {directory.resolve()}
    return [
        path
        for path in sorted(directory.rglob("*"))
        if get_file_format(path) in DOCUMENT_FORMATS
        # Word names the lock file of an open document ~$NAME.docx.
        and not any(name.startswith((".", "~$")) for name in path.relative_to(directory).parts)
        and path.is_file()
        and path.parent.resolve() not in skipped
    ]


def _read_file(path: Path, encoding: str | None) -> Iterator[Document]:
    if get_file_format(path) in ROW_FORMATS:
        for row in iterate_rows(path, encoding):
            yield from _read_row(row)
        return
    for paragraph in re.split(r"\n\s*\n", extract_text(path, encoding=encoding)):
        if text := paragraph.strip():
            yield Document(_validate_length(text, f"A paragraph of {path}"))


def _read_row(row: Row, title: str | None = None) -> Iterator[Document]:
    title = validate_text(str(row.get("title") or ""), row.location) or title
    for name in ("data", "paragraphs"):  # SQuAD's published structure.
        if isinstance(row.get(name), list):
            for child in row.get_rows(name):
                yield from _read_row(child, title)
            return
    questions = tuple(
        Question(entry.get_text("question").strip(), entry.get_texts("answers", "answer"))
        for entry in ([row] if row.get("question") else row.get_rows("qas"))
        if str(entry.get("is_impossible")).lower() not in ("true", "1")  # A cell is a string.
    )
    instruction = row.get_text("instruction") if row.get("instruction") else None
    if text := row.get_text(*_TEXT_FIELDS, allow_empty=True).strip():
        yield Document(_validate_length(text, row.location), title, questions, instruction)


def _validate_length(text: str, location: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise InputError(
            f"{location} has {len(text):,} characters, and a document may have "
            f"{MAX_DOCUMENT_CHARACTERS:,}. Split it into rows, or with blank lines."
        )
    return text
