"""The rows of a user's JSON, JSON Lines, CSV or TSV file."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from overlay_guard.datasets.files import MAX_FILE_CHARACTERS, get_file_format, read_text
from overlay_guard.errors import InputError
from overlay_guard.spans import validate_text

ROW_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")

# Data frames write NaN for a missing value.
_JSON_DECODER = json.JSONDecoder(parse_constant=lambda _: None)
# The start of a list, or of SQuAD's answers object, that was exported to a cell.
_JSON_CELL = re.compile(r"""\s*(\[\s*(["'{]|\]\s*$)|\{\s*["'](text|answer_start)["'])""")
_NON_WHITESPACE = re.compile(r"\S")
_LINE = re.compile(r".*\n|.+")
_DELIMITER_DECLARATION = re.compile(r'"?sep=([,;\t|])"?[,;\t]*\n', re.IGNORECASE)  # Excel's.
_COLUMN_NAMES = re.compile(r"[^\W\d][\w -]*+([,;\t][^\W\d][\w -]*+)+")
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*+)"')
_UNIT_SEPARATOR = "\x1f"

type _Records = Iterator[tuple[int, list[str]]]
"""The line number and the cells of each record in a table."""


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a file. Names match in any case, with spaces, hyphens or underscores.

    Attributes:
        fields: The values, by normalized name.
        location: The file and line, for error messages.
        is_from_table: Whether the values are cells, in which a list is written as JSON.
    """

    fields: Mapping[str, Any]
    location: str
    is_from_table: bool = False

    @classmethod
    def from_record(cls, record: object, location: str) -> Row:
        """Build a row from a parsed JSON value. Raises `InputError` unless it is an object."""
        if not isinstance(record, dict):
            raise InputError(f"{location} is a {type(record).__name__}, not an object with fields.")
        return cls(_normalize_fields(record.items(), location), location)

    def get(self, *names: str) -> Any:
        """Return the first of the named fields that is not missing, null or blank, or None."""
        values = (self.fields.get(_normalize_name(name)) for name in names)
        return next((value for value in values if not _is_blank(value)), None)

    def get_nested(self, *names: str) -> Any:
        """Like `get`, but parse a cell that contains a list or an object.

        Raises:
            InputError: If such a cell is not valid JSON.
        """
        value = self.get(*names)
        if not (self.is_from_table and value and _JSON_CELL.match(value)):
            return value
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise InputError(
                f"{self.location}: {_format_names(names)} contains a list or object that is not "
                "JSON. Write it with double quotes, or save the file as JSON Lines."
            ) from None

    def get_text(self, *names: str, allow_empty: bool = False) -> str:
        """Return one field as text.

        Args:
            *names: Alternative names of the field.
            allow_empty: Whether the field may be blank. It must still be present.

        Raises:
            InputError: If the field is missing or is not text, or two alternatives differ.
        """
        present = {
            name: self.fields[name] for name in map(_normalize_name, names) if name in self.fields
        }
        value = self.get(*names)
        filled_names = [name for name in present if not _is_blank(present[name])]
        if any(present[name] != value for name in filled_names):
            raise InputError(
                f"{self.location} has different text in {_format_names(filled_names, 'and')}. "
                "Rename or remove the fields that should not be read."
            )
        if value is None and allow_empty and present:
            return next(iter(present.values())) or ""
        if isinstance(value, dict | list):
            raise InputError(
                f"{self.location} has no text in {_format_names(names)}, but a "
                f"{type(value).__name__}. Give one row for each text."
            )
        if value is None or isinstance(value, bool):
            hint = " The first line must name the columns: delete any title above it."
            raise InputError(
                f"{self.location} has no text in {_format_names(names)}. Its fields are: "
                f"{', '.join(self.fields):.200}.{hint * (self.is_from_table and not present)}"
            )
        return self._format_scalar(value)

    def get_texts(self, *names: str) -> tuple[str, ...]:
        """Return a field's strings or numbers: one, a list, or either under `text` as in SQuAD.

        Raises:
            InputError: If the field has any other structure.
        """
        value = self.get_nested(*names)
        value = value.get("text", value) if isinstance(value, dict) else value
        values = value if isinstance(value, list) else [value]
        items = [item.get("text", item) if isinstance(item, dict) else item for item in values]
        if any(isinstance(item, dict | list) for item in items):
            raise InputError(
                f"{self.location}: {_format_names(names)} must be text or a list of texts."
            )
        return tuple(self._format_scalar(item).strip() for item in items if not _is_blank(item))

    def get_rows(self, name: str) -> list[Row]:
        """Return the records in a field. Raises `InputError` unless it is a list of objects."""
        records = self.get_nested(name) or []
        if not isinstance(records, list):
            raise InputError(f"{self.location}: {name!r} must be a list.")
        return [
            Row.from_record(record, f"{self.location}, {name}[{index}]")
            for index, record in enumerate(records)
        ]

    def _format_scalar(self, value: object) -> str:
        """Data frames export 1999 as 1999.0 if its column has a missing value."""
        text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
        return validate_text(text, self.location)


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """Read the records of a file, skipping empty rows.

    Args:
        path: A `.csv` or `.tsv` table with a header. Any other suffix means JSON or JSON Lines.
        encoding: A Python codec name. Defaults to UTF-8.

    Returns:
        At least one row.

    Raises:
        InputError: If the file is unreadable, malformed, ambiguous or empty.
    """
    return list(iterate_rows(path, encoding))


def iterate_rows(path: Path, encoding: str | None = None) -> Iterator[Row]:
    """Like `read_rows`, but yield the rows one at a time."""
    parse = _parse_table if get_file_format(path) in (".csv", ".tsv") else _parse_json
    rows = parse(read_text(path, encoding=encoding), path)
    if (first_row := next(rows, None)) is None:
        raise InputError(f"{path} has no rows.")
    yield first_row
    yield from rows


def _parse_json(text: str, path: Path) -> Iterator[Row]:
    """Parse any number of objects or arrays of objects, each on one line or on several."""
    line_number, start, end = 1, 0, 0
    while match := _NON_WHITESPACE.search(text, end):
        line_number += text.count("\n", start, match.start())
        start = match.start()
        try:
            value, end = _JSON_DECODER.raw_decode(text, start)
        except RecursionError:
            raise InputError(f"{path} is nested too deeply to be rows of data.") from None
        except json.JSONDecodeError as error:
            # In JSON Lines, the parser detects an unterminated line only on the next line.
            hint = f" (the value starts on line {line_number})" * (error.lineno > line_number)
            raise InputError(
                f"{path}, line {error.lineno} is not valid JSON: "
                f"{error.msg.removesuffix(' at').removesuffix(' starting')}{hint}."
            ) from None
        except ValueError:
            raise InputError(f"{path} has a number with too many digits. Quote it.") from None
        if isinstance(value, list):
            location = f"{path}, line {line_number}" if line_number > 1 else path
            for row_number, record in enumerate(value, 1):
                yield Row.from_record(record, f"{location}, row {row_number}")
        elif isinstance(value, dict):
            yield Row.from_record(value, f"{path}, line {line_number}")
        else:
            raise InputError(
                f"{path}, line {line_number} is not valid JSON for a row, which is an object. "
                "If the file is a table, end its name with .csv or .tsv."
            )


def _parse_table(text: str, path: Path) -> Iterator[Row]:
    records = (record for record in _split_table(text, path) if "".join(record[1]).strip())
    header_line_number, header = next(records, (0, []))
    may_be_title = not "".join(header[1:]).strip()
    for line_number, cells in records:
        if may_be_title and _COLUMN_NAMES.fullmatch(",".join(cells)):
            raise InputError(
                f"{path}, line {header_line_number} looks like a title above the header on line "
                f"{line_number}. The first line must name the columns: delete the title. If "
                f"line {line_number} is data, add a second column, such as id."
            )
        may_be_title = False
        location = f"{path}, line {line_number}"
        if "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{location} has more cells than the header on line {header_line_number}. Delete "
                "any title above the header, and quote cells that contain the delimiter."
            )
        fields = _normalize_fields(zip(header, cells, strict=False), location)
        yield Row(fields, location, is_from_table=True)


def _split_table(text: str, path: Path) -> _Records:
    """Split a table by the delimiter that its header uses."""
    declaration = _DELIMITER_DECLARATION.match(text)

    def iterate_lines() -> Iterator[str]:
        for index, line in enumerate(_LINE.finditer(text)):
            yield "\n" if declaration and index == 0 else line[0]

    header = next((line for line in iterate_lines() if not line.isspace()), "")
    candidates = "\t,;" if get_file_format(path) == ".tsv" else ",;\t"
    delimiter = declaration[1] if declaration else max(candidates, key=header.count)

    # Many TSV writers never quote, so a quote may be text. If every line is a whole row, then no
    # quote joins lines.
    tab_count = header.count("\t")
    if delimiter == "\t" and all(
        line.count("\t") == tab_count or line.isspace() for line in iterate_lines()
    ):
        for line_number, line in enumerate(iterate_lines(), 1):
            yield line_number, [_unquote_cell(cell) for cell in line.rstrip("\n").split("\t")]
        return

    csv.field_size_limit(MAX_FILE_CHARACTERS)  # The default is too small for a long document.
    reader = csv.reader(
        iterate_lines(),
        # A single column has no delimiter, and its writer may have left commas unquoted.
        delimiter=delimiter if delimiter in header else _UNIT_SEPARATOR,
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    line_number = 1
    try:
        for cells in reader:
            if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                raise InputError(
                    f"{path}, lines {line_number} to {reader.line_num} are either one row with a "
                    "quoted cell, or several rows. Give each line as many tabs as the header, or "
                    "save the table as CSV."
                )
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line_number} is not valid CSV: a quoted cell ends early or never "
            f"({error!s:.60}). Put the whole cell in quotes, and double those inside it."
        ) from None


def _unquote_cell(cell: str) -> str:
    match = _QUOTED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _normalize_fields(pairs: Iterable[tuple[str, Any]], location: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if (name := _normalize_name(key)) in fields:
            raise InputError(f"{location} has two fields named {name!r:.80}. Rename one.")
        if name:
            fields[name] = value
    return fields


@lru_cache(maxsize=1024)  # Rows then share one string for each name.
def _normalize_name(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def _format_names(names: Iterable[str], conjunction: str = "or") -> str:
    return f" {conjunction} ".join(map(repr, names))
