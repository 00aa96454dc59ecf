"""docs/reference.md states the values that the code enforces."""

import pytest

from overlay_guard import messages, request
from overlay_guard.datasets import documents, files
from overlay_guard.engines import model
from overlay_guard.generation import schemas
from overlay_guard.messages import tools
from overlay_guard.overlays import composition_check, config, embeddings
from overlay_guard.training import custom_overlays
from overlay_guard.training.corpus import builder
from tests.docs.pages import read_page

LIMITS = {
    "`max_tokens`": model.DEFAULT_MAX_TOKENS,
    "Text in a conversation": messages.MAX_CHARACTERS,
    "Nesting in a tool": tools.MAX_DEPTH,
    "JSON values": request.MAX_SCHEMA_VALUES,
    "Entries in one": schemas.MAX_ENTRY_COUNT,
    "A text file": files.MAX_FILE_CHARACTERS,
    "A file to convert": files.MAX_CONVERTED_BYTES,
    "Time for one conversion": files.MAX_CONVERSION_SECONDS,
    "Nesting in HTML": files.MAX_HTML_DEPTH,
    "A document": documents.MAX_DOCUMENT_CHARACTERS,
    "Training on documents": builder.MIN_DOCUMENTS,
    "Training on examples": custom_overlays.MIN_CONVERSATIONS,
    "Overlays in a guard": config.MAX_OVERLAYS,
    "An overlay's description": embeddings.MAX_DESCRIPTION_CHARACTERS,
    "Combinations": composition_check.MAX_MEASUREMENTS,
}


@pytest.mark.parametrize("name", LIMITS)
def test_documented_limit_equals_the_enforced_limit(name):
    lines = read_page("docs/reference.md").splitlines()
    (row,) = [line for line in lines if line.startswith(f"| {name}")]
    assert f"{LIMITS[name]:,}" in [word.rstrip(",;.") for word in row.split("|")[2].split()]
