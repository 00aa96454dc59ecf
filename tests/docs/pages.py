"""Access to the manual's Markdown pages, which are named by their path in the repository."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/*.md", "adapters/*/README.md")
    for path in ROOT.glob(pattern)
)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE)


def get_command_lines(page):
    """Return what follows `overlay-guard` in each of the page's shell commands."""
    script = "".join(get_code_blocks(page, "sh")).replace("\\\n", "")
    return re.findall(r"^overlay-guard (.*)", script, re.MULTILINE)


def get_prose(page):
    return re.sub(r"^```.*?^```", "", read_page(page), flags=re.DOTALL | re.MULTILINE)
