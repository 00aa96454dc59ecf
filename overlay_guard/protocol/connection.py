"""API keys, server URLs and headers, as both the server and its clients interpret them."""

from __future__ import annotations

import re
from ipaddress import ip_address
from typing import Any

import httpx

from overlay_guard.errors import InputError

KEY_VARIABLE = "OVERLAY_GUARD_API_KEY"
URL_VARIABLE = "OVERLAY_GUARD_BASE_URL"
ALLOW_UNMARKED_HEADER = "Overlay-Guard-Allow-Unmarked"
"""With the value `true`, declares that a request may contain no marked text."""


def validate_api_key(key: str) -> str:
    """Return `key` without surrounding whitespace, such as the newline that ends a key file.

    Raises:
        InputError: If `key` is not a valid header value. The message never contains the key.
    """
    if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
        raise InputError("An API key is one or more printable ASCII characters, with no spaces.")
    return key.strip()


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def build_client_options(base_url: str, api_key: str | None, error_message: str) -> dict[str, Any]:
    """Build the keyword arguments of an httpx client for an OpenAI-compatible API.

    Args:
        base_url: An `http` or `https` URL without a query.
        api_key: The bearer token, or None to send no `Authorization` header.
        error_message: The message to raise if `base_url` is malformed.

    Returns:
        The `base_url`, `headers` and `trust_env` arguments.

    Raises:
        InputError: If `base_url` or `api_key` is malformed.
    """
    try:
        url = httpx.URL(base_url)
    except (httpx.InvalidURL, TypeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.query:
        raise InputError(error_message)
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {validate_api_key(api_key)}"} if api_key else {},
        # A proxy would resolve a loopback address to its own host.
        "trust_env": not is_loopback(url.host),
    }
