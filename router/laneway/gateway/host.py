"""What the operating system, or the container, allows this process."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# By a line's controllers in /proc/self/cgroup: where they are mounted, and the file of the limit.
_MEMORY_FILES = {"": ("", "memory.max"), "memory": ("memory", "memory.limit_in_bytes")}


def memory_limit_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_cgroup_limits()]
    return min(*limits, _soft_limit(resource.RLIMIT_AS), _soft_limit(resource.RLIMIT_DATA))


def open_file_limit() -> int:
    return _soft_limit(resource.RLIMIT_NOFILE)


def _soft_limit(kind: int) -> int:
    limit, _ = resource.getrlimit(kind)
    return 2**62 if limit == resource.RLIM_INFINITY else limit


def _cgroup_limits(own: Path = Path("/proc/self/cgroup")) -> Iterator[int]:
    """Yields the memory limits of its control group and of those above it, in either version."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in _MEMORY_FILES:
            (mount, name), group = _MEMORY_FILES[controllers], Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                with contextlib.suppress(OSError, ValueError):  # It may say `max`.
                    yield int((_CGROUPS / mount / folder / name).read_text())
