"""The manual's Python blocks run as written. A fragment that cannot run is fenced as `py`."""

import re
from contextlib import ExitStack

import pytest

from overlay_guard import Guard
from tests.docs.pages import PAGES, get_code_blocks
from tests.server.support import run_server

pytestmark = pytest.mark.real_model

DOCUMENTED_URL = "http://127.0.0.1:8000"
PAGES_WITH_CODE = [page for page in PAGES if get_code_blocks(page, "python")]
REVIEW_SUMMARY_PAGES = {"README.md", "docs/quickstart.md"}


@pytest.mark.parametrize("page", PAGES_WITH_CODE)
def test_page_runs_in_an_empty_namespace(page, real_guard, tmp_path, monkeypatch, capsys):
    load_guard = Guard.local

    def reuse_default_engine(*args, **kwargs):
        if args or kwargs.keys() - {"on_event"}:
            return load_guard(*args, **kwargs)
        return Guard(real_guard.engine, **kwargs)

    monkeypatch.setattr(Guard, "local", reuse_default_engine)
    monkeypatch.chdir(tmp_path)
    code = "\n".join(get_code_blocks(page, "python"))
    with ExitStack() as stack:
        if DOCUMENTED_URL in code:
            code = code.replace(DOCUMENTED_URL, stack.enter_context(run_server(real_guard.engine)))
        exec(compile(code, page, "exec"), {"__name__": "__main__"})
    output = capsys.readouterr().out.lower()
    assert output.strip() or "assert" in code, "A page's code must print or assert its result."
    if page in REVIEW_SUMMARY_PAGES:
        assert "kettle" in output
        assert not re.search(r"\bcats?\b", output)
