import gzip
import io
import sys

import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from PIL import Image

from overlay_guard.datasets import files
from overlay_guard.datasets.documents import Document, read_documents
from overlay_guard.datasets.files import extract_text, read_text
from overlay_guard.errors import InputError, MissingExtraError
from tests.datasets.support import BUILDERS, HIDDEN_TEXT, SENTENCE, TABLE, build_html


def test_character_limit_is_exact(tmp_path):
    (path := tmp_path / "a").write_text("é" * 2**21, encoding="utf-8")
    assert len(read_text(path, 2**21)) == 2**21
    for limit in (5, 2**20, 2**21 - 1):
        with pytest.raises(InputError, match=f"has over {limit:,} characters"):
            read_text(path, limit)


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding_is_named(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_text("ab")
    with pytest.raises(InputError, match=f"got '{encoding}'"):
        read_text(path, encoding=encoding)


@pytest.mark.parametrize("suffix", BUILDERS)
def test_conversion_keeps_text_and_table_cells(tmp_path, suffix):
    (path := tmp_path / f"a{suffix.upper()}").write_bytes(BUILDERS[suffix]())
    text = extract_text(path)
    rows = [line.split("|")[1:-1] for line in text.splitlines() if "|" in line and "--" not in line]
    assert [[cell.strip() for cell in row] for row in rows] == TABLE
    assert "markup" not in text
    assert (HIDDEN_TEXT in text) == (suffix != ".rtf")
    assert Document(SENTENCE) in read_documents(tmp_path)


def test_html_declares_its_own_encoding(tmp_path):
    html = "<meta charset=windows-1252><p>“Café”".encode("cp1252")
    (path := tmp_path / "a.htm.gz").write_bytes(gzip.compress(html))
    assert extract_text(path).strip() == "“Café”"


def test_html_is_read_to_the_depth_limit(tmp_path):
    depth = files.MAX_HTML_DEPTH
    (path := tmp_path / "a.html").write_text("<p><b>a</b><br>" * 600 + "<div>" * depth + "deep")
    assert extract_text(path).split()[-1] == "deep"


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", b"Plain text", "Cannot convert.*a.pdf"),
        ("a.docx", b"PK\3\4 truncated", "Cannot convert.*a.docx"),
        ("a.html", "<p>Café".encode("cp1252"), "not valid UTF-8.*--encoding"),
        ("a.html", b"<div>" * 2000 + b"deep", "nests elements over 256 deep"),
    ],
    ids=["pdf", "docx", "encoding", "depth"],
)
def test_incomplete_conversion_is_rejected(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        extract_text(tmp_path / name)


@pytest.mark.parametrize("has_text_layer", [False, True])
def test_scanned_page_needs_a_text_layer(tmp_path, has_text_layer):
    figure = Figure(figsize=(4, 4))
    figure.figimage(Image.linear_gradient("L").resize((400, 400)))
    figure.text(0.1, 0.5, SENTENCE * has_text_layer)
    figure.savefig(buffer := io.BytesIO(), format="pdf", dpi=100)
    (path := tmp_path / "scan.pdf").write_bytes(buffer.getvalue())
    if has_text_layer:
        assert SENTENCE in extract_text(path)
    else:
        with pytest.raises(InputError, match="page 1 is an image without text"):
            extract_text(path)


@pytest.mark.parametrize("corrupt_offset", [None, 0, 2, 60])
def test_a_blank_pdf_page_is_an_error_only_if_it_is_corrupt(tmp_path, corrupt_offset):
    figure = Figure()
    figure.text(0.1, 0.5, SENTENCE)
    with PdfPages(path := tmp_path / "a.pdf") as pages:
        pages.savefig(figure)
        pages.savefig(Figure() if corrupt_offset is None else figure)
    if corrupt_offset is None:
        assert SENTENCE in extract_text(path)
        return
    data = bytearray(path.read_bytes())
    start = data.index(b"\nstream\n") + len(b"\nstream\n") + corrupt_offset
    data[start : start + 20] = b"\xff" * 20
    path.write_bytes(data)
    with pytest.raises(InputError, match="without text and a corrupt stream"):
        extract_text(path)


def test_conversion_limits_apply_to_input_and_output(tmp_path, monkeypatch):
    (path := tmp_path / "a.html").write_bytes(build_html())
    with pytest.raises(InputError, match="over 10 characters"):
        extract_text(path, limit=10)
    monkeypatch.setattr(files, "MAX_CONVERTED_BYTES", 20)
    with pytest.raises(InputError, match="over 20 bytes"):
        extract_text(path)


def test_missing_converter_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xberg", None)
    (path := tmp_path / "a.html").write_bytes(build_html())
    with pytest.raises(MissingExtraError, match=r"\[documents\]"):
        extract_text(path)
