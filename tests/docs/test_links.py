import re

import pytest

from tests.docs.pages import PAGES, ROOT, get_prose


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", get_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", get_prose(page)):
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), name
        assert not anchor or anchor in get_anchors(target), f"{name}#{anchor}"


def test_readme_lists_every_page():
    missing = [p for p in PAGES if p.startswith("docs/") and f"({p})" not in get_prose("README.md")]
    assert not missing
