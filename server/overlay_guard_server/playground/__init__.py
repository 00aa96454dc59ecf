"""The playground page, which compares the unguarded and guarded answers to one prompt."""

import base64
import hashlib
from importlib.resources import files

_SCRIPT_NAMES = ("examples.js", "api.js", "playground.js")


def build_page() -> tuple[str, dict[str, str]]:
    """Return the page's HTML and its response headers.

    The style and script are inlined, because relative links would break under a proxy's path
    prefix that has no trailing slash. The Content-Security-Policy allows them by hash.
    """
    style, script = _read_file("playground.css"), "\n".join(map(_read_file, _SCRIPT_NAMES))
    html = _read_file("index.html").replace("</style>", f"{style}</style>")
    return html.replace("</script>", f"{script}</script>"), {
        "Content-Security-Policy": (
            f"default-src 'none'; script-src {_hash_source(script)}; "
            f"style-src {_hash_source(style)}; connect-src 'self'; img-src data:; "
            "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
        ),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }


def _read_file(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")


def _hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
