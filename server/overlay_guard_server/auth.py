"""Access control: API keys, and protection against cross-site browser requests."""

import hashlib
import re
from collections.abc import Iterable

from starlette.datastructures import Headers

from overlay_guard.protocol.connection import is_loopback, validate_api_key
from overlay_guard_server.errors import APIError


class Authenticator:
    """Validates the `Authorization`, `Host` and `Origin` headers against `api_keys`."""

    def __init__(self, api_keys: Iterable[str]) -> None:
        # Comparing digests prevents timing attacks on a key's prefix.
        self.key_indices = {
            _hash_key(validate_api_key(key)): index for index, key in enumerate(api_keys)
        }

    def validate_origin(self, headers: Headers) -> None:
        """Raise a 403 `APIError` if a page of another site may have sent the request."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        # DNS rebinding: a site that resolves its own name to 127.0.0.1 passes the Origin check.
        if not self.key_indices and not is_loopback(re.sub(r":\d*$", "", host).strip("[]")):
            raise APIError(
                403,
                "foreign_host",
                "A server with no API key accepts only localhost or a loopback address as Host. "
                "Use one of those, or start the server with --api-key.",
            )
        # Behind a proxy that rewrites Host, only Sec-Fetch-Site identifies the server's own page.
        is_same_origin = headers.get("sec-fetch-site") == "same-origin"
        if origin is not None and origin.partition("://")[2] != host and not is_same_origin:
            raise APIError(403, "foreign_origin", "Cross-origin requests are not allowed.")

    def authenticate_request(self, headers: Headers) -> str:
        """Return the digest of the request's API key, or "" if the server has no keys.

        Raises:
            APIError: With status 401, if the key is missing or unknown.
        """
        if not self.key_indices:
            return ""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_digest = _hash_key(key.strip())
        if scheme.lower() != "bearer" or key_digest not in self.key_indices:
            raise APIError(
                401,
                "invalid_api_key",
                "The API key is missing or invalid. Send it as `Authorization: Bearer KEY`.",
            )
        return key_digest


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()
