"""The memory that this process may still use. Beyond a container's limit, the kernel kills it."""

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUP_ROOT, _PROCESS_DIRECTORY = Path("/sys/fs/cgroup"), Path("/proc/self")
_NO_LIMIT = 2**60


def read_memory_headroom() -> int | None:
    """Return the bytes left under the cgroup's limit and `ulimit -m`, or `None` without a limit.

    A cgroup reclaims the pages of mapped files before it kills a process, so they count only
    against `ulimit -m`. They include weights that were read once and then packed.
    """
    if sys.platform != "linux":
        return None
    import resource

    cgroup_limit = _read_cgroup_limit()
    rss_limit = resource.getrlimit(resource.RLIMIT_RSS)[0] % 2**64
    if min(cgroup_limit, rss_limit) >= _NO_LIMIT:
        return None
    page_counts = (_PROCESS_DIRECTORY / "statm").read_bytes().split()[1:3]
    resident_bytes, file_bytes = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in page_counts)
    return min(cgroup_limit + file_bytes, rss_limit) - resident_bytes


@cache
def _read_cgroup_limit() -> int:
    """Return the lowest memory limit of this process's cgroup and its ancestors."""
    paths, limits = [], [_NO_LIMIT]
    with suppress(OSError):
        for line in (_PROCESS_DIRECTORY / "cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for directory in (group, *group.parents):
                if not controllers:  # Version 2.
                    paths.append(_CGROUP_ROOT / directory / "memory.max")
                elif "memory" in controllers.split(","):
                    paths.append(_CGROUP_ROOT / "memory" / directory / "memory.limit_in_bytes")
    for path in paths:
        with suppress(OSError, ValueError):  # The file is absent, or says "max".
            limits.append(int(path.read_text()))
    return min(limits)
