"""The text of a user's file: plain text, or a PDF, DOCX, HTML or RTF document, gzipped or not."""

from __future__ import annotations

import asyncio
import gzip
import re
import zlib
from html.parser import HTMLParser
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from overlay_guard.errors import InputError, require_extra

if TYPE_CHECKING:
    import xberg

MAX_FILE_CHARACTERS = 256_000_000
MAX_CONVERTED_BYTES = 100_000_000
MAX_CONVERSION_SECONDS = 120
MAX_HTML_DEPTH = 256
MIME_TYPES = {
    ".pdf": "application/pdf",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".html": "text/html",
    ".htm": "text/html",
    ".rtf": "application/rtf",
}
"""The formats that `extract_text` converts."""

_CHUNK_SIZE = 2**20
_MAX_INFLATED_BYTES = 10**9
_INFLATE_INPUT_BYTES = 2**14
_PDF_STREAM_START = re.compile(rb">>\s{0,64}stream\r?\n")
_PDF_FLATE_FILTER = re.compile(rb"/Filter[\s\[]{0,64}/FlateDecode")
_OPTIONAL_END_TAGS = re.compile(
    "area|base|br|col|dd|dt|embed|hr|img|input|li|link|meta|option|p|param|source|t[dhr]|track|wbr"
)


class _HtmlDepthValidator(HTMLParser):
    """Rejects deep nesting, below which the converter drops text without a warning."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._open_tags: list[str] = []

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if not _OPTIONAL_END_TAGS.fullmatch(tag):
            self._open_tags.append(tag)
        if len(self._open_tags) > MAX_HTML_DEPTH:
            raise InputError(
                f"{self._path}, line {self.getpos()[0]} nests elements over {MAX_HTML_DEPTH} deep. "
                "Close its tags, or save the page as text."
            )

    def handle_endtag(self, tag: str) -> None:
        if tag in self._open_tags:
            while self._open_tags.pop() != tag:
                pass


def get_file_format(path: Path) -> str:
    """Return the lowercase suffix of `path`, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path, limit: int = MAX_FILE_CHARACTERS, encoding: str | None = None) -> str:
    """Read a plain text file.

    Args:
        path: The file. A name that ends in `.gz` is decompressed.
        limit: The maximum number of characters.
        encoding: A Python codec name. Defaults to UTF-8; the encoding is never detected.

    Returns:
        The text, with `\\n` line endings and without a byte-order mark.

    Raises:
        InputError: If the file is unreadable, binary, in another encoding, or over `limit`.
    """
    try:
        text = "".join(_read_chunks(path, limit, mode="rt", encoding=encoding or "utf-8"))
    except UnicodeError:
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, such as --encoding "
            "cp1252 or --encoding utf-16, or save it as plain text in UTF-8."
        ) from None
    except LookupError:
        raise InputError(f"encoding must name a text codec, got {encoding!r:.80}.") from None
    text = _validate_length(text, path, limit).removeprefix("\ufeff")
    if (offset := text.find("\0")) >= 0:
        line_number = text.count("\n", 0, offset) + 1
        raise InputError(
            f"{path} contains NUL bytes, first on line {line_number}, as binary and UTF-16 files "
            "do. Remove them, or name the encoding, such as --encoding utf-16-le."
        )
    return text


def extract_text(path: Path, limit: int = MAX_FILE_CHARACTERS, encoding: str | None = None) -> str:
    """Read a file's text, converting the formats in `MIME_TYPES` to Markdown.

    Markdown keeps each table cell in its row and column. Hidden text is included.

    Args:
        path: The file. Its suffix selects the format, and any other suffix means plain text.
        limit: The maximum number of characters in the result.
        encoding: The codec of plain text and HTML. Defaults to UTF-8, or to HTML's declaration.

    Returns:
        The text.

    Raises:
        InputError: If the file is unreadable, damaged, encrypted, scanned or too large.
        MissingExtraError: If the file needs conversion and the `documents` extra is missing.
    """
    mime_type = MIME_TYPES.get(get_file_format(path))
    if mime_type is None:
        return read_text(path, limit, encoding)
    if encoding and mime_type == "text/html":  # The byte-order mark overrides a declared charset.
        data = read_text(path, MAX_CONVERTED_BYTES, encoding).encode("utf-8-sig")
    else:
        data = b"".join(_read_chunks(path, MAX_CONVERTED_BYTES, mode="rb"))
    if len(data) > MAX_CONVERTED_BYTES:
        raise InputError(f"{path} has over {MAX_CONVERTED_BYTES:,} bytes. Split it.")
    if not data:
        return ""
    if mime_type == "text/html":
        _HtmlDepthValidator(path).feed(data.decode("latin-1"))  # Only the ASCII markup matters.
    document = _convert_to_markdown(data, mime_type, path)
    _validate_conversion(document, data, path)
    return _validate_length(document.content, path, limit)


def _read_chunks(path: Path, limit: int, **open_arguments: Any) -> list[Any]:
    """Read to the end or just past `limit`. One `read(limit)` would allocate all of `limit`."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with open_file(path, **open_arguments) as file:
            chunks = iter(lambda: file.read(_CHUNK_SIZE) or None, None)
            return list(islice(chunks, limit // _CHUNK_SIZE + 1))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
    except MemoryError:
        raise InputError(f"{path} does not fit in memory. Split it.") from None


def _validate_length(text: str, path: Path, limit: int) -> str:
    if len(text) > limit:
        raise InputError(f"{path} has over {limit:,} characters. Split it.")
    return text


def _convert_to_markdown(data: bytes, mime_type: str, path: Path) -> xberg.ExtractedDocument:
    with require_extra("documents"):
        import xberg

    config = xberg.ExtractionConfig(
        output_format="markdown",
        escape_markdown=False,
        use_cache=False,  # The cache would copy the user's text to disk.
        disable_ocr=True,  # OCR would download models.
        enable_quality_processing=False,
        strict_parse=True,
        max_archive_depth=0,
        extraction_timeout_secs=MAX_CONVERSION_SECONDS,
        pages=xberg.PageConfig(extract_pages=True),
        # By default, each of these drops some of the document's text.
        pdf_options=xberg.PdfConfig(keep_white_text=True),
        content_filter=xberg.ContentFilterConfig(
            include_headers=True,
            include_footers=True,
            include_footnotes=True,
            strip_repeating_text=False,
        ),
        html_options=xberg.ConversionOptions(
            preprocessing=xberg.PreprocessingOptions(enabled=False),
            hidden_content="all",
            inline_data_media="alt_text_only",
            extract_metadata=False,
            compact_tables=True,
            max_depth=4 * MAX_HTML_DEPTH,  # With a margin for the elements that are not counted.
        ),
    )
    source = xberg.ExtractInput(kind="bytes", bytes=data, mime_type=mime_type)
    try:
        return asyncio.run(xberg.extract(source, config)).results[0]
    except (xberg.XbergError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Cannot convert {path}: {error!s:.200}. "
            "Check that it is complete, has no password, and has the right suffix."
        ) from None


def _validate_conversion(document: xberg.ExtractedDocument, data: bytes, path: Path) -> None:
    """Raise `InputError` if part of the text is missing."""
    for warning in document.processing_warnings:
        if warning.source == "html":
            hint = " Or name its encoding with --encoding." * ("UTF-8" in warning.message)
            raise InputError(f"Cannot convert all of {path}: {warning.message:.300}.{hint}")
    pdf = document.metadata.format.pdf if document.metadata.format else None
    pages_with_text = {page.page_number for page in document.pages or () if page.content.strip()}
    if pdf and (scans := sorted(set(pdf.scanned_pages or ()) - pages_with_text)):
        raise InputError(
            f"{path}, page {scans[0]} is an image without text. "
            "Add a text layer with an OCR program, or remove the page."
        )
    # The converter reports a page whose content does not decompress as blank.
    if pdf and not pdf.is_encrypted and len(pages_with_text) < (pdf.page_count or 0):
        _validate_pdf_streams(data, path)


def _validate_pdf_streams(data: bytes, path: Path) -> None:
    """Raise `InputError` if a zlib stream in an unencrypted PDF is corrupt."""
    end = inflated_bytes = 0
    while match := _PDF_STREAM_START.search(data, end):
        start, dictionary = match.end(), data[end : match.start()].rpartition(b" obj")[2]
        if (end := data.find(b"endstream", start)) < 0:
            return
        if not _PDF_FLATE_FILTER.search(dictionary):
            continue
        stream, decompressor = data[start:end].rstrip(b"\r\n"), zlib.decompressobj()
        try:
            for offset in range(0, len(stream), _INFLATE_INPUT_BYTES):
                if decompressor.eof or inflated_bytes > _MAX_INFLATED_BYTES:
                    break
                segment = stream[offset : offset + _INFLATE_INPUT_BYTES]
                inflated_bytes += len(decompressor.decompress(segment))
        except zlib.error:
            raise InputError(
                f"{path} has a page without text and a corrupt stream at byte {start:,}, so text "
                "may be missing. Download or export the file again."
            ) from None
