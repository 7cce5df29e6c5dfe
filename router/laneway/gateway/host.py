"""What the operating system, or the container, allows this process."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# By controller, with none for version 2: the files of a limit, and of any period.
_MEMORY_FILES = {"": ["memory.max"], "memory": ["memory.limit_in_bytes"]}
_CPU_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def memory_limit_bytes() -> int:
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        *_cgroup_limits(_MEMORY_FILES),
    ]
    return min(int(min(limits)), _soft_limit(resource.RLIMIT_AS), _soft_limit(resource.RLIMIT_DATA))


def cpu_limit() -> float:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cgroup_limits(_CPU_FILES)])


def open_file_limit() -> int:
    return _soft_limit(resource.RLIMIT_NOFILE)


def _soft_limit(kind: int) -> int:
    limit, _ = resource.getrlimit(kind)
    return 2**62 if limit == resource.RLIM_INFINITY else limit


def _cgroup_limits(
    files: dict[str, list[str]], own: Path = Path("/proc/self/cgroup")
) -> Iterator[float]:
    """Yields the limits of its control group and of those above it, in either version."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in files.keys() & controllers.split(","):
            for folder in (group := Path(path.lstrip("/")), *group.parents):
                with contextlib.suppress(OSError, ValueError):  # It may say `max`.
                    texts = (
                        (_CGROUPS / controller / folder / name).read_text()
                        for name in files[controller]
                    )
                    limit, period, *_ = *map(int, " ".join(texts).split()), 1
                    if limit > 0:
                        yield limit / period
