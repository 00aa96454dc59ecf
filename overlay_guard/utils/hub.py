"""Falls back to the local cache when the Hugging Face hub is unreachable."""

import os
import time
from functools import lru_cache
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HfHubHTTPError

_CACHED_TIMEOUT, _DOWNLOAD_TIMEOUT, _RESULT_TTL, _FAILURE_TTL = 3, 30, 60, 5
"""In seconds."""
_unreachable_until: dict[str, float] = {}
"""By repo. One load asks for its config and then its weights, and must time out only once."""


def should_use_cache_only(name: str | os.PathLike[str], file: str = "config.json") -> bool:
    """Return the `local_files_only` argument for loading `name`.

    By default, the hub's client retries each missing file for over 20 seconds, and has no timeout
    for a hub that does not respond.

    Args:
        name: A Hugging Face repo or a directory.
        file: The repo counts as downloaded if this file is cached.
    """
    repo = os.fspath(name)
    if Path(repo).is_dir():
        return False
    if isinstance(huggingface_hub.try_to_load_from_cache(repo, file), str):
        return not _is_reachable(repo, time.monotonic() // _RESULT_TTL)
    if time.monotonic() < _unreachable_until.get(repo, 0):
        return True
    failure = _request_model_info(repo, _DOWNLOAD_TIMEOUT)
    # For an HTTP error, such as a misspelt name, the online loader has the better message.
    if failure is None or isinstance(failure, HfHubHTTPError):
        return False
    _unreachable_until[repo] = time.monotonic() + _FAILURE_TTL
    return True


@lru_cache(maxsize=16)
def _is_reachable(repo: str, _period: float) -> bool:
    return _request_model_info(repo, _CACHED_TIMEOUT) is None


def _request_model_info(repo: str, timeout: float) -> Exception | None:
    try:
        huggingface_hub.model_info(repo, timeout=timeout)
    except Exception as error:  # From its HTTP library, a proxy, or a login page in place of JSON.
        return error
    return None
